"""A loss with a weight for each token, and a script that puts the weights in the batch.

torchrun --standalone --nproc-per-node 2 -m examples.token_weights --config debug.toml
"""

import torch
from torch import Tensor

from minitrain import Trainer, load_config
from minitrain.cpu import tune_process
from minitrain.training import Objective, Predictions, Term


class WeightedLoss(Objective):
    """The mean cross-entropy under `batch["weights"]`. The plain mean is logged beside it."""

    def __init__(self) -> None:
        self.terms = {"loss": Term(per="weight"), "plain_loss": Term(per="labels", weight=0)}

    def count(self, batch: dict) -> dict[str, float]:
        weight = batch["weights"][batch["labels"] >= 0].sum()
        return super().count(batch) | {"weight": float(weight)}

    def sums(self, predictions: Predictions, batch: dict) -> dict[str, Tensor]:
        losses = -predictions.log_probs  # [B, S], and 0 where there is no label
        return {"loss": (losses * batch["weights"]).sum(), "plain_loss": losses.sum()}


class SpacesCountLess(Trainer):
    def next_batch(self) -> dict:
        batch = super().next_batch()
        return batch | {"weights": torch.where(batch["labels"] == ord(" "), 0.1, 1.0)}


if __name__ == "__main__":
    trainer = SpacesCountLess(load_config())
    trainer.objective = WeightedLoss()
    if trainer.world.device.type == "cpu":
        tune_process()
    trainer.train()
