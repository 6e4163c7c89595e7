"""torch.distributed.checkpoint, with its failures put into one sentence."""

import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.api import CheckpointException

from minitrain.errors import CheckpointError, in_bytes

# Reading needs no other rank, which DCP takes for an oversight.
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


def write_tensors(tensors: Mapping[str, Tensor], folder: Path, group: ProcessGroup) -> None:
    with explained("Writing", folder):
        dcp.save(dict(tensors), storage_writer=dcp.FileSystemWriter(folder), process_group=group)


def read_tensors(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Fill `tensors` in place. It casts without a word, so callers compare dtypes first."""
    with explained("Reading", folder):
        dcp.load(dict(tensors), storage_reader=dcp.FileSystemReader(folder), no_dist=True)


@contextmanager
def explained(action: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointException, OSError) as error:
        cause: BaseException = error
        where = ""
        if isinstance(error, CheckpointException):
            rank, (cause, _) = min(error.failures.items())
            where = f" on rank {rank}" if action == "Writing" else ""
        existing = next(path for path in folder.absolute().parents if path.exists())
        free = shutil.disk_usage(existing).free
        # torch.save reports a failed write as "unexpected pos", so look at the disk ourselves.
        state = "is full: no space is left" if free < 2**20 else f"has {in_bytes(free)} free"
        raise CheckpointError(
            f"{action} {folder} failed{where}: {cause}\n"
            f"The disk {state}. Earlier checkpoints are whole."
        ) from error
