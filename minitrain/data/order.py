"""Which sample stands at a position of the global order. Computed, never stored."""

import math
from collections.abc import Sequence
from fractions import Fraction

import xxhash

FEISTEL_ROUNDS = 6


def shuffled(index: int, size: int, key: str) -> int:
    """Where `index` goes under the permutation of `range(size)` that `key` selects."""
    # A Feistel network permutes a power of four; walking on until the value is in range again
    # narrows that to any size. Halves of fewer than three bits mix poorly.
    half = max(3, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    seed = xxhash.xxh3_64_intdigest(key.encode())
    while True:
        left, right = index >> half, index & mask
        for turn in range(FEISTEL_ROUNDS):
            noise = xxhash.xxh3_64_intdigest((right << 8 | turn).to_bytes(8, "little"), seed)
            left, right = right, left ^ (noise & mask)
        index = left << half | right
        if index < size:
            return index


class Mixture:
    """Deals positions to sources, evenly and in exact proportion to their weights.

    The sources are halved again and again, and each half takes its rounded share of the sequences.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        # Read as decimals, so that 0.1 and 0.3 mix exactly as 1 and 3 do.
        exact = [Fraction(str(weight)) for weight in weights]
        self.shares = [weight / sum(exact) for weight in exact]
        period = math.lcm(*(share.denominator for share in self.shares))
        self._weights = [int(share * period) for share in self.shares]

    def counts(self, sequences: int) -> list[int]:
        """How many of the first `sequences` sequences each source gives."""
        return _counts(self._weights, sequences)

    def locate(self, position: int) -> tuple[int, int]:
        """The source of the sequence at `position`, and how many sequences it has given before."""
        source, weights = 0, self._weights
        while middle := len(weights) // 2:
            taken = _first_half(weights, position)
            if _first_half(weights, position + 1) > taken:
                weights, position = weights[:middle], taken
            else:
                source, weights, position = source + middle, weights[middle:], position - taken
        return source, position


def _counts(weights: list[int], sequences: int) -> list[int]:
    if not (middle := len(weights) // 2):
        return [sequences]
    taken = _first_half(weights, sequences)
    return _counts(weights[:middle], taken) + _counts(weights[middle:], sequences - taken)


def _first_half(weights: list[int], sequences: int) -> int:
    part, whole = sum(weights[: len(weights) // 2]), sum(weights)
    return (2 * sequences * part + whole) // (2 * whole)
