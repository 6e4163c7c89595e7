"""Causal attention over projected heads, with an optional wall between packed documents."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from minitrain.cpu.attention import attend_in_blocks
from minitrain.cpu.matmul import ON_AMD
from minitrain.nn.declared import Dims
from minitrain.nn.mixer import TokenMixer

Mask = Tensor | BlockMask


class CausalAttention(TokenMixer):
    inputs: ClassVar[tuple[str, ...]] = ("q", "k", "v")
    head_dims: ClassVar[Dims] = {}

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None) -> Tensor:
        """All are [B, S, H, D]. With GQA, `k` and `v` have fewer heads."""
        return _attend(q, k, v, mask, self.scale)

    def decode(self, cache: dict[str, Any], *inputs: Tensor) -> Tensor:
        q, k, v = inputs
        if not cache:
            cache.update(k=k, v=v)
            return _attend(q, k, v, None, self.scale)
        cache.update(k=torch.cat([cache["k"], k], dim=1), v=torch.cat([cache["v"], v], dim=1))
        q, k, v = (x.transpose(1, 2) for x in (q, cache["k"], cache["v"]))
        out = F.scaled_dot_product_attention(q, k, v, scale=self.scale, enable_gqa=True)
        return out.transpose(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, scale: float) -> Tensor:
    if isinstance(mask, BlockMask):
        return _attend_sparsely(q, k, v, mask, scale)
    if ON_AMD and q.is_cpu and q.dtype == torch.bfloat16:
        return attend_in_blocks(q, k, v, mask, scale)
    width = v.shape[-1]
    if q.is_cpu and width < q.shape[-1]:
        # The fused CPU kernel wants one head size; without it, every score would be kept.
        v = F.pad(v, (0, q.shape[-1] - width))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # [B, H, S, D]
    out = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=_is_grouped(q, k)
    )
    return out.transpose(1, 2)[..., :width]


def _attend_sparsely(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float) -> Tensor:
    # The kernel takes no head below 16 wide, and zeros change no score.
    width = v.shape[-1]
    q, k, v = (F.pad(x, (0, max(16 - x.shape[-1], 0))).transpose(1, 2) for x in (q, k, v))
    # Only compiled does flex_attention skip the blocks that are masked out.
    flex: Any = flex_attention if torch.compiler.is_compiling() else _compiled(flex_attention)
    # Short sequences would get the kernel for decoding, which fails on some groups of heads.
    kernel = {"FORCE_USE_FLEX_ATTENTION": True}
    out = flex(
        q, k, v, block_mask=mask, scale=scale, enable_gqa=_is_grouped(q, k), kernel_options=kernel
    )
    return out.transpose(1, 2)[..., :width]


def _is_grouped(q: Tensor, k: Tensor) -> bool:
    return q.shape[1] != k.shape[1]


def document_mask(documents: Tensor, dtype: torch.dtype) -> Mask:
    """Lets a token see the earlier tokens that have its number in `documents` [B, S]."""
    if documents.is_cuda:
        return block_sparse_mask(documents)
    visible = (documents[:, None, :, None] == documents[:, None, None, :]).tril_()
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def block_sparse_mask(documents: Tensor) -> BlockMask:
    def visible(sequence: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (documents[sequence, query] == documents[sequence, key])

    sequences, tokens = documents.shape
    return _compiled(create_block_mask)(visible, sequences, None, tokens, tokens, documents.device)


@cache
def _compiled(function: Callable) -> Callable:
    """Compiled on first use, so that a run without masks never loads the compiler."""
    # Even while a NaN is traced with compiling switched off: eager, these hold every score.
    return torch.compiler.set_stance("default")(torch.compile(function, dynamic=False))
