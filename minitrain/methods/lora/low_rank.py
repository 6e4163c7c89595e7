"""x W^T + low B^T in one pass, rounded once, and the same for a W in NF4.

Early in training the adapter's term is below an ulp of x W^T, and lost if added after rounding.
Here it joins the matmul's float32 sum. This is a custom op because torch.compile may split an
`addmm` into a rounded matmul and an add (on a GPU, before pytorch#176848).
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minitrain.methods.lora.nf4 import dequantize
from minitrain.nn import gpu
from minitrain.nn.grouped import grouped_matmul, grouped_outer, keep_inputs, looped_matmul


@torch.library.custom_op("minitrain::adapted_linear", mutates_args=())
def adapted_linear(
    x: Tensor, weight: Tensor, low: Tensor, b: Tensor, ends: Tensor | None = None
) -> Tensor:
    """`x` is [N, in], `weight` [out, in], `low` [N, r] and `b` [out, r]. For experts both weights
    are stacks, and expert `e` has the rows up to `ends[e]`."""
    if ends is None and x.itemsize > 2:  # nothing is lost, and in this order a CPU is faster
        return (x @ weight.T).addmm_(low, b.T)
    if ends is None:
        return (low @ b.T).addmm_(x, weight.T)
    if not gpu.holds(x):
        return looped_matmul([(low, b.mT), (x, weight.mT)], ends)
    # The grouped kernel neither adds to its output nor gives float32, so it gets one wider matmul.
    padding = (0, -(x.shape[1] + low.shape[1]) % 8)  # its rows are aligned to 16 bytes
    x, weight = (torch.cat([p, F.pad(q, padding)], -1) for p, q in ((x, low), (weight, b)))
    return grouped_matmul(x, weight.mT, ends)


@adapted_linear.register_fake
def _(x: Tensor, weight: Tensor, low: Tensor, b: Tensor, ends: Tensor | None = None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[-2])


def times(rows: Tensor, matrix: Tensor, ends: Tensor | None) -> Tensor:
    return rows @ matrix if ends is None else grouped_matmul(rows, matrix, ends)


def outer(left: Tensor, right: Tensor, ends: Tensor | None) -> Tensor:
    return left.T @ right if ends is None else grouped_outer(left, right, ends)


def _factor_gradients(grad: Tensor, low: Tensor, b: Tensor, ends: Tensor | None) -> tuple:
    if ends is not None:
        return times(grad, b, ends), outer(grad, low, ends)
    # With the rank as the outer dimension, a CPU's BLAS is five times as fast.
    return F.linear(grad, b.T.contiguous()), (low.T @ grad).T.contiguous()


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, low, b, ends), needs = ctx.saved_tensors, ctx.needs_input_grad
    grad_x = times(grad, weight, ends) if needs[0] else None
    grad_weight = outer(grad, x, ends) if needs[1] else None
    return grad_x, grad_weight, *_factor_gradients(grad, low, b, ends), None


adapted_linear.register_autograd(_backward, setup_context=keep_inputs)


def quantized_linear(
    x: Tensor,
    packed: Tensor,
    low: Tensor | None = None,
    b: Tensor | None = None,
    ends: Tensor | None = None,
    linear_fn: Callable[..., Tensor] = F.linear,
) -> Tensor:
    """As `adapted_linear`, with or without the adapter's term."""
    return _Quantized.apply(x, packed, low, b, ends, linear_fn)


class _Quantized(torch.autograd.Function):
    """Keeps only the packed weight, which backward dequantises again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, packed: Tensor, low: Any, b: Any, ends: Any, linear_fn: Callable
    ) -> Tensor:
        ctx.save_for_backward(packed, low, b, ends)
        ctx.width, ctx.linear_fn = x.shape[1], linear_fn
        weight = dequantize(packed, x.shape[1], x, ends)
        if low is not None:
            return adapted_linear(x, weight, low, b, ends)
        return linear_fn(x, weight) if ends is None else grouped_matmul(x, weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (packed, low, b, ends), grad_x = ctx.saved_tensors, None
        if ctx.needs_input_grad[0]:
            weight = dequantize(packed, ctx.width, grad, ends)
            grad_x = ctx.linear_fn(grad, weight.T) if ends is None else times(grad, weight, ends)
        if low is None:
            return grad_x, None, None, None, None, None
        return grad_x, None, *_factor_gradients(grad, low, b, ends), None, None
