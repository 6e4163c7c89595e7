"""From a microbatch's sums to its loss. Sum everywhere, divide once: here, by global counts."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from minitrain.config import Config
from minitrain.data.batch import Batch, count_labels, count_sequences
from minitrain.errors import ConfigError, listed
from minitrain.models.decoder import Output
from minitrain.models.info import ModelInfo
from minitrain.nn.predictions import Predictions
from minitrain.training.objective import Objective, Term

Sums = Iterable[tuple[str, Tensor]]


class AuxiliaryLoss:
    """Terms that are added to any objective. They may arise on any pipeline stage."""

    is_partial = False
    """Whether a TP or CP rank has the sum of its own tokens only, and not the sequence's."""
    reads_predictions = True
    """Whether it needs a gradient through each token's results, which a fused head has not."""

    def setup(self, info: ModelInfo) -> None:
        """Once, with what is known of the full model."""

    def terms(self, config: Config) -> Mapping[str, Term]:
        """`name/1`, `name/2` and so on are logged together, as `name`."""
        raise NotImplementedError

    def count(self, batch: Batch) -> dict[str, float]:
        return {"labels": count_labels(batch), "sequences": count_sequences(batch)}

    def sums(self, output: Output) -> Sums:
        """Those that a stage's output has. A name may come more than once."""
        return output.losses.items()


class LoadBalancing(AuxiliaryLoss):
    """The MoE layers' sequence-wise balance loss."""

    is_partial, reads_predictions = True, False

    def terms(self, config: Config) -> Mapping[str, Term]:
        return {"aux_loss": Term("sequences", config.moe.aux_loss_weight)}

    def sums(self, output: Output) -> Sums:
        return [("aux_loss", report.balance_loss) for report in output.routing.values()]


class ZLoss(AuxiliaryLoss):
    reads_predictions = False

    def terms(self, config: Config) -> Mapping[str, Term]:
        weight = config.objective.z_loss_weight
        return {"z_loss": Term("labels", weight)} if weight else {}

    def sums(self, output: Output) -> Sums:
        return [("z_loss", output.predictions.z_loss)] if output.predictions else []


class Loss:
    """All that is minimised: the objective, and the auxiliary losses."""

    def __init__(
        self, objective: Objective, auxiliary: Sequence[AuxiliaryLoss], config: Config
    ) -> None:
        self.objective = objective
        self._auxiliary = {loss: terms for loss in auxiliary if (terms := loss.terms(config))}
        fused = objective.head.fused and not any(x.reads_predictions for x in self._auxiliary)
        z_weight = config.objective.z_loss_weight
        self.head = replace(objective.head, fused=fused, z_loss_weight=z_weight)
        self._owners: dict = {objective: objective.terms, **self._auxiliary}
        self.terms = {name: term for terms in self._owners.values() for name, term in terms.items()}
        others = (name for terms in self._auxiliary.values() for name in terms)
        self._logged_as = {name: name for name in objective.terms}
        self._logged_as |= {name: name.partition("/")[0] for name in others}
        self.logged = list(dict.fromkeys(self._logged_as.values()))

    def counts(self, batch: Batch) -> dict[str, float]:
        """What these sequences add to each term's divisor."""
        found: dict[str, float] = {}
        for owner, terms in self._owners.items():
            found |= divisors_of(terms, owner.count(batch), type(owner).__name__)
        return found

    def __call__(
        self, output: Output, batch: Batch, divisors: Mapping[str, float], is_replica: bool
    ) -> tuple[Tensor | float, list[tuple[str, Tensor]]]:
        """What this stage adds to the loss, and to each logged mean. The TP and CP ranks of a
        sequence all compute its loss, so all but one is a replica, which logs none of it."""
        loss: Tensor | float = 0.0
        logged = []
        for name, total, is_partial in self._sums(output, batch):
            mean = total / (divisors[name] or 1)
            if weight := self.terms[name].weight:
                loss = loss + weight * mean
            if self.terms[name].nan_if_none and not divisors[name]:
                mean = mean + math.nan
            if is_partial or not is_replica:
                logged.append((self._logged_as[name], mean.detach()))
        return loss, logged

    def _sums(self, output: Output, batch: Batch) -> Iterator[tuple[str, Tensor, bool]]:
        if output.predictions and (count := count_sequences(batch)):
            sums = checked_sums(self.objective, output.predictions.take(slice(count)), batch)
            yield from ((name, total, False) for name, total in sums.items())
        elif output.predictions:  # all padding, but backward must still pass through the head
            yield "loss", 0 * output.predictions.cross_entropy, False
        for loss, terms in self._auxiliary.items():
            yield from (
                (name, x, loss.is_partial) for name, x in loss.sums(output) if name in terms
            )


def divisors_of(terms: Mapping[str, Term], counts: Mapping[str, float], owner: str) -> dict:
    if missing := [term.per for term in terms.values() if term.per not in counts]:
        raise ConfigError(f'{owner} divides by "{missing[0]}", which its count() does not give.')
    return {name: float(counts[term.per]) for name, term in terms.items()}


def checked_sums(objective: Objective, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
    metrics = objective.metrics(predictions, batch).items()
    sums = {k: x for k, x in metrics if k in objective.terms} | objective.sums(predictions, batch)
    if sums.keys() != objective.terms.keys() or any(x.ndim for x in sums.values()):
        found = listed(f"{name} of shape {list(x.shape)}" for name, x in sums.items())
        raise ConfigError(
            f"{type(objective).__name__}.sums() gives {found}. It must give one number for "
            f"each of its terms: {listed(objective.terms)}."
        )
    return sums
