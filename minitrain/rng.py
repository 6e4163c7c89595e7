"""Counter-based random numbers: they depend only on a key and an element's global index.

There is no generator and no state, so a rank draws just its local shard, on any device, and gets
the values that one process would have drawn there.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from minitrain.shards import ShardExtent

__all__ = ["Counters"]


def key(*parts: object) -> int:
    """An int32 that stands for `parts`."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


@contextmanager
def seeding_torch(device: torch.device, *parts: object) -> Iterator[None]:
    """For a user's model that draws from torch's own generator, so that its runs repeat."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed_torch(device, *parts)
        yield


def seed_torch(device: torch.device, *parts: object) -> None:
    torch.default_generator.manual_seed(key(*parts))
    if device.type == "cuda":
        torch.cuda.manual_seed(key(*parts))


class Counters(NamedTuple):
    """A scrambled global index for each row and each column of a shard."""

    rows: Tensor
    columns: Tensor

    @classmethod
    def of(cls, extent: ShardExtent, seed: int, name: str, device: torch.device) -> "Counters":
        spans = [torch.arange(part.start, part.stop, device=device) for part in extent.slices]
        rows = torch.zeros(1, dtype=torch.int64, device=device)
        for span, length in zip(spans[:-1], extent.shape):
            rows = (rows[:, None] * length + span).flatten()
        columns = spans[-1] if spans else rows
        return cls(
            _scramble(rows.int() ^ key(seed, name, "row")),
            _scramble(columns.int() ^ key(seed, name, "column")),
        )

    def of_rows(self, rows: slice) -> "Counters":
        return Counters(self.rows[rows], self.columns)

    def bits(self, draw: Tensor | int = 0) -> Tensor:
        """32 random bits per element. Each value of `draw` gives new ones."""
        return _scramble((self.rows + draw)[..., None] + self.columns)

    def normal(self) -> Tensor:
        # 23 bits and a half are exact in float32, and stay strictly between -1 and 1.
        uniform = (self.bits() >> 9).float().add_(0.5).mul_(2.0**-22)
        return uniform.erfinv_().mul_(2**0.5)


def _scramble(x: Tensor) -> Tensor:
    """A bijection on int32, in place. The constants are those of Chris Wellons' lowbias32."""
    # The masks turn torch's arithmetic shift into a logical one.
    x ^= (x >> 16) & 0xFFFF
    x *= 0x7FEB352D
    x ^= (x >> 15) & 0x1FFFF
    x *= 0x846CA68B - 2**32
    x ^= (x >> 16) & 0xFFFF
    return x
