"""FSDP2 and HSDP: parameters are sharded at rest, and gathered one unit at a time."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from minitrain import torch_private
from minitrain.config.schema import ParallelismConfig
from minitrain.errors import ReductionError
from minitrain.models import Decoder
from minitrain.models.decoder import Output
from minitrain.nn import Experts
from minitrain.parallel.dims import ParallelDims
from minitrain.parallel.mesh import Mesh
from minitrain.shards import local

REDUCES_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")  # from torch 2.13


def experts_have_own_mesh(dims: ParallelDims) -> bool:
    """Whether experts are sharded over other ranks than the rest of their block."""
    return dims.tp > 1 or dims.ep * dims.etp > 1


def reshards(settings: ParallelismConfig, keeps_gathered: bool) -> bool:
    """Whether gathered weights are freed after forward."""
    policy = settings.fsdp_reshard_after_forward
    return policy == "always" or (policy == "default" and not keeps_gathered)


def plan_units(model: Decoder, dims: ParallelDims) -> list[nn.Module]:
    """The modules that are gathered as one, in the order of use. The root holds what is left."""
    units = [
        module
        for _, block in model.blocks()
        for module in block.modules()
        if module is block or (isinstance(module, Experts) and experts_have_own_mesh(dims))
    ]
    if not model.ends_with_embedding:
        units = [model.model.embed_tokens, *units, model.lm_head]
    return [unit for unit in units if unit is not None]


def check_sharing(model: Decoder, dims: ParallelDims) -> None:
    units = set(plan_units(model, dims))
    prefixes = [f"{name}." for name, module in model.named_modules() if module in units]
    first_seen: dict[nn.Parameter, tuple[str, list[str]]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        within = [prefix for prefix in prefixes if name.startswith(prefix)]
        other, other_within = first_seen.setdefault(parameter, (name, within))
        if other_within != within:
            raise ReductionError(
                f"The parameter {other} is also {name}, in another FSDP unit, and each unit would "
                "reduce its gradient on its own. Share parameters only within one block.",
                other,
            )


def apply_fsdp(
    model: Decoder, mesh: Mesh, dtype: torch.dtype, reshard: bool, collectives: tuple | None
) -> None:
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    replicate = ("replicate",) if mesh.dims.replicate > 1 else ()
    units = plan_units(model, mesh.dims)
    for unit in (*reversed(units), model):  # inner units first
        view, axis = (mesh.experts, "efsdp") if isinstance(unit, Experts) else (mesh.dense, "fsdp")
        ranks = view[(*replicate, axis)]
        sharded = fully_shard(
            unit,
            mesh=ranks,
            mp_policy=policy,
            # Backward starts where forward ends, so the head would be gathered again at once.
            reshard_after_forward=reshard and unit not in (model, model.lm_head),
            shard_placement_fn=_placement(ranks.shape[-1]),
        )
        type(unit).__call__ = _outside_inference_mode  # type: ignore[method-assign]  # FSDP2's class
        # The loss is already divided by a count of the global batch: every reduction is a sum.
        if ranks.size() > 1:  # alone, FSDP2 would spend a pass on dividing by 1
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        # FSDP2 packs the gradients that exist, so one missing on one rank would shift the rest.
        if REDUCES_UNUSED:
            sharded.set_reduce_scatter_unused_params(True, recurse=False)
        if collectives and ranks.size() > 1:
            all_gather, reduce_scatter = collectives
            sharded.set_custom_all_gather(all_gather)
            sharded.set_custom_reduce_scatter(reduce_scatter)
        if ranks.shape[-1] == 1 and model.base_names:
            base = {p for name, p in model.named_parameters() if name in model.base_names}
            torch_private.gather_in_place(sharded, base)
    if any(model.passing.passes.values()):
        for unit in (*model.model.layers.values(), model):
            unit.register_forward_hook(_without_views, prepend=True)
    if experts_have_own_mesh(mesh.dims) and mesh.dims.pp == 1:
        _prefetch_blocks(model)


def _without_views(_module: nn.Module, _args: tuple, output: Any) -> Any:
    """FSDP2 warns of results that are views, as passed tensors mostly are."""
    if isinstance(output, Output):
        return output._replace(passed={k: _Alias.apply(x) for k, x in output.passed.items()})
    return *output[:2], *(_Alias.apply(x) if isinstance(x, Tensor) else x for x in output[2:])


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _placement(ranks: int) -> Callable[[nn.Parameter], Shard]:
    def place(parameter: nn.Parameter) -> Shard:
        # A stack of a few experts would leave most ranks holding padding.
        shape = local(parameter).shape
        return Shard(int(len(shape) == 3 and shape[0] % ranks != 0 and shape[1] % ranks == 0))

    return place


def _prefetch_blocks(model: Decoder) -> None:
    """FSDP2 relies on the host running ahead of the GPU, which EP's wait for sizes prevents."""
    # Not into added blocks, which a forward pass may leave out.
    blocks = [units_of(block) for n, block in model.blocks() if n not in model.extra_blocks]
    for earlier, later in pairwise(blocks):
        earlier[0].set_modules_to_forward_prefetch(later)
        later[0].set_modules_to_backward_prefetch(earlier)


def units_of(module: nn.Module) -> list[FSDPModule]:
    return [unit for unit in module.modules() if isinstance(unit, FSDPModule)]


def set_gradient_sync(units: list[FSDPModule], is_last: bool, keeps_gathered: bool) -> None:
    """All-reduce over HSDP replicas only in the last microbatch. With `keeps_gathered`, the
    reduce-scatter and the resharding wait for it too."""
    for unit in units:
        if keeps_gathered:
            unit.set_requires_gradient_sync(is_last, recurse=False)
            unit.set_reshard_after_backward(is_last, recurse=False)
        unit.set_requires_all_reduce(is_last, recurse=False)
    units[0].set_is_last_backward(is_last or not keeps_gathered)


def reshard(model: Any) -> None:
    """Put the shards back in every module, even after a pass that an exception has ended."""
    torch_private.end_fsdp_passes(model)
    for unit in units_of(model):
        unit.reshard()


def _outside_inference_mode(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """FSDP2 keeps the buffers that it makes on first use, and inference tensors cannot train."""
    if not torch.is_inference_mode_enabled():
        return nn.Module.__call__(module, *args, **kwargs)
    with torch.inference_mode(False), torch.no_grad():
        return nn.Module.__call__(module, *args, **kwargs)
