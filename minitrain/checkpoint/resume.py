"""Choose the checkpoint that a run starts from, check that it fits, and load it."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minitrain.checkpoint.dcp_io import read_tensors
from minitrain.checkpoint.manifest import DamagedCheckpoint, Manifest
from minitrain.checkpoint.state import OPTIMIZER, State, declare_tensors, optimizer_keys, show
from minitrain.checkpoint.store import DAMAGE_NOTE, Store, is_checkpoint
from minitrain.config.schema import Checkpoint
from minitrain.errors import CheckpointError, listed
from minitrain.models.info import ModelInfo
from minitrain.optim.state import new_state
from minitrain.runtime.world import World

logger = logging.getLogger(__name__)

_NOT_ARCHITECTURE = {
    "max_position_embeddings", "initializer_range", "bos_token_id", "eos_token_id", "pad_token_id",
    "rope_theta", "rope_scaling",  # the old spelling of rope_parameters
}  # fmt: skip


@dataclass(frozen=True)
class Start:
    folder: Path
    manifest: Manifest
    weights_only: bool = False

    def check_model(self, outline: ModelInfo) -> None:
        stored = {k: v for k, v in self.manifest.tensors.items() if not k.startswith(OPTIMIZER)}
        changes = _differences(stored, declare_tensors(outline, None), show)
        if not (changes or self.weights_only):
            # A setting that only this version knows cannot have been changed by the user.
            was = {k: v for k, v in self.manifest.model.items() if k not in _NOT_ARCHITECTURE}
            changes = _differences(was, {key: outline.hf_config.get(key) for key in was}, repr)
        if changes:
            raise CheckpointError(
                f"{self.folder} holds another model:\n  {listed(changes)}.\n"
                "Restore the model's settings, or use another job.dump_folder."
            )

    def check_data(self, record: Mapping[str, Any], allow_change: bool) -> None:
        if self.weights_only or self.manifest.data["fingerprint"] == record["fingerprint"]:
            return
        changes = listed(_differences(self.manifest.data, record, repr))
        message = f"The data differs from what {self.folder} was trained on: {changes}."
        if not allow_change:
            raise CheckpointError(
                f"{message}\nRestore it, or go on at the same position in the new data with "
                "--checkpoint.allow_data_change."
            )
        logger.warning("%s", message)


def find_start(settings: Checkpoint, store: Store, world: World) -> Start | None:
    """The newest whole checkpoint, else `initial_load_path`. Every rank must call this."""
    steps = world.control.from_first(store.steps()) if settings.enable else []
    if settings.load_step >= 0 and (steps or not settings.initial_load_path):
        if settings.load_step not in steps:
            advice = (
                f"It has {listed(steps) or 'none'}" if settings.enable else "Enable checkpoints"
            )
            raise CheckpointError(
                f"checkpoint.load_step = {settings.load_step} is not in {store.folder}. {advice}."
            )
        steps = [settings.load_step]
    folders = [store.path(step) for step in steps]
    weights_only = False
    if not folders and settings.initial_load_path:
        folders = [Path(settings.initial_load_path).expanduser()]
        weights_only = settings.initial_load_model_only
        with world.control.together():
            if not is_checkpoint(folders[0]):
                raise CheckpointError(
                    f'checkpoint.initial_load_path = "{folders[0]}" is not a step-N folder. '
                    "For a Hugging Face folder, use model.from_pretrained."
                )

    damaged: dict[Path, str] = {}
    for folder in folders:
        try:
            manifest = _verified(folder, world)
        except DamagedCheckpoint as error:
            damaged[folder] = str(error)
            continue
        for skipped, fault in damaged.items():
            logger.warning("%s is damaged: %s. It is kept; using %s.", skipped, fault, folder.name)
            if world.rank == 0:
                with suppress(OSError):
                    (skipped / DAMAGE_NOTE).write_text(f"{fault}\n")
        return Start(folder, manifest, weights_only)
    if damaged:
        raise CheckpointError(
            f"No whole checkpoint to start from: {listed(damaged.values())}.\n"
            "Restore the files, or move the damaged folders away to start afresh."
        )
    return None


def _verified(folder: Path, world: World) -> Manifest:
    with world.storage.together():
        manifest = Manifest.read(folder)
        if faults := manifest.damage(folder, list(manifest.files)[world.rank :: world.size]):
            raise DamagedCheckpoint(listed(faults))
    return manifest


def load(start: Start, state: State, world: World) -> None:
    optimizer, tensors = state.optimizer, state.weights()
    stored_dtype = start.manifest.config["optimizer"]["state_dtype"]
    foreign = {}
    with world.storage.together():
        state.check()
        if not start.weights_only:
            declared = declare_tensors(state.outline, stored_dtype)
            if changes := _differences(start.manifest.tensors, declared, show):
                raise CheckpointError(f"{start.folder} holds other state: {listed(changes)}.")
            for parameter, name in optimizer.names.items():
                if stored_dtype != optimizer.state_dtype:
                    foreign[parameter] = new_state(parameter, stored_dtype)
                tensors |= optimizer_keys(name, foreign.get(parameter, optimizer.state[parameter]))
        read_tensors(tensors, start.folder)
    if foreign:
        logger.warning(
            "Converting the optimizer state from %s to %s.", stored_dtype, optimizer.state_dtype
        )
        optimizer.adopt(foreign)


def _differences(was: Mapping[str, Any], now: Mapping[str, Any], describe: Any) -> list[str]:
    return [
        f"{key} was {describe(was.get(key))} and is now {describe(now.get(key))}"
        for key in {**was, **now}
        if was.get(key) != now.get(key)
    ]
