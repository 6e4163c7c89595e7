"""Read a spec's tensor-parallel roles, and refuse a plan that would train wrongly in silence."""

import copy

import torch
from torch import nn

from minitrain.errors import ConfigError, did_you_mean
from minitrain.models import Decoder, ModelSpec, Role
from minitrain.nn import CausalAttention, Context, Experts, Linear


def regions(spec: ModelSpec, block: nn.Module) -> dict[str, nn.Module]:
    """The modules of a block that work on whole rows: the parents of its ROW layers."""
    modules = dict(block.named_modules())
    parents = (path.rpartition(".")[0] for path in modules if spec.tp_roles.get(path) is Role.ROW)
    return {path: modules[path] for path in parents}


def check_roles(model: Decoder, degree: int) -> None:
    _check_names(model)
    kinds = {}
    for number, block in model.model.layers.items():
        _check_block(model.spec, block, prefix := f"model.layers.{number}")
        kinds[tuple(path for path, _ in block.named_modules())] = block, prefix
    for block, prefix in kinds.values():
        fault = _dry_run(model, block, prefix, degree)
        if fault and not _dry_run(model, block, prefix, 1):  # else it just needs real values
            raise ConfigError(f"With the layers cut as the TP plan says, {fault}")


def _check_names(model: Decoder) -> None:
    spec = model.spec
    known = {path for block in model.model.layers.values() for path, _ in block.named_modules()}
    # A plan also serves layers that this model lacks but another flavor has.
    for flavor in spec.flavors.values() if spec.tp_roles.keys() - known else ():
        with torch.device("meta"):
            blocks = [spec.block(flavor, number) for number in (0, flavor.num_hidden_layers - 1)]
        known |= {path for block in blocks for path, _ in block.named_modules()}
    if unknown := sorted(spec.tp_roles.keys() - known):
        raise ConfigError(
            f'The TP plan names "{unknown[0]}", but no block has such a module. '
            + did_you_mean(unknown[0], known)
        )


def _check_block(spec: ModelSpec, block: nn.Module, prefix: str) -> None:
    for path, module in block.named_modules():
        name = f"{prefix}.{path}".rstrip(".")
        own = [key for key, _ in module.named_parameters(name, recurse=False)]
        if own and path not in spec.tp_roles and not isinstance(module, Experts):
            raise ConfigError(
                f"The TP plan has no role for {name}, which holds {own[0]}. "
                f'Add "{path}" to the spec\'s tp_roles.'
            )

    cut = {
        path: module
        for path, module in block.named_modules()
        if spec.tp_roles.get(path) in (Role.COLUMN, Role.ROW)
    }
    inside = tuple(f"{path}." for path in regions(spec, block))
    for path, module in block.named_modules():
        if isinstance(module, CausalAttention) and not path.startswith(inside):
            raise ConfigError(
                f"The TP plan gives {prefix}.{path} only a part of each row. "
                "Make its projections COLUMN and ROW layers."
            )
    for path, module in cut.items():
        if type(module) not in (nn.Linear, Linear):
            kind = type(module).__name__
            raise ConfigError(f"The TP plan cuts {prefix}.{path}, a {kind} and not an nn.Linear.")
        around = tuple(region for region in inside if path.startswith(region))
        if len({spec.tp_roles[other] for other in cut if other.startswith(around)}) < 2:
            raise ConfigError(
                f"The TP plan cuts {prefix}.{path}, but COLUMN layers and the ROW layer that "
                "sums them must stand together in one submodule of the block."
            )


def _dry_run(model: Decoder, block: nn.Module, prefix: str, degree: int) -> str | None:
    """Run one rank's share of a block on the meta device. Returns what failed, if anything."""
    block, running = copy.deepcopy(block), [prefix]
    for name, module in block.named_modules(prefix=prefix):
        role = model.spec.tp_roles.get(name.removeprefix(f"{prefix}."))
        if role in (Role.COLUMN, Role.ROW):
            module.weight = nn.Parameter(module.weight.chunk(degree, int(role is Role.ROW))[0])
            module.bias = None
        module.register_forward_pre_hook(lambda *_, name=name: running.append(name))
        module.register_forward_hook(lambda *_: running.pop() and None)
    config, positions = model.config, torch.zeros(1, 2, device="meta")
    tables = config.rope_parameters.tables(positions, config.rotary_size)
    try:
        block(positions.new_empty(1, 2, config.hidden_size), Context(*tables, None, positions > 0))
    except RuntimeError as error:
        return f"{running[-1]} fails: {error}"
    return None
