"""What is minimised. An objective gives sums, and says which count of the global batch divides
each. Sums add up over microbatches and ranks, so the layout cannot change the result."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from minitrain.config import METHODS, Config
from minitrain.data.batch import Batch, count_labels, count_sequences
from minitrain.errors import ConfigError, MinitrainError
from minitrain.nn.predictions import HeadRequest, Predictions
from minitrain.plugins import construct, import_named

if TYPE_CHECKING:
    from minitrain.data import BatchSource, TrainingData
    from minitrain.models.info import ModelInfo
    from minitrain.training.batch import Microbatch
    from minitrain.training.engine import Engine


class Term(NamedTuple):
    per: str = "labels"
    """The key of `Objective.count` that divides its sum."""
    weight: float = 1.0
    """Its factor in what is minimised. At 0, it is only logged."""
    shown: bool = True
    """Whether the terminal shows it, besides metrics.jsonl and TensorBoard."""
    nan_if_none: bool = False
    """Whether NaN is logged where its divisor is 0, and not 0."""


class Objective:
    terms: Mapping[str, Term] = {"loss": Term()}
    """Each is logged under its name. One must be `loss`."""
    head = HeadRequest()
    """What `sums` needs of the output head, besides the labels' log-probabilities."""
    needs_global_batch = True
    """False if `prepare` and `count` treat each sequence alone: a rank then reads only its own."""
    is_cross_entropy = False
    """Whether `loss` is the labels' mean cross-entropy, and so has a perplexity."""
    records: str | type | None = None
    """A subclass of `RecordFormat`, or its `module:NAME`. None: text and chats."""
    documents_per_sequence = 1
    """A sequence has up to this many times `training.seq_len` tokens."""
    shares_prompts = False
    """Whether a sequence's documents begin alike. The model then reads that beginning once."""
    generates = False
    """Whether `prepare` samples from the model, which takes a full copy of it on each rank. It
    returns the `completions` in the batch, and takes those that a batch brings."""
    fine_tuning_lr = 2e-5
    """The learning rate for pretrained weights, where the config sets none."""

    def __init_subclass__(cls) -> None:
        # These are promises about one class's code, so a subclass must make them again.
        cls.needs_global_batch = vars(cls).get("needs_global_batch", True)
        cls.is_cross_entropy = vars(cls).get("is_cross_entropy", False)
        cls.head = vars(cls).get("head", replace(cls.head, fused=False))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("prepare", "count"):  # nor do they hold for code that a script assigns
            self.needs_global_batch = True
        super().__setattr__(name, value)

    @classmethod
    def chosen_by(cls, config: Config) -> type["Objective"]:
        """The class to use, where the config's other keys decide between several."""
        return cls

    @classmethod
    def sequence_width(cls, config: Config, shared: bool = False) -> int:
        """The most tokens of one sequence: in the batch or, if its prompts are `shared`, after."""
        return config.training.seq_len * cls.documents_per_sequence

    @classmethod
    def from_config(cls, config: Config) -> "Objective":
        return construct("objective", cls, (), config.objective.options)

    def setup(self, engine: "Engine", data: "TrainingData", previous: "Objective | None") -> None:
        """Called once the model has its weights, and any saved state is loaded. `previous` is the
        objective that this one replaces, if a script assigns it."""

    def batch_source(self, source: "BatchSource") -> "BatchSource":
        """May wrap or replace the source of its batches."""
        return source

    def prepare(self, batch: Batch) -> Batch:
        """May add keys to a global batch, or change it, in the same way on all ranks."""
        return batch

    def annotate(self, microbatches: "list[Microbatch]") -> "list[Microbatch]":
        """May add keys to each one's `padded`, for the head, just before it runs. All ranks call
        it together: with one microbatch at a time or, in a pipeline, with them all."""
        return microbatches

    def count(self, batch: Batch) -> dict[str, float]:
        """The divisors. Each must add up over the sequences of the batch."""
        return {"labels": count_labels(batch), "sequences": count_sequences(batch)}

    def sums(self, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
        """Each term's sum over a microbatch. On any mesh, these are full sequences [B, S]."""
        raise NotImplementedError

    def metrics(self, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
        """Sums for those of `terms` that `sums` leaves out, so that a subclass may override it."""
        return {}

    def memory(self, info: "ModelInfo", dtype: torch.dtype) -> dict[str, tuple[int, int]]:
        """For `plan`, the bytes of what it keeps: sharded as the model is, and on each rank."""
        return {}

    def report(self) -> dict[str, Any]:
        """What `evaluate --output` writes of the latest validation, besides its terms."""
        return {}


class NextToken(Objective):
    """The mean cross-entropy of the labels."""

    head = HeadRequest(fused=True)
    needs_global_batch = False
    is_cross_entropy = True

    def setup(self, engine: "Engine", data: "TrainingData", previous: Objective | None) -> None:
        may_share = all(source.shares_prompts for source in data.sources)
        self.shares_prompts = may_share and not engine.config.training.is_bitwise  # one shape

    def sums(self, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
        return {"loss": predictions.cross_entropy}


def prepared(objective: Objective, batch: Batch) -> Batch:
    """`prepare` may return a plain dict, which must not pass for a global batch. A rank may fail
    alone on its own sequences, so that error becomes the batch's `fault`."""
    if batch.is_global:
        return Batch.of(objective.prepare(batch))
    try:
        result = Batch(batch if batch.fault else objective.prepare(batch))
        vars(result).update(vars(batch))
    except MinitrainError as error:
        result, batch.fault = batch, error
    return result


def built_in_objectives() -> dict[str, str]:
    """The `module:NAME` of each, by its name in a config."""
    others = {name: path for method in METHODS for name, path in method.objectives.items()}
    return {"next_token": f"{__name__}:NextToken", **others}


def find_objective(name: str) -> type[Objective]:
    known = built_in_objectives()
    cls: Any = import_named("objective.name", known.get(name, name), known)
    if not (isinstance(cls, type) and issubclass(cls, Objective)):
        raise ConfigError(
            f'objective.name = "{name}" is not a subclass of minitrain.training.Objective.'
        )
    return cls


def objective_class(config: Config) -> type[Objective]:
    return find_objective(config.objective.name).chosen_by(config)


def build_objective(config: Config) -> Objective:
    return objective_class(config).from_config(config)


def sequence_width(config: Config, shared: bool = False) -> int:
    return objective_class(config).sequence_width(config, shared)
