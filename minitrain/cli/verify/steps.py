"""The trial's steps. As a program, this is one rank of the mesh under test."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from minitrain.batch import NO_LABEL
from minitrain.checkpoint.dcp_io import pieces_of, write_pieces
from minitrain.cli.verify.trial import STEPS
from minitrain.config import Config
from minitrain.errors import CheckpointError, listed
from minitrain.shards import local
from minitrain.training.trainer import Trainer


def quiet_trainer(config: Config) -> Trainer:
    logging.disable(logging.INFO)
    return Trainer(config)


def step(trainer: Trainer, look: Callable[[dict[str, Tensor]], None]) -> None:
    """One step on a batch with uneven labels. `look` gets the gradients before clipping."""
    batch = trainer.next_batch()
    ids = batch["input_ids"]
    batch["labels"] = batch["labels"].masked_fill(ids % 4 == 0, NO_LABEL)
    if trainer.config.data.document_masks:
        columns = torch.arange(ids.shape[1])
        batch["positions"] = columns - (columns * (ids % 8 == 0)).cummax(1).values
    trainer.forward_backward(batch)
    trainer.reduce_gradients()
    parameters = trainer.model.named_parameters()
    look({name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in parameters})
    trainer.update()


def gradients_folder(config: Config, number: int) -> Path:
    return Path(config.job.dump_folder, f"gradients-{number}")


def run_on_mesh(config: Config) -> None:
    trainer = quiet_trainer(config)

    def record(gradients: dict[str, Tensor]) -> None:
        folder = gradients_folder(config, trainer.progress.step + 1)
        write_pieces(pieces_of(gradients), folder, trainer.world.storage.group)

    for number in range(1, STEPS + 1):
        step(trainer, record)
        if number == STEPS - 1:
            trainer.save()
    trainer.close()

    resumed = quiet_trainer(config)
    step(resumed, lambda _: None)
    with resumed.world.control.together():
        pairs = zip(trainer.model.tensors().items(), resumed.model.tensors().values())
        if changed := [name for (name, a), b in pairs if not torch.equal(local(a), local(b))]:
            raise CheckpointError(
                f"A step after a resume gives other values for {listed(changed)}."
            )
    resumed.close()
