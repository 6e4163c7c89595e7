"""Causal attention over projected heads, with an optional wall between packed documents."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

Mask = Tensor | BlockMask

# cuDNN comes first: it is the one fast kernel that takes MLA's unequal head sizes.
_CUDA_BACKENDS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class CausalAttention(nn.Module):
    """The one place where tokens meet, and so the seam for context parallelism and caching."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None) -> Tensor:
        """All are [rows, tokens, heads, dim]; `k` and `v` may have fewer heads."""
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        width = v.shape[-1]
        options: dict = {"scale": self.scale, "enable_gqa": q.shape[1] != k.shape[1]}
        if isinstance(mask, BlockMask):
            # Only compiled does flex_attention skip the blocks that are masked out.
            tracing = torch.compiler.is_compiling()
            flex: Any = flex_attention if tracing else _compiled(flex_attention)
            out = flex(q, k, v, block_mask=mask, **options)
        elif q.is_cuda:
            with sdpa_kernel(_CUDA_BACKENDS, set_priority=True):
                out = F.scaled_dot_product_attention(
                    q, k, v, mask, is_causal=mask is None, **options
                )
        else:
            # The fused CPU kernel wants one head size; without it, every score would be kept.
            v = F.pad(v, (0, q.shape[-1] - width)) if width < q.shape[-1] else v
            out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, **options)
        return out.transpose(1, 2)[..., :width]


def document_mask(documents: Tensor, dtype: torch.dtype) -> Mask:
    """Lets a token see the earlier tokens that have its number in `documents` [rows, tokens]."""
    if documents.is_cuda:
        return block_sparse_mask(documents)
    visible = (documents[:, None, :, None] == documents[:, None, None, :]).tril_()
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def block_sparse_mask(documents: Tensor) -> BlockMask:
    def visible(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (documents[row, query] == documents[row, key])

    rows, tokens = documents.shape
    return _compiled(create_block_mask)(visible, rows, None, tokens, tokens, documents.device)


@cache
def _compiled(function: Callable) -> Callable:
    """Compiled on first use, so that a run without masks never loads the compiler."""
    return torch.compile(function, dynamic=False)
