"""Save to an object store. Each rank writes its part to its own disk, and uploads it from there,
so training need not wait for the network, and a failed upload can be repeated."""

import dataclasses
import logging
import os
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from torch import Tensor

from minitrain.checkpoint.bucket import Bucket
from minitrain.checkpoint.dcp_io import Pieces, explained, pieces_of, write_pieces
from minitrain.checkpoint.manifest import Manifest, describe_file
from minitrain.checkpoint.mirror import Mirror
from minitrain.checkpoint.save import TOKENIZER_FOLDER, Saver
from minitrain.checkpoint.state import count_bytes
from minitrain.checkpoint.store import files_in, require_room
from minitrain.errors import CheckpointError, in_bytes
from minitrain.files import scratch_folder
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.runtime.world import World

logger = logging.getLogger(__name__)


class Uploader(Saver[Bucket]):
    def __init__(
        self,
        store: Bucket,
        world: World,
        keep: int,
        tokenizer: Tokenizer | None,
        disk: Path,
        mirror: Mirror,
    ) -> None:
        super().__init__(store, world, keep, tokenizer)
        self._disk, self.mirror = disk, mirror
        self._has_claim = self._is_abandoned = False

    def prepare(self, size: int) -> None:
        """This host's disk must hold its share."""
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        require_room(self._disk, size * neighbours // self.world.size)

    def claim(self, run_id: str, known: Collection[int]) -> None:
        """Every rank must call this. `known` are the steps that start-up found in the store."""
        if self._has_claim:
            return
        with self.world.watch.phase("checkpoint"), self.world.storage.sync_errors():
            if self.world.rank == 0:
                self.store.claim(run_id, known)
                self.mirror.claim(run_id)
        self._has_claim = True

    def save(self, tensors: Mapping[str, Tensor], manifest: Manifest, background: bool) -> None:
        if not background or manifest.config["checkpoint"]["async_mode"] != "disabled":
            return super().save(tensors, manifest, background)
        self.wait()
        self._pending = self._thread.submit(self._write_to_disk(pieces_of(tensors), manifest))

    def abandon(self) -> None:
        super().abandon()
        self._is_abandoned = True

    def upload_records(self) -> None:
        """Those that have been logged since the last save."""
        if self.world.rank == 0 and self._has_claim and not self._is_abandoned:
            try:
                self.mirror.upload()
            except (CheckpointError, OSError) as error:  # which must not hide why the run has ended
                logger.warning("The records since the last save are not uploaded. %s", error)

    def _write(self, pieces: Pieces, manifest: Manifest) -> None:
        self._write_to_disk(pieces, manifest)()

    def _write_to_disk(self, pieces: Pieces, manifest: Manifest) -> partial[None]:
        """Returns the rest of the save, which needs the tensors no more."""
        channel, began = self.world.storage, time.time()
        with ExitStack() as stack:
            with channel.sync_errors(), explained("Writing", self._disk):
                folder = stack.enter_context(scratch_folder(self._disk))
                if self.world.rank == 0 and self.tokenizer:
                    (folder / TOKENIZER_FOLDER).mkdir()
                    self.tokenizer.save(folder / TOKENIZER_FOLDER)
            write_pieces(pieces, folder, channel.group)
            return partial(self._upload, folder, stack.pop_all(), manifest, began)

    def _upload(self, folder: Path, cleanup: ExitStack, manifest: Manifest, began: float) -> None:
        channel, is_first, step = self.world.storage, self.world.rank == 0, manifest.progress.step
        with cleanup:
            with channel.sync_errors():
                own = {name: describe_file(folder / name) for name in files_in(folder)}
                if is_first:
                    self.store.begin(step)
            with channel.sync_errors():
                self.store.upload(folder, own, self.store.path(step))
            files = {name: file for part in channel.gather(own) for name, file in part.items()}
            with channel.sync_errors():
                if is_first:
                    self.mirror.upload()  # first, so that no checkpoint is ahead of the curves
                    dataclasses.replace(manifest, files=files).write(folder)
                    self.store.commit(step, folder)
                    self.store.keep_latest(self.keep, manifest.run_id)
        size = in_bytes(count_bytes(manifest.tensors))
        logger.info("Saved %s (%s, %.1f s)", self.store.path(step), size, time.time() - began)
