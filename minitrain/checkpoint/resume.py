"""Choose the checkpoint that a run starts from, and check that it fits."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from minitrain.checkpoint.manifest import DamagedCheckpoint, Manifest
from minitrain.checkpoint.overlay import overlay_of, packed_tensors
from minitrain.checkpoint.state import declare_tensors, kind_of, show
from minitrain.checkpoint.store import DAMAGE_NOTE, Steps, is_checkpoint
from minitrain.config.schema import CheckpointConfig
from minitrain.errors import CheckpointError, differences, listed
from minitrain.models.info import ModelInfo
from minitrain.patterns import NAME_THE_NEW, matches
from minitrain.runtime.config_json import CUSTOM_CONVERTERS, CUSTOM_NAME, EXTRA_LAYER_KEYS
from minitrain.runtime.remote import Folder, folder_at
from minitrain.runtime.world import World

logger = logging.getLogger(__name__)

_NOT_ARCHITECTURE = {
    "max_position_embeddings", "initializer_range", "bos_token_id", "eos_token_id", "pad_token_id",
    "rope_theta", "rope_scaling",  # the old spelling of rope_parameters
    CUSTOM_NAME, *EXTRA_LAYER_KEYS,  # the tensors' names show those layers
}  # fmt: skip
_ROPE = {"rope_parameters", "rope_local_base_freq"}
_RESTORE = (
    "Restore the model's settings, or use another job.dump_folder. "
    "The rope settings may change together with a longer training.seq_len."
)


@dataclass(frozen=True)
class ResumePoint:
    folder: Folder
    manifest: Manifest
    weights_only: bool = False
    is_own: bool = True
    """False for `checkpoint.initial_load_path`."""

    def lacking(self, info: ModelInfo) -> list[str]:
        """The model's tensors that are absent here, or have another form."""
        wanted, stored = declare_tensors(info, None), self._weights(info)
        return [name for name in wanted if stored.get(name) != wanted[name]]

    def _weights(self, info: ModelInfo) -> dict[str, Any]:
        stored = {k: v for k, v in self.manifest.tensors.items() if kind_of(k) == "weights"}
        wanted, packed = declare_tensors(info, None), packed_tensors(info)
        # These may be in the base, in another compute dtype, or packed for another mesh.
        for name in info.base_names:
            found, shape = stored.get(name, {}).get("shape", []), [*info.tensors[name].shape]
            is_packed = name in packed and found and stored[name]["dtype"] == wanted[name]["dtype"]
            if self.manifest.base or found == shape or (is_packed and found[:-1] == shape[:-1]):
                stored[name] = wanted[name]
        return stored

    def _check_overlay(self, info: ModelInfo, advice: str) -> None:
        was, overlay = self.manifest.adapter, overlay_of(info)
        if was == (overlay and overlay.describe()) or (self.weights_only and not was):
            return
        changes = "an adapter, which this run lacks"
        if overlay and not (changes := overlay.changes_since(was or {}, self.weights_only)):
            return
        raise CheckpointError(
            f"{self.folder} was trained with {changes}.\n"
            f"{advice} `minitrain export` merges an adapter."
        )

    def check_model(
        self, info: ModelInfo, new: Sequence[str] = (), seq_len: int = 0, advice: str = _RESTORE
    ) -> None:
        """If only weights are taken, those that match a pattern in `new` may be lacking."""
        self._check_overlay(info, advice)
        stored, wanted = self._weights(info), declare_tensors(info, None)
        if self.weights_only:  # what converters add may come, and extra layers may go
            layers = info.config.num_hidden_layers
            extra = {name for name in (*stored, *wanted) if _layer_number(name) >= layers}
            absent = info.added.keys() - stored.keys()
            if self.manifest.model["num_hidden_layers"] == layers:
                stored = {k: v for k, v in stored.items() if k in wanted or k not in extra}
            else:  # a stored layer of that number would be an ordinary one
                absent -= extra
            stored |= {k: wanted[k] for k in self.lacking(info) if k in absent or matches(k, new)}
        changes = differences(stored, wanted, show)
        if not (changes or self.weights_only):
            # A setting that only this version knows cannot have been changed by the user.
            is_extension = seq_len > self.manifest.config["training"]["seq_len"]
            free = _NOT_ARCHITECTURE | _ROPE if is_extension else _NOT_ARCHITECTURE
            was = {k: v for k, v in self.manifest.model.items() if k not in free}
            was.setdefault(CUSTOM_CONVERTERS, None)
            changes = differences(was, {key: info.hf_config.get(key) for key in was}, repr)
            original = info.config.rope_parameters.original_max_position_embeddings or 0
            if is_extension and original > (
                known := self.manifest.model["max_position_embeddings"]
            ):
                logger.warning(
                    f"The rope's original_max_position_embeddings is {original}, but {self.folder} "
                    f"has a context of {known}. Set it in model.overrides.rope_scaling."
                )
        if changes:
            raise CheckpointError(
                f"{self.folder} holds another model:\n  {listed(changes)}.\n"
                + (NAME_THE_NEW if self.weights_only else advice)
            )

    def check_settings(self, info: ModelInfo, overrides: Mapping[str, Any]) -> None:
        """Weights mean something else under other settings, though their shapes may fit."""
        was = {
            key: value for key, value in self.manifest.model.items() if key not in _NOT_ARCHITECTURE
        }
        now = {key: info.hf_config.get(key) for key in was}
        if not (changes := differences(was, now)):
            return
        # Each change is meant if model.overrides makes it of the checkpoint's own model too.
        message = f"The model differs from that of {self.folder}: {listed(changes)}."
        if was["model_type"] == now["model_type"]:
            stored = info.spec.config_class.from_hf(self.manifest.model, str(self.folder))
            meant = json.loads(json.dumps(stored.overridden(overrides).to_hf()))
            unmeant = [key for key in now if key in meant and was[key] != now[key] != meant[key]]
            if unmeant:
                raise CheckpointError(
                    f"{message}\nSet {listed(unmeant)} in model.overrides, to either value."
                )
        logger.warning("%s", message)

    def check_data(self, record: Mapping[str, Any], allow_change: bool) -> None:
        if self.weights_only or self.manifest.data["fingerprint"] == record["fingerprint"]:
            return
        was = {key: value for key, value in self.manifest.data.items() if key != "phase"}
        changes = listed(differences(was, record, repr))
        message = f"The data differs from what {self.folder} was trained on: {changes}."
        if not allow_change:
            raise CheckpointError(
                f"{message}\nRestore it, or let each source go on where it stopped with "
                "--checkpoint.allow_data_change."
            )
        logger.warning("%s", message)


def _layer_number(name: str) -> int:
    found = re.match(r"model\.\w+\.(\d+)\.", name)
    return int(found[1]) if found else -1


def list_checkpoints(store: Steps, world: World) -> dict[int, Folder]:
    """By step and newest first, as rank 0 sees them. Every rank must call this."""
    with world.control.sync_errors():
        names = store.names() if world.rank == 0 else {}
    return {step: store.folder / name for step, name in world.control.broadcast(names).items()}


def find_start(
    settings: CheckpointConfig, saved: Mapping[int, Folder], place: Folder, world: World
) -> ResumePoint | None:
    """The newest intact one of those `saved` in `place`, else `initial_load_path`. Every rank must
    call this."""
    steps = list(saved)
    if settings.load_step >= 0:
        if settings.load_step not in steps:
            advice = (
                f"It has {listed(steps) or 'none'}" if settings.enable else "Enable checkpoints"
            )
            raise CheckpointError(
                f"checkpoint.load_step = {settings.load_step} is not in {place}. {advice}."
            )
        steps = [settings.load_step]
    folders = [saved[step] for step in steps]
    weights_only = False
    if not folders and settings.initial_load_path:
        folders = [folder_at(settings.initial_load_path)]
        weights_only = settings.initial_load_model_only
        with world.control.sync_errors():
            if not is_checkpoint(folders[0]):
                raise CheckpointError(
                    f'checkpoint.initial_load_path = "{folders[0]}" is not a step-N folder. '
                    "For a Hugging Face folder, use model.from_pretrained."
                )

    damaged: dict[Folder, str] = {}
    for folder in folders:
        try:
            manifest = read_verified(folder, world)
        except DamagedCheckpoint as error:
            damaged[folder] = str(error)
            continue
        for skipped, fault in damaged.items():
            logger.warning("%s is damaged: %s. It is kept; using %s.", skipped, fault, folder.name)
            if world.rank == 0:
                with suppress(OSError):
                    (skipped / DAMAGE_NOTE).write_text(f"{fault}\n")
        return ResumePoint(folder, manifest, weights_only, is_own=bool(steps))
    if damaged:
        raise CheckpointError(
            f"No intact checkpoint to start from: {listed(damaged.values())}.\n"
            "Restore the files, or move the damaged folders away to start afresh."
        )
    return None


def read_verified(folder: Folder, world: World) -> Manifest:
    """Every rank must call this, and checks its share of the files."""
    with world.storage.sync_errors():
        manifest = Manifest.read(folder)
        if faults := manifest.damage(folder, list(manifest.files)[world.rank :: world.size]):
            raise DamagedCheckpoint(listed(faults))
    return manifest
