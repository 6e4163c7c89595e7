"""Read a spec's tensor-parallel roles, and refuse a plan that would train wrongly in silence."""

import copy
import dataclasses
import math

import torch
from torch import nn

from minitrain.errors import ConfigError, did_you_mean
from minitrain.guards.probe import AnyKeys, distinct_blocks
from minitrain.models import Decoder, ModelSpec, Role
from minitrain.nn import Experts, Linear, TokenMixer
from minitrain.nn.context import SequenceShard


def check_tp_plan(model: Decoder, degree: int) -> None:
    _check_names(model)
    for number, block in model.blocks():
        _check_block(model.spec, block, f"model.layers.{number}")
    for number, block in distinct_blocks(model).items():
        fault = _dry_run(model, block, number, degree)
        if fault and not _dry_run(model, block, number, 1):  # else it just needs real values
            raise ConfigError(f"With the layers sharded as the TP plan says, {fault}")


def _check_names(model: Decoder) -> None:
    spec = model.spec
    known = {path for _, block in model.blocks() for path, _ in block.named_modules()}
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
    modules = dict(block.named_modules())
    sharded = [path for path in modules if spec.tp_roles.get(path) in (Role.COLUMN, Role.ROW)]
    # These say for themselves what becomes of all that is inside them.
    self_declared = [path for path in modules if isinstance(modules[path], Experts | TokenMixer)]
    covered = tuple(f"{path}." for path in (*sharded, *self_declared))
    for path, module in modules.items():
        name = f"{prefix}.{path}".rstrip(".")
        own = [key for key, _ in module.named_parameters(name, recurse=False)]
        if own and path not in spec.tp_roles and not f"{path}.".startswith(covered):
            raise ConfigError(
                f"The TP plan has no role for {name}, which holds {own[0]}. "
                f'Add "{path}" to the spec\'s tp_roles.'
            )

    inside = tuple(f"{path}." for path in spec.tp_regions(block))
    for path, module in modules.items():
        if isinstance(module, TokenMixer) and not path.startswith(inside):
            raise ConfigError(
                f"The TP plan gives {prefix}.{path} only a part of each sequence. "
                "Make its projections COLUMN and ROW layers."
            )
    for path in sharded:
        if not isinstance(modules[path], nn.Linear):
            kind = type(modules[path]).__name__
            raise ConfigError(f"The TP plan shards {prefix}.{path}, a {kind}, not an nn.Linear.")
        around = tuple(region for region in inside if path.startswith(region))
        if len({spec.tp_roles[other] for other in sharded if other.startswith(around)}) < 2:
            raise ConfigError(
                f"The TP plan shards {prefix}.{path}, but COLUMN layers and the ROW layer that "
                "sums them must stand together in one submodule of the block."
            )


def _dry_run(model: Decoder, block: nn.Module, number: int, degree: int) -> str | None:
    """Run one rank's share of a block on the meta device. Returns what failed, if anything."""
    prefix = f"model.layers.{number}"
    block, running = copy.deepcopy(block), [prefix]

    def leave(*_: object) -> None:
        running.pop()

    for path, module in list(block.named_modules()):
        role = model.spec.tp_roles.get(path)
        if role in (Role.COLUMN, Role.ROW):  # a plain layer of that share's shape
            shape = module.weight.chunk(degree, int(role is Role.ROW))[0].shape
            outputs, heads = shape[0], model.kv_heads_in(number)
            if model.spec.is_kv_projection(path) and heads % degree:  # replicated heads
                outputs = module.out_features * math.lcm(heads, degree) // (heads * degree)
            block.set_submodule(path, Linear(shape[1], outputs, device="meta"))
        elif isinstance(module, TokenMixer) and [*module.parameters(), *module.buffers()]:
            return None  # it is given its heads' share of them only on a mesh
    for name, module in block.named_modules(prefix=prefix):
        module.register_forward_pre_hook(lambda *_, name=name: running.append(name))
        module.register_forward_hook(leave)
    positions = torch.zeros(1, 2, dtype=torch.int64, device="meta")
    context = model.context(positions, AnyKeys(positions))
    context = dataclasses.replace(context, shard=SequenceShard(tp=degree))
    x = torch.empty(1, 2, model.config.hidden_size, device="meta")
    sizes = (kind.shape(x.shape, degree)[2:] for kind in model.passing.taken(number))
    try:
        block(x, context, *(x.new_empty(1, 2, *size) for size in sizes))
    except Exception as error:  # a block is a program, and can raise anything
        return f"{running[-1]} fails: {error}"
    return None
