"""torch.compile, block by block, so that identical layers share one compiled program."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from minitrain import torch_private
from minitrain.nn import MoE
from minitrain.parallel.wrap import wrap_forward


def compile_block(block: nn.Module, experts_live_apart: bool) -> None:
    # Shapes are static, but uneven microbatches and validation each bring a few of their own.
    torch_private.allow_compiled_variants(64)
    for moe in block.modules():
        if isinstance(moe, MoE) and experts_live_apart:
            # How many rows arrive is data, and FSDP's hooks sit here too: leave the graph for
            # the dispatch, and compile the experts for any number of rows.
            moe.dispatch = torch.compiler.disable(moe.dispatch)
            wrap_forward(moe.experts, _for_any_rows, torch.compile(moe.experts.forward))
    block.forward = torch.compile(block.forward, dynamic=False)


def _for_any_rows(compiled: Callable, eager: Callable, rows: Tensor, counts: Tensor) -> Tensor:
    if len(rows) < 2:  # sizes 0 and 1 would each get a program of their own
        return eager(rows, counts)
    torch_private.let_sizes_vary(rows, 0)
    return compiled(rows, counts)
