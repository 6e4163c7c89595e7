"""What a block knows of its microbatch, beside the hidden states."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from minitrain.nn.masks import Mask


@dataclass(frozen=True)
class SequenceShard:
    """Which tokens of each sequence this rank holds. Between layers, TP splits CP's part again."""

    cp_rank: int = 0
    cp: int = 1
    tp_rank: int = 0
    tp: int = 1
    sum_over_tp: Callable[[Tensor], Tensor] = field(default=lambda x: x, compare=False, repr=False)

    def by_cp(self, x: Tensor) -> Tensor:
        """[B, S, ...] to [B, S/cp, ...]."""
        return x.chunk(self.cp, dim=1)[self.cp_rank]

    def by_tp(self, x: Tensor) -> Tensor:
        """[B, S/cp, ...] to [B, S/cp/tp, ...]."""
        return x.chunk(self.tp, dim=1)[self.tp_rank]

    def by_head(self, x: Tensor, dim: int = 2) -> Tensor:
        """This TP rank's heads. With too few to go round, several ranks have the same one."""
        replicas = self.tp // math.gcd(self.tp, x.shape[dim])
        return x.repeat_interleave(replicas, dim).chunk(self.tp, dim)[self.tp_rank]

    def mean_over_heads(self, x: Tensor) -> Tensor:
        """[B, S, H/tp, ...] to [B, S, 1, ...], over the heads of all TP ranks."""
        return self.sum_over_tp(x.mean(2, keepdim=True)) / self.tp


@dataclass(frozen=True)
class Context:
    cos: Tensor
    """[B or 1, S/cp, 1, D/2], as is `sin`."""
    sin: Tensor
    mask: Mask | None
    """For `CausalAttention`. None: each sequence is one document."""
    is_token: Tensor
    """[B, S/cp/tp]. False on padding. Where a prompt is shared, it counts each token's copies."""
    positions: Tensor | None = None
    """[B or 1, S/cp]."""
    documents: Tensor | None = None
    """[B, S], for a `TokenMixer`: a number that rises at each document's start."""
    batch: Mapping[str, Any] = field(default_factory=dict)
    """The microbatch with all its keys, as full sequences."""
    shard: SequenceShard = SequenceShard()

    def per_token(self, key: str, x: Tensor) -> Tensor:
        """`batch[key]`, of shape [B, S, ...], for just the tokens that `x` holds."""
        part = self.shard.by_cp(self.batch[key])
        return part if part.shape[1] == x.shape[1] else self.shard.by_tp(part)
