"""A rank's part of a replay: repeat the steps of one segment, and compare them with the run's."""

import logging
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import torch

from minitrain.checkpoint import LiveState
from minitrain.checkpoint.dcp_io import read_tensors
from minitrain.checkpoint.resume import read_verified
from minitrain.checkpoint.state import entry
from minitrain.config import Config
from minitrain.errors import CheckpointError, DataError, listed
from minitrain.guards.weights_hash import WeightsHash
from minitrain.methods.exact import fingerprint
from minitrain.runtime.logs import silence_scratch_run
from minitrain.runtime.remote import Folder
from minitrain.shards import bitwise_equal, local
from minitrain.tools.replay.segments import Segment
from minitrain.training.build.cpu import tune_process
from minitrain.training.trainer import Trainer

logger = logging.getLogger(__name__)

# Files in the scratch folder, through which the command and its ranks talk.
JOB, OUTCOME = "job.pickle", "outcome.pickle"
TENSORS_AT_ONCE = 64


@dataclass
class Job:
    segment: Segment
    hashes: dict[int, str]
    checkpoints: dict[int, Folder]
    saves: bool
    """Whether the next segment needs a checkpoint of this one."""


@dataclass
class Outcome:
    caveats: list[str]
    agreed: list[int] = field(default_factory=list)
    differs_at: int | None = None
    hash: str | None = None
    tensors: dict[str, float] | None = None
    """The largest gap in each that differs. None if there was no checkpoint to compare with."""


def repeat(config: Config) -> None:
    folder = Path(config.job.dump_folder)
    job: Job = pickle.loads((folder / JOB).read_bytes())
    silence_scratch_run()
    trainer = Trainer(config)
    if trainer.world.device.type == "cpu":
        tune_process(pool=bool(trainer.compiled))
    if job.segment.fingerprint not in (None, trainer.data.record["fingerprint"]):
        raise DataError(
            f"The data differs from what steps {job.segment.begin + 1} to {job.segment.end} "
            "were trained on. Say where that is now, as with --training.dataset."
        )
    here = fingerprint.describe(
        config, trainer.dims, trainer.world.device, trainer.dtype, trainer.compiled
    )
    outcome = Outcome([*job.segment.caveats, *fingerprint.differences(job.segment.numerics, here)])
    if outcome.caveats:
        logger.warning("The results may differ with no fault: %s.", "; ".join(outcome.caveats))
    _compare_steps(trainer, job, outcome)
    if job.saves and outcome.differs_at is None:
        trainer.save()
    trainer.close()
    if trainer.world.rank == 0:
        (folder / OUTCOME).write_bytes(pickle.dumps(outcome))


def _compare_steps(trainer: Trainer, job: Job, outcome: Outcome) -> None:
    begin, found = job.segment.begin, WeightsHash(trainer.model, trainer.mesh)()
    if job.hashes.get(begin, found) != found:
        outcome.differs_at, outcome.hash = begin, found
        return
    for step in range(begin + 1, job.segment.end + 1):
        outcome.hash, folder = trainer.train_step().weights_hash, job.checkpoints.get(step)
        outcome.tensors = _compare_tensors(trainer, folder) if folder else None
        if outcome.tensors or job.hashes.get(step, outcome.hash) != outcome.hash:
            outcome.differs_at = step
            return
        same = [f"weights {outcome.hash}"] if step in job.hashes else []
        if outcome.tensors is not None:
            same.append("the checkpoint's tensors")
        if same:
            outcome.agreed.append(step)
        if same and trainer.world.rank == 0:
            print(f"step {step}: {listed(same)}, as in the run", flush=True)


@torch.no_grad()
def _compare_tensors(trainer: Trainer, folder: Folder) -> dict[str, float] | None:
    """Weights and optimizer state. Each rank reads just its own shards, a few at a time."""
    world, gaps = trainer.world, dict[str, float]()
    own = LiveState(trainer.info, trainer.model, trainer.optimizer).tensors()
    try:
        manifest = read_verified(folder, world)
        with world.storage.sync_errors():
            names = []
            for name, tensor in own.items():
                if manifest.tensors.get(name) == entry(tensor.dtype, tensor.shape):
                    names.append(name)
                elif not (manifest.base and name in trainer.info.base_names):
                    gaps[name] = torch.inf
            for first in range(0, len(names), TENSORS_AT_ONCE):
                stored = {k: torch.empty_like(own[k]) for k in names[first:][:TENSORS_AT_ONCE]}
                read_tensors(stored, folder)
                for name in stored:
                    theirs, ours = local(stored[name]), local(own[name])
                    if not bitwise_equal(theirs, ours):
                        gap = (theirs.double() - ours.double()).abs().nan_to_num(torch.inf)
                        gaps[name] = float(gap.max())
    except CheckpointError as error:  # a live run may have deleted it
        logger.warning("%s cannot be compared: %s", folder, error)
        return None
    pairs = (pair for part in world.storage.gather(gaps) for pair in part.items())
    return dict(sorted(pairs, key=lambda pair: pair[1]))  # of a name's gaps, the largest stays
