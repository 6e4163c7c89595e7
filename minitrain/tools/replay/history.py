"""What a dump folder says of each step: its config, its hash and its checkpoint. It only reads."""

import dataclasses
import logging
import math
from functools import cached_property
from typing import Any

from minitrain.checkpoint import Manifest
from minitrain.checkpoint.bucket import open_store, store_of_run
from minitrain.checkpoint.checkpointer import LAST
from minitrain.checkpoint.inputs import named_weights
from minitrain.checkpoint.mirror import logs_of
from minitrain.checkpoint.store import DAMAGE_NOTE, is_checkpoint
from minitrain.config import Config, from_settings, load_config, with_settings
from minitrain.config.load import changed_keys
from minitrain.errors import CheckpointError, ConfigError, listed
from minitrain.runtime.remote import Folder, RemotePath, folder_at, on_disk_file
from minitrain.runtime.run_folder import METRICS, earlier_configs, owner_of, read_metrics

logger = logging.getLogger(__name__)


class History:
    def __init__(self, run: Folder, overrides: dict[str, Any]) -> None:
        if not ((logs := logs_of(run)) / "config.toml").is_file():
            raise ConfigError(
                f"{run} has no config.toml. Give the job.dump_folder of a run, "
                "or the URL that was its checkpoint.folder."
            )
        self.run, self.overrides, self._owner = run, overrides, owner_of(logs)
        files = [*sorted(earlier_configs(logs).items()), (math.inf, logs / "config.toml")]
        self.configs = {end: _read_config(path) for end, path in files}
        """Each under the last step that it was in force for."""
        if not any(config.training.exact for config in self.configs.values()):
            raise ConfigError(
                f"{run} was trained without training.exact, so other ranks could not repeat it "
                "bit for bit. Resume it with --training.exact, and replay the steps from there."
            )
        records = read_metrics(logs) if (logs / METRICS).exists() else ()
        self.hashes = {step: x["weights_hash"] for step, x in records if "weights_hash" in x}
        self.folders: dict[int, Folder] = {}
        self.manifests: dict[int, Manifest] = {}
        names = {self._overridden(config).checkpoint.folder for config in self.configs.values()}
        if isinstance(run, RemotePath):  # which may have been copied from where the configs say
            moved = overrides.get("checkpoint.folder")
            stores = [open_store(folder_at(moved) if moved else run)]
        else:
            stores = [store_of_run(run, name) for name in sorted({*names, LAST})]
        for store in stores:
            for step, name in store.names().items():
                self._admit(step, store.folder / name)

    def end_of(self, step: int) -> float:
        """The last step of the config that `step` was made with."""
        return next(end for end in self.configs if step <= end)

    def config_of(self, step: int) -> Config:
        return self.configs[self.end_of(step)]

    @cached_property
    def starts(self) -> dict[int, Folder | None]:
        """The steps that a replay can go on from. None stands for the run's starting weights."""
        starts: dict[int, Folder | None] = dict(self.folders)
        first = min(filter(None, self.hashes), default=0)
        settings = self._overridden(self.config_of(first)).checkpoint
        path = folder_at(settings.initial_load_path) if settings.initial_load_path else None
        if path and not is_checkpoint(path):
            logger.warning(
                f"The run began from {path}, which is not there. To replay its first steps, "
                "give --checkpoint.initial_load_path."
            )
        elif path and not settings.initial_load_model_only:
            starts.setdefault(Manifest.read(path).progress.step, path)
        elif first == 1:  # else the log began elsewhere, with configs that are not here
            starts.setdefault(0, None)
        return starts

    def sources_of(self, step: int) -> list[str]:
        """The weights outside the run that the config of `step` begins from."""
        return [*named_weights(dataclasses.asdict(self._overridden(self.config_of(step)))).values()]

    def witness(self, step: int) -> Manifest | None:
        """The checkpoint that best knows `step`'s numerics and data: the next, else the last."""
        alike = sorted(n for n in self.manifests if self.end_of(n) == self.end_of(step))
        return self.manifests[next((n for n in alike if n >= step), alike[-1])] if alike else None

    def _overridden(self, config: Config) -> Config:
        return with_settings(config, self.overrides)

    def _admit(self, step: int, folder: Folder) -> None:
        """A folder may also hold another run's checkpoints, or those of steps that were undone."""
        try:
            manifest = Manifest.read(folder)
        except CheckpointError as error:
            logger.warning("%s is not used: %s.", folder, error)
            return
        configs = from_settings(manifest.config), self.config_of(step)
        if (folder / DAMAGE_NOTE).exists():
            logger.warning("%s is not used: it is damaged.", folder)
        elif self._owner not in (None, manifest.run_id):
            logger.warning("%s is not used: it is another run's.", folder)
        elif changed := changed_keys(*map(dataclasses.asdict, configs)):
            logger.warning("%s is not used: it has another %s.", folder, listed(changed))
        else:
            self.folders[step], self.manifests[step] = folder, manifest


def _read_config(path: Folder) -> Config:
    with on_disk_file(path) as file:
        return load_config([f"--config={file}"])
