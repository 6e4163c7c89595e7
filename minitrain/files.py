"""Read a JSON table, and replace a file or a folder so that no reader sees half of it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minitrain.errors import MinitrainError


def read_json(path: Path, error_type: type[MinitrainError]) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise error_type(f"{path} cannot be read as a JSON object: {error}") from None


def partial_path(target: Path) -> Path:
    """Where `target` lies while it is written: hidden, and on the same file system."""
    return target.with_name(f".{target.name}.partial")


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A free path to write a file or a folder at. It becomes `target` if the body succeeds.

    A folder at `target` must be gone or empty by then: the caller decides what becomes of it.
    """
    partial = partial_path(target)
    _remove(partial)
    try:
        with naming(target):
            yield partial
        partial.replace(target)
    finally:
        _remove(partial)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The error of a write, unlike that of `open`, does not say which file it was."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
