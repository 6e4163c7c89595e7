"""Write checkpoints, at once or in the background. Both take the same steps."""

import dataclasses
import logging
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch
from torch import Tensor

from minitrain.checkpoint import manifest as manifests
from minitrain.checkpoint.dcp_io import Pieces, explained, pieces_of, write_pieces
from minitrain.checkpoint.manifest import Manifest, describe_file
from minitrain.checkpoint.state import count_bytes
from minitrain.checkpoint.store import Steps, Store, files_in, flush_to_disk
from minitrain.errors import in_bytes
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.runtime.world import World

logger = logging.getLogger(__name__)

TOKENIZER_FOLDER = "tokenizer"
S = TypeVar("S", bound=Steps)


class Saver(ABC, Generic[S]):
    def __init__(self, store: S, world: World, keep: int, tokenizer: Tokenizer | None) -> None:
        self.store, self.world, self.keep, self.tokenizer = store, world, keep, tokenizer
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future | None = None
        self._copies: Pieces = {}

    def save(self, tensors: Mapping[str, Tensor], manifest: Manifest, background: bool) -> None:
        self.wait()
        pieces = pieces_of(tensors)
        if background:
            self._pending = self._thread.submit(self._write, self._copy(pieces), manifest)
        else:
            self._write(pieces, manifest)

    def reserve(self, tensors: Mapping[str, Tensor]) -> None:
        """Take the host memory of background saves now, so that a lack of it shows at start-up."""
        self._copy(pieces_of(tensors))

    def wait(self) -> None:
        """Finish the save in the background, and raise its failure if it had one."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def abandon(self) -> None:
        self._pending = None

    @property
    def has_failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def _copy(self, pieces: Pieces) -> Pieces:
        """Into host memory that is kept, since getting it costs more than filling it."""
        on_gpu = self.world.device.type == "cuda"
        kept, self._copies = self._copies, {}
        for name, (extent, values) in pieces.items():
            _, copy = kept.pop(name, (None, None))
            if copy is None or (copy.shape, copy.dtype) != (values.shape, values.dtype):
                copy = torch.empty_like(values, device="cpu", pin_memory=on_gpu)
            self._copies[name] = extent, copy.copy_(values, non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize()
        return self._copies

    @abstractmethod
    def prepare(self, size: int) -> None:
        """Make sure that a checkpoint of `size` bytes can be written."""

    @abstractmethod
    def _write(self, pieces: Pieces, manifest: Manifest) -> None: ...


class DiskSaver(Saver[Store]):
    """Into a folder that all ranks share."""

    def prepare(self, size: int) -> None:
        if self.world.rank == 0:
            self.store.prepare(size)

    def _write(self, pieces: Pieces, manifest: Manifest) -> None:
        # A group of its own, or a save in the background would deadlock with training.
        channel, rank, step = self.world.storage, self.world.rank, manifest.progress.step
        folder, size, start = self.store.scratch(step), count_bytes(manifest.tensors), time.time()
        try:
            with channel.sync_errors(), explained("Writing", folder):
                if rank == 0:
                    self.store.prepare(size)
                    (folder / TOKENIZER_FOLDER if self.tokenizer else folder).mkdir(parents=True)
                    if self.tokenizer:
                        self.tokenizer.save(folder / TOKENIZER_FOLDER)
            write_pieces(pieces, folder, channel.group)
            with channel.sync_errors(), explained("Writing", folder):
                mine = [path.name for path in folder.glob(f"__{rank}_*.distcp")]
                if rank == 0:
                    mine += [name for name in files_in(folder) if not name.endswith(".distcp")]
                described = {name: describe_file(folder / name) for name in mine}
            files = {
                name: file for part in channel.gather(described) for name, file in part.items()
            }
            with channel.sync_errors(), explained("Writing", folder):
                if rank == 0:
                    dataclasses.replace(manifest, files=files).write(folder)
                    for name in (*mine, manifests.FILE, "."):
                        flush_to_disk(folder / name)
                    self.store.commit(step)
                    self.store.keep_latest(self.keep, manifest.run_id)
        finally:
            if rank == 0:
                shutil.rmtree(folder, ignore_errors=True)
        seconds = time.time() - start
        logger.info("Saved %s (%s, %.1f s)", self.store.path(step), in_bytes(size), seconds)
