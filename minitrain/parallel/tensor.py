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

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from minitrain.models import Decoder, Role
from minitrain.nn import Linear
from minitrain.nn.layers import Dims
from minitrain.parallel.anchors import change_first, tied
from minitrain.parallel.collectives import all_gather, all_reduce, join, reduce, reduce_scatter
from minitrain.parallel.mesh import Mesh
from minitrain.parallel.wrap import LocalView, declared_dims, set_views, shard_module, wrap_forward


class ColumnParallel(LocalView):
    """y = [x W_1^T + b_1, ..., x W_n^T + b_n], and rank i computes the i-th part."""


class KeyValueParallel(LocalView):
    """For too few key-value heads to go round. Every rank holds them all, and computes those that
    its query heads use. The ranks' gradients are summed, as for any weight that they share."""


class RowParallel(LocalView):
    """y = x_1 W_1^T + ... + x_n W_n^T + b, and rank i computes the i-th term. Rank 0 adds b."""


class VocabParallel(LocalView):
    """Rank i holds the rows of the i-th part of the ids."""


def apply_tensor_parallel(model: Decoder, mesh: Mesh) -> None:
    group = mesh.groups["tp"]
    add_up = partial(all_reduce, group=group, same_use=False)
    model.sequence_shard = dataclasses.replace(
        model.sequence_shard, tp_rank=group.rank(), tp=group.size(), sum_over_tp=add_up
    )
    for number, block in model.blocks():
        kv_heads = model.kv_heads_in(number)
        for path, layer in block.named_modules():
            name, role = f"model.layers.{number}.{path}", model.spec.tp_roles.get(path)
            if model.spec.is_kv_projection(path) and kv_heads % group.size():
                _replicate_kv_heads(layer, kv_heads, group)
            elif role is Role.COLUMN:
                if (dims := _linear_dims(layer, "column_dims")) is not None:
                    shard_module(layer, name, ColumnParallel, mesh.dense, {"tp": dims})
                else:
                    wrap_forward(layer, _keep_local_outputs, group)
            elif role is Role.ROW:
                if (dims := _linear_dims(layer, "row_dims")) is not None:
                    shard_module(layer, name, RowParallel, mesh.dense, {"tp": dims})
                else:
                    wrap_forward(layer, _gather_inputs, group, layer.in_features)
        for region in model.spec.tp_regions(block).values():
            wrap_forward(region, _sequence_parallel, group)
    _shard_vocabulary(model, mesh)


def _linear_dims(layer: nn.Module, attribute: str) -> Dims | None:
    if type(layer) is nn.Linear and "forward" not in vars(layer):
        return getattr(Linear, attribute)
    return declared_dims(layer, attribute)


def _replicate_kv_heads(layer: nn.Module, heads: int, group: ProcessGroup) -> None:
    each = math.lcm(heads, group.size()) // group.size()
    replicas = each * group.size() // heads
    held = [place // replicas for place in range(each * group.rank(), each * (group.rank() + 1))]
    if (dims := _linear_dims(layer, "column_dims")) is None:
        wrap_forward(layer, _keep_local_heads, held, heads)
    else:
        views: Any = {name: partial(_take_heads, held, heads, dim) for name, dim in dims.items()}
        set_views(layer, KeyValueParallel, views)


def _take_heads(held: list[int], heads: int, dim: Any, tensor: Tensor) -> Tensor:
    parts = tensor.chunk(heads, dim)
    return torch.cat([parts[head] for head in held], dim)


def _vocabulary_dims(model: Decoder) -> tuple[Dims | None, Dims | None]:
    """How the embedding and the head may be sharded."""
    by_embedding = declared_dims(model.model.embed_tokens, "vocab_dims")
    by_head = declared_dims(model.lm_head, "vocab_dims", "logits")
    if getattr(model.model.embed_tokens, "padding_idx", None) is not None:  # it counts in all ids
        by_embedding = None
    if model.config.tie_word_embeddings and not (by_embedding and by_head):
        return None, None
    return by_embedding, by_head


def _shard_vocabulary(model: Decoder, mesh: Mesh) -> None:
    group, size = mesh.groups["tp"], model.config.vocab_size
    embedding, head, local_ids = model.model.embed_tokens, model.lm_head, local_slice(size, group)
    by_embedding, by_head = _vocabulary_dims(model)

    if by_embedding:
        name = "model.embed_tokens"
        shard_module(embedding, name, VocabParallel, mesh.dense, {"tp": by_embedding})
        wrap_forward(embedding, _embed_local_ids, group, local_ids)
    else:
        wrap_forward(embedding, _keep_local_tokens, group)
    if by_head:
        shard_module(head, "lm_head", VocabParallel, mesh.dense, {"tp": by_head})
    else:
        head.logits = partial(_keep_local_outputs, group, head.logits)  # type: ignore[method-assign]
    head.first_id = local_ids.start
    head.over_vocabulary = partial(reduce, group=group)
    wrap_forward(head, _vocabulary_parallel, group, size)


def local_slice(size: int, group: ProcessGroup) -> slice:
    """As `torch.chunk` and DTensors split."""
    piece = math.ceil(size / group.size())
    return slice(min(piece * group.rank(), size), min(piece * (group.rank() + 1), size))


def _sequence_parallel(
    group: ProcessGroup, forward: Callable, x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Any further results are this rank's heads of what the block passes on."""
    full = all_gather(x, group, dim=1)  # [B, S, D]
    output = forward(full, *args, **kwargs)
    return change_first(output, lambda y: reduce_scatter(tied(y, full), group, dim=1))


def _embed_local_ids(
    group: ProcessGroup, held: slice, forward: Callable, ids: Tensor, **kwargs: Any
) -> Tensor:
    is_local = (ids >= held.start) & (ids < held.stop)
    vectors = forward((ids - held.start).where(is_local, 0), **kwargs) * is_local[..., None]
    return reduce_scatter(vectors, group, dim=1)


def _vocabulary_parallel(
    group: ProcessGroup, size: int, forward: Callable, x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    output = forward(all_gather(x, group, dim=1), *args, **kwargs)
    if isinstance(output, Tensor):  # logits [B, S, V/tp]
        return join(output, group, -1, local_slice(size, group).start, size, same_use=True)
    return output


# A layer that has not said how it can be sharded is replicated, between these.


def _keep_local_outputs(
    group: ProcessGroup, forward: Callable, *args: Any, **kwargs: Any
) -> Tensor:
    y = forward(*args, **kwargs)
    return y[..., local_slice(y.shape[-1], group)]


def _keep_local_heads(
    held: list[int], heads: int, forward: Callable, *args: Any, **kwargs: Any
) -> Tensor:
    return _take_heads(held, heads, -1, forward(*args, **kwargs))


def _gather_inputs(
    group: ProcessGroup, size: int, forward: Callable, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    full = join(x, group, -1, local_slice(size, group).start, size, same_use=False)
    return forward(full, *args, **kwargs) * float(group.rank() == 0)  # the ranks' are summed


def _keep_local_tokens(group: ProcessGroup, forward: Callable, *args: Any, **kwargs: Any) -> Tensor:
    y = forward(*args, **kwargs)
    return y[:, local_slice(y.shape[1], group)].contiguous()
