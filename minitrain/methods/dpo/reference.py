"""DPO's reference model, as a table of the starting model's log-probabilities of each pair."""

import logging
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor
from tqdm import tqdm

from minitrain.data.batch import Batch, documents_of
from minitrain.data.samples import Samples, stack
from minitrain.errors import ConfigError, DataError, listed
from minitrain.methods.dpo.pairs import PairSamples
from minitrain.nn.predictions import Predictions

logger = logging.getLogger(__name__)


def answer_log_probs(predictions: Predictions, batch: Batch) -> Tensor:
    """[B, 2]: the sums over the chosen and the rejected answer, which are documents 1 and 2."""
    log_probs, documents = predictions.log_probs.double(), documents_of(batch)
    return torch.stack([(log_probs * (documents == side)).sum(1) for side in (1, 2)], dim=1)


class Reference:
    """A pair is found by a hash of its content, so no order, mesh or edit can mix two up."""

    def __init__(self, keys: Tensor | None = None, log_probs: Tensor | None = None) -> None:
        self.keys = torch.zeros(0, dtype=torch.int64) if keys is None else keys  # [N], sorted
        self.log_probs = torch.zeros(0, 2).double() if log_probs is None else log_probs  # [N, 2]

    @classmethod
    def compute(
        cls,
        sources: list[Samples],
        size: int,
        vocab_size: int,
        score: Callable[[Batch], Predictions],
    ) -> "Reference":
        """From the model as it is now, on the training mesh. Every rank must call this."""
        count = sum(samples.count for samples in sources)
        logger.info(f"Computing the reference's log-probabilities of {count:,} pairs.")
        keys, log_probs, is_quiet = [], [], dist.get_rank() > 0
        with tqdm(total=count, unit=" pairs", delay=10, mininterval=10, disable=is_quiet) as bar:
            for batch in _batches(sources, size, vocab_size):
                found = score(batch).log_probs.cpu()
                log_probs.append(answer_log_probs(Predictions(found, found), batch))
                keys.append(_keys(batch))
                bar.update(len(found))
        in_order, order = torch.cat(keys).sort(stable=True)
        return cls(in_order, torch.cat(log_probs)[order])

    def require(self, sources: list[Samples], vocab_size: int) -> None:
        """Fail at start-up, and not in the step that meets a new pair."""
        for batch in _batches(sources, 256, vocab_size):
            self.look_up(batch)

    def look_up(self, batch: Batch) -> Tensor:
        """[B, 2]"""
        keys = _keys(batch)
        first, last = (torch.searchsorted(self.keys, keys, right=right) for right in (False, True))
        if missing := (first == last).nonzero()[:, 0].tolist():
            names = batch.get("samples") or [f"sequence {n}" for n in range(len(keys))]
            raise DataError(
                f'objective.name = "dpo" has no reference for {listed(names[n] for n in missing)}. '
                "A run holds the starting model's log-probabilities only of the pairs that it "
                "began with. Keep to those, or start a run with these weights as its reference: "
                "set checkpoint.initial_load_path and another job.dump_folder."
            )
        return self.log_probs[first]


def _batches(sources: list[Samples], size: int, vocab_size: int) -> Iterator[Batch]:
    """Every pair once. Sorting spares padding."""
    for samples in sources:
        if not isinstance(samples, PairSamples):
            raise ConfigError(
                f'{samples.name} is read as pairs only if objective.name is "dpo", or names your '
                "subclass of DPO. Set that."
            )
        order = sorted(range(samples.count), key=samples.width)
        for first in range(0, len(order), size):
            yield stack([(samples, n) for n in order[first : first + size]], vocab_size, True)


def _keys(batch: Batch) -> Tensor:
    """[B]: a hash of each sequence's ids, labels and positions, without its padding."""
    columns = [batch[key] for key in ("input_ids", "labels", "positions") if key in batch]
    content = torch.stack(columns, dim=2).cpu()  # [B, S, 3]
    is_token = batch.get("is_token", torch.ones_like(columns[0], dtype=torch.bool)).cpu()
    hashes = (xxhash.xxh3_64_intdigest(x[on].numpy().tobytes()) for x, on in zip(content, is_token))
    return torch.tensor([value >> 1 for value in hashes])  # 63 bits fit an int64
