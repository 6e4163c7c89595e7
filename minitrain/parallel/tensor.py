"""Tensor parallelism, with sequence parallelism and a vocabulary-parallel loss.

Between layers a rank holds its slice of each row's tokens. Attention and feed-forward modules
gather whole rows, compute their share of the heads or the width, then sum and cut again.
Weights are DTensors, but activations stay plain tensors, so widths need not divide evenly.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from minitrain import torch_private
from minitrain.checks.tp_plan import regions
from minitrain.cpu.matmul import linear
from minitrain.models import Decoder, Role
from minitrain.nn.lm_head import OutputHead
from minitrain.parallel.anchors import tied
from minitrain.parallel.collectives import all_gather_sequence, reduce_scatter_sequence
from minitrain.parallel.mesh import Mesh
from minitrain.parallel.wrap import shard_parameter, wrap_forward
from minitrain.shards import local, shard_extent


def apply_tensor_parallel(model: Decoder, mesh: Mesh) -> None:
    group, done = mesh.groups["tp"], {}

    def cut(module: nn.Module, name: str, attribute: str, dim: int) -> None:
        if (whole := getattr(module, attribute)) is None:
            return
        if whole not in done:  # a shared parameter stays shared
            done[whole] = shard_parameter(
                f"{name}.{attribute}", whole, mesh.dense["tp"], {"tp": dim}
            )
        setattr(module, attribute, done[whole])

    for number, block in model.model.layers.items():
        for path, module in block.named_modules():
            name, role = f"model.layers.{number}.{path}", model.spec.tp_roles.get(path)
            if role is Role.COLUMN:
                cut(module, name, "weight", dim=0)
                cut(module, name, "bias", dim=0)
                module.forward = partial(_column_linear, module)
            elif role is Role.ROW:
                cut(module, name, "weight", dim=1)
                module.forward = partial(_row_linear, module, group.rank() == 0)
        for region in regions(model.spec, block).values():
            wrap_forward(region, _on_whole_rows, group)

    if (embedding := model.model.embed_tokens) is not None:
        cut(embedding, "model.embed_tokens", "weight", dim=0)
        first_id = shard_extent(embedding.weight).offset[0]
        embedding.forward = partial(_embed, embedding, first_id, group)  # type: ignore[method-assign]
    if (head := model.lm_head) is not None:
        cut(head, "lm_head", "weight", dim=0)
        head.first_id = shard_extent(head.weight).offset[0]
        head.over_vocabulary = partial(torch_private.all_reduce, group=group)
        head.forward = partial(_project, head, group)  # type: ignore[method-assign]


def _on_whole_rows(
    group: ProcessGroup, forward: Callable, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    rows = all_gather_sequence(x, group)
    return reduce_scatter_sequence(tied(forward(rows, *args, **kwargs), rows), group)


def _column_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, local(layer.weight), local(layer.bias))


def _row_linear(layer: nn.Linear, adds_bias: bool, x: Tensor) -> Tensor:
    # The ranks' outputs are about to be summed, so only one of them may add the bias.
    bias = None if layer.bias is None else layer.bias * float(adds_bias)
    return linear(x, local(layer.weight), bias)


def _embed(embedding: nn.Embedding, first_id: int, group: ProcessGroup, ids: Tensor) -> Tensor:
    weight, ids = local(embedding.weight), ids - first_id
    is_mine = (ids >= 0) & (ids < len(weight))
    vectors = F.embedding(ids.where(is_mine, 0), weight) * is_mine[..., None]
    return reduce_scatter_sequence(vectors, group)


def _project(head: OutputHead, group: ProcessGroup, x: Tensor, labels: Tensor | None) -> Tensor:
    return head.project(all_gather_sequence(x, group), local(head.weight), labels)
