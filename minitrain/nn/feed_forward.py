"""The gated feed-forward layer: SwiGLU, or GeGLU with another activation."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.nn.linear import Linear


class FeedForward(nn.Module):
    def __init__(
        self,
        dim: int,
        width: int,
        bias: bool = False,
        activation: Callable[[Tensor], Tensor] = F.silu,
    ) -> None:
        """`activation` must work on each element alone, since TP cuts the width."""
        super().__init__()
        self.activation_fn = activation
        self.gate_proj = Linear(dim, width, bias=bias)
        self.up_proj = Linear(dim, width, bias=bias)
        self.down_proj = Linear(width, dim, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))

    def activation(self, x: Tensor) -> Tensor:
        return self.activation_fn(x)


class GatedSharedExpert(FeedForward):
    """A shared expert whose output each token scales by a learned number between 0 and 1."""

    def __init__(self, dim: int, width: int) -> None:
        super().__init__(dim, width)
        self.output_gate = Linear(dim, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.output_gate(x).sigmoid()
