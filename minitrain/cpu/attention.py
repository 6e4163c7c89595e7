"""Causal attention as batched matmuls, a block of queries at a time, for AMD processors.

There PyTorch's fused kernel runs at a fraction of the matmul rate, and computes most of the
masked half too. Here a block meets only the keys up to its own end. Backward recomputes the scores.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from minitrain import torch_private
from minitrain.cpu.matmul import keep_inputs

BLOCK = 128


def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """All are [rows, tokens, heads, dim]. `mask` [rows, 1, tokens, tokens] adds to the scores."""
    rows, kv_heads = k.shape[0], k.shape[2]
    # One matmul for each key-value head, with all the queries that share it.
    q = (q * scale).unflatten(2, (kv_heads, -1))
    q, k, v = (x.transpose(1, 2).flatten(0, 1).contiguous() for x in (q, k, v))
    out = blocked_attention(q, k, v, mask)
    return out.unflatten(0, (rows, kv_heads)).transpose(1, 2).flatten(2, 3)


@torch.library.custom_op("minitrain::blocked_attention", mutates_args=())
def blocked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """`q` is [rows x heads, tokens, queries per head, dim]; `k` and `v` lack the third."""
    out = _like_output(q, k, v, mask)
    for own, seen, _, probs in _blocks(q, k, mask):
        out[:, own] = (probs @ v[:, seen]).view_as(out[:, own])
    return out


@torch.library.custom_op("minitrain::blocked_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q = torch.empty_like(q)
    grad_k, grad_v = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
    for own, seen, queries, probs in _blocks(q, k, mask):
        grad_out = grad[:, own].flatten(1, 2)
        grad_scores = torch_private.softmax_backward(grad_out @ v[:, seen].mT, probs)
        grad_q[:, own] = (grad_scores @ k[:, seen]).view_as(q[:, own])
        grad_k[:, seen] += grad_scores.mT @ queries
        grad_v[:, seen] += probs.mT @ grad_out
    return grad_q, grad_k.type_as(k), grad_v.type_as(v)


def _blocks(
    q: Tensor, k: Tensor, mask: Tensor | None
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Each block's tokens, the tokens that it sees, its queries, and the softmax of its scores."""
    tokens, group = q.shape[1:3]
    future = q.new_full((BLOCK, BLOCK), -torch.inf).triu_(1)
    # The largest first, so that the others fit into the memory that it leaves.
    for start in reversed(range(0, tokens, BLOCK)):
        size = min(BLOCK, tokens - start)
        own, seen = slice(start, start + size), slice(start + size)
        queries = q[:, own].flatten(1, 2).contiguous()
        scores = queries @ k[:, seen].mT
        if mask is None:
            scores.unflatten(1, (size, group))[..., own] += future[:size, None, :size]
        else:
            scores.view(len(mask), -1, size, group, start + size).add_(mask[:, :, own, None, seen])
        yield own, seen, queries, torch.softmax(scores, -1, out=scores)


@blocked_attention.register_fake
def _like_output(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return q.new_empty(*q.shape[:-1], v.shape[-1])


@_gradients.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, *ctx.saved_tensors), None


blocked_attention.register_autograd(_backward, setup_context=keep_inputs)
