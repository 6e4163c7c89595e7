"""The validation data, a source at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from minitrain.data.batch import Batch, LocalIndices
from minitrain.data.order import Mixture
from minitrain.data.samples import Samples, stack

END_OF = "the end of "


@dataclass(frozen=True)
class ValidationData:
    sources: list[Samples]
    steps: int
    vocab_size: int
    tokenizer: Any = None
    """For an objective's `setup`, where there is no training data to have it."""

    def by_source(
        self, batch_size: int, local: LocalIndices | None = None
    ) -> Iterator[tuple[str, Samples, Iterator[Batch]]]:
        """Every label once or, with `steps`, that many batches' worth, from each source's start."""
        counts = [samples.count for samples in self.sources]
        if 0 < self.steps * batch_size < sum(counts):
            counts = Mixture(counts).counts(self.steps * batch_size)
        for samples, count in zip(self.sources, counts):
            if count:
                batches = self._batches(samples, count, batch_size, local)
                yield samples.name.removeprefix(END_OF), samples, batches

    def _batches(
        self, samples: Samples, count: int, batch_size: int, local: LocalIndices | None
    ) -> Iterator[Batch]:
        masked = any(source.masked for source in self.sources)

        def read(first: int, indices: Sequence[int]) -> Batch:
            return stack([(samples, first + index) for index in indices], self.vocab_size, masked)

        for first in range(0, count, batch_size):
            yield Batch.read(partial(read, first), min(batch_size, count - first), local)
