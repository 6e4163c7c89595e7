"""A preference pair as one sequence of two documents, so that no layout can part its answers."""

from minitrain.data.corpus import Corpus
from minitrain.data.sharing import padded_width
from minitrain.ingest.record_format import RecordSamples


class PairSamples(RecordSamples):
    unit = "pair"

    def __init__(
        self, name: str, corpus: Corpus, begin: int, end: int, seq_len: int, multiple: int
    ) -> None:
        """`multiple` divides each width."""
        super().__init__(name, corpus, begin, end, seq_len)
        self.multiple = multiple

    def width(self, index: int) -> int:
        return min(padded_width(int(self._lengths[index].sum()), self.multiple), 2 * self.seq_len)
