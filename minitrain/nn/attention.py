"""Causal attention over projected heads, with GQA, document masks, a sliding window and sinks.

The plain case is SDPA. For the others a GPU uses flex_attention, which skips masked blocks, and
any other device gives SDPA an S x S mask.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from minitrain.nn import gpu
from minitrain.nn.layers import Dims
from minitrain.nn.masks import (
    DocumentMask,
    Mask,
    SharedPromptMask,
    compiled,
    visible_to,
    within_window,
)
from minitrain.nn.mixer import TokenMixer


class CausalAttention(TokenMixer):
    inputs: ClassVar[tuple[str, ...]] = ("q", "k", "v")
    head_dims: ClassVar[Dims] = {}
    shares_prompts: ClassVar[bool] = True

    def __init__(self, scale: float, window: int | None = None) -> None:
        """With a sliding `window`, a token sees that many keys, its own included."""
        super().__init__()
        self.scale, self._window = scale, window
        self.attention_fn: Callable[..., Tensor] = attend  # a converter may set a faster kernel

    def extra_repr(self) -> str:
        return "" if self._window is None else f"window={self._window}"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None) -> Tensor:
        """All are [B, S, H, D]. With GQA, `k` and `v` have fewer heads."""
        return self._attend(q, k, v, mask)

    def needs_flex(self, tokens: int) -> bool:
        """Whether a GPU runs it with flex_attention even where no documents are packed."""
        return (self._window or tokens) < tokens or self._sink_logits() is not None

    def decode(self, cache: dict[str, Any], *inputs: Tensor) -> Tensor:
        q, k, v = inputs
        seen = slice(-self._window if self._window else None, None)
        if not cache:
            cache.update(k=k[:, seen], v=v[:, seen])
            tokens = q.shape[1]
            if gpu.holds(q) and self.needs_flex(tokens):  # which is compiled for each length
                padding = 0, 0, 0, 0, 0, (1 << (tokens - 1).bit_length()) - tokens
                q, k, v = (F.pad(x, padding) for x in inputs)
            return self._attend(q, k, v, None)[:, :tokens]
        k, v = (torch.cat([cache[key], x], dim=1)[:, seen] for key, x in (("k", k), ("v", v)))
        cache.update(k=k, v=v)
        if "prompt" not in cache:
            return _attend_to_all(q, k, v, self.scale, self._sink_logits())
        prompt, length = cache["prompt"], cache["prompt"][0].shape[1]
        if self._window:
            prompt = [x[:, max(length + k.shape[1] - self._window, 0) :] for x in prompt]
        return _attend_after_prompt(q, k, v, prompt, self.scale, self._sink_logits())

    def fork(self, cache: dict[str, Any], sequences: int) -> None:
        """The prompt's keys and values are kept once, as [H, S, D]."""
        cache["prompt"] = [cache[key][0].transpose(0, 1).float().contiguous() for key in "kv"]
        cache.update({k: cache[k].new_empty(sequences, 0, *cache[k].shape[2:]) for k in "kv"})

    def _sink_logits(self) -> Tensor | None:
        """[H]: a logit for each head that joins its softmax, but has no value."""
        return None

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None) -> Tensor:
        window = self._window if self._window is not None and self._window < q.shape[1] else None
        return self.attention_fn(q, k, v, mask, self.scale, window, self._sink_logits())


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, scale: float,
    window: int | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    tokens, is_plain = q.shape[1], window is None and sinks is None
    if mask is None and not is_plain and gpu.holds(q):
        mask, window = within_window(None, tokens, window or tokens, q.device), None
    if isinstance(mask, BlockMask):
        if window is not None:
            mask = within_window(mask, tokens, window, q.device)
        return _attend_with_flex(q, k, v, mask, scale, sinks)
    if isinstance(mask, SharedPromptMask):
        if mask.blocks is not None:
            return _attend_with_flex(q, k, v, mask.blocks_within(window), scale, sinks)
        visible = visible_to(slice(0, tokens), mask.spans, window)[:, None]
        return _attend_to_visible(q, k, v, visible, scale, sinks)
    if isinstance(mask, DocumentMask):
        return _attend_densely(q, k, v, mask.documents, scale, window, sinks)
    if is_plain:
        return _attend_with_sdpa(q, k, v, mask, scale)
    if mask is not None:
        raise ValueError("Attention with a window or sinks takes context.mask, and no other.")
    return _attend_densely(q, k, v, None, scale, window, sinks)


def _attend_densely(
    q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None, scale: float,
    window: int | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    tokens = q.shape[1]
    visible = q.new_ones(1, 1, tokens, tokens, dtype=torch.bool).tril().triu(1 - (window or tokens))
    if documents is not None:
        visible = visible & (documents[:, None, :, None] == documents[:, None, None, :])
    return _attend_to_visible(q, k, v, visible, scale, sinks)


def _attend_to_visible(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    tokens = q.shape[1]
    mask = q.new_zeros(visible.shape).masked_fill(~visible, -torch.inf)  # [B or 1, 1, S, S]
    if sinks is not None:  # one more key and value, both zero, whose score is then the mask's
        k, v = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (k, v))
        mask = F.pad(mask, (0, 1)) + F.pad(sinks.type_as(q)[:, None, None], (tokens, 0))
    return _attend_with_sdpa(q, k, v, mask, scale)


def _attend_with_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    width = v.shape[-1]
    if gpu.holds(q):
        q, k, v = _for_fused_kernels(q, k, v, mask)
    elif q.is_cpu and width < q.shape[-1]:
        # The fused CPU kernel wants one head size; without it, every score would be kept.
        v = F.pad(v, (0, q.shape[-1] - width))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # [B, H, S, D]
    out = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=_is_grouped(q, k)
    )
    return out.transpose(1, 2)[..., :width]


def _for_fused_kernels(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Tensor]:
    """On a GPU, SDPA keeps every score, without a word, if no fused kernel takes its inputs."""
    width = q.shape[-1]
    fits_flash = width == v.shape[-1] and (width <= 192 or width == 256)
    if fits_flash and q.dtype == torch.bfloat16 and mask is None:
        return [q, k, v]
    # The memory-efficient kernel takes the rest, but no GQA, and only widths that 8 divides.
    if (group := q.shape[2] // k.shape[2]) > 1:
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (k, v))
    return [F.pad(x, (0, -x.shape[-1] % 8)) if x.shape[-1] % 8 else x for x in (q, k, v)]


def _attend_with_flex(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float, sinks: Tensor | None
) -> Tensor:
    # The kernel takes no head below 16 wide, and zeros change no score.
    width = v.shape[-1]
    q, k, v = (F.pad(x, (0, max(16 - x.shape[-1], 0))).transpose(1, 2) for x in (q, k, v))
    # Only compiled does flex_attention skip the blocks that are masked out.
    flex: Any = flex_attention
    if not torch.compiler.is_compiling():
        flex = compiled(flex_attention, q.device)
    # Short sequences would get the kernel for decoding, which fails on some groups of heads.
    kernel = {"FORCE_USE_FLEX_ATTENTION": True, **gpu.flex_tiles(q, v)}
    options = {"scale": scale, "enable_gqa": _is_grouped(q, k), "kernel_options": kernel}
    if sinks is None:
        out = flex(q, k, v, block_mask=mask, **options)
    else:
        out, aux = flex(q, k, v, block_mask=mask, return_aux=AuxRequest(lse=True), **options)
        out = _beside_sinks(out, aux.lse, sinks)
    return out.transpose(1, 2)[..., :width]


def _attend_to_all(q: Tensor, k: Tensor, v: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """For one new token, which sees every key in the cache."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # [B, H, S, D]
    out = F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)
    if sinks is not None:
        scores = q.unflatten(1, (k.shape[1], -1)).float() @ k[:, :, None].float().mT
        out = _beside_sinks(out, (scale * scores).logsumexp(-1).flatten(1, 2), sinks)
    return out.transpose(1, 2)


def _attend_after_prompt(
    q: Tensor, k: Tensor, v: Tensor, prompt: list[Tensor], scale: float, sinks: Tensor | None
) -> Tensor:
    """For one new token of each sample, which sees the prompt's keys and then its own."""
    (samples, own, heads), (prompt_k, prompt_v) = k.shape[:3], prompt
    queries = (q[:, 0].float() * scale).unflatten(1, (heads, -1)).transpose(0, 1).contiguous()
    scores = [  # [Hkv, samples, group, keys]. One matmul takes all the samples' queries.
        (queries.flatten(1, 2) @ prompt_k.mT).unflatten(1, queries.shape[1:3]),
        queries @ k.permute(2, 0, 3, 1).float(),
    ]
    if sinks is not None:
        scores.append(sinks.float().view(heads, 1, -1, 1).expand(-1, samples, -1, -1))
    probs, shared = torch.cat(scores, -1).softmax(-1), prompt_k.shape[1]
    out = probs[..., shared : shared + own] @ v.permute(2, 0, 1, 3).float()
    out += (probs[..., :shared].flatten(1, 2) @ prompt_v).view_as(out)
    return out.transpose(0, 1).flatten(1, 2)[:, None].type_as(q)


def _beside_sinks(out: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """`out` [B, H, S, D], times the share of each softmax that the sink leaves to the keys."""
    return (out * torch.sigmoid(logsumexp - sinks[:, None])[..., None]).type_as(out)


def _is_grouped(q: Tensor, k: Tensor) -> bool:
    return q.shape[1] != k.shape[1]
