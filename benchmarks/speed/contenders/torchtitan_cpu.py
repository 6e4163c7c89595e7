"""What torchtitan 0.4.0, written for torch 2.15 on GPUs, needs on torch 2.13 and on a CPU.

Call both patches before anything imports torchtitan, whose modules bind names as they load.
"""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import fsdp, pipelining
from torch.distributed._functional_collectives import all_to_all_single
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor, Shard

from benchmarks.speed.workloads import Case


def patch_old_torch() -> None:
    # Imported for pipelines, which the benchmark does not use.
    vars(pipelining).setdefault("analyze_pipeline_activation_liveness", None)
    vars(pipelining).setdefault("PipelineStageInfo", Any)

    policy = fsdp.MixedPrecisionPolicy

    def policy_without_override(param_dtype_override_fn: None = None, **options: Any) -> Any:
        assert param_dtype_override_fn is None
        return policy(**options)

    fsdp.MixedPrecisionPolicy = policy_without_override

    # Its parameters are plain tensors, which this FSDP refuses on a mesh with named roles.
    def describe_shard(self: FSDPParam, param: Tensor, placement: Shard, _: int) -> Any:
        self._unsharded_dtensor_spec = None
        data = self._init_sharding_spec_plain(param, placement)
        mesh = self.mesh_info.spmd_mesh
        if mesh is not None and "ep" in mesh.mesh_dim_names:
            # Each rank has other experts, and the gradient's norm must count them all.
            assert mesh["ep"].size() == mesh.size()
            self._sharding_spec = DTensor.from_local(param.detach(), mesh["ep"], [Shard(0)])._spec
        return data

    FSDPParam._init_sharding_spec = describe_shard


def patch(case: Case) -> None:
    with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
        from torchtitan.models.common.attention import FlexInnerAttention
        from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher
        from torchtitan.observability import metrics

    torch.cpu.empty_cache = lambda: None
    metrics.DeviceMemoryMonitor = lambda _: SimpleNamespace(
        device_name="cpu",
        device_capacity_gib=0,
        get_peak_stats=lambda: metrics.DeviceMemStats(0, 0, 0, 0, 0, 0),
        reset_peak_stats=lambda: None,
    )

    # Neither of its attentions, flex and varlen, has a backward pass on a CPU. The sequences are
    # of one length, so the causal kernel gives the same result, and needs no mask.
    # torchtitan finds the arguments' sharding by their names.
    def attend(self: Any, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, **options: Any) -> Tensor:
        sequences = (-1, case.seq_len)
        q, k, v = (x.unflatten(0, sequences).transpose(1, 2) for x in (q_THK, k_THK, v_THV))
        scale, width = options.get("scale"), v.size(-1)
        if width < q.size(-1):  # or torch falls back on a kernel that keeps all the scores
            v = F.pad(v, (0, q.size(-1) - width))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return out[..., :width].transpose(1, 2).flatten(0, 1)

    FlexInnerAttention.forward = attend
    FlexInnerAttention.Config.build_attention_metadata = lambda *_, **__: None

    # Its experts always cast to bfloat16, which is slow on the CPUs that are measured in float32.
    if case.dtype == "float32":
        Tensor.bfloat16 = lambda tensor: tensor

    # It sends tokens as lists of tensors, and gloo wants those to be of one size.
    def exchange(self: Any, rows: Tensor, _: Any, *splits: list[int]) -> Tensor:
        return torch.ops._c10d_functional.wait_tensor(
            all_to_all_single(rows, *splits, self.ep_mesh)
        )

    AllToAllTokenDispatcher._dispatch_token_exchange = exchange
    AllToAllTokenDispatcher._combine_token_exchange = exchange

    # A divide factor alone asks for a pre-multiplied sum, which gloo lacks.
    set_factor = fsdp.FSDPModule.set_gradient_divide_factor

    def set_factor_and_sum(module: fsdp.FSDPModule, factor: float) -> None:
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    fsdp.FSDPModule.set_gradient_divide_factor = set_factor_and_sum
