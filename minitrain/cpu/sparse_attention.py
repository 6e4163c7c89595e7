"""Block-sparse causal attention with documents, a sliding window and sinks, in linear memory.

flex_attention has no backward pass on a CPU, and SDPA wants an S x S mask. Here a kernel runs on
one block of queries at a time, and is given only the range of keys that the block sees.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minitrain import torch_private
from minitrain.cpu.matmul import ON_AMD
from minitrain.cpu.matmul_attention import attend_block, attend_block_backward
from minitrain.nn import attention, gpu
from minitrain.nn.masks import DocumentMask, Mask, SharedPromptMask, visible_to

BLOCK = 128
# oneDNN compiles and keeps a kernel for every shape, so ranges of keys come in only a few sizes.
_KEY_STEP = 32
# The fused kernel skips masked keys only 512 at a time, which in a short sequence is never.
_FUSED_SKIPS_FROM = 1024
# Masks are kept from layer to layer up to this many scores, since they grow with length squared.
_MOST_KEPT = 2**22

_Index = tuple[slice, slice, slice | Tensor]  # into [B, H, S, ...]
_Block = tuple[_Index, _Index, Tensor | None]


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, scale: float,
    window: int | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """Block-sparse attention wherever it is faster than SDPA, or saves the S x S mask."""
    if isinstance(mask, SharedPromptMask):
        if mask.blocks is None:
            return sparse_attention(q, k, v, scale, mask.spans, window, sinks)
    elif isinstance(mask, DocumentMask):
        return sparse_attention(q, k, v, scale, mask.documents, window, sinks)
    if mask is None and not gpu.holds(q) and (window or sinks is not None or _beats_sdpa(q)):
        return sparse_attention(q, k, v, scale, None, window, sinks)
    return attention.attend(q, k, v, mask, scale, window, sinks)


def _beats_sdpa(q: Tensor) -> bool:
    """Whether blocks are faster even for plain causal attention over `q` [B, S, H, D]."""
    return _suits_matmuls(q) or 2 * BLOCK < q.shape[1] < _FUSED_SKIPS_FROM


def _suits_matmuls(q: Tensor) -> bool:
    return ON_AMD and q.dtype == torch.bfloat16


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    documents: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`q` [B, S, H, D], `k` [B, S, Hkv, D] and `v` [B, S, Hkv, Dv] give [B, S, H, Dv].

    A token sees at most `window` keys, its own included, and none from before the last change of
    id in `documents` [B, S], which may also be the `spans` [2, B, S] of a `SharedPromptMask`.
    `sinks` [H] are logits that join each softmax but have no value.
    """
    # Unchecked, these would broadcast, or have the kernel read out of bounds.
    if k.shape[:2] != q.shape[:2] or v.shape[:3] != k.shape[:3] or q.shape[2] % k.shape[2]:
        raise ValueError(f"q {q.shape}, k {k.shape} and v {v.shape} do not fit together.")
    if documents is not None and documents.shape[-2:] != q.shape[:2]:
        raise ValueError(f"documents {documents.shape} do not fit q {q.shape}.")
    if sinks is not None and sinks.shape != q.shape[2:3]:
        raise ValueError(f"sinks {sinks.shape} do not fit q {q.shape}.")
    if window is not None and window < 1:
        raise ValueError(f"window = {window} must be at least 1.")
    if _suits_matmuls(q) and sinks is None:
        return _attend(q, k, v, documents, sinks, window, scale)[0]
    # The fused kernel wants one head size, and zeros change no score.
    v_dim, extra = v.shape[-1], v.shape[-1] - q.shape[-1]
    if extra > 0:
        q, k = F.pad(q, (0, extra)), F.pad(k, (0, extra))
    elif extra < 0:
        v = F.pad(v, (0, -extra))
    out, _ = _attend(q, k, v, documents, sinks, window, scale)
    return out[..., :v_dim]


@torch.library.custom_op("minitrain::sparse_attention", mutates_args=())
def _attend(
    q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None, sinks: Tensor | None,
    window: int | None, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and, for backward, the log-sum-exp [B, S, H] of each query's scores."""
    results = _like_outputs(q, k, v)
    q, k, v, out, lse = map(_heads_first, (q, k, v, *results))
    for rows, seen, mask in _blocks(q, documents, window):
        block = q[rows], k[seen], v[seen]
        if _suits_matmuls(q) and mask is not None and sinks is None:
            out[rows], lse[rows] = (
                attend_block(*block, mask, scale),
                torch.nan,
            )  # backward needs none
        else:
            out[rows], lse[rows] = torch_private.cpu_flash_attention(*block, mask, scale)
    if sinks is not None:
        out *= torch.sigmoid(lse - sinks[:, None])[..., None]  # the share that the keys keep
        lse.copy_(torch.logaddexp(lse, sinks[:, None]))
    return results


@torch.library.custom_op("minitrain::sparse_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    documents: Tensor | None, sinks: Tensor | None, window: int | None, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    # The kernel rebuilds each probability as exp(score - lse), so sinks need no more work here.
    sums = q.new_empty(q.shape), lse.new_zeros(k.shape), lse.new_zeros(v.shape)
    grad_q, grad_k, grad_v = map(_heads_first, sums)
    grad, q, k, v, out, lse = map(_heads_first, (grad, q, k, v, out, lse))
    for rows, seen, mask in _blocks(q, documents, window):
        block = grad[rows], q[rows], k[seen], v[seen]
        if _suits_matmuls(q) and mask is not None and sinks is None:
            grad_q[rows], part_k, part_v = attend_block_backward(*block, mask, scale)
        else:
            grad_q[rows], part_k, part_v = torch_private.cpu_flash_attention_backward(
                *block, out[rows], lse[rows], mask, scale
            )
        grad_k[seen] += part_k
        grad_v[seen] += part_v
    return sums[0], sums[1].type_as(k), sums[2].type_as(v)


def _heads_first(x: Tensor) -> Tensor:
    # The kernel takes for granted that the last dimension is contiguous.
    if x.stride(-1) != 1:
        x = x.contiguous()
    return x.transpose(1, 2)


def _blocks(q: Tensor, documents: Tensor | None, window: int | None) -> Iterable[_Block]:
    """Each block's queries, the keys that it sees, and a mask to add, or None if it is causal."""
    if documents is None or len(q) * q.shape[2] ** 2 > _MOST_KEPT:
        return _find_blocks(q, documents, window)
    ids = documents.long().numpy()
    return _kept_blocks(q.shape, q.dtype, ids.tobytes(), ids.shape, window)


@lru_cache(maxsize=2)  # for layers with a window, and without
def _kept_blocks(
    shape: torch.Size, dtype: torch.dtype, ids: bytes, ids_shape: tuple, window: int | None
) -> list[_Block]:
    """Every layer has the same, in forward and in backward."""
    documents = torch.frombuffer(bytearray(ids), dtype=torch.int64).view(ids_shape)
    return list(_find_blocks(torch.empty((), dtype=dtype).expand(shape), documents, window))


def _find_blocks(q: Tensor, documents: Tensor | None, window: int | None) -> Iterator[_Block]:
    if documents is not None and documents.ndim == 3:
        yield from _shared_blocks(q, documents, window)
        return
    positions, every = torch.arange(length := q.shape[2]), slice(None)
    first = (positions[None] + 1 - (window or length)).clamp(min=0)  # the first key each query sees
    if documents is not None:
        starts = F.pad(documents[:, 1:] != documents[:, :-1], (1, 0))
        first = first.maximum((positions * starts).cummax(1).values)
    # A sequence's blocks never depend on the rest of the batch, and so neither does its rounding.
    groups = [every]
    if documents is not None and length > BLOCK:
        groups = [slice(b, b + 1) for b in range(len(q))]
    for sequences in groups:
        if length >= _FUSED_SKIPS_FROM and not (_suits_matmuls(q) or first[sequences].any()):
            yield (sequences, every, every), (sequences, every, every), None
            continue
        # The largest first, so that the others fit into the memory that it leaves.
        for start in reversed(range(0, length, BLOCK)):
            rows = slice(start, start + BLOCK)
            seen = slice(int(first[sequences, start].min()) // _KEY_STEP * _KEY_STEP, rows.stop)
            keys = positions[seen]
            hidden = (keys < first[sequences, None, rows, None]) | (keys > positions[rows, None])
            mask = q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)  # [B, 1, BLOCK, keys]
            yield (sequences, every, rows), (sequences, every, seen), mask


def _shared_blocks(q: Tensor, spans: Tensor, window: int | None) -> Iterator[_Block]:
    """A block sees its prompt and its own answers, and skips the answers between them."""
    every = slice(None)
    for sequence in (slice(b, b + 1) for b in range(len(q))):
        for start in reversed(range(0, q.shape[2], BLOCK)):
            rows = slice(start, start + BLOCK)
            visible = visible_to(rows, spans[:, sequence], window)[0]  # [BLOCK, keys]
            keys = visible.shape[1]
            is_seen = F.pad(visible.any(0), (0, -keys % _KEY_STEP)).view(-1, _KEY_STEP).any(1)
            seen = is_seen.repeat_interleave(_KEY_STEP)[:keys].nonzero()[:, 0]
            mask = q.new_zeros(len(visible), len(seen)).masked_fill_(~visible[:, seen], -torch.inf)
            first = int(seen[0])
            chosen = slice(first, keys) if len(seen) == keys - first else seen  # a slice is no copy
            yield (sequence, every, rows), (sequence, every, chosen), mask[None, None]


@_attend.register_fake
def _like_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lse_dtype = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(q.shape[:-1], dtype=lse_dtype)


@_gradients.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v))


def _keep(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.window, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, documents, sinks, out, lse = ctx.saved_tensors
    grads = _gradients(grad, q, k, v, out, lse, documents, sinks, ctx.window, ctx.scale)
    grad_sinks = None
    if sinks is not None:
        # d out / d sink = -(the sink's probability) * out
        per_query = (sinks - lse).exp() * (grad.type_as(lse) * out).sum(-1)
        grad_sinks = -per_query.sum((0, 1)).type_as(sinks)
    return *grads, None, grad_sinks, None, None


_attend.register_autograd(_backward, setup_context=_keep)
