"""Validation on the training mesh: the objective's sums over all the held-out data."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from minitrain.data.batch import Batch, to_device
from minitrain.data.validation import ValidationData
from minitrain.errors import ConfigError
from minitrain.ingest.token_bytes import TokenBytes
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.training import Hook, Objective, Predictions
from minitrain.training.batch import Microbatch
from minitrain.training.engine import Engine
from minitrain.training.loss import checked_sums, divisors_of
from minitrain.training.objective import prepared
from minitrain.training.scoring import each_microbatch
from minitrain.training.step import StepResult
from minitrain.training.sums import Totals, numbers, sum_over_ranks

if TYPE_CHECKING:
    from minitrain import Trainer

BITS = "bits_per_byte"


class Evaluation(Hook):
    """Measures the model every `freq` steps, after the last, and perhaps before the first."""

    def freq(self, trainer: "Trainer") -> int:
        return trainer.config.validation.freq

    def scalars(self, trainer: "Trainer") -> dict[str, float]:
        raise NotImplementedError

    def before_step(self, trainer: "Trainer") -> None:
        if trainer.config.evaluation.at_start and trainer.progress.step == 0:
            trainer.metrics.validation |= self.scalars(trainer)

    def after_step(self, trainer: "Trainer", result: StepResult) -> None:
        if result.step == trainer.config.training.steps or result.step % self.freq(trainer) == 0:
            trainer.metrics.validation |= self.scalars(trainer)


class Validation(Evaluation):
    def __init__(self, engine: Engine, data: ValidationData, tokenizer: Tokenizer | None) -> None:
        self._engine, self._data, self._latest = engine, data, dict[str, float]()
        self._is_bytes = bool(tokenizer and tokenizer.is_bytes)
        self._bytes = TokenBytes(tokenizer, data.vocab_size) if tokenizer and data.sources else None

    def scalars(self, trainer: "Trainer") -> dict[str, float]:
        if not trainer.config.validation.enable:
            return {}
        self._latest = {}
        loss = trainer.validate()  # which a subclass may have overridden
        return self._latest | _loss_and_perplexity(trainer.objective, loss)

    def run(self, objective: Objective) -> dict[str, float]:
        """Each term over all the data, and as `term/source` over each source."""
        engine = self._engine
        if not engine.config.validation.enable:
            raise ConfigError(
                "There is nothing to validate on. Set validation.dataset or .fraction."
            )
        named = {source.name for source in engine.config.data.sources}
        totals, counts, apart = Counter[str](), Counter[str](), dict[str, float]()
        local = None if objective.needs_global_batch else engine.local_indices
        for name, samples, batches in self._data.by_source(engine.plan.global_batch_size, local):
            # Bytes stand in for no tokenizer, and then say nothing of a file of ids.
            is_unknown = self._is_bytes and samples.corpus.manifest.get("ids")
            # Of other records, not every label is meant to become likelier.
            sizes = None if is_unknown or objective.records else self._bytes
            with engine.world.watch.phase("validation"):
                total, count = self._add_up(objective, batches, sizes)
            totals.update(total)
            counts.update(count)
            if len(self._data.sources) > 1 or name in named:
                apart |= {f"{k}/{name}": v for k, v in _means(objective, total, count).items()}
        self._latest = _means(objective, totals, counts) | apart
        return self._latest

    def _add_up(
        self, objective: Objective, batches: Iterable[Batch], sizes: TokenBytes | None
    ) -> tuple[dict, dict]:
        """Each term's sum over all ranks, and its divisor."""
        engine, totals, counts = self._engine, Totals(), Counter[str]()
        names, owner = [BITS, *objective.terms], type(objective).__name__

        def add(microbatch: Microbatch, predictions: Predictions) -> None:
            real = to_device(microbatch.real, engine.mesh.device)
            sums = checked_sums(objective, predictions, real)
            is_text = sizes.is_text(real["labels"]) if sizes else 0
            bits = -(predictions.log_probs * is_text).sum() / math.log(2)
            if engine.mesh.rank("sequence") == 0:  # its TP and CP ranks all have these
                totals.add([(BITS, bits), *sums.items()])

        for batch in batches:
            with engine.validating():
                batch = prepared(objective, batch)
            each_microbatch(engine, batch, objective, add)
            divisors = divisors_of(objective.terms, objective.count(batch), owner)
            if engine.counts_here(batch):
                counts.update(divisors | {BITS: sizes.count(batch) if sizes else math.nan})
        device = engine.mesh.device
        parts: dict = {"totals": totals.digits(names, device), "counts": [counts[n] for n in names]}
        summed = sum_over_ranks(parts, device)
        return dict(zip(names, numbers(summed["totals"]))), dict(
            zip(names, summed["counts"].tolist())
        )


def _means(objective: Objective, totals: dict, counts: dict) -> dict[str, float]:
    means = {name: total / (counts[name] or 1) for name, total in totals.items()}
    means |= {
        k: math.nan for k, term in objective.terms.items() if term.nan_if_none and not counts[k]
    }
    bits = means.pop(BITS)
    means |= _loss_and_perplexity(objective, means["loss"])
    if counts[BITS] > 0:  # NaN, if any bytes are unknown
        means[BITS] = bits
    return means


def _loss_and_perplexity(objective: Objective, loss: float) -> dict[str, float]:
    perplexity = {"perplexity": math.exp(min(loss, 700))} if objective.is_cross_entropy else {}
    return {"loss": loss, **perplexity}
