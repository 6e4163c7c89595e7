"""A batch: a dict of tensors whose first dimension is its sequences."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minitrain.errors import MinitrainError, listed

NO_LABEL = -100
TOKEN_KEYS = {"input_ids", "labels", "positions", "is_token"}
"""Our keys that are [B, S]."""
RANDOM_BITS = "random_bits"
"""In a training step, the model's batch has an int32 for each token, the same on any mesh."""
LocalIndices = Callable[[int], Sequence[int]]
"""From the size of a global batch, the indices of this rank's sequences in it."""


class Batch(dict[str, Any]):
    """A global batch or, if it has `indices`, one data-parallel rank's sequences of one."""

    indices: Sequence[int] | None = None
    fault: MinitrainError | None = None
    """Why this rank could not read its sequences. All ranks must hear of it before it is raised."""
    _global_size = 0

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Batch":
        """A plain dict is a global batch."""
        return values if isinstance(values, Batch) else cls(values)

    @classmethod
    def read(
        cls, read: Callable[[Sequence[int]], Mapping], size: int, local: LocalIndices | None
    ) -> "Batch":
        """`read` gives the sequences at some indices: all `size`, or just the `local` ones."""
        if local is None:
            return cls(read(range(size)))
        batch = cls()
        batch.indices, batch._global_size = local(size), size
        try:
            batch.update(read(batch.indices) if batch.indices else take(read([0]), slice(0)))
        except MinitrainError as error:
            batch.fault = error
        return batch

    @property
    def is_global(self) -> bool:
        return self.indices is None

    @property
    def global_size(self) -> int:
        return count_sequences(self) if self.is_global else self._global_size

    def __or__(self, other: Mapping[str, Any]) -> "Batch":  # type: ignore[override]
        joined = Batch({**self, **other})
        vars(joined).update(vars(self))
        return joined


def split_dict(batch: Mapping[str, Any], n: int) -> list[Batch]:
    """Exactly `n` parts that hold every sequence once and in order: 6 in 4 parts are 2, 2, 1, 1.

    Tensors are split along their first dimension, and so are lists and arrays with one item per
    sequence. Every part gets the other values as they are.
    """
    count = count_sequences(batch)
    if not 1 <= n <= count:
        raise ValueError(f"Cannot split {count} sequences into {n} parts: each needs at least one.")
    parts = (even_part(range(count), n, index) for index in range(n))
    return [take(batch, slice(part.start, part.stop)) for part in parts]


def even_part(full: range, n: int, index: int) -> range:
    """One of `n` parts, the longer ones first."""
    size, longer = divmod(len(full), n)
    start = index * size + min(index, longer)
    return full[start : start + size + (index < longer)]


def take(batch: Mapping[str, Any], span: slice) -> Batch:
    """Those sequences."""
    count = count_sequences(batch)

    def is_per_sequence(value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return value.shape[:1] == (count,)
        return _has_sequences(value) or (isinstance(value, list) and len(value) == count)

    return Batch({key: x[span] if is_per_sequence(x) else x for key, x in batch.items()})


def padded(batch: Batch, size: int) -> Batch:
    """With at least `size` sequences. Padding has no labels and no real tokens."""
    missing = size - count_sequences(batch)
    batch = Batch(is_token=torch.ones_like(batch["input_ids"], dtype=torch.bool)) | batch
    for key, value in batch.items():
        if missing > 0 and _has_sequences(value):
            padding = value.new_full((missing, *value.shape[1:]), NO_LABEL * (key == "labels"))
            batch[key] = torch.cat([value, padding])
    return batch


def to_device(batch: Batch, device: torch.device) -> Batch:
    def moved(value: Tensor) -> Tensor:
        value = value.clone() if value.is_inference() else value  # backward could not save it
        # From pinned memory the copy is queued like a kernel, and the host runs on.
        pinned = value.pin_memory() if device.type == "cuda" and value.is_cpu else value
        return pinned.to(device, non_blocking=True)

    return batch | {key: moved(x) for key, x in batch.items() if isinstance(x, Tensor)}


def count_sequences(batch: Mapping[str, Any]) -> int:
    lengths = {key: len(value) for key, value in batch.items() if _has_sequences(value)}
    if not lengths:
        raise ValueError("The batch holds no tensor of sequences.")
    if len(set(lengths.values())) > 1:
        found = listed(f"{key} has {count}" for key, count in lengths.items())
        raise ValueError(f"The batch's tensors differ in their number of sequences: {found}.")
    return next(iter(lengths.values()))


def count_labels(batch: Mapping[str, Any]) -> int:
    return int((batch["labels"] >= 0).sum())


def count_tokens(batch: Mapping[str, Any]) -> int:
    return int(batch["is_token"].sum()) if "is_token" in batch else batch["input_ids"].numel()


def documents_of(batch: Mapping[str, Any]) -> Tensor | None:
    """[B, S]: a number that rises at each document's start."""
    return (batch["positions"] == 0).cumsum(1) if "positions" in batch else None


def _has_sequences(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
