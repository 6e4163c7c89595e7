"""The validation data, a source at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

from minitrain.batch import Batch
from minitrain.data.order import Mixture
from minitrain.data.samples import Samples, stack

END_OF = "the end of "


@dataclass(frozen=True)
class ValidationData:
    sources: list[Samples]
    steps: int
    vocab_size: int

    def by_source(self, rows: int) -> Iterator[tuple[str, Samples, Iterator[Batch]]]:
        """The sequences of `TrainingData.validation_batches`, with each source's apart."""
        counts = [samples.count for samples in self.sources]
        if 0 < self.steps * rows < sum(counts):
            counts = Mixture(counts).counts(self.steps * rows)
        for samples, count in zip(self.sources, counts):
            if count:
                yield samples.name.removeprefix(END_OF), samples, self._cut(samples, count, rows)

    def _cut(self, samples: Samples, count: int, rows: int) -> Iterator[Batch]:
        masked = any(source.masked for source in self.sources)
        for first in range(0, count, rows):
            chosen = [(samples, index) for index in range(first, min(first + rows, count))]
            yield stack(chosen, self.vocab_size, masked)
