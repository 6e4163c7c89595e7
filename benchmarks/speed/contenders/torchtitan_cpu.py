"""What torchtitan 0.2.2 needs in order to run on a CPU. None of it is applied on a GPU."""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch._inductor.compile_fx
from torch.distributed.fsdp import FSDPModule
from torch.utils._triton import has_triton_package


def patch() -> None:
    """Call before anything imports torchtitan, whose modules bind the device as they load."""
    # Inductor, imported above, has already looked for triton: only torchtitan sees the stand-in.
    stand_ins = () if has_triton_package() else ("triton", "triton.language")
    sys.modules.update(dict.fromkeys(stand_ins, mock.MagicMock()))
    with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
        from torchtitan.components import metrics
        from torchtitan.models.moe import kernels
    for name in stand_ins:
        del sys.modules[name]
    kernels.fill_indices_wrapper = kernels.fill_indices_cpu

    metrics.build_device_memory_monitor = lambda: SimpleNamespace(
        device_name="cpu",
        get_peak_stats=lambda: metrics.DeviceMemStats(0, 0, 0, 0, 0, 0),
        reset_peak_stats=lambda: None,
    )

    # The router counts expert ids with `histc`, whose CPU kernel takes only floats.
    def histc(ids: torch.Tensor, bins: int, min: int, max: int) -> torch.Tensor:
        return ids.float().histc(bins, min, max).long()

    torch.histc = histc

    # A divide factor alone asks for a pre-multiplied sum, which gloo lacks.
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_and_sum(module: FSDPModule, factor: float) -> None:
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_factor_and_sum
