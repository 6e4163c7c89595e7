"""Compute a shared prompt once: for a group's completions, a pair's answers or a task's choices.

A batch holds each of them in full, as the documents of one sequence. Just before the model, a
document loses the beginning that it has in common with the one before it, as far as that has no
label. Its other tokens keep their positions, and a mask lets them see the one copy:

    documents    P P P a a | P P P b b | P P P c        positions    0 1 2 3 4 3 4 3
    the model's  P P P a a   b b   c                    last_query   7 7 7 4 4 6 6 7

A microbatch's sequences may then be packed into one, which leaves no padding between them.
The head's results are put back in the documents' places, so an objective never sees this.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minitrain.data.batch import NO_LABEL, Batch

LAST_QUERY = "last_query"
"""The key [B, S] that has, for each token, the index of the last token that attends to it."""


class Shared(NamedTuple):
    """One sequence, without its padding and the tokens that it repeats."""

    kept: np.ndarray
    """The index that each remaining token had."""
    places: np.ndarray
    """For each token that it had, the index of the one that now stands for it."""
    last_query: np.ndarray


def padded_width(length: int, multiple: int, steps: int = 4) -> int:
    """With 4 `steps`, ..., 64, 96, 128, 192, ...; with more, finer. Each shape has its kernels."""
    step = max((1 << (length - 1).bit_length()) // steps, 16)
    width = max(length + -length % step, step)
    return width + -width % multiple


def longest(batch: Batch, by_mask: bool) -> int:
    """Of the sequences that `shortened` would give."""
    return max((len(sequence.kept) for sequence in _share(batch, by_mask)), default=0)


def shortened(
    batch: Batch, by_mask: bool, width: Callable[[int], int], packs: bool = False
) -> tuple[Batch, Tensor]:
    """The batch for the model, and the place [B, S] in it of each of this one's tokens.

    Without `by_mask`, only padding is dropped. With `packs` too, the sequences follow each other
    in a single one. `width` is given the length of the longest that results.
    """
    sequences, shape = _share(batch, by_mask), batch["input_ids"].shape
    lengths = np.array([len(sequence.kept) for sequence in sequences])
    starts = lengths.cumsum() - lengths if packs else np.zeros_like(lengths)
    size = 1 if packs else len(sequences), width(int((starts + lengths).max()))
    kept, counts = np.full(size, -1), np.zeros(size, np.int32)
    places, last = np.zeros(shape, np.int64), np.tile(np.arange(size[1]), (size[0], 1))
    is_token = batch["is_token"].cpu().numpy()
    for row, (sequence, start) in enumerate(zip(sequences, starts)):
        span, old = (row % size[0], slice(start, start + lengths[row])), len(sequence.places)
        kept[span], last[span] = row * shape[1] + sequence.kept, start + sequence.last_query
        places[row, :old] = start + sequence.places
        np.add.at(counts[span], sequence.places, is_token[row, :old])

    result, sources = Batch(batch), torch.from_numpy(kept)
    for key, values in batch.items():
        if isinstance(values, Tensor) and values.shape[:2] == shape:
            result[key] = values.flatten(0, 1)[sources]
            result[key][sources < 0] = NO_LABEL * (key == "labels")
    if by_mask:  # load balancing counts a token as often as it stood in the sequence
        result |= {"is_token": torch.from_numpy(counts), LAST_QUERY: torch.from_numpy(last)}
    return result, torch.from_numpy(places)


def _share(batch: Batch, by_mask: bool) -> list[Shared]:
    ids, labels, positions = (batch[k].cpu().numpy() for k in ("input_ids", "labels", "positions"))
    is_token = batch["is_token"].cpu().numpy() if "is_token" in batch else np.ones_like(ids, bool)
    lengths = ((is_token | (labels >= 0)) * np.arange(1, ids.shape[1] + 1)).max(1, initial=0)
    may_share = (labels < 0) & by_mask
    return [
        _share_one(ids[row, :n], positions[row, :n], may_share[row, :n])
        for row, n in enumerate(lengths)
    ]


def _share_one(ids: np.ndarray, positions: np.ndarray, may_share: np.ndarray) -> Shared:
    places, last = np.zeros((2, len(ids)), np.int64)
    is_kept, count, before = np.ones(len(ids), bool), 0, 0
    for begin, end in pairwise(np.unique([0, *np.flatnonzero(positions == 0), len(ids)])):
        most = min(begin - before, end - begin)
        own, other = slice(begin, begin + most), slice(before, before + most)
        alike = (ids[own] == ids[other]) & (positions[own] == positions[other])
        shared = int(np.cumprod(alike & may_share[own] & may_share[other]).sum())
        new = end - begin - shared
        places[begin:end] = np.append(places[before : before + shared], count + np.arange(new))
        is_kept[begin : begin + shared], count, before = False, count + new, begin
        last[places[begin:end]] = count - 1
    return Shared(np.flatnonzero(is_kept), places, last[:count])
