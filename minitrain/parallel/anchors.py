"""Make every rank's backward pass take the same road, whatever its forward pass left unused.

Autograd skips a module whose output does not reach the loss. If that happens on one rank only,
the others wait for ever in that module's collectives. So the outputs of such modules are tied to
the loss by edges that carry no gradient.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class Anchors:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._chain: Tensor | None = None
        for module in dict.fromkeys(modules):
            module.register_forward_hook(self._link)

    def start(self, device: torch.device) -> None:
        self._chain = torch.zeros((), device=device, requires_grad=True)  # even if all is frozen

    def finish(self) -> Tensor:
        """A zero whose backward reaches every module that has run since `start`."""
        chain, self._chain = self._chain, None
        assert chain is not None
        return chain

    def _link(self, _module: nn.Module, _args: Any, output: Any) -> None:
        if self._chain is not None:  # not while recomputing
            self._chain = _Link.apply(self._chain, output[0] if type(output) is tuple else output)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Tensor, _output: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.zeros_like(chain)

    @staticmethod
    def backward(ctx: Any, _grad: Tensor) -> tuple[None, None]:
        return None, None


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
