"""Checkpoints in an object store, which has no rename and no lock.

`step-N` counts once its manifest is there: that is uploaded last, and deleted first.

The job that has last begun to train there is named in `.writer`, and an earlier one stops at its
next save. Uploads are conditional writes, so an upload of its that arrives late replaces nothing.
"""

import json
import logging
import re
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from minitrain.checkpoint import manifest
from minitrain.checkpoint.store import DAMAGE_NOTE, Steps, Store, free_name, is_checkpoint
from minitrain.errors import CheckpointError, StoreError
from minitrain.runtime.remote import Folder, RemotePath, folder_at
from minitrain.runtime.world import Channel

logger = logging.getLogger(__name__)

WRITER, REPLACING, SCRATCH = ".writer", ".replacing", ".scratch"
_SAVED = re.compile(r"[^/]*\.distcp|\.metadata|tokenizer/.*")


class Bucket(Steps[RemotePath]):
    def __init__(self, folder: RemotePath, writer: str = "") -> None:
        """`writer` names this start of this job, and is the same on all its ranks."""
        super().__init__(folder)
        self.writer, self.scratch = writer, folder / SCRATCH / writer
        self._replaced: RemotePath | None = None

    def names(self) -> dict[int, str]:
        """A step that was being saved again when its job died is still whole in its copy."""
        return dict(sorted((self._replacing() | super().names()).items(), reverse=True))

    # ---- Who may write

    def probe(self, channel: Channel) -> None:
        """Every rank must call this. Each host has an endpoint and credentials of its own."""
        rank, first = channel.group.rank(), self.scratch / "probe-0"
        for is_my_turn in (rank == 0, rank > 0):
            with channel.sync_errors():
                if is_my_turn and rank > 0 and not first.is_file():
                    raise CheckpointError(
                        f"Rank {rank} does not see what rank 0 wrote to {self.folder}. "
                        "Give all hosts the same store."
                    )
                if is_my_turn:
                    self._write_probe(self.scratch / f"probe-{rank}")
        with channel.sync_errors():
            (self.scratch / f"probe-{rank}").unlink()

    def _write_probe(self, path: RemotePath) -> None:
        try:
            with tempfile.NamedTemporaryFile() as empty:
                path.upload(Path(empty.name))
        except FileNotFoundError:
            raise CheckpointError(
                f"The bucket of {self.folder} does not exist. Create it, or check its name."
            ) from None

    def claim(self, run_id: str, known: Collection[int]) -> None:
        """Take over from any earlier job, and clear away what that has left unfinished. `known`
        are the steps that were here when this one started."""
        new = map(self.path, {*self.steps()} - {*known})
        if owners := set(map(self._owner, new)) - {None}:
            # This run's own may be a branch's. Or it was late, and the next start resumes from it.
            raise (StoreError if owners == {run_id} else CheckpointError)(
                f"Another job has saved to {self.folder} since this one started. "
                "Stop that job and start again, or give this one another checkpoint.folder."
            )
        (self.folder / WRITER).write_text(self.writer)
        (self.folder / SCRATCH).remove_all()
        for path in map(self.path, self._named_steps()):
            if not is_checkpoint(path) and (left := [*filter(_SAVED.fullmatch, path.files())]):
                logger.info("Removing the unfinished save %s.", path)
                for name in left:
                    (path / name).unlink()
        for step, name in self._replacing().items():
            if not is_checkpoint(self.path(step)):
                self._copy(self.folder / name, self.path(step))
                self.remove(self.folder / name)
            (self.folder / REPLACING).unlink()

    def require_claim(self) -> None:
        with suppress(FileNotFoundError):
            if (self.folder / WRITER).read_text() != self.writer:
                raise CheckpointError(
                    f"A later job has taken over {self.folder}, so this one stops, and saves "
                    "nothing more there. Give each job a checkpoint.folder of its own."
                )

    def upload(self, folder: Path, names: Collection[str], target: RemotePath) -> None:
        for name in names:
            (target / name).upload(folder / name, self.require_claim)

    # ---- One save, on rank 0

    def begin(self, step: int) -> None:
        self.require_claim()
        if is_checkpoint(target := self.path(step)):
            reason = "superseded" if self._owner(target) else "damaged"
            self._replaced = self.copy_aside(target, reason)
            (self.folder / REPLACING).write_text(json.dumps({step: self._replaced.name}))
            self.remove(target)

    def commit(self, step: int, folder: Path) -> None:
        """`folder` has the manifest."""
        self.require_claim()
        self.upload(folder, [manifest.FILE], self.path(step))
        if earlier := self._replaced:
            (self.folder / REPLACING).unlink()
            if step == self._last_committed and self._owner(earlier):
                self.remove(earlier)
            else:
                logger.info("The earlier step-%d is kept as %s.", step, earlier)
        self._last_committed, self._replaced = step, None
        # Later steps belong to a history that this run has left; a resume must not return to it.
        for path in (self.path(later) for later in self._named_steps() if later > step):
            if is_checkpoint(path) and not (path / DAMAGE_NOTE).exists():
                self.set_aside(path, "superseded")

    # ---- In place of a rename

    def set_aside(self, folder: RemotePath, reason: str) -> None:
        kept = self.copy_aside(folder, reason)
        self.remove(folder)
        logger.info("The earlier %s is kept as %s.", folder.name, kept)

    def copy_aside(self, folder: RemotePath, reason: str) -> RemotePath:
        self._copy(folder, kept := free_name(folder, reason))
        return kept

    def remove(self, folder: RemotePath) -> None:
        self.require_claim()
        (folder / manifest.FILE).unlink()
        folder.remove_all()

    def _copy(self, folder: RemotePath, target: RemotePath) -> None:
        for name in sorted(folder.files(), key=manifest.FILE.__eq__):
            (folder / name).copy_to(target / name)

    def _delete(self, step: int) -> None:
        self.remove(self.path(step))

    def _is_added(self, name: str) -> bool:
        """A shard may have come late, from a job that has lost its claim."""
        return super()._is_added(name) and not name.endswith(".distcp")

    def _replacing(self) -> dict[int, str]:
        with suppress(FileNotFoundError):
            noted = json.loads((self.folder / REPLACING).read_bytes())
            return {int(step): Path(name).name for step, name in noted.items()}
        return {}


def open_store(folder: Folder, writer: str = "") -> Store | Bucket:
    return Store(folder) if isinstance(folder, Path) else Bucket(folder, writer)


def store_of_run(dump_folder: Path, name: str) -> Store | Bucket:
    """For `checkpoint.folder` in a stored config. The first releases took a URL for a path."""
    local = dump_folder / name
    return open_store(local if local.exists() else folder_at(name, dump_folder))
