"""Which parameters are trained in a step, and which of them its backward passes have reached."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from minitrain.errors import ReductionError, listed
from minitrain.parallel import ShardedModel
from minitrain.parallel.fsdp import REDUCES_UNUSED, units_of
from minitrain.runtime.world import Channel
from minitrain.torch_private import (
    Gathered,
    before_fsdp_reduces,
    refresh_fsdp_dtypes,
    stored_tensor,
)


class Usage:
    def __init__(self, sharded: ShardedModel, fsdp_reduces: bool) -> None:
        self.names = list(sharded.info.parameters)
        self.parameters = dict(sharded.model.named_parameters())
        self.used: set[str] = set()
        self.listeners: list[Callable[[str, bool], None]] = []
        """Each hears of every gradient: its name, and whether it came through the model."""
        self._trained = {name for name, p in self.parameters.items() if p.requires_grad}
        self._units: list[Any] = [*units_of(sharded.model)]
        self._watched: set[Tensor] = set()

        names = {parameter: name for name, parameter in self.parameters.items()}
        for parameter, name in names.items():
            if not parameter.is_floating_point():  # packed bytes
                continue
            trainable = parameter.requires_grad  # a frozen one is hooked too: it may be unfrozen
            parameter.requires_grad_().register_hook(partial(self._on_gradient, name, False))
            parameter.requires_grad_(trainable)
        for unit in reversed(self._units):  # inner units first, which take their names out
            own = [
                (names.pop(p), unit.get_submodule(path.rpartition(".")[0]), path.split(".")[-1])
                for path, p in unit.named_parameters()
                if p in names
            ]
            unit.register_forward_pre_hook(partial(self._watch_gathered, own))
            # FSDP2's own zeros have another dtype than the gradients that it has accumulated.
            if fsdp_reduces and (sharded.keeps_gathered or not REDUCES_UNUSED):
                before_fsdp_reduces(unit, _zero_unused)

    def freezing(self) -> list[bool]:
        """For each of the model's parameters, whether this rank has it frozen, and trained."""
        own = {name: p.requires_grad for name, p in self.parameters.items()}
        return [own.get(name) is state for name in self.names for state in (False, True)]

    def agree_on_trained(self, votes: Tensor, channel: Channel, step: int) -> list[str]:
        """From `freezing`, summed over the ranks. Backward's buffers have room for just the
        trained parameters, so ranks must agree beforehand."""
        own = {name: p.requires_grad for name, p in self.parameters.items()}
        frozen, trained = votes.view(-1, 2).T.tolist()
        for name in (name for name, *both in zip(self.names, frozen, trained) if all(both)):
            states = channel.gather(own.get(name))
            ranks = [rank for rank in range(dist.get_world_size()) if states[rank] is False]
            raise ReductionError(
                f"The parameter {name} is frozen on rank {listed(ranks)} in step {step}, and "
                "trained on the others. Set requires_grad alike on all ranks.",
                name,
            )
        before, self._trained = self._trained, {name for name in own if own[name]}
        if self._trained - before:
            for unit in self._units:
                refresh_fsdp_dtypes(unit)
        return [name for name, count in zip(self.names, trained) if count]

    def used_or_frozen(self) -> list[bool]:
        """For each of the model's parameters, on this rank."""
        idle = {name for name, p in self.parameters.items() if not p.requires_grad}
        return [name in self.used or name in idle for name in self.names]

    def unused(self, votes: Tensor, norms: dict[str, float]) -> list[str]:
        """From `used_or_frozen`, summed over the ranks."""
        return [name for name, n in zip(self.names, votes.tolist()) if not (n or norms[name])]

    def _on_gradient(self, name: str, through_model: bool, _tensor: Tensor) -> None:
        for listener in self.listeners:
            listener(name, through_model)
        self.used.add(name)

    def _watch_gathered(self, own: list[tuple[str, nn.Module, str]], *_: Any) -> None:
        """FSDP2 makes a gathered parameter on first use, so it cannot be hooked sooner."""
        for name, module, key in own:
            full = stored_tensor(module, key)
            if full is not None and full.requires_grad and full not in self._watched:
                self._watched.add(full)
                full.register_post_accumulate_grad_hook(partial(self._on_gradient, name, True))


def _zero_unused(parameters: list[Gathered]) -> None:
    for _, full in parameters:
        if full.requires_grad and full.grad is None:
            full.grad = torch.zeros_like(full, dtype=full.grad_dtype)
