"""Small variants of the layers in `minitrain.nn`, which the reference models do not need."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.nn import CausalAttention, Embedding, FeedForward, Linear
from minitrain.nn.layers import Dims

GELU = "gelu_pytorch_tanh"
"""What a config.json calls `gelu`."""


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


class ZeroCenteredRMSNorm(nn.Module):
    """RMSNorm with its weight stored minus one, as in Gemma and Qwen3.5."""

    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.zeros(dim))

    def forward(self, x: Tensor) -> Tensor:
        # In float32, since 1 + weight would round a small weight away in bfloat16.
        return F.rms_norm(x.float(), x.shape[-1:], 1 + self.weight.float(), self.eps).type_as(x)


class ScaledEmbedding(Embedding):
    """Times the square root of the width, or of `scaled_as`, as in Gemma."""

    vocab_dims: ClassVar[Dims] = {"weight": 0}

    def __init__(self, ids: int, dim: int, scaled_as: int | None = None) -> None:
        super().__init__(ids, dim)
        self.scale = (scaled_as or dim) ** 0.5

    def forward(self, input: Tensor) -> Tensor:
        vectors = super().forward(input)
        # transformers rounds the factor to the weight's dtype too.
        return vectors * vectors.new_full((), self.scale)


class GatedSharedExpert(FeedForward):
    """A shared expert whose output each token scales by a learned number between 0 and 1."""

    def __init__(self, dim: int, width: int) -> None:
        super().__init__(dim, width)
        self.output_gate = Linear(dim, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.output_gate(x).sigmoid()


class SinkAttention(CausalAttention):
    """Each head has a learned logit that joins its softmax but has no value, as in gpt-oss."""

    head_dims: ClassVar[Dims] = {"sinks": 0}

    def __init__(self, scale: float, heads: int, window: int | None = None) -> None:
        super().__init__(scale, window)
        self.sinks = nn.Parameter(torch.zeros(heads))

    def _sink_logits(self) -> Tensor:
        return self.sinks
