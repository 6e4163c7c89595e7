"""Write the completions of each logged step to `rollouts/`, and show a few in TensorBoard."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from minitrain.files import staged
from minitrain.hooks.writers import TensorBoard
from minitrain.training import Hook
from minitrain.training.step import StepResult

if TYPE_CHECKING:
    from minitrain import Trainer

FOLDER, SHOWN = "rollouts", 4


class RolloutLog(Hook):
    every_update = True

    def setup(self, trainer: "Trainer") -> None:
        self._trainer, self._has_written = trainer, False
        trainer.folder.logs.append(FOLDER)
        trainer.add_writer(self._write)

    def after_step(self, trainer: "Trainer", result: StepResult) -> None:
        taken = {*result.metrics, *vars(result), "aux_loss", "epoch", "n_tokens_seen"}
        for name, value in getattr(trainer.objective, "logged", {}).items():
            result.metrics["logged/" * (name in taken) + name] = value

    def _write(self, step: int, scalars: Mapping[str, float]) -> None:
        objective: Any = self._trainer.objective
        folder = self._trainer.folder.path / FOLDER
        if "loss" in scalars:
            if not self._has_written:  # an interrupted run may have gone past its last checkpoint
                self._has_written = True
                for path in folder.glob("*.jsonl"):
                    found = re.fullmatch(r"(?:step|validation)-(\d+)", path.stem)
                    if found and int(found[1]) >= step:
                        path.unlink()
            groups = [group for batch in objective.trained.values() for group in batch]
            self._save("step", step, groups)
        if "val_loss" in scalars:
            self._save("validation", step, objective.held_out.values())

    def _save(self, kind: str, step: int, groups: Iterable) -> None:
        trainer, records = self._trainer, [[*group.records()] for group in groups]
        with staged(trainer.folder.path / FOLDER / f"{kind}-{step}.jsonl") as path:
            lines = (json.dumps(row, default=str) + "\n" for group in records for row in group)
            path.write_text("".join(lines))
        # Not to W&B or a script's writers: prompts are training data.
        for board in (x for x in trainer.metrics.writers if isinstance(x, TensorBoard)):
            for number, (first, *_) in enumerate(records[:SHOWN]):
                fields = {
                    key: first[key] for key in ("prompt", "completion", "reward") if key in first
                }
                text = "\n\n".join(f"{key}:\n{value}" for key, value in fields.items())
                board.write_text(step, f"rollouts/{kind}/{number}", text)
