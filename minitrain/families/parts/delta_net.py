"""Gated DeltaNet (arXiv 2412.06464), the linear attention of Qwen3.5.

`in_proj_qkv` and the convolution are laid out by key head: its query, its key, and the values of
all its value heads. So TP and CP get full heads from a plain split, and a rank needs no other's.
"""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.families.parts.delta_rule import causal_conv, gated_delta_rule
from minitrain.nn.context import Context
from minitrain.nn.layers import Dims, Linear
from minitrain.nn.mixer import TokenMixer


class DeltaRecurrence(TokenMixer):
    """The convolution and the delta rule as one mixer, so that CP trades tokens only once."""

    inputs: ClassVar[tuple[str, ...]] = ("qkv", "a", "b")
    head_dims: ClassVar[Dims] = {"conv1d": 0, "dt_bias": 0, "A_log": 0}

    def __init__(
        self, key_heads: int, value_heads: int, key_size: int, value_size: int, kernel_size: int
    ) -> None:
        super().__init__()
        self.sizes = [key_size, key_size, value_heads // key_heads * value_size]
        self.value_heads, self.key_size, self.value_size = value_heads, key_size, value_size
        # The starting values of Mamba-2: a token decays the state by about exp(-A dt), with A
        # in [1, 16] and dt in [0.001, 0.1], so that heads remember from 1 to 1,000 tokens.
        taps = 2 * torch.rand(key_heads, sum(self.sizes), kernel_size) - 1
        self.conv1d = nn.Parameter(taps / math.sqrt(kernel_size))
        dt = 1e-3 * 100 ** torch.rand(value_heads)
        self.dt_bias = nn.Parameter(dt.expm1().log())  # the inverse of softplus
        self.A_log = nn.Parameter((1 + 15 * torch.rand(value_heads)).log())

    def forward(self, qkv: Tensor, a: Tensor, b: Tensor, documents: Tensor | None = None) -> Tensor:
        """`qkv` [B, S, Hk, 2 Dk + H/Hk Dv], and `a` and `b` [B, S, H], give [B, S, H, Dv]."""
        return self._mix({}, qkv, a, b, documents)

    def decode(self, cache: dict[str, Any], *inputs: Tensor) -> Tensor:
        qkv, a, b = inputs
        return self._mix(cache, qkv, a, b, None)

    def fork(self, cache: dict[str, Any], sequences: int) -> None:
        cache.update({key: x.repeat_interleave(sequences, dim=0) for key, x in cache.items()})

    def _mix(
        self, states: dict[str, Any], qkv: Tensor, a: Tensor, b: Tensor, documents: Tensor | None
    ) -> Tensor:
        qkv, states["conv"] = causal_conv(qkv, self.conv1d, documents, states.get("conv"))
        q, k, v = F.silu(qkv).split(self.sizes, dim=-1)
        v = v.unflatten(-1, (-1, self.value_size)).flatten(2, 3)
        log_decay = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        out, states["rule"] = gated_delta_rule(
            q, k, v, log_decay, b.sigmoid(), documents, states.get("rule")
        )
        return out


class GatedDeltaNet(nn.Module):
    def __init__(
        self,
        dim: int,
        key_heads: int,
        value_heads: int,
        key_size: int,
        value_size: int,
        kernel_size: int,
        eps: float,
    ) -> None:
        super().__init__()
        values = value_heads * value_size
        self.in_proj_qkv = Linear(dim, 2 * key_heads * key_size + values, bias=False)
        self.in_proj_a = Linear(dim, value_heads, bias=False)  # how much to forget
        self.in_proj_b = Linear(dim, value_heads, bias=False)  # how much to write
        self.recurrence = DeltaRecurrence(key_heads, value_heads, key_size, value_size, kernel_size)
        self.norm = nn.RMSNorm(value_size, eps)
        self.in_proj_z = Linear(dim, values, bias=False)  # the output gate
        self.out_proj = Linear(values, dim, bias=False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        qkv = self.in_proj_qkv(x).unflatten(-1, (-1, sum(self.recurrence.sizes)))
        out = self.recurrence(qkv, self.in_proj_a(x), self.in_proj_b(x), context.documents)
        return self.out_proj(self.norm(out).flatten(-2) * F.silu(self.in_proj_z(x)))
