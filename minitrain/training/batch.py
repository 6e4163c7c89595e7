"""Split a global batch over data-parallel ranks, and each rank's sequences into microbatches.

This is gradient accumulation for any global batch size: no number need divide another.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor

from minitrain import rng
from minitrain.config import Config
from minitrain.data import sharing
from minitrain.data.batch import RANDOM_BITS, Batch, even_part, padded, take
from minitrain.errors import ConfigError
from minitrain.shards import ShardExtent


class Microbatch(NamedTuple):
    real: Batch
    padded: Batch
    """What the model runs. A rank that has run out must still join the collectives."""
    indices: range
    """Of its real sequences, in the global batch."""
    places: Tensor | None = None
    """If `padded` shares prompts: where each token of these sequences is in it."""

    def with_random_bits(self, seed: int, name: str) -> "Microbatch":
        """They stand for each token's sequence in the global batch, and its column."""
        ids, first = self.padded["input_ids"], self.indices.start
        extent = ShardExtent((first + len(ids), ids.shape[1]), (first, 0), tuple(ids.shape))
        bits = rng.Counters.of(extent, seed, name, ids.device).bits()
        return self._replace(padded=self.padded | {RANDOM_BITS: bits})


@dataclass(frozen=True)
class BatchPlan:
    """How a global batch becomes the same number of microbatches on every rank."""

    global_batch_size: int
    ranks: int
    local_batch_size: int
    pipeline_degree: int = 1

    @classmethod
    def of(cls, config: Config, ranks: int, size_if_unset: int | None = None) -> "BatchPlan":
        size, local_size = config.training.global_batch_size, config.training.local_batch_size
        size = size if size > 0 else size_if_unset or local_size * ranks
        if size < ranks:
            raise ConfigError(
                f"training.global_batch_size = {size} leaves some of the {ranks} data-parallel "
                f"ranks without a sequence. Use {ranks} or more, or fewer ranks."
            )
        return cls(size, ranks, local_size, config.parallelism.pipeline_parallel_degree)

    @property
    def microbatches(self) -> int:
        needed = math.ceil(self.global_batch_size / (self.ranks * self.local_batch_size))
        return max(needed, self.pipeline_degree)

    @property
    def microbatch_size(self) -> int:
        """The sequences of the largest one."""
        return math.ceil(self.global_batch_size / (self.ranks * self.microbatches))

    @property
    def has_one_shape(self) -> bool:
        """Whether all microbatches are padded alike, as a pipeline's buffers need."""
        return self.pipeline_degree > 1

    def spans(self, rank: int) -> list[range]:
        """Where that data-parallel rank's microbatches lie. The last ones may be empty."""
        local = even_part(range(self.global_batch_size), self.ranks, rank)
        return [even_part(local, self.microbatches, index) for index in range(self.microbatches)]

    def local_indices(self, rank: int, size: int) -> list[int]:
        """Of that rank's sequences, in a global batch of `size`."""
        return [i for span in replace(self, global_batch_size=size).spans(rank) for i in span]

    def split(self, batch: Batch, rank: int) -> list[Microbatch]:
        """That rank's microbatches."""
        plan = replace(self, global_batch_size=batch.global_size)
        spans = held = plan.spans(rank)
        if not batch.is_global:  # it has just these spans, one after another
            held = [range(*ends) for ends in pairwise([0, *accumulate(map(len, spans))])]
        parts = [take(batch, slice(span.start, span.stop)) for span in held]
        size = plan.microbatch_size if plan.has_one_shape else 1
        return [Microbatch(part, padded(part, size), span) for part, span in zip(parts, spans)]

    def shared(
        self,
        batch: Batch,
        parts: list[Microbatch],
        by_mask: bool,
        width: Callable[[int], int],
        packs: bool,
    ) -> list[Microbatch]:
        """`parts` of `batch`, each without the padding and the prompts that it repeats."""
        least = 0
        if self.has_one_shape:  # the same on all ranks, which compile a new one together
            width_before = batch["input_ids"].shape[1]
            least = sharing.longest(batch, by_mask) if batch.is_global else width_before

        def shortened(part: Microbatch) -> Microbatch:
            ids = part.padded["input_ids"]
            most = ids.numel() if packs else ids.shape[1]
            short, places = sharing.shortened(
                part.padded, by_mask, lambda n: min(width(max(n, least)), most), packs
            )
            return part._replace(padded=short, places=places)

        return list(map(shortened, parts))

    def describe(self) -> str:
        size = self.global_batch_size
        fewest, most = size // self.ranks, math.ceil(size / self.ranks)
        each = str(most) if most == fewest else f"{most} or {fewest}"
        return (
            f"{size} sequences = {each} on each of {self.ranks} data-parallel rank(s), "
            f"in {self.microbatches} microbatch(es) of at most {self.microbatch_size}"
        )
