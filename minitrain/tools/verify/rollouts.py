"""Once rounding flips a token, two meshes part for good. So one process trains on the completions
that the mesh has sampled, and the two samplers are compared as far as their tokens agree."""

import json
from dataclasses import asdict
from pathlib import Path

from minitrain.config import Config
from minitrain.data.batch import Batch
from minitrain.errors import ConfigError
from minitrain.training import Completion
from minitrain.training.trainer import Trainer


def record(trainer: Trainer) -> None:
    """On the mesh, after `forward_backward`."""
    if trainer.world.rank == 0:
        groups = trainer.engine.state.batches[-1]["completions"]
        _file(trainer.config, trainer).write_text(json.dumps(groups, default=asdict))


def with_those_of(trial: Config, trainer: Trainer, batch: Batch) -> Batch:
    if not (file := _file(trial, trainer)).exists():  # the mesh has failed, which is reported next
        return batch
    theirs = [[Completion(**one) for one in group] for group in json.loads(file.read_text())]
    ours = trainer.objective.prepare(batch)["completions"]
    pairs = [pair for groups in zip(ours, theirs) for pair in zip(*groups)]
    gap, flipped = 0.0, sum(own.ids != other.ids for own, other in pairs)
    for own, other in pairs:
        for n, (a, b) in enumerate(zip(own.log_probs, other.log_probs)):
            gap = max(gap, abs(a - b) * (own.ids[: n + 1] == other.ids[: n + 1]))
    tolerance = 0.1 if trial.training.mixed_precision_param == "bfloat16" else 1e-3
    if gap > tolerance or 2 * flipped > len(pairs):
        raise ConfigError(
            f"In step {trainer.progress.step + 1}, the mesh samples otherwise than one process: "
            f"{flipped} of {len(pairs)} completions differ, and log-probabilities by {gap:.1e}."
        )
    return batch | {"completions": theirs}


def _file(config: Config, trainer: Trainer) -> Path:
    return Path(config.job.dump_folder, f"completions-{trainer.progress.step + 1}.json")
