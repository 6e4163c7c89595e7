"""When a run writes `hf/`."""

import dataclasses
import logging
from typing import TYPE_CHECKING

from minitrain.checkpoint import inputs
from minitrain.checkpoint.overlay import Overlay, overlay_of
from minitrain.checkpoint.store import require_room
from minitrain.config import Config
from minitrain.errors import ConfigError, listed
from minitrain.hf.export import Export
from minitrain.hf.replace import Staging
from minitrain.hf.upload import BucketStaging
from minitrain.hooks.saving import check_weights
from minitrain.models.info import ModelInfo
from minitrain.runtime.config_json import CUSTOM_CONVERTERS
from minitrain.runtime.elastic import count_hosts
from minitrain.runtime.run_folder import RunFolder
from minitrain.training import Hook

if TYPE_CHECKING:
    from minitrain import Trainer

logger = logging.getLogger(__name__)


class Exporting(Hook):
    def __init__(
        self, config: Config, info: ModelInfo, folder: RunFolder, is_new_run: bool
    ) -> None:
        if (config.checkpoint.exports or overlay_of(info)) and is_new_run:
            inputs.refuse_own_export(dataclasses.asdict(config), folder.path)
        self._export = Export(info, config.checkpoint.export_dtype)
        if config.checkpoint.exports:  # the weights pass through a float32 copy
            hosts = 1 if folder.is_shared else count_hosts()
            require_room(folder.path, (self._export.size + 4 * info.n_parameters) // hosts)

    def on_end(self, trainer: "Trainer") -> None:
        settings = trainer.config.checkpoint
        is_stopped = trainer.progress.step < trainer.config.training.steps
        # A stopped run's checkpoint has the weights, and a scheduler will not wait for more.
        if settings.exports and not (is_stopped and settings.enable):
            trainer.export()
        elif trainer.checkpoints.state.base and settings.enable is not False and not is_stopped:
            self.export(trainer, overlay_only=True)

    def export(self, trainer: "Trainer", overlay_only: bool = False) -> None:
        info, folder = trainer.info, trainer.folder.path
        if overlay_of(info):  # which names its base
            inputs.refuse_own_export(dataclasses.asdict(trainer.config), folder)
        elif overlay_only:
            raise ConfigError("export(merged=False) writes an adapter, and this run has none.")
        check_weights(trainer)
        state, origin = trainer.checkpoints.state, (trainer.folder.run_id, trainer.progress.step)
        staging, places = Staging(trainer.world.storage), list[object]([folder])
        if uploader := trainer.checkpoints.uploader:
            trainer.checkpoints.claim()
            staging = BucketStaging(staging.channel, uploader.store, trainer.folder.is_shared)
            places = [*places[: trainer.folder.is_shared], uploader.store.folder]
        with trainer.world.watch.phase("export"):
            self._export.from_live(
                state, staging, folder / "hf", trainer.tokenizer, *origin, overlay_only
            )
        written = ["hf"] * (not overlay_only) + [Overlay.FOLDER] * bool(overlay_of(info))
        logger.info(
            "Exported %s", listed(f"{place}/{name}" for place in places for name in written)
        )
        own = [
            trainer.model.custom_name,
            *(x["name"] for x in info.hf_config.get(CUSTOM_CONVERTERS, ())),
        ]
        if names := listed(filter(None, own)):
            kind = info.spec.hf_architecture
            logger.info("Other programs will load it as a %s, and not as %s.", kind, names)
