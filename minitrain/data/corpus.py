"""Tokens on disk: the folder format of the cache and of `minitrain prepare`, and .npy files."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from minitrain.data.formats import reading
from minitrain.errors import DataError
from minitrain.files import read_json

VERSION = 1
"""Raise it when the layout changes, or the tokens that a source gives."""
MANIFEST = "minitrain_tokens.json"


class Shards:
    """Several .npy files that can be sliced as one array, each mapped only while it is read."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files
        self.bounds = np.cumsum([0, *(len(_map_npy(file)) for file in files)])

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def __getitem__(self, span: slice) -> np.ndarray:
        begin, end, _ = span.indices(len(self))
        first, last = np.searchsorted(self.bounds, [begin, end - 1], "right") - 1
        parts = [
            _map_npy(file)[max(0, begin - offset) : end - offset].astype(np.int64)
            for file, offset in zip(self.files[first : last + 1], self.bounds[first:])
        ]
        return np.concatenate(parts)


@dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray | Shards
    starts: np.ndarray
    """The index of each document's first token."""
    trained: np.ndarray | None = None
    """For chats: whether each token is the assistant's."""
    manifest: dict[str, Any] = field(default_factory=dict)

    def read_once(self, begin: int, end: int) -> np.ndarray:
        """`tokens[begin:end]`, read past the map, whose pages would stay in this process."""
        tokens = self.tokens
        if not isinstance(tokens, np.memmap):
            return tokens[begin:end]
        offset = tokens.offset + begin * tokens.itemsize
        return np.fromfile(str(tokens.filename), tokens.dtype, end - begin, offset=offset)

    def cut(self, limit: int | None) -> int:
        """How many tokens to keep under `limit`, without splitting a conversation."""
        if limit is None or limit >= len(self.tokens):
            return len(self.tokens)
        if self.trained is None:
            return limit
        return int(self.starts[np.searchsorted(self.starts, limit, "right") - 1])


def open_npy(files: Sequence[Path]) -> Corpus:
    if len(files) == 1:
        return Corpus(_map_npy(files[0]), np.zeros(1, np.int64))
    shards = Shards(files)
    return Corpus(shards, np.unique(shards.bounds[:-1]))


def _map_npy(path: Path) -> np.ndarray:
    with reading(f"{path}, as a .npy array,"):
        array = np.lib.format.open_memmap(path, mode="r")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise DataError(
            f"{path} holds {array.dtype} values of shape {array.shape}. "
            "Token ids are a flat array of integers."
        )
    return array


def write_arrays(
    folder: Path, blocks: Iterable[Corpus], vocab_size: int, limit: int | None
) -> dict[str, Any]:
    """Write up to `limit` tokens of the blocks, and return what the manifest says about them."""
    dtype = "<u2" if vocab_size <= 1 << 16 else "<u4"
    tokens, documents, is_chat = 0, 0, False
    digests = {name: xxhash.xxh3_128() for name in ("tokens", "starts", "trained")}
    with ExitStack() as stack:
        files = {name: stack.enter_context(open(folder / f"{name}.bin", "wb")) for name in digests}
        for block in blocks:
            kept = block.cut(None if limit is None else limit - tokens)
            starts = (block.starts[block.starts < kept] + tokens).astype("<i8")
            arrays = {"tokens": block.tokens[:kept].astype(dtype), "starts": starts}
            if block.trained is not None:
                arrays["trained"], is_chat = block.trained[:kept].astype(np.uint8), True
            for name, array in arrays.items():
                files[name].write(array.data)
                digests[name].update(array.data)
            tokens, documents = tokens + kept, documents + len(starts)
            if kept < len(block.tokens) or tokens == limit:
                break
        else:
            limit = None
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
    return {
        "version": VERSION,
        "dtype": dtype,
        "tokens": tokens,
        "documents": documents,
        "chat": is_chat,
        "cut_short": limit is not None,
        "digests": {name: digest.hexdigest() for name, digest in digests.items()},
    }


def open_folder(folder: Path) -> Corpus:
    with reading(f"The token folder {folder}"):
        manifest = read_json(folder / MANIFEST, DataError)
        if manifest["version"] != VERSION:
            raise DataError(
                f"{folder} has version {manifest['version']} of the token format, and this "
                f"minitrain reads version {VERSION}. Run minitrain prepare again."
            )
        tokens = _map(folder / "tokens.bin", manifest["dtype"], manifest["tokens"])
        starts = _map(folder / "starts.bin", "<i8", manifest["documents"])
        trained = _map(folder / "trained.bin", "?", len(tokens)) if manifest["chat"] else None
    return Corpus(tokens, starts, trained, manifest)


def _map(path: Path, dtype: str, length: int) -> np.ndarray:
    size, expected = path.stat().st_size, length * np.dtype(dtype).itemsize
    if size != expected:
        raise DataError(f"{path} has {size:,} bytes, not {expected:,}. Copy or prepare it again.")
    return np.memmap(path, dtype, mode="r")
