"""The errors that a user can act on. Commands show them as one message, without a traceback."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

# Names a folder in which ranks leave their errors, for the launcher to show each just once.
ERROR_FOLDER = "MINITRAIN_ERROR_FOLDER"
# Names a folder that this job's ranks on one host share, for work that only one need do.
HOST_FOLDER = "MINITRAIN_HOST_FOLDER"

NEAR = 0.72  # how alike two names must be for one to pass as a slip for the other
SEE_PLAN = (
    "`minitrain plan --device-memory SIZE`, with this config, shows what would save the most."
)


class MinitrainError(Exception):
    """A failure whose message names the cause and the way out."""


class ConfigError(MinitrainError):
    """A key, a value or a model that cannot work."""


class MeshError(ConfigError):
    """A number of hosts that the degrees do not fit, in a job whose hosts may change."""


class DataError(MinitrainError):
    """A dataset or tokenizer that cannot be read or does not fit the model."""


class CheckpointError(MinitrainError):
    """State that cannot be saved or loaded as it is."""


class StoreError(CheckpointError):
    """An object store that does not answer."""


class ReductionError(MinitrainError):
    """A fault between a gradient's birth and the weight update. `parameter` holds its name."""

    def __init__(self, message: str, parameter: str = "") -> None:
        super().__init__(message)
        self.parameter = parameter


class CommError(MinitrainError):
    """Another rank died or stalled."""


def listed(items: Iterable[object], last: str = "and", limit: int = 8) -> str:
    """`a, b and c`, truncated after `limit` items."""
    words = [str(item) for item in items]
    if len(words) > limit:
        words[limit:] = [f"{len(words) - limit} more"]
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def differences(
    was: Mapping[str, Any], now: Mapping[str, Any], describe: Callable[[Any], str] = repr
) -> list[str]:
    return [
        f"{key} was {describe(was.get(key))} and is now {describe(now.get(key))}"
        for key in {**was, **now}
        if was.get(key) != now.get(key)
    ]


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest of `known`, if that is a near miss."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=NEAR)
    return f"Did you mean {prefix}{nearest[0]}?" if nearest else ""


def in_bytes(count: float) -> str:
    """`1.50 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 2}f} {unit}"
        count /= 1024
    return f"{count:.2f} TiB"
