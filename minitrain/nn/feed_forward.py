"""The gated feed-forward layer (SwiGLU)."""

import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.nn.linear import Linear


class FeedForward(nn.Module):
    def __init__(self, dim: int, width: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = Linear(dim, width, bias=bias)
        self.up_proj = Linear(dim, width, bias=bias)
        self.down_proj = Linear(width, dim, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
