"""The folder of checkpoints. `step-N` appears by one rename, and disappears by one."""

import itertools
import logging
import os
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Generic, TypeVar

from minitrain.checkpoint import manifest
from minitrain.checkpoint.manifest import Manifest
from minitrain.errors import CheckpointError, in_bytes
from minitrain.files import partial_path
from minitrain.runtime.remote import Folder, RemotePath

logger = logging.getLogger(__name__)

DAMAGE_NOTE = "DAMAGED.txt"
F = TypeVar("F", Path, RemotePath)


class Steps(ABC, Generic[F]):
    """What checkpoints on a disk and in an object store have in common."""

    def __init__(self, folder: F) -> None:
        self.folder: F = folder
        self._last_committed: int | None = None
        self._spared: set[int] = set()

    def path(self, step: int) -> F:
        return self.folder / f"step-{step}"

    def names(self) -> dict[int, str]:
        """The folder of each step that has a checkpoint, intact or damaged, newest first."""
        paths = {step: self.path(step) for step in self._named_steps()}
        return {step: path.name for step, path in paths.items() if is_checkpoint(path)}

    def steps(self) -> list[int]:
        return list(self.names())

    def keep_latest(self, count: int, run_id: str) -> None:
        """One that is damaged, another run's or added to is neither counted nor deleted."""
        steps = self._named_steps() if count else []
        ours = [step for step in steps if self._owner(self.path(step)) == run_id]
        for step in set(ours[count:]) - self._spared:
            self._delete(step)

    @abstractmethod
    def _delete(self, step: int) -> None: ...

    def _named_steps(self) -> list[int]:
        found = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in self.folder.glob("*"))
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def _owner(self, folder: F) -> str | None:
        """The id of the run that wrote it, if it still has just the files that were written."""
        try:
            stored = Manifest.read(folder)
        except (CheckpointError, OSError):
            return None
        written = {name: file["bytes"] for name, file in stored.files.items()}
        sizes = _sizes_in(folder).items()
        present = {name: size for name, size in sizes if name in written or self._is_added(name)}
        return stored.run_id if present == written and not folder.is_symlink() else None

    def _is_added(self, name: str) -> bool:
        """Whether a file that the manifest does not list is a user's."""
        return name != manifest.FILE


class Store(Steps[Path]):
    def __init__(self, folder: Path, spares_earlier: bool = False) -> None:
        """With `spares_earlier`, it deletes only what it has written itself."""
        super().__init__(folder)
        self._spared = set(self.steps()) if spares_earlier else set()

    def scratch(self, step: int) -> Path:
        """Where a checkpoint lies while it is written, and again while it is deleted."""
        return partial_path(self.path(step))

    def prepare(self, size: int) -> None:
        """Clear away unfinished saves, and make sure that one of `size` bytes can be written."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for leftover in self.folder.glob(".step-*.partial"):
                shutil.rmtree(leftover)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise CheckpointError(
                f"Checkpoints cannot be written to {self.folder}: {error}"
            ) from None
        require_room(self.folder, size)
        for step in set(self._named_steps()) - set(self.steps()):
            logger.warning("%s has none of a checkpoint's files. It is not used.", self.path(step))

    def commit(self, step: int) -> None:
        target = self.path(step)
        is_repeat = step == self._last_committed and self._owner(target)
        if target.exists():
            earlier = set_aside(
                target, "superseded" if self._owner(target) else "damaged", not is_repeat
            )
        self.scratch(step).rename(target)
        self._last_committed = step
        self._spared.discard(step)
        if is_repeat:
            shutil.rmtree(earlier)
        # Later steps belong to a history that this run has left; a resume must not return to it.
        for later in self.steps():
            if later > step and not (self.path(later) / DAMAGE_NOTE).exists():
                set_aside(self.path(later), "superseded")
        flush_to_disk(self.folder)

    def _delete(self, step: int) -> None:
        shutil.rmtree(self.path(step).rename(self.scratch(step)))


def is_checkpoint(folder: Folder) -> bool:
    """Whether it holds any file that a checkpoint has. In an object store, the manifest."""
    if isinstance(folder, RemotePath):
        return (folder / manifest.FILE).is_file()
    return any(any(folder.glob(name)) for name in (manifest.FILE, ".metadata", "*.distcp"))


def files_in(folder: Folder) -> list[str]:
    if isinstance(folder, RemotePath):
        return sorted(folder.files())
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _sizes_in(folder: Folder) -> dict[str, int]:
    if isinstance(folder, RemotePath):
        return {name: info["size"] for name, info in folder.files().items()}
    return {name: (folder / name).stat().st_size for name in files_in(folder)}


def require_room(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise CheckpointError(
            f"There is no room on the disk of {folder}: a save needs {in_bytes(size)} of space, "
            f"and {in_bytes(free)} is free. Earlier checkpoints are intact."
        )


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def free_name(folder: F, reason: str) -> F:
    names = (f"{folder.name}.{reason}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(path for path in map(folder.with_name, names) if not path.exists())


def set_aside(folder: Path, reason: str, aloud: bool = True) -> Path:
    folder.rename(kept := free_name(folder, reason))
    if aloud:
        logger.info("The earlier %s is kept as %s.", folder.name, kept)
    return kept
