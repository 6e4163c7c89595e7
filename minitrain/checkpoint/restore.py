"""Fill the live state from a checkpoint, on any mesh. Every rank must make the same calls."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minitrain.checkpoint.dcp_io import read_tensors
from minitrain.checkpoint.overlay import through_overlay
from minitrain.checkpoint.resume import ResumePoint
from minitrain.checkpoint.state import ADDED, GROUPS, OPTIMIZER, LiveState, entry, optimizer_keys
from minitrain.checkpoint.values import unflatten
from minitrain.errors import CheckpointError
from minitrain.optim import MomentOptimizer
from minitrain.optim.state import DTYPES
from minitrain.patterns import matches
from minitrain.runtime.world import World

logger = logging.getLogger(__name__)


def load(start: ResumePoint, state: LiveState, world: World) -> None:
    """The weights and, if the config made the optimizer, its state."""
    with world.storage.sync_errors():
        state.check()
        lacking = set(start.lacking(state.info))
        weights = {k: v for k, v in state.saved_weights().items() if k not in lacking}
        read = partial(read_tensors, folder=start.folder)
        through_overlay(state.info, read, start.manifest.tensors)(weights)
    if not (start.weights_only or start.manifest.optimizer_assigned):
        load_optimizer(start, state, world)


def other_optimizer(start: ResumePoint, state: LiveState) -> str | None:
    """How this rank's optimizer differs in kind from the stored one, if it does."""
    manifest = start.manifest
    for name, _, owner in state.optimized():
        was, now = manifest.optimizers.get(name, "AdamW"), type(owner).__name__
        key = OPTIMIZER + name
        if was != now and (key in manifest.values or f"{key}.step" in manifest.tensors):
            return f"{start.folder} holds the state of {was} for {name}, which now has {now}"
    return None


@torch.no_grad()
def load_optimizer(start: ResumePoint, state: LiveState, world: World) -> None:
    manifest, tensors = start.manifest, dict[str, Tensor]()
    frozen_then = manifest.config["training"].get("freeze", ())
    converting: dict[MomentOptimizer, dict[Tensor, dict[str, Tensor]]] = {}
    with world.storage.sync_errors():
        if difference := other_optimizer(start, state):
            raise CheckpointError(
                f"{difference}.\nRestore the optimizer's settings, or take just the weights with "
                "checkpoint.initial_load_path and another job.dump_folder."
            )
        for name, parameter, owner in state.optimized():
            if not parameter.requires_grad and not matches(name, frozen_then):
                continue  # newly frozen. One that a loop had unfrozen will be unfrozen again.
            if isinstance(owner, MomentOptimizer) and f"{OPTIMIZER}{name}.step" in manifest.tensors:
                state_dtype = _stored_dtype(start, name, parameter, owner)
                if owner.declare_state(parameter, state_dtype) != owner.declare_state(parameter):
                    stored = owner.new_state(parameter, state_dtype)
                    converting.setdefault(owner, {})[parameter] = stored
                elif not (stored := owner.state[parameter]):
                    stored.update(owner.new_state(parameter))
                tensors |= optimizer_keys(name, stored)
            if node := manifest.values.get(OPTIMIZER + name):
                owner.state[parameter].update(unflatten(node, manifest.tensors, tensors, parameter))
        read_tensors(tensors, start.folder)
        for number, settings in load_group_settings(start, state).items():
            logger.info("Optimizer group %d goes on with %s, as the run had set.", number, settings)
    for owner, others in converting.items():
        was = manifest.config["optimizer"]["state_dtype"]
        logger.warning("Converting the optimizer state from %s to %s.", was, owner.state_dtype)
        owner.adopt(others)


def _stored_dtype(start: ResumePoint, name: str, parameter: Tensor, owner: MomentOptimizer) -> str:
    for state_dtype in DTYPES:
        forms = optimizer_keys(name, owner.declare_state(parameter, state_dtype))
        if all(start.manifest.tensors.get(key) == entry(*form) for key, form in forms.items()):
            return state_dtype
    raise CheckpointError(f"{start.folder} holds other state for {name} than its optimizer keeps.")


def load_group_settings(start: ResumePoint, state: LiveState) -> dict[int, dict[str, Any]]:
    changes, groups = (
        _read(start, start.manifest.values.get(GROUPS), None) or {},
        state.optimizer.param_groups,
    )
    if max(changes, default=-1) >= len(groups):
        raise CheckpointError(
            f"{start.folder} has settings for more optimizer groups than there are."
        )
    for number, settings in changes.items():
        groups[number].update(settings)
    return changes


def load_added(start: ResumePoint, state: LiveState, name: str, world: World) -> None:
    stateful, node = state.added[name], start.manifest.values[ADDED + name]
    with world.storage.sync_errors():
        like = dict(state.model.named_parameters()) | dict(stateful.state_dict())
        elsewhere = state.info.tensors.keys() - state.model.tensors().keys()
        stateful.load_state_dict(_read(start, _without(node, set(map(repr, elsewhere))), like))


def _without(node: Any, keys: set[str]) -> Any:
    """What is kept under the name of another pipeline rank's parameter is that rank's."""
    if not (isinstance(node, dict) and "dict" in node):
        return node
    return {"dict": {k: _without(v, keys) for k, v in node["dict"].items() if k not in keys}}


def _read(start: ResumePoint, node: Any, like: Any) -> Any:
    tensors: dict[str, Tensor] = {}
    value = unflatten(node, start.manifest.tensors, tensors, like)
    if tensors:
        read_tensors(tensors, start.folder)
    return value
