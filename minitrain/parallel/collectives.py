"""Collectives that autograd can see through. The backward of each is its mirror image."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from minitrain import torch_private


def all_gather_sequence(x: Tensor, group: ProcessGroup) -> Tensor:
    """Join the ranks' slices of [rows, tokens, dim]."""
    return _AllGatherSequence.apply(x, group)


def reduce_scatter_sequence(x: Tensor, group: ProcessGroup) -> Tensor:
    """Sum [rows, tokens, dim] over the ranks, and keep this rank's slice of the tokens."""
    return _ReduceScatterSequence.apply(x, group)


def exchange(
    x: Tensor, group: ProcessGroup, send: list[int] | None = None, receive: list[int] | None = None
) -> Tensor:
    """All-to-all along the first dimension, in equal parts unless their sizes are given."""
    return _Exchange.apply(x, group, send, receive)


def _gather(x: Tensor, group: ProcessGroup) -> Tensor:
    return torch_private.all_gather(x.contiguous()[None], group).transpose(0, 1).flatten(1, 2)


def _sum_and_cut(x: Tensor, group: ProcessGroup) -> Tensor:
    by_rank = x.unflatten(1, (group.size(), -1)).transpose(0, 1)
    return torch_private.reduce_scatter(by_rank.flatten(0, 1).contiguous(), group)


class _AllGatherSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _gather(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_and_cut(grad, ctx.group), None


class _ReduceScatterSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _sum_and_cut(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _gather(grad, ctx.group), None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, send: Any, receive: Any) -> Tensor:
        ctx.group, ctx.send, ctx.receive = group, send, receive
        return torch_private.all_to_all(x.contiguous(), receive, send, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        back = torch_private.all_to_all(grad.contiguous(), ctx.send, ctx.receive, ctx.group)
        return back, None, None, None
