"""The dump folder's curves and configs, copied beside the checkpoints for a host with a new disk.

Only files that a run writes are copied: a dump folder may also hold data or credentials.
"""

import glob
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from minitrain.checkpoint.bucket import Bucket
from minitrain.files import staged
from minitrain.runtime.remote import Folder
from minitrain.runtime.run_folder import METRICS, OWNER, SUPERSEDED, owner_of

LOGS = "logs"
EARLIER_CONFIGS = "config.until-step-*.toml"


def logs_of(run: Folder) -> Folder:
    """Where a dump folder, or the URL of a run's checkpoints, has its curves and configs."""
    return run if isinstance(run, Path) else run / LOGS


class Mirror:
    """Rank 0's."""

    def __init__(self, folder: Path, bucket: Bucket, tensorboard: str) -> None:
        self._folder, self._bucket, self._remote = folder, bucket, bucket.folder / LOGS
        self._both_ways = [EARLIER_CONFIGS, METRICS, SUPERSEDED, "wandb/*.id"]
        if not (events := os.path.relpath(folder / tensorboard, folder)).startswith(".."):
            self._both_ways.append(str(Path(glob.escape(events), "events.out.tfevents.*")))
        self._of_hooks: list[str] = []
        self._sent: dict[str, tuple[int, int]] = {}

    def follow(self, logs: Iterable[str]) -> None:
        """Upload what this start writes to these files and folders. They are not downloaded, so
        what an earlier start has left here may be outdated."""
        self._of_hooks = [glob.escape(name) + below for name in logs for below in ("", "/*")]
        self._sent = self._stamps(self._of_hooks)

    def download(self, run_id: str) -> None:
        """This host's own files may be older than the store's, if other hosts have gone on."""
        if owner_of(self._remote) != run_id:
            return
        ranges = [
            (name, 0, info["size"])
            for name, info in self._remote.files().items()
            if info["size"] and any(_matches(name, pattern) for pattern in self._both_ways)
        ]
        stored = {name: data for (name, *_), data in zip(ranges, self._remote.read_ranges(ranges))}
        for name in self._stamps([EARLIER_CONFIGS]).keys() - stored.keys():
            if METRICS in stored:  # which is uploaded after them
                (self._folder / name).unlink()
        for name, data in stored.items():
            if not ((path := self._folder / name).exists() and path.read_bytes().startswith(data)):
                with staged(path) as partial:
                    partial.write_bytes(data)
            self._sent[name] = len(data), path.stat().st_mtime_ns

    def claim(self, run_id: str) -> None:
        if (owner := owner_of(self._remote)) != run_id:
            if owner:
                self._bucket.set_aside(self._remote, "earlier")
            (self._remote / OWNER).write_text(run_id)

    def upload(self) -> None:
        """What has changed. Training may append meanwhile: a resume drops the later records."""
        stamps = self._stamps([*self._both_ways, "config.toml", *self._of_hooks])
        gone = [name for name in self._sent.keys() - stamps if _matches(name, EARLIER_CONFIGS)]
        changed = [name for name, stamp in stamps.items() if self._sent.get(name) != stamp]
        if gone or changed:
            self._bucket.require_claim()
        for name in gone:
            (self._remote / name).unlink()
        for name in changed:
            data = (self._folder / name).read_bytes()
            (self._remote / name).write_bytes(data, self._bucket.require_claim)
        self._sent = stamps

    def _stamps(self, patterns: Iterable[str]) -> dict[str, tuple[int, int]]:
        paths = (path for pattern in patterns for path in self._folder.glob(pattern))
        files = (path for path in paths if path.is_file() and not path.name.startswith("."))
        found = {path.relative_to(self._folder).as_posix(): path.stat() for path in files}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in found.items()}


def _matches(name: str, pattern: str) -> bool:
    return PurePosixPath("/", name).match(f"/{pattern}")
