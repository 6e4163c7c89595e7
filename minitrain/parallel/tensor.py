"""Megatron-style tensor parallelism, with sequence parallelism and a vocabulary-parallel loss.

Between layers a rank holds [B, S/tp, D]. Attention and feed-forward modules all-gather the
sequence, compute their share of the heads or the width, and reduce-scatter the result.
Weights are DTensors, but activations stay plain tensors, so widths need not divide evenly.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from minitrain import torch_private
from minitrain.models import Decoder, Role
from minitrain.nn import Linear
from minitrain.nn.declared import Dims
from minitrain.parallel.anchors import tied
from minitrain.parallel.collectives import all_gather, join, reduce_scatter
from minitrain.parallel.mesh import Mesh
from minitrain.parallel.wrap import LocalView, declared_dims, shard_module, wrap_forward


class ColumnParallel(LocalView):
    """y = [x W_1^T + b_1, ..., x W_n^T + b_n], and rank i computes the i-th part."""


class RowParallel(LocalView):
    """y = x_1 W_1^T + ... + x_n W_n^T + b, and rank i computes the i-th term. Rank 0 adds b."""


class VocabParallel(LocalView):
    """Rank i holds the rows of the i-th part of the ids."""


def apply_tensor_parallel(model: Decoder, mesh: Mesh) -> None:
    group = mesh.groups["tp"]
    model.sequence_cut = dataclasses.replace(
        model.sequence_cut, tp_rank=group.rank(), tp=group.size()
    )
    for number, block in model.blocks():
        for path, layer in block.named_modules():
            name, role = f"model.layers.{number}.{path}", model.spec.tp_roles.get(path)
            if role is Role.COLUMN:
                if (dims := _linear_dims(layer, "column_dims")) is not None:
                    shard_module(layer, name, ColumnParallel, mesh.dense, {"tp": dims})
                else:
                    wrap_forward(layer, _keep_own_outputs, group)
            elif role is Role.ROW:
                if (dims := _linear_dims(layer, "row_dims")) is not None:
                    shard_module(layer, name, RowParallel, mesh.dense, {"tp": dims})
                else:
                    wrap_forward(layer, _gather_inputs, group, layer.in_features)
        for region in model.spec.tp_regions(block).values():
            wrap_forward(region, _sequence_parallel, group)
    _cut_vocabulary(model, mesh)


def _linear_dims(layer: nn.Module, attribute: str) -> Dims | None:
    if type(layer) is nn.Linear and "forward" not in vars(layer):
        return getattr(Linear, attribute)
    return declared_dims(layer, attribute)


def _cut_vocabulary(model: Decoder, mesh: Mesh) -> None:
    group, size = mesh.groups["tp"], model.config.vocab_size
    embedding, head, own_ids = model.model.embed_tokens, model.lm_head, own_part(size, group)
    by_embedding = embedding and declared_dims(embedding, "vocab_dims")
    by_head = head and declared_dims(head, "vocab_dims", "logits")
    if getattr(embedding, "padding_idx", None) is not None:  # it counts in the whole vocabulary
        by_embedding = None
    if model.config.tie_word_embeddings and not (by_embedding and by_head):
        by_embedding = by_head = None

    if by_embedding:
        name = "model.embed_tokens"
        shard_module(embedding, name, VocabParallel, mesh.dense, {"tp": by_embedding})
        wrap_forward(embedding, _embed_own_ids, group, own_ids)
    elif embedding is not None:
        wrap_forward(embedding, _keep_own_tokens, group)
    if head is None:
        return
    if by_head:
        shard_module(head, "lm_head", VocabParallel, mesh.dense, {"tp": by_head})
    else:
        head.logits = partial(_keep_own_outputs, group, head.logits)  # type: ignore[method-assign]
    head.first_id = own_ids.start
    head.over_vocabulary = partial(torch_private.all_reduce, group=group)
    wrap_forward(head, _vocabulary_parallel, group, size)


def own_part(size: int, group: ProcessGroup) -> slice:
    """As `torch.chunk` and DTensors cut."""
    piece = math.ceil(size / group.size())
    return slice(min(piece * group.rank(), size), min(piece * (group.rank() + 1), size))


def _sequence_parallel(
    group: ProcessGroup, forward: Callable, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    whole = all_gather(x, group, dim=1)  # [B, S, D]
    return reduce_scatter(tied(forward(whole, *args, **kwargs), whole), group, dim=1)


def _embed_own_ids(
    group: ProcessGroup, own: slice, forward: Callable, ids: Tensor, **kwargs: Any
) -> Tensor:
    is_mine = (ids >= own.start) & (ids < own.stop)
    vectors = forward((ids - own.start).where(is_mine, 0), **kwargs) * is_mine[..., None]
    return reduce_scatter(vectors, group, dim=1)


def _vocabulary_parallel(
    group: ProcessGroup, size: int, forward: Callable, x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    output = forward(all_gather(x, group, dim=1), *args, **kwargs)
    if isinstance(output, Tensor):  # logits [B, S, V/tp]
        return join(output, group, -1, own_part(size, group).start, size, same_use=True)
    return output


# A layer that has not said how it can be cut is computed whole, between these.


def _keep_own_outputs(group: ProcessGroup, forward: Callable, *args: Any, **kwargs: Any) -> Tensor:
    y = forward(*args, **kwargs)
    return y[..., own_part(y.shape[-1], group)]


def _gather_inputs(
    group: ProcessGroup, size: int, forward: Callable, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    whole = join(x, group, -1, own_part(size, group).start, size, same_use=False)
    return forward(whole, *args, **kwargs) * float(group.rank() == 0)  # the ranks' are summed


def _keep_own_tokens(group: ProcessGroup, forward: Callable, *args: Any, **kwargs: Any) -> Tensor:
    y = forward(*args, **kwargs)
    return y[:, own_part(y.shape[1], group)].contiguous()
