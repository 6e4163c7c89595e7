"""The divergence of the student's distribution from the teacher's, as TRL defines it."""

import math
from typing import Any

import torch
from torch import Tensor

IMPOSSIBLE = -1e4
"""In place of a log-probability of -inf, so that such an id adds 0 and not 0 * inf."""


def divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """From log-probabilities [..., V]. It is a sum over ids, so each TP rank adds its own."""
    student, teacher = student.clamp(min=IMPOSSIBLE), teacher.clamp(min=IMPOSSIBLE)
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(student + math.log(1 - beta), teacher + math.log(beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p.exp() * (p - q)).sum(-1)


class InTiles(torch.autograd.Function):
    """`divergence` for a chunk [N, V], as [N, 1]. Autograd would keep several tensors of that size.
    This takes a few rows at a time, and writes their gradient over `teacher`."""

    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, beta: float) -> Tensor:
        # A CPU's tile stays in its cache. A GPU's is large enough to hide the kernels' launches.
        rows, values = max(2 ** (19 if student.is_cpu else 26) // max(student.shape[1], 1), 1), []
        for own, other in zip(student.split(rows), teacher.split(rows)):
            with torch.set_grad_enabled(ctx.needs_input_grad[0]):
                values.append(divergence(own := own.detach().requires_grad_(), other, beta))
                if values[-1].requires_grad:
                    other.data.copy_(torch.autograd.grad(values[-1].sum(), own)[0])
        ctx.slopes = teacher
        return torch.cat(values)[:, None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        slopes, ctx.slopes = ctx.slopes, None
        return slopes.mul_(grad), None, None
