"""Log a hash of the weights after each step, and keep what they depend on in checkpoints."""

from typing import TYPE_CHECKING, Any

import torch

from minitrain.guards.weights_hash import WeightsHash
from minitrain.methods.exact import fingerprint
from minitrain.training import Hook
from minitrain.training.step import StepResult

if TYPE_CHECKING:
    from minitrain import Trainer


class HashWeights(Hook):
    every_update = True

    def setup(self, trainer: "Trainer") -> None:
        config, resumed, world = trainer.config, trainer.checkpoints.resumed, trainer.world
        self.hash = WeightsHash(trainer.model, trainer.mesh)
        trainer.metrics.weights_hash = self.hash()
        self._numerics = fingerprint.describe(
            config, trainer.dims, world.device, trainer.dtype, trainer.compiled
        )
        fingerprint.check(self._numerics, resumed, world.control)
        if resumed and resumed.recipe:
            # Or a replay would take a later checkpoint's numerics for those of the earlier steps.
            same_data = resumed.data["fingerprint"] == trainer.data.record["fingerprint"]
            trainer.folder.begins_segment = resumed.recipe != self._numerics or not same_data
        threads = f" on {torch.get_num_threads()} thread(s) per rank" * (world.device.type == "cpu")
        trainer.summary.compute.append(f"exact{threads}")

    def after_step(self, trainer: "Trainer", result: StepResult) -> None:
        with trainer.world.watch.phase("update"):
            result.weights_hash = self.hash()

    def on_save(self, trainer: "Trainer") -> dict[str, Any]:
        return {"recipe": self._numerics}


class NoteIfOnceExact(Hook):
    def setup(self, trainer: "Trainer") -> None:
        if (resumed := trainer.checkpoints.resumed) and resumed.recipe:
            fingerprint.check(None, resumed, trainer.world.control)
            trainer.folder.begins_segment = True
