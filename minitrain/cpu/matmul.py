"""Matmuls with the faster of PyTorch's two float32 kernels on an AMD processor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minitrain import torch_private

ON_AMD = "AMD" in torch.cpu.get_capabilities()["cpu_name"] and torch.backends.mkldnn.is_available()
# PyTorch sends float32 matmuls to MKL, which leaves AMD's AVX-512 unused. It is as fast as oneDNN
# with AVX2, and faster on small ones, but slower on the few rows of a decoding step.
ONEDNN_LEADS = ON_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512"
_LARGE = 2**23


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None and _suits_onednn(x, len(weight)):
        return onednn_linear(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    if bias is None and ON_AMD and _is_decoding(x) and weight.numel() >= 2**16:
        return torch_private.onednn_linear(x[:, 0], weight)[:, None]
    return F.linear(x, weight, bias)


def _is_decoding(x: Tensor) -> bool:
    is_plain = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    return is_plain and x.shape[1:-1] == (1,) and x.is_cpu and x.dtype == torch.float32


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`torch.mm`."""
    if not _suits_onednn(left, right.shape[1]):
        return torch.mm(left, right, out=out)
    product = onednn_linear(left, right.T)
    return product if out is None else out.copy_(product)


def _suits_onednn(x: Tensor, columns: int) -> bool:
    return ONEDNN_LEADS and x.is_cpu and x.dtype == torch.float32 and x.numel() * columns >= _LARGE


@torch.library.custom_op("minitrain::onednn_linear", mutates_args=())
def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch_private.onednn_linear(x, weight)


@onednn_linear.register_fake
def _(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    x, weight = ctx.saved_tensors
    return onednn_linear(grad, weight.T), matmul(grad.T, x) if ctx.needs_input_grad[1] else None


onednn_linear.register_autograd(_backward, setup_context=_keep)
