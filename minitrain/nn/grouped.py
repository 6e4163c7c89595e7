"""One matmul for all experts: each run of rows meets its own expert's weight.

These are custom ops because torch.compile takes `grouped_mm` in bfloat16 only, and because
widths that the kernel refuses need a loop whose bounds are data.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minitrain.nn.linear import keep_inputs


@torch.library.custom_op("minitrain::grouped_matmul", mutates_args=())
def grouped_matmul(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """[n, a] times [experts, a, b] gives [n, b]. Expert `e` has the rows up to `ends[e]`."""
    if _kernel_takes(rows, *weights.shape[1:]):
        return F.grouped_mm(rows.contiguous(), weights, offs=ends)
    out = rows.new_empty(len(rows), weights.shape[2])
    for weight, run in zip(weights, _runs(ends)):
        torch.mm(rows[run], weight, out=out[run])
    return out


@torch.library.custom_op("minitrain::grouped_outer", mutates_args=())
def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """[n, a] and [n, b] give [experts, a, b]: each expert's sum of its rows' outer products."""
    if _kernel_takes(left, left.shape[1], right.shape[1]):
        return F.grouped_mm(left.contiguous().T, right.contiguous(), offs=ends)
    out = left.new_empty(len(ends), left.shape[1], right.shape[1])
    for product, run in zip(out, _runs(ends)):
        torch.mm(left[run].T, right[run], out=product)
    return out


def _kernel_takes(rows: Tensor, *widths: int) -> bool:
    return len(rows) > 0 and all(width * rows.itemsize % 16 == 0 for width in widths)


def _runs(ends: Tensor) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise([0, *ends.tolist()])]


@grouped_matmul.register_fake
def _(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[2])


@grouped_outer.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    rows, weights, ends = ctx.saved_tensors
    # Weights are stored as [experts, out, in]; in that layout their gradient needs no copy.
    return grouped_matmul(grad, weights.mT, ends), grouped_outer(grad, rows, ends).mT, None


grouped_matmul.register_autograd(_backward, setup_context=keep_inputs)
