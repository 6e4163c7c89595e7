"""Make all ranks run the same collectives in backward, even if some left a module unused.

Autograd skips a module whose output does not reach the loss, and the way to an input that needs
no gradient. If that happens on one rank only, the others wait for ever in that module's
collectives, or meet the wrong ones. So such modules' inputs and outputs always need a gradient,
and are tied to the loss by edges that carry none. Below the first trained parameter, on which all
ranks agree, backward does not run at all.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minitrain.models import Decoder
from minitrain.models.decoder import Stage
from minitrain.nn import MoE, TokenMixer
from minitrain.parallel.dims import ParallelDims
from minitrain.parallel.fsdp import units_of
from minitrain.parallel.mesh import Mesh


class Anchors:
    def __init__(self, model: Decoder, mesh: Mesh, compiled: bool) -> None:
        self._chain: Tensor | None = None  # a zero, whose backward reaches each module so far
        self._recorded: Any = None
        self._device, dims = mesh.device, mesh.dims
        self._layers = model.config.num_hidden_layers
        self.first_trained = -1
        """The depth at which backward ends."""
        for module, depth in _modules_with_collectives(model, dims, compiled).items():
            # Ahead of FSDP2's hooks, which look at both.
            module.register_forward_pre_hook(partial(self._enter, depth), prepend=True)
            module.register_forward_hook(partial(self._leave, depth), prepend=True)
        # A pipeline rank reduces in its last backward pass, even if that stage is frozen.
        model.register_forward_hook(self._leave_stage, prepend=True)

    def set_trained(self, names: Iterable[str]) -> None:
        depths = (depth_of(name, self._layers) for name in names)
        self.first_trained = min(depths, default=self._layers)

    @contextmanager
    def recording(self, stage: Stage, hidden: Tensor | None) -> Iterator[Tensor | None]:
        """Around a stage's forward pass. Gives its input: if no stage before is trained, that is
        detached, and they get a gradient of zero."""
        if not torch.is_grad_enabled():
            yield hidden
            return
        self._chain = torch.zeros((), device=self._device, requires_grad=True)
        if hidden is not None and self.first_trained >= min(stage.layers, default=self._layers):
            self._chain, hidden = self._chain + 0 * hidden.sum(), hidden.detach()
        try:
            yield hidden
        finally:
            self._recorded, self._chain = self._chain, None

    def to_backpropagate(self, hidden: Tensor | None, loss: Tensor | float) -> Tensor:
        """The loss or, before the last stage, hidden states whose backward minimises it too.
        Either reaches every module that the forward pass has run."""
        loss, self._recorded = (self._recorded + loss).float(), None
        return loss if hidden is None else _SideLoss.apply(hidden, loss)

    def _enter(self, depth: int, _module: nn.Module, args: tuple) -> tuple:
        return tuple(map(_needing_gradient, args)) if depth >= self.first_trained else args

    def _leave(self, depth: int, _module: nn.Module, args: tuple, output: Any) -> Any:
        def anchored(value: Any) -> Any:
            value = _needing_gradient(value)
            if self._chain is not None:  # not while recomputing
                self._chain = _Tie.apply(self._chain, value, *args)
            return value

        return change_first(output, anchored) if depth >= self.first_trained else output

    def _leave_stage(self, module: nn.Module, _args: tuple, output: Any) -> Any:
        return (
            output if self._chain is None else self._leave(self.first_trained, module, (), output)
        )


def depth_of(name: str, layers: int) -> int:
    """-1 for a parameter of the embedding, then its layer's number, then `layers`."""
    if name.startswith("model.layers."):
        return min(int(name.split(".")[2]), layers)
    return -1 if name.startswith("model.embed_tokens") else layers


def _modules_with_collectives(model: Decoder, dims: ParallelDims, compiled: bool) -> dict[Any, int]:
    found = {model.model.embed_tokens: -1, model.lm_head: model.config.num_hidden_layers}
    for number, block in model.blocks():
        modules: list[Any] = [*units_of(block)]
        if not compiled:  # else the block is one node to autograd
            if dims.tp > 1:
                modules += model.spec.tp_regions(block).values()
            if dims.ep * dims.etp > 1:
                modules += [module for module in block.modules() if isinstance(module, MoE)]
            if dims.cp > 1:
                modules += [module for module in block.modules() if isinstance(module, TokenMixer)]
        found |= dict.fromkeys(modules, number)
    return {module: depth for module, depth in found.items() if module is not None}


def change_first(output: Any, change: Callable[[Any], Any]) -> Any:
    """A module's result is a tensor, or a tuple that begins with its result."""
    if not isinstance(output, tuple):
        return change(output)
    items = change_first(output[0], change), *output[1:]
    return items if type(output) is tuple else type(output)(*items)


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


class _SideLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, side_loss: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)
