"""Read a JSON table, and replace a file or a folder so that no reader sees half of it."""

import errno
import glob
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import filelock

from minitrain.errors import MinitrainError


class Readable(Protocol):
    def read_bytes(self) -> bytes: ...


def read_json(path: Readable, error_type: type[MinitrainError]) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise error_type(f"{path} cannot be read as a JSON object: {error}") from None


def partial_path(target: Path) -> Path:
    """For a `target` that has only one writer: hidden, and on the same file system."""
    return target.with_name(f".{target.name}.partial")


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path of its own to write a file or a folder at. It becomes `target` if the body succeeds.

    A folder at `target` must be gone or empty by then: the caller decides what becomes of it.
    So of two writers of one folder the first wins, and of two writers of one file the last.
    """
    with naming(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target)
        holder = Path(tempfile.mkdtemp(".partial", f".{target.name}.", target.parent))
        try:
            with filelock.FileLock(holder / "lock", thread_local=False):
                yield (partial := holder / "new")
                if partial.is_dir() and target.is_dir() and any(target.iterdir()):
                    reason = "Another process has written it meanwhile, and its files are kept"
                    raise OSError(errno.ENOTEMPTY, reason)
                if partial.exists():  # or the body has found `target` up to date
                    partial.replace(target)
        finally:
            _remove(holder)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder of its own, which any thread may give up. The next clears a killed one's."""
    with staged(parent / "scratch") as folder:
        folder.mkdir()
        yield folder
        shutil.rmtree(folder)


def _remove_abandoned(target: Path) -> None:
    """What killed writers left. A live one holds its lock."""
    _remove(partial_path(target))
    for partial in target.parent.glob(f".{glob.escape(target.name)}.*.partial/new"):
        with suppress(OSError):  # as a timeout is
            with filelock.FileLock(partial.with_name("lock"), timeout=0):
                _remove(partial)
            _remove(partial.parent)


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
