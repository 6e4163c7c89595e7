"""What an objective asks of the output head, and what it gets back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class VocabularySum:
    """A result for each token that is a sum over the vocabulary, as the entropy is. It is computed
    a chunk at a time and, under TP, on each rank's local ids."""

    function: Callable[..., Tensor]
    """Gets log-probabilities [N, V/tp], the first of their ids, and the chunk's part of each of
    `inputs`. Gives those ids' term of the sum, as [N, width]. Only the log-probabilities get a
    gradient from it."""
    inputs: tuple[str, ...] = ()
    """Keys of the batch, each of shape [B, S, ...]."""
    width: int = 1
    is_lookup: bool = False
    """Its first input holds an id for each column. One past the vocabulary then gives -inf."""
    temperature: float = 1.0
    """Divides the logits once more, for this sum alone."""
    has_gradient: bool = True
    """False spares backward the work, for a sum that is only logged."""


def entropy(has_gradient: bool = True) -> VocabularySum:
    def term(log_probs: Tensor, _first_id: int) -> Tensor:
        finite = log_probs.clamp(min=-1e3)  # a masked id adds 0, and not 0 * -inf
        return -(finite.exp() * finite).sum(-1, keepdim=True)

    return VocabularySum(term, has_gradient=has_gradient)


def log_probs_at(key: str, width: int) -> VocabularySum:
    """The log-probabilities of the ids in `batch[key]`, which is [B, S, width]. A negative id is
    padding, and gives 0."""

    def gather(log_probs: Tensor, first_id: int, ids: Tensor) -> Tensor:
        is_local = (ids >= first_id) & (ids < first_id + log_probs.shape[1])
        return log_probs.gather(1, (ids.long() - first_id).where(is_local, 0)).where(is_local, 0)

    return VocabularySum(gather, (key,), width, is_lookup=True)


@dataclass(frozen=True)
class HeadRequest:
    """What the head is to compute for the tokens that have a label."""

    extras: Mapping[str, VocabularySum] = field(default_factory=dict)
    """Each comes back under its name, in `Predictions.extras`."""
    fused: bool = False
    """Promises that the loss is a multiple of `cross_entropy + z_loss_weight * z_loss`. Its
    gradient is then computed on the spot, unless there are `extras`."""
    z_loss_weight: float = 0.0
    most_labels: int | None = None
    """If given, the logits of the other tokens are not computed."""
    temperature: float = 1.0
    """Divides the logits."""
    vocab_size: int | None = None
    """If given, the ids from here on have no probability."""

    @property
    def changes_logits(self) -> bool:
        return self.temperature != 1 or self.vocab_size is not None

    @property
    def channels(self) -> int:
        """Of `Predictions.stacked`."""
        return 2 + sum(extra.width for extra in self.extras.values())


class Predictions(NamedTuple):
    """The head's results, in float32. They are 0 where there is no label."""

    log_probs: Tensor
    """[B, S]: each label's log-probability."""
    logsumexp: Tensor
    """[B, S]: the log-sum-exp of each token's logits."""
    extras: Mapping[str, Tensor] = {}
    """[B, S, width] for each of `HeadRequest.extras`."""
    fused: Tensor | None = None
    """[2]: `cross_entropy` and `z_loss`, if they alone have a gradient."""

    @property
    def cross_entropy(self) -> Tensor:
        """Summed over the labels."""
        return -self.log_probs.sum() if self.fused is None else self.fused[0]

    @property
    def z_loss(self) -> Tensor:
        """The squared log-sum-exp, summed over the labels."""
        return self.logsumexp.square().sum() if self.fused is None else self.fused[1]

    def take(self, span: slice) -> "Predictions":
        """Those sequences. Where the sums are fused, the others must have no label."""
        extras = {name: values[span] for name, values in self.extras.items()}
        return Predictions(self.log_probs[span], self.logsumexp[span], extras, self.fused)

    def at(self, places: Tensor, has_label: Tensor) -> "Predictions":
        """For each of `places` [B, S'] that has a label, the results of the token there."""
        rows = torch.arange(len(self.log_probs), device=places.device)[:, None]  # one, if packed
        extras = {k: x[rows, places].where(has_label[..., None], 0) for k, x in self.extras.items()}
        log_probs, logsumexp = (x[rows, places].where(has_label, 0) for x in self[:2])
        return Predictions(log_probs, logsumexp, extras, self.fused)

    def stacked(self) -> Tensor:
        """[B, S, C]: all of a token's results, for one collective."""
        basic = self.log_probs[..., None], self.logsumexp[..., None]
        return torch.cat([*basic, *self.extras.values()], dim=-1)

    @classmethod
    def unstacked(cls, stacked: Tensor, request: HeadRequest) -> "Predictions":
        widths = [extra.width for extra in request.extras.values()]
        log_probs, logsumexp, *extras = stacked.split([1, 1, *widths], dim=-1)
        return cls(log_probs[..., 0], logsumexp[..., 0], dict(zip(request.extras, extras)))
