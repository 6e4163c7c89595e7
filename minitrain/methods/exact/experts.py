"""`training.exact`: run each expert by itself, on each sender's tokens apart.

Every kernel then sees the shapes that it would on one process, and the weights' gradients stay
apart by sender, to be added in their order.
"""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minitrain.errors import ConfigError
from minitrain.guards.sharding import check_experts_apart
from minitrain.models import Decoder
from minitrain.models.converter import Converter
from minitrain.nn import Experts, MoE
from minitrain.parallel.activation_checkpoint import is_per_op_checkpointing
from minitrain.parallel.anchors import tied
from minitrain.parallel.apply import BlockOptions
from minitrain.parallel.expert import ExpertParallel, dispatch
from minitrain.parallel.mesh import Mesh
from minitrain.parallel.wrap import View, set_views, wrap_forward
from minitrain.shards import local
from minitrain.torch_private import stored_tensor

logger = logging.getLogger(__name__)
LATER_SENDERS = "gradients_of_later_senders"
"""The attribute that has them on a gathered parameter. The first sender's are its `.grad`."""


class ExpertsApart(Converter):
    def check(self, model: Decoder, mesh: Mesh) -> None:
        if mesh.dims.ep == 1 and (model.is_custom or mesh.dims.etp > 1):
            check_experts_apart(model, "training.exact")
        check_experts_stack(model, mesh.dims.ep)

    def shard(self, model: Decoder, mesh: Mesh, options: BlockOptions) -> None:
        run_experts_apart(model, mesh)
        options.compiled.discard("optimizer")  # its kernels would be chosen for the shards' shapes
        if "model" not in options.compiled:
            return
        for moe in model.modules():
            if isinstance(moe, MoE):  # the same graphs, with or without EP
                moe.dispatch, moe.compiles_experts = torch.compiler.disable(moe.dispatch), False
        if is_per_op_checkpointing(options.recomputation):
            logger.info(
                "Under training.exact, compiled blocks are recomputed in full: checkpointing by op "
                "would change what the compiler fuses, and so the rounding."
            )
            options.recomputation = dataclasses.replace(options.recomputation, mode="full")


def check_experts_stack(model: Decoder, ep: int) -> None:
    for path, moe in model.named_modules():
        if isinstance(moe, MoE) and ep > 1:
            for name, parameter in moe.experts.named_parameters():
                if "." in name or parameter.shape[:1] != (moe.gate.n_experts,):
                    raise ConfigError(
                        f"All experts share {path}.experts.{name}, so under EP training.exact "
                        "cannot order its gradient. Give each expert its own, or use no EP."
                    )


def run_experts_apart(model: Decoder, mesh: Mesh) -> None:
    group = mesh.groups["dispatch"]
    for moe in model.modules():
        if isinstance(moe, MoE) and isinstance(experts := moe.experts, Experts):
            tensors = *experts.named_parameters(recurse=False), *experts.named_buffers("", False)
            stacked = [name for name, x in tensors if x.shape[:1] == (moe.gate.n_experts,)]
            views = getattr(experts, "_views", {})
            set_views(experts, ExpertParallel, {name: views.get(name, local) for name in stacked})
            wrap_forward(experts, _each_apart, experts, stacked, group.size())
            if group.size() > 1:
                moe.dispatch = partial(dispatch, group, mesh.dims.etp, _as_they_arrive)
                experts.experts_per_call = 1  # type: ignore[assignment]


def _as_they_arrive(experts: Experts, tokens: Tensor, incoming: Tensor) -> Tensor:
    return tied(experts(tokens, incoming.flatten()), tokens)


def _each_apart(
    experts: Any,
    stacked: list[str],
    senders: int,
    forward: Callable,
    tokens: Tensor,
    counts: Tensor,
) -> Tensor:
    """`tokens` are sorted by sender and then by expert, and `counts` is [senders * experts]."""
    views, parts = experts._views, {}
    for name in stacked:
        if isinstance(weight := stored_tensor(experts, name), nn.Parameter):
            slices = _Slices.apply(local(weight), senders, vars(weight))
            parts[name] = [partial(_viewed, views[name], x) for x in slices]
        else:
            slices = getattr(experts, name).split(1) * senders
            parts[name] = [partial(_viewed, local, x) for x in slices]
    replies = []
    try:
        for run, (part, count) in enumerate(zip(tokens.split(counts.tolist()), counts.split(1))):
            experts._views = views | {name: parts[name][run] for name in stacked}
            # With no tokens at all, one empty run keeps this backward pass like the other ranks'.
            if len(part) or not (run or len(tokens)):
                replies.append(forward(part, count))
    finally:
        experts._views = views
    return torch.cat(replies)


def _viewed(view: View, part: Tensor, _stack: Tensor) -> Tensor:
    return view(part)


class _Slices(torch.autograd.Function):
    """[E, ...] as senders * E tensors of [1, ...]. `notes` has the parameter's attributes."""

    @staticmethod
    def forward(ctx: Any, stack: Tensor, senders: int, notes: dict) -> tuple[Tensor, ...]:
        ctx.senders, ctx.notes = senders, notes
        return tuple(part for _ in range(senders) for part in stack.split(1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        first, *later = torch.cat(grads).chunk(ctx.senders)
        if earlier := ctx.notes.get(LATER_SENDERS):  # a block may call its experts again
            later = list(map(torch.add, earlier, later))
        ctx.notes[LATER_SENDERS] = later
        return first, None, None
