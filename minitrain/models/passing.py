"""Tensors that a block passes to later blocks, such as shared keys and values or U-Net skips.

They are arguments and results of `forward`, so activation checkpointing, the compiler and FSDP2
see them. A block that declares `takes = ("a",)` and `passes = {"b": Passed(size)}` is called as

    x, routing, b = block(x, context, a)

Between blocks they are flat. Their gradients are then laid out alike whether or not a pipeline
has sent them, and so are summed in the same order.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.errors import ConfigError, did_you_mean
from minitrain.nn import Context, Routing

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Passed:
    """[B, S, size], which TP shards as it does the hidden states. With `heads`, it is
    [B, S, heads, size], made and used between COLUMN and ROW layers, and TP shards the heads."""

    size: int
    heads: int | None = None

    def shape(self, hidden: Sequence[int], tp: int) -> Shape:
        """On a rank whose hidden states have that shape."""
        sequences, tokens, _ = hidden
        if self.heads is None:
            return sequences, tokens, self.size
        return sequences, tokens * tp, math.lcm(self.heads, tp) // tp, self.size


class Passing:
    """What the full model's blocks declare. A block takes the latest tensor of each name."""

    def __init__(self, blocks: Iterable[tuple[int, nn.Module]]) -> None:
        self.passes: dict[int, Mapping[str, Passed]] = {}
        self.takes: dict[int, list[tuple[str, int]]] = {}
        """Each name with the layer that passes it."""
        latest: dict[str, int] = {}
        for number, block in blocks:
            names, self.passes[number] = getattr(block, "takes", ()), getattr(block, "passes", {})
            if isinstance(names, str) or not isinstance(self.passes[number], Mapping):
                raise ConfigError(
                    f"In model.layers.{number}, `takes` must be a tuple of names, and `passes` a "
                    "dict from names to minitrain.models.Passed."
                )
            if unknown := [name for name in names if name not in latest]:
                raise ConfigError(
                    f'model.layers.{number} takes "{unknown[0]}", which no earlier block passes. '
                    + did_you_mean(unknown[0], latest)
                )
            self.takes[number] = [(name, latest[name]) for name in names]
            latest |= dict.fromkeys(self.passes[number], number)
        self._entering: dict[int, dict[str, Passed]] = {len(self.takes): {}}
        for number in reversed(self.takes):
            later = self._entering[number + 1].items()
            self._entering[number] = {k: x for k, x in later if k not in self.passes[number]}
            self._entering[number] |= {k: self.passes[n][k] for k, n in self.takes[number]}

    def entering(self, number: int) -> dict[str, Passed]:
        """What earlier blocks have passed for that layer or a later one."""
        return self._entering[number]

    def taken(self, number: int) -> list[Passed]:
        return [self.passes[giver][name] for name, giver in self.takes[number]]

    def with_givers(self, layers: Iterable[int]) -> list[int]:
        """Those layers, and the ones that they cannot run without."""
        needed = set(layers)
        for number in reversed(self.takes):
            needed |= {giver for _, giver in self.takes[number] if number in needed}
        return sorted(needed)

    def run(
        self,
        number: int,
        block: nn.Module,
        x: Tensor,
        context: Context,
        passed: Mapping[str, Tensor],
    ) -> tuple[Tensor, Routing | None, dict[str, Tensor]]:
        """The block's results, and what is left in `passed` for the later ones."""
        tp, kinds, passes = context.shard.tp, self._entering[number], self.passes[number]
        taken = (passed[k].view(kinds[k].shape(x.shape, tp)) for k, _ in self.takes[number])
        output, routing, *given = block(x, context, *taken)
        found = [_described(tensor) for tensor in given]
        declared = [f"{x.dtype} {list(kind.shape(x.shape, tp))}" for kind in passes.values()]
        if found != declared:
            raise ConfigError(
                f"After its hidden states and its routing, model.layers.{number} returns {found}, "
                f"but on this rank its `passes` stands for {dict(zip(passes, declared))}."
            )
        passed = {**passed, **{name: tensor.flatten() for name, tensor in zip(passes, given)}}
        return output, routing, {k: passed[k] for k in self._entering[number + 1] if k in passed}

    def message_shape(self, number: int, hidden: Shape, tp: int) -> Shape:
        """Of the one tensor that a pipeline stage starting at that layer receives."""
        sizes = self._sizes(number, hidden, tp)
        return (sum(map(_aligned, sizes)),) if self._entering[number] else hidden

    def unpack(
        self, message: Tensor, number: int, hidden: Shape, tp: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if not self._entering[number]:
            return message, {}
        sizes = self._sizes(number, hidden, tp)
        x, *others = (part[:n] for part, n in zip(message.split([*map(_aligned, sizes)]), sizes))
        return x.view(hidden), dict(zip(self._entering[number], others))

    def _sizes(self, number: int, hidden: Shape, tp: int) -> list[int]:
        shapes = (kind.shape(hidden, tp) for kind in self._entering[number].values())
        return [math.prod(shape) for shape in (hidden, *shapes)]


def pack(hidden: Tensor, passed: Mapping[str, Tensor]) -> Tensor:
    """What a pipeline stage sends to the next."""
    if not passed:
        return hidden
    parts = hidden.flatten(), *passed.values()
    return torch.cat([F.pad(x, (0, _aligned(len(x)) - len(x))) for x in parts])


def _aligned(size: int) -> int:
    return size + -size % 128  # a kernel, and so its rounding, may depend on a tensor's address


def _described(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
