"""`nn.Linear`, with the faster of PyTorch's two float32 kernels on an AMD processor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain import torch_private

# PyTorch sends float32 matmuls to MKL, which is tuned for Intel. On small ones it wins anyway.
ON_AMD = "AMD" in torch.cpu.get_capabilities()["cpu_name"] and torch.backends.mkldnn.is_available()
_LARGE = 2**27


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    suits = ON_AMD and x.device.type == "cpu" and x.dtype == torch.float32 and bias is None
    if suits and x.numel() * weight.shape[0] >= _LARGE:
        return onednn_linear(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    return F.linear(x, weight, bias)


@torch.library.custom_op("minitrain::onednn_linear", mutates_args=())
def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch_private.onednn_linear(x, weight)


@onednn_linear.register_fake
def _(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    x, weight = ctx.saved_tensors
    # For the weight's gradient oneDNN would have to transpose both factors, and loses.
    return onednn_linear(grad, weight.T), grad.T @ x if ctx.needs_input_grad[1] else None


onednn_linear.register_autograd(_backward, setup_context=keep_inputs)
