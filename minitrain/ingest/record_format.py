"""The seam for data other than text and chats: an objective names its format in `records`."""

import copy
import inspect
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from minitrain.config import Config
from minitrain.data.corpus import Corpus
from minitrain.data.samples import Samples, Spans, TokenSequence
from minitrain.errors import ConfigError, DataError
from minitrain.ingest.cells import texts_in
from minitrain.ingest.formats import Records
from minitrain.ingest.notes import Notes
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.plugins import import_named
from minitrain.training.objective import (
    Objective,
    built_in_objectives,
    find_objective,
    objective_class,
)

if TYPE_CHECKING:
    from minitrain.ingest.sources import Source

__all__ = ["RecordFormat"]


@dataclass(frozen=True)
class RecordFormat:
    """Override `encode`. Its tokens are cached, shuffled and resumed as those of a text are."""

    objective: str
    """The `objective.name` that asks for it, for messages."""

    name: ClassVar[str] = "records"
    """In the plural. A token folder keeps it, and serves only a format of that name."""
    documents_per_record: ClassVar[int] = 1
    columns: ClassVar[tuple[str, ...]] = ()
    """Those by which a record shows that it is of this format, and no text or chat."""

    def encode(
        self, records: Records, source: "Source", tokenizer: Tokenizer, notes: Notes
    ) -> Iterator[Corpus]:
        """Blocks of tokens, each of one record or many. `notes.skip` counts those left out."""
        raise NotImplementedError

    def samples(self, config: Config, name: str, corpus: Corpus, begin: int, end: int) -> Samples:
        """The sequences of the records in `corpus.tokens[begin:end]`."""
        return RecordSamples(name, corpus, begin, end, config.training.seq_len)

    def reserved(self, config: Config) -> int:
        """The tokens of `training.seq_len` that each document must leave to the objective."""
        return 0

    def texts(self, records: Records, source: "Source") -> Iterator[str]:
        """What to train a tokenizer on."""
        return (text for _, record in records for text in texts_in(record))

    def refusal(self, found: str) -> str:
        """The message for data of another kind."""
        wanted = f"records with {self.quoted_columns}" if self.columns else self.name
        return (
            f'objective.name = "{self.objective}" needs {wanted}, but {found}. '
            'Give it such data, or set objective.name = "next_token".'
        )

    @property
    def quoted_columns(self) -> str:
        return " and ".join(f'"{column}"' for column in self.columns)

    @property
    def advice(self) -> str:
        return f'To train on {self.name}, set objective.name = "{self.objective}".'

    def cache_key(self) -> list[str]:
        """With the code of a user's classes, so that an edit is never served the old tokens."""
        classes = [c for c in type(self).__mro__[:-1] if not c.__module__.startswith("minitrain.")]
        try:
            code = [c.__qualname__ + inspect.getsource(sys.modules[c.__module__]) for c in classes]
        except (OSError, TypeError):  # as in a notebook
            code = [uuid.uuid4().hex]
        return [self.name, *code]


class RecordSamples(Samples):
    """A sequence for each record of which no document has more than `seq_len` tokens."""

    masked, unit = True, "record"

    def __init__(self, name: str, corpus: Corpus, begin: int, end: int, seq_len: int) -> None:
        records = len(corpus.starts) // (corpus.documents_per_record or 1)
        if len(corpus.columns) not in (0, records):
            raise DataError(f"{name} has {records} records, but columns for {len(corpus.columns)}.")
        self._select(name, corpus, begin, end, seq_len)

    def _select(
        self, name: str, corpus: Corpus, begin: int, end: int, seq_len: int, without: ArrayLike = ()
    ) -> None:
        super().__init__(name, corpus, begin, end, seq_len)
        first, last = corpus.starts.searchsorted([begin, end])
        edges, size = np.append(corpus.starts[first:last], end), corpus.documents_per_record or 1
        self.all_lengths = np.diff(edges).reshape(-1, size)  # [records, documents]
        needed = self.all_lengths.max(1) + self.reserved
        fits = needed <= seq_len
        self.too_long, self.longest = int((~fits).sum()), int(needed.max(initial=0))
        fits &= ~np.isin(edges[:-1:size], without)
        self._starts, self._lengths = edges[:-1:size][fits], self.all_lengths[fits]
        self._numbers = first // size + np.flatnonzero(fits)
        self.count = len(self._starts)

    def rebuilt(self, end: int, seq_len: int, packing: str, without: ArrayLike = ()) -> Samples:
        other = copy.copy(self)
        other._select(self.name, self.corpus, 0, end, seq_len, without)
        return other

    def sequence(self, index: int) -> TokenSequence:
        corpus, ends = self.corpus, self._lengths[index].cumsum()
        span = slice(self._starts[index], self._starts[index] + ends[-1])
        trained = None if corpus.trained is None else corpus.trained[span]
        columns = corpus.columns[self._numbers[index]] if corpus.columns else None
        return TokenSequence(corpus.tokens[span], ends[:-1], trained, columns)

    def width(self, index: int) -> int:
        return self.seq_len * self._lengths.shape[1]

    def spans(self, chosen: np.ndarray) -> Spans:
        return self._starts[chosen], (self._starts + self._lengths.sum(1))[chosen]

    def digest(self, vocab_size: int) -> str:
        """The ids are checked as each batch is read."""
        content = str(self.corpus.manifest["digests"]).encode()
        return xxhash.xxh3_128_hexdigest(content + self._starts.tobytes())

    def describe(self) -> str:
        return f"{super().describe()}, each a {self.unit}"


def find_record_format(config: Config) -> RecordFormat | None:
    """That of the config's objective. None: text and chats."""
    return _format_of(objective_class(config), config.objective.name)


def _format_of(objective: type[Objective], name: str) -> RecordFormat | None:
    if (cls := objective.records) is None:
        return None
    key = f"{objective.__name__}.records"
    cls = import_named(key, cls, ()) if isinstance(cls, str) else cls
    if not (isinstance(cls, type) and issubclass(cls, RecordFormat)):
        raise ConfigError(f"{key} is not a subclass of {__name__}.RecordFormat.")
    if (documents := cls.documents_per_record) > objective.documents_per_sequence:
        raise ConfigError(
            f"{key} has {documents} documents in a record. "
            f"Set {objective.__name__}.documents_per_sequence = {documents}."
        )
    return cls(name)


@cache
def built_in_formats() -> list[RecordFormat]:
    """To tell a user whose records are of one of these which objective reads them."""
    formats = (_format_of(find_objective(name), name) for name in built_in_objectives())
    return list(filter(None, formats))
