"""Make every rank's backward pass take the same road, whatever its forward pass left unused.

Autograd skips a module whose output does not reach the loss, and the way to an input that needs
no gradient. If that happens on one rank only, the others wait for ever in that module's
collectives, or meet the wrong ones. So such modules' inputs and outputs always need a gradient,
and are tied to the loss by edges that carry none.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class Anchors:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._chain: Tensor | None = None
        for module in dict.fromkeys(modules):  # ahead of FSDP2's hooks, which look at both
            module.register_forward_pre_hook(self._enter, prepend=True)
            module.register_forward_hook(self._leave, prepend=True)

    def start(self, device: torch.device) -> None:
        self._chain = torch.zeros((), device=device, requires_grad=True)

    def finish(self) -> Tensor:
        """A zero whose backward reaches every module that has run since `start`."""
        chain, self._chain = self._chain, None
        assert chain is not None
        return chain

    def _enter(self, _module: nn.Module, args: tuple) -> tuple:
        return tuple(map(_needing_gradient, args))

    def _leave(self, _module: nn.Module, args: tuple, output: Any) -> Any:
        value = _needing_gradient(output[0] if type(output) is tuple else output)
        if self._chain is not None:  # not while recomputing
            self._chain = _Tie.apply(self._chain, value, *args)
        return (value, *output[1:]) if type(output) is tuple else value


def _needing_gradient(x: Any) -> Any:
    lacks_one = isinstance(x, Tensor) and not x.requires_grad and x.is_floating_point()
    return x.detach().requires_grad_() if lacks_one and torch.is_grad_enabled() else x


def tied(output: Tensor, source: Tensor) -> Tensor:
    """`output`, whose backward reaches `source` even if it was not computed from that."""
    return output if torch.compiler.is_compiling() else _Tie.apply(output, source)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, *others: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return grad, *(None for _ in ctx.needs_input_grad[1:])


def with_side_loss(value: Tensor, side_loss: Tensor) -> Tensor:
    """`value`, whose backward pass also minimises `side_loss`. It works on any pipeline stage."""
    return _SideLoss.apply(value, side_loss)


class _SideLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, side_loss: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)
