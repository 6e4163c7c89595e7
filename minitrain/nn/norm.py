"""RMSNorm with its weight stored minus one, as in Gemma and Qwen3.5."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ZeroCenteredRMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.zeros(dim))

    def forward(self, x: Tensor) -> Tensor:
        # In float32, since 1 + weight would round a small weight away in bfloat16.
        return F.rms_norm(x.float(), x.shape[-1:], 1 + self.weight.float(), self.eps).type_as(x)
