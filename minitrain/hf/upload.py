"""Exports in an object store. As in a dump folder, what a user has changed there is kept."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import filelock
from torch import Tensor

from minitrain.checkpoint.bucket import Bucket
from minitrain.checkpoint.dcp_io import explained, pieces_of, read_tensors, write_pieces
from minitrain.checkpoint.manifest import describe_file
from minitrain.checkpoint.store import files_in
from minitrain.files import scratch_folder, staged
from minitrain.hf.origin import Origin
from minitrain.hf.replace import Staging, describe_export, has_all_weights
from minitrain.ingest.cache import cache_folder
from minitrain.models.converter import Read
from minitrain.runtime.remote import RemotePath, version_of
from minitrain.runtime.world import Channel

logger = logging.getLogger(__name__)

LAST_FILES = ("config.json", "adapter_config.json")  # without one, no program takes it for a model


class BucketStaging(Staging):
    """The export goes beside the checkpoints, and also to the dump folder if all ranks see that."""

    def __init__(self, channel: Channel, bucket: Bucket, disk_is_shared: bool) -> None:
        super().__init__(channel)
        self._bucket, self._disk_is_shared = bucket, disk_is_shared

    @contextmanager
    def folder(self, out: Path, origin: Origin) -> Iterator[Path]:
        group = self.channel.group
        if self._disk_is_shared:
            with super().folder(out, origin) as folder:
                yield folder
                names = self.channel.broadcast(files_in(folder))[group.rank() :: group.size()]
                self._upload(folder, names, self._bucket.folder / out.name, origin)
        else:
            with self._scratch(out.parent) as folder:
                yield folder
                self._upload(folder, files_in(folder), self._bucket.folder / out.name, origin)

    @contextmanager
    def stored(self, tensors: Mapping[str, Tensor], folder: Path) -> Iterator[Read]:
        if self._disk_is_shared:
            with super().stored(tensors, folder) as read:
                yield read
            return
        with self._scratch(folder) as own:
            write_pieces(pieces_of(tensors), own, self.channel.group)
            with self.channel.sync_errors():
                self._bucket.upload(own, files_in(own), self._bucket.scratch)
        yield partial(read_tensors, folder=self._bucket.scratch)
        with self.channel.sync_errors():
            if self.channel.group.rank() == 0:
                self._bucket.scratch.remove_all()

    @contextmanager
    def _scratch(self, parent: Path) -> Iterator[Path]:
        with ExitStack() as stack:
            with self.channel.sync_errors(), explained("Writing", parent):
                folder = stack.enter_context(scratch_folder(parent))
            yield folder

    def _upload(self, folder: Path, names: list[str], out: RemotePath, origin: Origin) -> None:
        """The note of its files goes first, so that half an export is known as the run's own."""
        channel, bucket = self.channel, self._bucket
        is_first = channel.group.rank() == 0
        with channel.sync_errors():
            own = {name: describe_file(folder / name) for name in names}
            old = Origin.read(out) if is_first else None
        files = {name: file for part in channel.gather(own) for name, file in part.items()}
        new, old = dataclasses.replace(origin, files=files), channel.broadcast(old)
        written = old.files if old and old.run_id == origin.run_id else None
        present = describe_export(out, channel) if written else {}
        if written and old == new and has_all_weights(present, written):
            logger.info("%s already has these weights, and is left as it is.", out)
            return
        with channel.sync_errors():
            if is_first:
                bucket.require_claim()
                if written and present.items() <= written.items():
                    bucket.remove(out)
                elif out.files():
                    bucket.set_aside(out, "earlier")
                new.write(out)
        for is_last in (False, True):
            with channel.sync_errors():
                bucket.upload(folder, [x for x in names if (x in LAST_FILES) == is_last], out)


@contextmanager
def uploading(out: RemotePath) -> Iterator[Path]:
    """For one process: a path on its disk, whose files become `out` if the body succeeds."""
    with scratch_folder(cache_folder(None)) as scratch:
        yield (folder := scratch / "export")
        for name in sorted(files_in(folder), key=LAST_FILES.__contains__):
            (out / name).upload(folder / name)


def cached_copy(export: RemotePath) -> Path:
    """safetensors reads from a disk. One process on each host downloads, once for each version."""
    (cache := cache_folder(None) / "exports").mkdir(parents=True, exist_ok=True)
    copy = cache / version_of(export)
    with filelock.FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            with staged(copy) as folder:
                export.download(folder)
    return copy
