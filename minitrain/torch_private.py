"""Every private PyTorch name that minitrain uses, each with its reason.

tests/test_torch_private.py fails when one of them moves.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

# All that DCP pickles into .metadata, by module. Any other name there could run code.
DCP_METADATA_NAMES = {
    "torch": {"Size", *(name for name, x in vars(torch).items() if isinstance(x, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata",
        "ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING",
    },
}  # fmt: skip


# torch.compile can trace only the functional collectives. Two were renamed after 2.11.
def all_gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    gather = getattr(functional, "all_gather_single", functional.all_gather_tensor)
    return functional.wait_tensor(gather(x, 0, group))


def reduce_scatter(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    scatter = getattr(functional, "reduce_scatter_single", functional.reduce_scatter_tensor)
    return functional.wait_tensor(scatter(x, "sum", 0, group))


def all_reduce(x: Tensor, operation: str, group: dist.ProcessGroup) -> Tensor:
    return functional.wait_tensor(functional.all_reduce(x, operation, group))


def all_to_all(
    x: Tensor, receive: list[int] | None, send: list[int] | None, group: dist.ProcessGroup
) -> Tensor:
    return functional.wait_tensor(functional.all_to_all_single(x, receive, send, group))


def stored_tensor(module: nn.Module, name: str) -> Any:
    """A module's own parameter or buffer, even if a property of that name hides it."""
    return module._parameters[name] if name in module._parameters else module._buffers.get(name)


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place, even on the meta device."""
    return tensor._version


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """A parameter's own mesh lacks the axes along which it is replicated, such as TP's."""
    return mesh._get_root_mesh()


class Gathered(NamedTuple):
    """One parameter of an FSDP unit whose backward has just run."""

    sharded: nn.Parameter
    full: nn.Parameter


def before_fsdp_reduces(unit: Any, hook: Callable[[list[Gathered]], None]) -> bool:
    """Call `hook` between a unit's backward and its reduce-scatter. False if the names have moved.

    That is the last moment to name a malformed gradient, before FSDP2 packs it into a buffer with
    the others and fails without a name. FSDP2 has no hook there.
    """
    try:
        if (group := unit._get_fsdp_state()._fsdp_param_group) is None:
            return True
        post_backward, _ = group.post_backward, group._training_state.PRE_BACKWARD
        _ = [p.sharded_param for p in group.fsdp_params], type(group.fsdp_params[0]).unsharded_param
    except AttributeError:
        return False

    def hooked(*unused: Any) -> None:
        # FSDP2 also calls this for units that the backward pass never entered.
        if group._training_state.name == "PRE_BACKWARD":
            hook([Gathered(p.sharded_param, p.unsharded_param) for p in group.fsdp_params])
        post_backward()

    group.post_backward = hooked
    return True


def gather_in_place(unit: Any, frozen: Collection[Tensor]) -> None:
    """For a unit that one rank holds in full. FSDP2 would still copy each parameter before every
    pass, and free the copy. Those of `frozen` that need no cast are used where they lie instead."""

    def alias(parameter: Any, *_: Any) -> None:  # FSDP2 then copies the tensor onto itself
        parameter.all_gather_outputs = [parameter._sharded_param_data]

    with suppress(AttributeError):
        group = unit._get_fsdp_state()._fsdp_param_group
        for parameter in group.fsdp_params:
            shard, _ = parameter.sharded_param, parameter.init_all_gather_outputs
            dtype = group.mp_policy.param_dtype or shard.dtype
            is_cast = shard.is_floating_point() and shard.dtype != dtype
            if shard in frozen and not is_cast and callable(parameter.free_unsharded_param):
                parameter.init_all_gather_outputs = partial(alias, parameter)
                parameter.free_unsharded_param = lambda: None


def end_fsdp_passes(root: Any) -> None:
    """Leave the forward or backward pass that FSDP2 believes to be under way, if there is one."""
    state = root._get_fsdp_state()
    states = state._state_ctx.all_states
    if all(each._training_state.name == "IDLE" for each in states):
        return
    if hasattr(root, "reset_iter_state"):  # from torch 2.13
        return root.reset_iter_state()
    for each in states:
        each._training_state = idle = type(each._training_state).IDLE
        if group := each._fsdp_param_group:
            group._training_state, group._all_gather_result = idle, None
            group._partial_reduce_output = None
            group._post_forward_indices.clear()
    state._comm_ctx.post_forward_order.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False


def drop_fsdp_gradients(units: list[Any]) -> None:
    """Those that FSDP2 holds back for a later microbatch, which no public call reaches."""
    for unit in units:
        if group := unit._get_fsdp_state()._fsdp_param_group:
            group._partial_reduce_output = None
            for parameter in group.fsdp_params:
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None


def run_gradient_hooks(parameter: Tensor) -> None:
    """As FSDP2 does, once it has set a shard's `.grad` behind autograd's back."""
    for hook in (parameter._post_accumulate_grad_hooks or {}).values():
        hook(parameter)


def refresh_fsdp_dtypes(unit: Any) -> None:
    """After unfreezing: FSDP2 notes no gradient dtype for a unit that was all frozen at first."""
    with suppress(AttributeError):
        group = unit._get_fsdp_state()._fsdp_param_group
        if group._orig_dtype is None:
            group._init_mp_dtypes()


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor's norm, in a few kernel launches. The public function gives only their total."""
    return list(torch._foreach_norm(tensors))


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` on oneDNN, which no public function reaches with plain float32 tensors."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def softmax_backward(grad: Tensor, probs: Tensor) -> Tensor:
    """The gradient of a softmax over the last dimension, in one pass and in place of `grad`."""
    backward = torch.ops.aten._softmax_backward_data
    return backward(grad, probs, -1, probs.dtype, grad_input=grad)


def recompute_pointwise_results() -> None:
    """Have compiled backward passes redo norms and activations, rather than keep their results."""
    import torch._functorch.config as partitioner

    partitioner.ban_recompute_materialized_backward = False
    partitioner.ban_recompute_used_far_apart = False
    partitioner.ban_recompute_long_fusible_chains = False


def compiling_backward_too() -> AbstractContextManager:
    """Else a backward pass is compiled only when it first runs."""
    import torch._functorch.config as autograd

    return autograd.patch(force_non_lazy_backward_lowering=True)


def let_sizes_vary(tensor: Tensor, *dims: int) -> None:
    """Compile once for every size of these dimensions; `dynamic=True` would free them all."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))


def allow_compiled_variants(count: int) -> None:
    """Past the default of 8 variants of one function, torch.compile falls back to eager."""
    torch._dynamo.config.recompile_limit = max(count, torch._dynamo.config.recompile_limit)


def join_fake_world(rank: int, size: int) -> None:
    """Become one rank of `size` without starting the others. Collectives then do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())


def leave_fake_world() -> None:
    """DTensor's cache would hand this world's meshes to the next one."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    dist.destroy_process_group()
    _clear_sharding_prop_cache()


def shapes_only() -> AbstractContextManager:
    """Tensors without memory that, unlike meta tensors, still choose a device's fused kernels."""
    return FakeTensorMode()


class OperatorHook(TorchDispatchMode):
    """Calls `hook` with each operator's name, its first argument and the storages that it made."""

    def __init__(self, hook: Callable[[str, Any, set], None]) -> None:
        super().__init__()
        self._hook = hook

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        self._hook(str(op), args[0] if args else None, _storages(result) - _storages(args))
        return result


class FullScalars(TorchDispatchMode):
    """Sums a partial DTensor before Python reads it, by `item`, `float` or as an argument.
    Given `run`, any other operator but a view goes through `run(op, *args, **kwargs)`."""

    def __init__(self, run: Callable[..., Any] | None = None) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and isinstance(args[0], DTensor):
            return args[0].full_tensor().item()
        if self._run and not op.is_view:
            return self._run(op, *args, **kwargs or {})
        return op(*args, **kwargs or {})


def _storages(values: Any) -> set:
    values = values if isinstance(values, tuple | list) else [values]
    return {value.untyped_storage() for value in values if isinstance(value, Tensor)}


def configure_allocator(settings: str) -> None:
    """The public way, PYTORCH_ALLOC_CONF, is read only once, perhaps before a script calls us."""
    torch._C._accelerator_setAllocatorSettings(settings)


def cpu_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """SDPA's fused CPU kernel, causal if there is no mask, with the log-sum-exp that SDPA hides."""
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return forward(q, k, v, 0.0, mask is None, attn_mask=mask, scale=scale)


def cpu_flash_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    mask: Tensor | None, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Its backward pass, which autograd cannot reach from inside a custom op."""
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(grad, q, k, v, out, lse, 0.0, mask is None, attn_mask=mask, scale=scale)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
