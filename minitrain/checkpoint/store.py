"""The folder of checkpoints. `step-N` appears by one rename, and disappears by one."""

import itertools
import logging
import os
import re
import shutil
import tempfile
from pathlib import Path

from minitrain.checkpoint import manifest
from minitrain.checkpoint.manifest import Manifest
from minitrain.errors import CheckpointError, in_bytes

logger = logging.getLogger(__name__)

DAMAGE_NOTE = "DAMAGED.txt"


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def scratch(self, step: int) -> Path:
        """Where a checkpoint lies while it is written, and again while it is deleted."""
        return self.folder / f".step-{step}.partial"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, whole or damaged, newest first."""
        found = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in self.folder.glob("*"))
        steps = (int(match[1]) for match in found if match)
        return sorted((step for step in steps if is_checkpoint(self.path(step))), reverse=True)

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

    def commit(self, step: int) -> None:
        target = self.path(step)
        if target.exists():
            _set_aside(target, "superseded" if self._is_untouched(step) else "damaged")
        self.scratch(step).rename(target)
        # Later steps belong to a history that this run has left; a resume must not return to it.
        for later in self.steps():
            if later > step and not (self.path(later) / DAMAGE_NOTE).exists():
                _set_aside(self.path(later), "superseded")
        flush_to_disk(self.folder)

    def keep_latest(self, count: int) -> None:
        """One that is damaged, or holds files of the user's, is neither counted nor deleted."""
        for step in list(filter(self._is_untouched, self.steps()))[count:] if count else ():
            shutil.rmtree(self.path(step).rename(self.scratch(step)))

    def _is_untouched(self, step: int) -> bool:
        folder = self.path(step)
        try:
            written = {name: file["bytes"] for name, file in Manifest.read(folder).files.items()}
        except (CheckpointError, OSError):
            return False
        present = {name: (folder / name).stat().st_size for name in files_in(folder)}
        del present[manifest.FILE]
        return present == written and not folder.is_symlink()


def is_checkpoint(folder: Path) -> bool:
    """Whether it holds any file that a checkpoint has."""
    return any(any(folder.glob(name)) for name in (manifest.FILE, ".metadata", "*.distcp"))


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def require_room(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise CheckpointError(
            f"There is no room on the disk of {folder}: a save needs {in_bytes(size)} of space, "
            f"and {in_bytes(free)} is free. Earlier checkpoints are whole."
        )


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _set_aside(folder: Path, reason: str) -> None:
    names = (f"{folder.name}.{reason}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    kept = next(path for name in names if not (path := folder.with_name(name)).exists())
    folder.rename(kept)
    logger.warning("The earlier %s is kept as %s.", folder.name, kept)
