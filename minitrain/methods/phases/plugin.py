"""Keys that give a run's phases in other terms than steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

from minitrain.config.conditions import When, key
from minitrain.config.methods import Method
from minitrain.config.schema import Config, Count, Proportion, Steps
from minitrain.config.values import Bound
from minitrain.errors import ConfigError, listed

RAMP_ENDS = When(
    "but hide training.global_batch_size, since it lasts to the end of the run. Shorten it, or "
    "give the length of the whole schedule as lr_scheduler.total_steps",
    lambda c: (
        c.training.batch_ramp[-1].until_step
        < max(c.lr_scheduler.total_steps or 0, c.training.steps)
    ),
    at_start_up=True,
)


@dataclass(frozen=True)
class BatchStage:
    """One entry of `training.batch_ramp`."""

    until_step: Steps
    global_batch_size: Count


@dataclass(frozen=True)
class TrainingKeys:
    epochs: Annotated[float, Bound("above 0 and at most 1e9", lambda x: 0 < x <= 1e9)] | None = None
    """In place of `steps`: end with the step that completes this many passes over the data."""
    batch_ramp: tuple[BatchStage, ...] = key((), RAMP_ENDS)
    """Smaller batches to begin with: tables with `until_step` and `global_batch_size`."""

    @property
    def reads_all_data(self) -> bool:
        return bool(self.epochs)

    def count_sequences(self, batch_size: int, done: int, end: int) -> int:
        """The batch is of `batch_size` once the ramp is over."""
        total = 0
        for stage in self.batch_ramp:
            steps = max(min(stage.until_step, end) - done, 0)
            total, done = total + steps * stage.global_batch_size, done + steps
        return total + max(end - done, 0) * batch_size


@dataclass(frozen=True)
class SchedulerKeys:
    warmup_ratio: Proportion | None = None
    """In place of `warmup_steps`: that share of `total_steps`, rounded up."""
    cooldown_steps: Steps | None = None
    """In place of `training.steps` and the lengths above: take the full state of the checkpoint
    that the run starts from, decay its learning rate over this many steps, and end."""
    cooldown_factor: Annotated[float, Bound("above 0, at most 1", lambda x: 0 < x <= 1)] | None = (
        None
    )
    """The share of the peak that the decay starts from. `cooldown_steps` fills it in."""

    @property
    def peak_factor(self) -> float:
        return self.cooldown_factor or 1.0

    @property
    def continues_run(self) -> bool:
        return bool(self.cooldown_steps or self.cooldown_factor)

    def last_step(self, steps: int, done: int) -> int:
        return done + self.cooldown_steps if self.cooldown_steps else steps


def check(config: Config) -> None:
    ramp, full_size = config.training.batch_ramp, config.training.global_batch_size
    if any(early.until_step >= late.until_step for early, late in pairwise(ramp)):
        steps = listed(stage.until_step for stage in ramp)
        raise ConfigError(
            f"training.batch_ramp has until_step = {steps}. List them in rising order."
        )
    if ramp and (largest := max(stage.global_batch_size for stage in ramp)) > full_size:
        raise ConfigError(
            f"training.batch_ramp has a batch of {largest}, but training.global_batch_size = "
            f"{full_size}. Set that to the size that the ramp ends in: {largest} or more."
        )


def summary(config: Config) -> Iterator[str]:
    for stage in config.training.batch_ramp:
        yield f"{stage.global_batch_size} sequences up to step {stage.until_step}"


def seams(config: Config) -> list[object]:
    from minitrain.methods.phases.resolve import Phases

    return [Phases()]


METHOD = Method(
    keys={"training": TrainingKeys, "lr_scheduler": SchedulerKeys},
    replaces={
        "lr_scheduler.cooldown_steps": (
            "training.steps", "training.epochs", "lr_scheduler.warmup_steps",
            "lr_scheduler.warmup_ratio", "lr_scheduler.decay_ratio", "lr_scheduler.total_steps",
            "lr_scheduler.cooldown_factor", "checkpoint.initial_load_model_only",
        ),
        "training.epochs": ("training.steps",),
        "lr_scheduler.warmup_ratio": ("lr_scheduler.warmup_steps",),
    },
    seams=seams,
    trains=("training.batch_ramp",),
    trial=lambda *_: {"training.batch_ramp": []},
    check=check,
    summary=summary,
)  # fmt: skip
