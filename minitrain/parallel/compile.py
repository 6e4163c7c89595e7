"""torch.compile, block by block, so that identical layers share one compiled program."""

import os
import platform
import shutil
from collections.abc import Callable

import torch
from torch import Tensor, nn

from minitrain import torch_private
from minitrain.config import Config
from minitrain.errors import ConfigError
from minitrain.models import Decoder
from minitrain.nn import MoE
from minitrain.parallel.wrap import wrap_forward

# From this size on, compiling repays its minute within an ordinary run.
COMPILE_FROM_PARAMETERS = 20_000_000


def cpp_compiler() -> str:
    """The one that torch.compile would use."""
    return os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++")


def compiled_components(config: Config, parameters: int) -> tuple[str, ...]:
    enable, possible = config.compile.enable, bool(shutil.which(cpp_compiler()))
    if enable and not possible:
        raise ConfigError(
            f"compile.enable needs a C++ compiler, and {cpp_compiler()} was not found. "
            "Install it, name another in CXX, or use --compile.no-enable."
        )
    if enable is None:
        enable = possible and parameters >= COMPILE_FROM_PARAMETERS
    return config.compile.components if enable else ()


def compile_block(block: nn.Module, experts_have_own_mesh: bool) -> None:
    for moe in block.modules():
        if isinstance(moe, MoE) and experts_have_own_mesh:
            # How many rows arrive is data, and FSDP's hooks sit here too: leave the graph for
            # the dispatch, and compile the experts for any number of rows.
            moe.dispatch = torch.compiler.disable(moe.dispatch)
            wrap_forward(moe.experts, _for_any_rows, torch.compile(moe.experts.forward))
    block.forward = _for_each_shape(block.forward)


def compile_loss(model: Decoder) -> None:
    """What is not a matmul in the final norm and the output head."""
    model.model.norm.forward = _for_each_shape(model.model.norm.forward)  # type: ignore[method-assign]
    model.lm_head.exponentiate = _for_each_shape(model.lm_head.exponentiate)


def _for_each_shape(function: Callable) -> Callable:
    # Shapes are static, but uneven microbatches and validation each bring a few of their own.
    torch_private.allow_compiled_variants(64)
    return torch.compile(function, dynamic=False)


def _for_any_rows(compiled: Callable, eager: Callable, rows: Tensor, counts: Tensor) -> Tensor:
    if len(rows) < 2:  # sizes 0 and 1 would each get a program of their own
        return eager(rows, counts)
    torch_private.let_sizes_vary(rows, 0)
    return compiled(rows, counts)
