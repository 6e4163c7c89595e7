"""Give a model's layers the kernels of this folder."""

from functools import partial

from torch import nn

from minitrain import torch_private
from minitrain.cpu import gloo, matmul
from minitrain.cpu.sparse_attention import attend
from minitrain.models import Decoder
from minitrain.models.converter import Converter
from minitrain.nn import CausalAttention, Linear, OutputHead, grouped
from minitrain.parallel import Mesh
from minitrain.parallel.apply import BlockOptions


class CpuKernels(Converter):
    def convert_part(self, name: str, part: nn.Module) -> None:
        for module in part.modules():
            if isinstance(module, CausalAttention):
                module.attention_fn = attend
            if isinstance(module, Linear | OutputHead) and matmul.ON_AMD:
                module.linear_fn = matmul.linear
            if isinstance(module, OutputHead) and matmul.ONEDNN_LEADS:
                module.matmul_fn = matmul.matmul

    def shard(self, model: Decoder, mesh: Mesh, options: BlockOptions) -> None:
        options.fsdp_collectives = gloo.AllGather(), gloo.ReduceScatter()
        if "model" in options.compiled:
            torch_private.recompute_pointwise_results()  # next to a CPU's matmuls, that is free


# The experts' matmuls are custom ops, which any module may call, so they get a kernel by device.
if matmul.ONEDNN_LEADS:
    _onednn: dict = {"matmul": matmul.matmul, "padded": True}
    grouped.grouped_matmul.register_kernel("cpu", partial(grouped.matmul_kernel, **_onednn))
    grouped.grouped_outer.register_kernel("cpu", partial(grouped.outer_kernel, **_onednn))
