"""When a run saves: every so many steps, at its end, and when it is stopped."""

import dataclasses
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from minitrain.checkpoint import SavedProgress
from minitrain.checkpoint.checkpointer import LAST
from minitrain.config import METHODS
from minitrain.config.load import changed_keys
from minitrain.errors import CheckpointError, ConfigError, MinitrainError, listed
from minitrain.training import Hook
from minitrain.training.step import StepResult

if TYPE_CHECKING:
    from minitrain import Trainer

logger = logging.getLogger(__name__)

_SHAPE_THE_WEIGHTS = (
    "optimizer.", "lr_scheduler.", "objective.", "moe.", "training.seed", "training.max_norm",
    "training.global_batch_size", "training.freeze", "training.plugins", "data.document_masks",
    "training.mixed_precision_param", *(key for method in METHODS for key in method.trains),
)  # fmt: skip


class Saving(Hook):
    _has_stepped = False  # in this call of `train`
    _is_unsaved = False

    def before_step(self, trainer: "Trainer") -> None:
        if not self._has_stepped:
            trainer.checkpoints.prepare_last()
        self._has_stepped = self._is_unsaved = True

    def after_step(self, trainer: "Trainer", result: StepResult) -> None:
        settings, self._is_unsaved = trainer.config.checkpoint, False
        if not (trainer.is_last_step or result.step % settings.interval == 0):
            return
        if settings.enable:
            in_background = settings.async_mode != "disabled" or settings.uploads
            trainer.save(wait=trainer.is_last_step or not in_background)
        elif trainer.checkpoints.keeps_last:
            self._save_last(trainer)

    def on_end(self, trainer: "Trainer") -> None:
        has_stepped, self._has_stepped = self._has_stepped, False
        step = trainer.progress.step
        trainer.wait_for_save()
        if step < trainer.config.training.steps:
            hint = f" To go on, add --checkpoint.folder {LAST}." * trainer.checkpoints.keeps_last
            logger.info("Stopped on request after step %d.%s", step, hint)
        elif not has_stepped:
            _refuse_unused_changes(trainer)
            logger.warning(
                "The run is at step %d already. Raise training.steps (or epochs) to go on, "
                "or set checkpoint.load_step to go back.",
                step,
            )

    def save(self, trainer: "Trainer", wait: bool, as_last: bool = False) -> None:
        trainer.end_resume()
        trainer.follow_schedule()
        check_weights(trainer)
        fields = {key: x for hook in trainer.hooks for key, x in hook.on_save(trainer).items()}
        now, config = trainer.progress, dataclasses.asdict(trainer.resolved_config)
        progress = SavedProgress(now.step, now.position, now.tokens_seen, now.skipped_in_a_row)
        with trainer.world.watch.phase("checkpoint"):
            trainer.checkpoints.save(progress, trainer.folder.run_id, config, fields, wait, as_last)

    def rescue(self, trainer: "Trainer") -> None:
        """A hook has failed after the last step. Several ranks cannot know that all have."""
        is_wanted = trainer.config.checkpoint.enable is not False and self._is_unsaved
        if is_wanted and trainer.is_last_step and trainer.world.size == 1:
            with suppress(MinitrainError):
                self.save(trainer, wait=True, as_last=trainer.checkpoints.keeps_last)

    def _save_last(self, trainer: "Trainer") -> None:
        try:
            trainer.checkpoints.state.contents(trainer.world.control, trainer.dims.pp)
        except CheckpointError as error:  # nobody asked for a resume, so the weights will do
            logger.warning("%s\nOnly the weights are kept.", error)
            trainer.export()
        else:
            self.save(trainer, wait=True, as_last=True)


class SaveCheck(Hook):
    every_update = True

    def after_step(self, trainer: "Trainer", result: StepResult) -> None:
        with trainer.world.watch.phase("update"):
            trainer.checkpoints.check_early()


def check_weights(trainer: "Trainer") -> None:
    """Before they are written."""
    trainer.folder.require_ours()
    trainer.wait_for_save()
    trainer.engine.reshard()
    with trainer.world.watch.phase("checkpoint"), trainer.world.control.sync_errors():
        trainer.checkpoints.state.check()
    trainer.check_replicas()


def _refuse_unused_changes(trainer: "Trainer") -> None:
    """A finished run takes no step, so a new setting would pass for one that was used."""
    resumed, step = trainer.checkpoints.resumed, trainer.progress.step
    if not resumed or resumed.progress.step < step:
        return
    if step > trainer.config.training.steps and trainer.config.checkpoint.load_step < 0:
        raise ConfigError(
            f"The run in {trainer.folder.path} is at step {step}, past the end that the config "
            "asks for. To go back, set checkpoint.load_step, or use another job.dump_folder."
        )
    changed = changed_keys(resumed.config, dataclasses.asdict(trainer.resolved_config))
    unused = [key for key in changed if key.startswith(_SHAPE_THE_WEIGHTS)]
    if resumed.data["fingerprint"] != trainer.data.record["fingerprint"]:
        unused.append("the data")
    if unused:
        raise ConfigError(
            f"The run in {trainer.folder.path} has ended at step {step}, so the change of "
            f"{listed(unused)} would do nothing. For a new run, use another job.dump_folder. "
            "To go on, raise training.steps."
        )
