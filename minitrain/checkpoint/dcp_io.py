"""Write and read torch.distributed.checkpoint folders, with failures put into one sentence.

DCP is told where each piece lies. Asked for that, a DTensor gives wrong offsets when TP and then
FSDP shard one dimension unevenly, such as 97 over 2 and then 3 ranks.
"""

import io
import pickle
import shutil
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from minitrain.errors import CheckpointError, in_bytes
from minitrain.runtime.remote import REQUEST_BYTES, REQUESTS_AT_ONCE, Folder, RemotePath
from minitrain.shards import ShardExtent, local, shard_extent
from minitrain.torch_private import DCP_METADATA_NAMES

# Reading needs no other rank, which DCP takes for an oversight.
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")

Pieces = dict[str, tuple[ShardExtent, Tensor]]


@torch.no_grad()
def pieces_of(tensors: Mapping[str, Tensor]) -> Pieces:
    """This rank's values of each tensor, and their place in it."""
    return {name: (shard_extent(t), local(t)) for name, t in tensors.items() if local(t).numel()}


def write_pieces(pieces: Pieces, folder: Path, group: ProcessGroup) -> None:
    with explained("Writing", folder):
        # Copying ahead would open a CUDA stream, and a background thread's device is GPU 0.
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(pieces), process_group=group)


def read_tensors(tensors: Mapping[str, Tensor], folder: Folder) -> None:
    """Fill `tensors` in place. It casts without a word, so callers compare dtypes first."""
    with explained("Reading", folder):
        planner = _LoadPlanner(pieces_of(tensors))
        if isinstance(folder, RemotePath):
            _download(planner, folder)
        else:
            dcp.load({}, storage_reader=_Reader(folder), planner=planner, no_dist=True)


@torch.no_grad()
def _download(planner: "_LoadPlanner", folder: RemotePath) -> None:
    """Just the bytes that DCP's plan names. Its own reader would fetch the blocks around them."""
    planner.metadata = metadata = read_metadata(folder)
    items = defaultdict(list)  # by the file, start and end of their stored piece
    for item in planner.create_local_plan().items:
        info = metadata.storage_data[item.storage_index]
        items[info.relative_path, info.offset, info.offset + info.length].append(item)
    runs: list[list[tuple[str, int, int]]] = []  # of adjacent pieces, for one request each
    for name, start, end in sorted(items):
        is_next = runs and runs[-1][-1][::2] == (name, start)
        if not (is_next and end - runs[-1][0][1] <= REQUEST_BYTES):
            runs.append([])
        runs[-1].append((name, start, end))
    for some in (runs[n : n + REQUESTS_AT_ONCE] for n in range(0, len(runs), REQUESTS_AT_ONCE)):
        for run, data in zip(some, folder.read_ranges([(*x[0][:2], x[-1][2]) for x in some])):
            stream = io.BytesIO(data)
            for name, start, end in run:
                piece = io.BytesIO(stream.read(end - start))
                stored = torch.load(piece, map_location="cpu", weights_only=True)
                for item in items[name, start, end]:
                    part = tuple(
                        slice(n, n + k) for n, k in zip(item.storage_offsets, item.lengths)
                    )
                    planner.resolve_tensor(item).copy_(stored[part])


def read_metadata(folder: Folder) -> dcp.Metadata:
    """DCP itself would take it with plain `pickle`, and open whichever files it names."""
    with io.BytesIO((path := folder / ".metadata").read_bytes()) as file:
        try:
            metadata = _MetadataUnpickler(file).load()
            names = {info.relative_path for info in metadata.storage_data.values()}
            outside = [name for name in names if Path(name).name != name]
        except Exception as error:  # a bad pickle can raise anything
            raise CheckpointError(f"{path} is not a checkpoint's metadata: {error}.") from None
    if outside:
        raise CheckpointError(f"{path} names {min(outside)!r}, which is outside its folder.")
    return metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":  # moved in Python 3.13
            return PurePosixPath
        if name not in DCP_METADATA_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """Its base class loads the tensors with `weights_only`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._metadata = read_metadata(folder)  # now, since `dcp.load` would swallow the error

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata


def _chunk(extent: ShardExtent) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(extent.offset), torch.Size(extent.size))


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Pieces) -> None:
        super().__init__(flatten_state_dict=False)
        self.pieces = pieces

    def create_local_plan(self) -> dcp.SavePlan:
        def item(name: str, extent: ShardExtent, values: Tensor) -> dcp.WriteItem:
            data = TensorWriteData(
                _chunk(extent), TensorProperties(values.dtype), torch.Size(extent.shape)
            )
            return dcp.WriteItem(
                MetadataIndex(name, extent.offset), WriteItemType.SHARD, tensor_data=data
            )

        self.plan = dcp.SavePlan([item(name, *piece) for name, piece in self.pieces.items()])
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.pieces[index.fqn][1]


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: Pieces) -> None:
        super().__init__(flatten_state_dict=False)
        self.pieces = pieces

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        items = []
        for name, (extent, _) in self.pieces.items():
            stored = self.metadata.state_dict_metadata[name]
            assert isinstance(stored, dcp.TensorStorageMetadata) and stored.size == extent.shape, (
                name
            )
            items += create_read_items_for_chunk_list(name, stored, [_chunk(extent)])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.pieces[index.fqn][1]


@contextmanager
def explained(action: str, folder: Folder) -> Iterator[None]:
    try:
        yield
    except (dcp.CheckpointException, OSError) as error:
        cause: BaseException = error
        where = ""
        if isinstance(error, dcp.CheckpointException):
            rank, (cause, _) = min(error.failures.items())
            where = f" on rank {rank}" if action == "Writing" else ""
        if isinstance(folder, RemotePath):
            raise CheckpointError(f"{action} {folder} failed{where}: {cause}") from error
        existing = next(path for path in folder.absolute().parents if path.exists())
        free = shutil.disk_usage(existing).free
        # torch.save reports a failed write as "unexpected pos", so look at the disk ourselves.
        state = "is full: no space is left" if free < 2**20 else f"has {in_bytes(free)} free"
        raise CheckpointError(
            f"{action} {folder} failed{where}: {cause}\n"
            f"The disk {state}. Earlier checkpoints are intact."
        ) from error
