"""Split a stretch of a corpus into sequences of `seq_len` tokens, and stack them into a batch."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import ArrayLike

from minitrain.data.batch import NO_LABEL, Batch
from minitrain.data.corpus import Corpus
from minitrain.data.packing import best_fit, remixed
from minitrain.errors import DataError

# Start-up reads at most this many blocks of a source, evenly spread, however large it is.
SCAN_BLOCKS, SCAN_BLOCK = 1 << 10, 1 << 18

Spans = tuple[np.ndarray, np.ndarray]
"""The begins and the ends of stretches of a corpus."""


class TokenSequence(NamedTuple):
    tokens: np.ndarray
    """Up to `seq_len + 1`: the last one can only be a label."""
    starts: Sequence[int] | np.ndarray = ()
    """Where the documents begin that must not see what comes before them."""
    trained: np.ndarray | None = None
    columns: Mapping[str, Any] | None = None
    """Its record's other values. A batch lists them under `columns`."""


class Samples:
    """The sequences made from `corpus.tokens[begin:end]`."""

    count: int
    masked: bool
    joined = 0
    """How many of them, the last ones, are put together from fragments."""
    packing = "in_order"
    unit = "text"
    shares_prompts = False
    """Whether its sequences have padding, or documents that begin alike, for the model to skip."""
    all_lengths: np.ndarray = np.zeros(0, np.int64)
    """Of the records, where each has to fit a sequence."""
    too_long, longest = 0, 0
    """How many do not fit, and the `seq_len` at which all would."""
    reserved, reserved_for = 0, ""
    """The tokens that the objective will add to each, and words for messages that say why."""

    def __init__(self, name: str, corpus: Corpus, begin: int, end: int, seq_len: int) -> None:
        self.name, self.corpus = name, corpus
        self.begin, self.end, self.seq_len = begin, end, seq_len

    def sequence(self, index: int) -> TokenSequence:
        raise NotImplementedError

    def width(self, index: int) -> int:
        """Of a batch that holds this sequence, at the least."""
        return self.seq_len

    def spans(self, chosen: np.ndarray) -> Spans:
        """The input tokens of the sequences for which `chosen` is true."""
        raise NotImplementedError

    def rebuilt(self, end: int, seq_len: int, packing: str, without: ArrayLike = ()) -> "Samples":
        """Of the same kind, from `corpus.tokens[:end]`, less records that begin at `without`."""
        raise NotImplementedError

    def describe(self) -> str:
        return f"{self.name}: {self.end - self.begin:,} tokens, {self.count:,} samples"

    def in_epoch(self, key: str) -> "Samples":
        """As many sequences of the same tokens, for the epoch whose shuffle has this key."""
        return self

    def digest(self, vocab_size: int) -> str:
        """A digest of the sequences. Token ids are checked against the vocabulary on the way."""
        raise NotImplementedError


class TextSamples(Samples):
    """Sample `i` is `tokens[i*seq_len : (i+1)*seq_len + 1]`, and the last one may be short."""

    def __init__(
        self, name: str, corpus: Corpus, begin: int, end: int, seq_len: int, masked: bool
    ) -> None:
        super().__init__(name, corpus, begin, end, seq_len)
        self.masked = masked
        self.count = len(range(begin, end - 1, seq_len))

    def sequence(self, index: int) -> TokenSequence:
        begin = self.begin + index * self.seq_len
        end = min(begin + self.seq_len + 1, self.end)
        return TokenSequence(self.corpus.tokens[begin:end], self._starts(begin, end) - begin)

    def spans(self, chosen: np.ndarray) -> Spans:
        begins = self.begin + np.flatnonzero(chosen) * self.seq_len
        return begins, begins + self.seq_len

    def rebuilt(self, end: int, seq_len: int, packing: str, without: ArrayLike = ()) -> Samples:
        return TextSamples(self.name, self.corpus, 0, end, seq_len, self.masked)

    def describe(self) -> str:
        return super().describe() + ", documents masked" * self.masked

    def digest(self, vocab_size: int) -> str:
        digest = xxhash.xxh3_128(str(self.end - self.begin).encode())
        for begin, end in scanned(self.begin, self.end):
            tokens = self.corpus.read_once(begin, end)
            check_ids(tokens, vocab_size, self.name)
            digest.update(tokens.astype("<u4").data)
            digest.update((self._starts(max(begin - 1, self.begin), end) - self.begin).data)
        if self.end - self.begin > SCAN_BLOCKS * SCAN_BLOCK:
            digest.update(self.corpus.manifest.get("digests", {}).get("tokens", "").encode())
        return digest.hexdigest()

    def _starts(self, begin: int, end: int) -> np.ndarray:
        first, last = self.corpus.starts.searchsorted([begin + 1, end]) if self.masked else (0, 0)
        return self.corpus.starts[first:last]


class ChatSamples(Samples):
    """Whole conversations, as many to a sequence as fit: in their order, or by best fit."""

    masked, shares_prompts, unit = True, True, "conversation"

    def __init__(
        self,
        name: str,
        corpus: Corpus,
        begin: int,
        end: int,
        seq_len: int,
        without: ArrayLike = (),
        packing: str = "in_order",
    ) -> None:
        super().__init__(name, corpus, begin, end, seq_len)
        first, last = corpus.starts.searchsorted([begin, end])
        starts = corpus.starts[first:last]
        self.all_lengths = np.diff(starts, append=end) if len(starts) else starts
        fits = self.all_lengths <= seq_len + 1
        # A conversation's last token can be a label only.
        self.too_long, self.longest = int((~fits).sum()), int(self.all_lengths.max(initial=1)) - 1
        fits &= ~np.isin(starts, without)
        self._starts, self._lengths = starts[fits], self.all_lengths[fits]
        self.packing = packing
        self._bounds: list[int]
        if packing == "best_fit":
            self._group(best_fit(self._lengths, seq_len + 1))
            return
        offsets = np.append(0, self._lengths.cumsum())
        next_sequence = offsets.searchsorted(offsets + seq_len + 1, "right") - 1
        self._bounds = [0]
        while self._bounds[-1] < len(self._starts):
            self._bounds.append(int(next_sequence[self._bounds[-1]]))
        self.count = len(self._bounds) - 1

    @property
    def padding(self) -> float:
        """Its share of the sequences."""
        filled = np.add.reduceat(self._lengths, self._bounds[:-1]).clip(max=self.seq_len)
        return 1 - int(filled.sum()) / (self.count * self.seq_len)

    def rebuilt(self, end: int, seq_len: int, packing: str, without: ArrayLike = ()) -> Samples:
        return ChatSamples(self.name, self.corpus, 0, end, seq_len, without, packing)

    def describe(self) -> str:
        chats = len(self.all_lengths) - self.too_long
        return f"{super().describe()} of {chats:,} conversations, {self.padding:.1%} padding"

    def in_epoch(self, key: str) -> Samples:
        if self.packing == "in_order":
            return self
        other = copy.copy(self)
        other._group(remixed(self._lengths, self._bounds, self.seq_len + 1, key))
        return other

    def _group(self, owners: np.ndarray) -> None:
        """Put each conversation into the sequence with that number."""
        order = owners.argsort(kind="stable")
        self._starts, self._lengths = self._starts[order], self._lengths[order]
        self._bounds = [0, *np.bincount(owners).cumsum().tolist()]
        self.count = len(self._bounds) - 1

    def sequence(self, index: int) -> TokenSequence:
        assert self.corpus.trained is not None
        chosen = slice(self._bounds[index], self._bounds[index + 1])
        lengths = self._lengths[chosen]
        spans = [slice(at, at + length) for at, length in zip(self._starts[chosen], lengths)]
        return TokenSequence(
            np.concatenate([self.corpus.tokens[span] for span in spans]),
            np.cumsum(lengths[:-1]),
            np.concatenate([self.corpus.trained[span] for span in spans]),
        )

    def spans(self, chosen: np.ndarray) -> Spans:
        chats = np.repeat(chosen, np.diff(self._bounds))
        return self._starts[chats], self._starts[chats] + self._lengths[chats]

    def digest(self, vocab_size: int) -> str:
        digest = xxhash.xxh3_128(self._lengths.tobytes())
        most = SCAN_BLOCKS * SCAN_BLOCK // 16 // self.seq_len  # sequences are dearer than blocks
        step = self.count // max(1, most) + 1
        for tokens, _, trained, _ in map(self.sequence, range(0, self.count, step)):
            check_ids(tokens, vocab_size, self.name)
            digest.update(tokens.astype("<u4").data)
            digest.update(np.asarray(trained).tobytes())
        if step > 1:
            digest.update(str(self.corpus.manifest["digests"]).encode())
        return digest.hexdigest()


def scanned(begin: int, end: int, most: int | None = None) -> Iterator[tuple[int, int]]:
    blocks = range(begin, end, SCAN_BLOCK)
    count = min(len(blocks), most or SCAN_BLOCKS)
    for number in range(count):
        start = blocks[number * (len(blocks) - 1) // max(1, count - 1)]
        yield start, min(start + SCAN_BLOCK, end)


def check_ids(tokens: np.ndarray, vocab_size: int, name: str) -> None:
    if (lowest := int(tokens.min())) < 0:
        raise DataError(f"{name} holds the token id {lowest}. An id cannot be negative.")
    if (highest := int(tokens.max())) >= vocab_size:
        raise DataError(
            f"{name} holds the token id {highest}, but the model's vocabulary has {vocab_size} "
            f"tokens. Use its tokenizer, or raise model.overrides.vocab_size to {highest + 1}."
        )


def stack(chosen: list[tuple[Samples, int]], vocab_size: int, masked: bool) -> Batch:
    """The batch of these samples, each given by its source and its index."""
    seq_len = max(samples.width(index) for samples, index in chosen)
    input_ids = np.zeros((len(chosen), seq_len), np.int64)
    labels = np.full_like(input_ids, NO_LABEL)
    is_token = np.zeros_like(input_ids, bool)
    is_start = np.zeros((len(chosen), seq_len + 2), bool)
    names = [f"{samples.name}#{index}" for samples, index in chosen]
    for samples in {samples for samples, _ in chosen}:
        samples.corpus.check_unchanged()
    sequences = [samples.sequence(index) for samples, index in chosen]
    for number, (tokens, starts, trained, _) in enumerate(sequences):
        check_ids(tokens, vocab_size, names[number])
        length, last = min(len(tokens), seq_len), len(tokens) - 1
        input_ids[number, :length], is_token[number, :length] = tokens[:length], True
        labels[number, :last] = tokens[1:]
        if trained is not None:
            labels[number, :last][~trained[1:]] = NO_LABEL
        is_start[number, starts] = True
        is_start[number, len(tokens)] = True  # padding is a document of its own
    arrays = {"input_ids": input_ids, "labels": labels}
    if masked:
        labels[is_start[:, 1:-1]] = NO_LABEL
        indices = np.arange(seq_len)
        arrays["positions"] = indices - np.maximum.accumulate(is_start[:, :-2] * indices, axis=1)
    if not is_token.all():
        arrays["is_token"] = is_token
    batch = Batch({key: torch.from_numpy(array) for key, array in arrays.items()}, samples=names)
    if any(sequence.columns is not None for sequence in sequences):
        batch["columns"] = [sequence.columns for sequence in sequences]
    return batch
