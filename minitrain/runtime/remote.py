"""A path in an object store, through fsspec, with those methods of `Path` that readers use.

No listing is cached, and no failed request passes for a missing file. Once a store has answered
this process, a request that fails is repeated until `patience` has run out.
"""

import errno
import fnmatch
import functools
import io
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import fsspec
import xxhash

from minitrain.config.schema import Location
from minitrain.config.values import convert, is_url, without_credentials
from minitrain.errors import CheckpointError, ConfigError, StoreError

logger = logging.getLogger(__name__)
T = TypeVar("T")

PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
REQUEST_BYTES, REQUESTS_AT_ONCE = 16 * 2**20, 8
patience = 600.0
"""In seconds."""
_answered: set[str] = set()


@dataclass(frozen=True, order=True)
class RemotePath:
    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.url.rpartition("/")[0])

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def resolve(self) -> "RemotePath":
        return self

    # ---- Looking

    def exists(self) -> bool:
        return bool(self._info())

    def is_file(self) -> bool:
        return self._info().get("type") == "file"

    def is_dir(self) -> bool:
        return self._info().get("type") == "directory"

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self._ask(lambda fs, key: fs.info(key))["size"])

    def glob(self, pattern: str) -> list["RemotePath"]:
        """Of this folder's own entries."""
        with suppress(FileNotFoundError):
            keys = self._ask(lambda fs, key: fs.ls(key, detail=False))
            names = (key.removeprefix(self._key).strip("/") for key in keys)
            return [self / name for name in names if name and fnmatch.fnmatchcase(name, pattern)]
        return []

    def files(self) -> dict[str, dict[str, Any]]:
        """What the store says of each file below this folder, such as its `size`."""
        prefix = f"{self._key}/"
        with suppress(FileNotFoundError):
            found = self._ask(lambda fs, key: fs.find(key, detail=True))
            below = {k.removeprefix(prefix): x for k, x in found.items() if k.startswith(prefix)}
            # A key may be any text: a console's mark for a folder, or a way out of a download's.
            return {k: x for k, x in below.items() if not {"", ".."} & {*k.split("/")}}
        return {}

    # ---- Reading

    def read_bytes(self) -> bytes:
        return self._ask(lambda fs, key: fs.cat_file(key))

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """For each name in this folder, start and end, just those bytes. All are asked at once."""

        def read(fs: Any, key: str) -> list[bytes]:
            names, starts, ends = map(list, zip(*ranges))
            parts = fs.cat_ranges([f"{key}/{name}" for name in names], starts, ends)
            for error in (part for part in parts if isinstance(part, Exception)):
                raise error
            return parts

        return self._ask(read) if ranges else []

    def open(self, mode: str) -> io.BufferedReader:
        assert mode == "rb"
        return io.BufferedReader(_Download(self), REQUEST_BYTES * REQUESTS_AT_ONCE)

    def download(self, folder: Path) -> None:
        """All that is below this folder."""
        for name in self.files():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (self / name).open("rb") as source, (folder / name).open("wb") as copy:
                while block := source.read(REQUEST_BYTES):
                    copy.write(block)

    # ---- Writing. `check` may raise, and is called before each attempt but the first.

    def write_bytes(self, data: bytes, check: Callable[[], None] | None = None) -> None:
        self._ask(lambda fs, key: fs.pipe_file(key, data), check)

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def upload(self, file: Path, check: Callable[[], None] | None = None) -> None:
        """The first attempt is a conditional write, so a file is replaced only after `check`."""

        def clear() -> None:
            if check:
                check()
            self.unlink()

        self._ask(lambda fs, key: fs.put_file(str(file), key, mode="create"), clear)

    def copy_to(self, target: "RemotePath") -> None:
        self._ask(lambda fs, key: fs.cp_file(key, target._key))

    def unlink(self) -> None:
        with suppress(FileNotFoundError):
            self._ask(lambda fs, key: fs.rm_file(key))

    def remove_all(self) -> None:
        with suppress(FileNotFoundError):
            self._ask(lambda fs, key: fs.rm(key, recursive=True))

    # ---- One request

    @property
    def _store(self) -> str:
        """Such as `s3://bucket`."""
        return "/".join(self.url.split("/")[:3])

    @property
    def _key(self) -> str:
        _connect(self._store, os.getpid())
        return fsspec.core.strip_protocol(self.url)

    def _info(self) -> dict[str, Any]:
        """fsspec's own `exists` and `isfile` may say no when a store is down."""
        with suppress(FileNotFoundError):
            return self._ask(lambda fs, key: fs.info(key))
        return {}

    def _ask(self, request: Callable[[Any, str], T], again: Callable[[], None] | None = None) -> T:
        fs, began, pause = _connect(self._store, os.getpid()), time.monotonic(), 0.0
        while True:
            try:
                answer = request(fs, self._key)
                _answered.add(self._store)
                return answer
            except FileNotFoundError:
                raise FileNotFoundError(errno.ENOENT, "No such file or bucket", self.url) from None
            except PermissionError as error:
                raise CheckpointError(
                    f"The store refuses {self}: {_reason(error)}. Check the credentials, and that "
                    "they may list, read, write and delete there."
                ) from None
            except Exception as error:  # the clients' errors share no base class
                if self._store not in _answered or time.monotonic() - began > patience:
                    _answered.discard(self._store)  # so that nothing else waits as long again
                    raise StoreError(
                        f"A request for {self} failed: {_reason(error)}. Check the store, and the "
                        "variables that name its endpoint and credentials."
                    ) from None
                if not (pause or isinstance(error, FileExistsError)):
                    text = "A request for %s failed: %s. Trying again for up to %g s."
                    logger.warning(text, self, _reason(error), patience)
            time.sleep(pause)
            pause = min(2 * pause or 0.5, 10)
            if again:
                again()


Folder = Path | RemotePath


def folder_at(name: str, within: Path = Path()) -> Folder:
    """For a key or an argument that takes a path or a URL."""
    if not is_url(name):
        return within / Path(name).expanduser()
    scheme, _, rest = convert(name, Location, "URL").strip().partition("://")
    return RemotePath(f"{scheme.lower()}://{re.sub('/+', '/', rest).rstrip('/')}")


@contextmanager
def on_disk(folder: Folder) -> Iterator[Path]:
    """The folder itself, or a temporary copy. One of a missing folder is missing too."""
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder.download(copy := Path(scratch, folder.name))
        yield copy


@contextmanager
def on_disk_file(file: Folder) -> Iterator[Path]:
    """The same for one small file."""
    if isinstance(file, Path):
        yield file
        return
    with tempfile.TemporaryDirectory() as scratch:
        (copy := Path(scratch, file.name)).write_bytes(file.read_bytes())
        yield copy


def version_of(folder: RemotePath) -> str:
    """A name that changes whenever a file does."""
    return xxhash.xxh3_128_hexdigest(repr((folder, sorted(folder.files().items()))).encode())


class _Download(io.RawIOBase):
    """A file from its start on, in requests that can each be repeated."""

    def __init__(self, path: RemotePath) -> None:
        self.name, self._size, self._done = path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._done

    def readinto(self, buffer: Any) -> int:
        end, step = min(self._done + len(buffer), self._size), REQUEST_BYTES
        ranges = [(self.name.name, n, min(n + step, end)) for n in range(self._done, end, step)]
        data = b"".join(self.name.parent.read_ranges(ranges))
        buffer[: len(data)] = data
        self._done += len(data)
        return len(data)


@functools.cache
def _connect(store: str, _process: int) -> Any:
    """One client for all threads. It does not survive a fork."""
    scheme = store.partition(":")[0]
    options = {"auto_mkdir": True} if scheme == "file" else {}  # as a bucket needs no folders
    try:
        return fsspec.core.url_to_fs(store, use_listings_cache=False, **options)[0]
    except ImportError as error:
        if not (package := PACKAGES.get(scheme)):
            raise ConfigError(f"{store} needs another package: {error}") from None
        raise ConfigError(f"{store} needs the package {package}: pip install {package}") from None
    except Exception as error:  # an unknown scheme, or a client that finds no credentials
        raise ConfigError(f"{store} cannot be opened: {_reason(error)}.") from None


def _reason(error: Exception) -> str:
    """A client's or a server's own words may quote a credential."""
    text = str(error).strip() or type(error).__name__
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search("KEY|SECRET|TOKEN|PASSWORD", name):
            text = text.replace(value, "***")
    return without_credentials(text).partition("\n")[0].rstrip(".")
