"""The trial's steps, on one process and on each rank of the mesh under test."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from minitrain.checkpoint.dcp_io import pieces_of, write_pieces
from minitrain.config import Config
from minitrain.data.batch import NO_LABEL, Batch
from minitrain.errors import CheckpointError, listed
from minitrain.optim import Muon
from minitrain.optim.groups import owners_of
from minitrain.runtime.logs import silence_scratch_run
from minitrain.shards import local
from minitrain.tools.verify import rollouts
from minitrain.tools.verify.trial import STEPS
from minitrain.training.build.cpu import tune_process
from minitrain.training.step import StepResult
from minitrain.training.trainer import Trainer

BITWISE = "bitwise"
"""A first argument for ranks whose results must be equal, so that rounding needs no allowance."""

Look = Callable[[str, dict[str, Tensor]], None]
"""Gets "gradients", before clipping, and then "updates", each with its tensors by name."""


def quiet_trainer(config: Config, trial: Config, bitwise: bool = False) -> Trainer:
    silence_scratch_run()
    trainer = Trainer(config)
    if trial.training.mixed_precision_param == "bfloat16" and not bitwise:
        # Rounding would tip near-ties between experts, which is no fault. So all are chosen.
        for router in trainer.model.routers().values():
            router.top_k, router.top_groups = router.n_experts, router.n_groups
        for owner in owners_of(trainer.optimizer).values():
            if isinstance(owner, Muon):  # updates are held to float32's tolerance
                owner.compute_dtype = torch.float32
    return trainer


def step(trainer: Trainer, look: Look, follows: Config | None = None) -> StepResult:
    """One step on a batch with uneven labels. It takes any rollouts from the run it `follows`."""
    batch = trainer.next_batch()
    ids = batch["input_ids"]
    is_records = bool(trainer.objective.records)  # uneven already, and known by content
    if not is_records:
        batch["labels"] = batch["labels"].masked_fill(ids % 4 == 0, NO_LABEL)
    if trainer.config.data.document_masks and not is_records:
        columns = torch.arange(ids.shape[1])
        batch["positions"] = columns - (columns * (ids % 8 == 0)).cummax(1).values
    for key in extra_keys_file(trainer.config).read_text(encoding="utf-8").splitlines():
        batch[key] = 0.5 + ids % 7 / 7
    if trainer.objective.generates and follows:
        batch = rollouts.with_those_of(follows, trainer, Batch.of(batch))
    trainer.forward_backward(batch)
    if trainer.objective.generates and not follows:
        rollouts.record(trainer)
    trainer.reduce_gradients()
    # A packed base has no gradient, and its bytes are laid out for the mesh.
    named = {k: p for k, p in trainer.model.named_parameters() if p.is_floating_point()}
    look(
        "gradients",
        {k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in named.items()},
    )
    updates = {name: -parameter.detach() for name, parameter in named.items()}
    result = trainer.update()
    for name, parameter in named.items():
        local(updates[name]).add_(local(parameter.detach()))
    look("updates", updates)
    return result


def extra_keys_file(config: Config) -> Path:
    return Path(config.training.dataset).with_name("extra_keys.txt")


def record_folder(config: Config, kind: str, number: int) -> Path:
    return Path(config.job.dump_folder, f"{kind}-{number}")


def numbers_file(config: Config, number: int) -> Path:
    return Path(config.job.dump_folder, f"numbers-{number}.json")


def run_on_mesh(config: Config, bitwise: bool = False) -> None:
    tune_process()
    trainer = quiet_trainer(config, config, bitwise)

    def record(kind: str, tensors: dict[str, Tensor]) -> None:
        folder = record_folder(config, kind, number)
        write_pieces(pieces_of(tensors), folder, trainer.world.storage.group)

    for number in range(1, STEPS + 1):
        result = step(trainer, record)
        if trainer.world.rank == 0:
            numbers = {key: getattr(result, key) for key in ("loss", "grad_norm", "weights_hash")}
            numbers_file(config, number).write_text(json.dumps(numbers))
        if number == STEPS - 1:
            trainer.save()
    trainer.close()

    resumed = quiet_trainer(config, config, bitwise)
    step(resumed, lambda *_: None)
    with resumed.world.control.sync_errors():
        pairs = zip(trainer.model.tensors().items(), resumed.model.tensors().values())
        if changed := [name for (name, a), b in pairs if not torch.equal(local(a), local(b))]:
            raise CheckpointError(
                f"A step after a resume gives other values for {listed(changed)}."
            )
    resumed.close()
