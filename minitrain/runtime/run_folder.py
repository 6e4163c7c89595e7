"""The dump folder: one run at a time, and never two runs' curves in one."""

import dataclasses
import fcntl
import itertools
import json
import logging
import os
import re
import socket
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from minitrain.config import Config, from_settings, to_toml
from minitrain.config.load import changed_keys
from minitrain.errors import ConfigError
from minitrain.files import naming, staged
from minitrain.runtime.remote import Folder
from minitrain.runtime.world import World

logger = logging.getLogger(__name__)

METRICS, SUPERSEDED, OWNER = "metrics.jsonl", "metrics.superseded.jsonl", ".run_id"
_USERS: dict[Path, "RunFolder"] = {}  # the latest in this process


class RunFolder:
    def __init__(self, config: Config, world: World, close: Callable[[], None]) -> None:
        """`close` is a method that makes the owner finish its writing, and call `release`."""
        self.path, self.world = Path(config.job.dump_folder).expanduser(), world
        self._key = f'job.dump_folder = "{config.job.dump_folder}"'
        self._lock: int | None = None
        self._close, self._place = weakref.WeakMethod(close), self.path.resolve()
        self._recorded: Config | None = None
        self.begins_segment = False
        """If set, the earlier steps keep a config of their own even if it is the same."""
        self.logs: list[str] = []
        """Files and folders that hooks write here. They go where the run's curves go."""
        self._rewind_to: int | None = None
        # The lock keeps out other processes only.
        if (earlier := _USERS.get(self._place)) and (close_earlier := earlier._close()):
            close_earlier()
        self.run_id = self.start_id = world.control.broadcast(uuid.uuid4().hex)

        self.claim()
        self.is_shared = check_sharing(self.path, self._key, world, not config.checkpoint.uploads)

    def claim(self) -> None:
        """Every rank must call this."""
        with self.world.control.sync_errors():
            if self.world.rank == 0 and self._lock is None:
                self._take_lock()

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # The system drops this lock with the process, so a killed run leaves no stale one.
            self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise ConfigError(f"{self._key} cannot be written: {error.strerror}.") from None
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ConfigError(
                f"{self._key} is in use by another run. Stop that run, or choose another folder."
            ) from None
        except OSError as error:
            logger.warning("%s cannot be locked against a second run: %s", self._key, error)

    def require_ours(self) -> None:
        if _USERS[self._place] is not self:
            raise ConfigError(
                f"{self._key} has gone to a later Trainer, so this one may no longer write there. "
                "Give each Trainer a folder of its own."
            )

    def begin(
        self,
        config: Config,
        step: int,
        resumed_run: str | None,
        resumed_config: dict | None,
        fetch: Callable[[], None],
    ) -> None:
        """Leave here only this run's curves, up to `step`, and the config that they came from.
        `fetch` brings those that are kept elsewhere."""
        self.run_id, _USERS[self._place] = resumed_run or self.run_id, self
        self._recorded = from_settings(resumed_config) if resumed_config else None
        if changes := self._changes(config):
            logger.warning("The config differs from the checkpoint's:\n  %s", "\n  ".join(changes))
        if self.world.rank != 0:
            return
        names = METRICS, SUPERSEDED, config.metrics.save_tb_folder, *self.logs
        curves = [self.path / name for name in names]
        curves = [path for path in curves if self.path in path.parents]
        if (owner_of(self.path) or resumed_run) != self.run_id:
            self._set_aside(curves)
            self._bring_back(curves)
        if owner_of(self.path) != self.run_id:
            with naming(self.path / OWNER):
                (self.path / OWNER).write_text(self.run_id)
        fetch()
        if step < config.training.steps:  # else this start only exports, perhaps an older step
            self._rewind_to = step
            for end, path in earlier_configs(self.path).items():
                if end >= step:
                    path.unlink()
            self.record(config, step, self.begins_segment)
        elif self._recorded and not (self.path / "config.toml").exists():
            _write_config(self._recorded, self.path / "config.toml")
        if config.profiling.enable_profiling:
            (self.path / config.profiling.save_traces_folder).mkdir(parents=True, exist_ok=True)

    def rewind(self) -> None:
        """Before the first new record. A script that only looks at an older step changes none."""
        if (step := self._rewind_to) is not None:
            self._rewind_to = None
            _supersede_records_after(self.path / METRICS, step)

    def record(self, config: Config, step: int, begins_segment: bool = False) -> None:
        """The steps after `step` are made with `config`."""
        if self.world.rank != 0 or _USERS[self._place] is not self:
            return
        earlier = self.path / f"config.until-step-{step}.toml"
        is_new = begins_segment or self._changes(config)
        if self._recorded and step and is_new and not earlier.exists():
            _write_config(self._recorded, earlier)
        _keep_if_edited(self.path / "config.toml")
        _write_config(config, self.path / "config.toml")
        self._recorded = config

    def _changes(self, config: Config) -> list[str]:
        tables = (dataclasses.asdict(table) for table in (self._recorded or config, config))
        return [
            f"{key} was {json.dumps(was)} and is now {json.dumps(now)}"
            for key, (was, now) in changed_keys(*tables).items()
        ]

    def _set_aside(self, curves: list[Path]) -> None:
        config = self.path / "config.toml"  # with no owner, it is the user's own
        if not any(map(Path.exists, curves if owner_of(self.path) else [*curves, config])):
            return
        numbered = (self.path / "earlier_runs" / str(n) for n in itertools.count(1))
        archive = next(path for path in numbered if not path.exists())
        archive.mkdir(parents=True)
        for path in filter(
            Path.exists, [*curves, *self.path.glob("config.until-*"), config, self.path / OWNER]
        ):
            path.rename(archive / path.name)
        logger.info("Moved an earlier run's config and curves to %s", archive)

    def _bring_back(self, curves: list[Path]) -> None:
        """This run's own, if another run has used the folder since it stopped."""
        for archive in self.path.glob("earlier_runs/*"):
            if owner_of(archive) != self.run_id:
                continue
            for path in [*curves, *(self.path / p.name for p in archive.glob("config.until-*"))]:
                if (archive / path.name).exists():
                    (archive / path.name).rename(path)

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def check_sharing(folder: Path, key: str, world: World, required: bool) -> bool:
    """Whether all ranks see one folder. Every rank must call this. `key` names it in messages."""
    probe = folder / f".probe-{world.control.broadcast(uuid.uuid4().hex)}"
    with world.control.sync_errors():
        try:
            if world.rank == 0 or not required:
                folder.mkdir(parents=True, exist_ok=True)
            if world.rank == 0:
                probe.touch()
        except OSError as error:
            raise ConfigError(f"{key} cannot be written: {error.strerror}.") from None
    try:
        apart = world.control.gather(None if probe.exists() else socket.gethostname())
    finally:
        if world.rank == 0:
            probe.unlink()
    for rank, host in enumerate(apart):
        if host and required:
            raise ConfigError(
                f"{key} is not shared: rank {rank} on {host} does not see what rank 0 wrote there. "
                "Use a folder that all hosts mount, or a URL as checkpoint.folder."
            )
    return not any(apart)


def _keep_if_edited(path: Path) -> None:
    """Ours is as the TOML writer lays it out, with no comment."""
    if not path.exists():
        return
    with suppress(ValueError):
        if tomli_w.dumps(tomli.loads(text := path.read_text("utf-8"))) == text:
            return
    names = (path.with_name(f"config.edited-{n}.toml") for n in itertools.count(1))
    path.rename(kept := next(name for name in names if not name.exists()))
    logger.info("Your edits to config.toml are kept as %s.", kept)


def _write_config(config: Config, path: Path) -> None:
    with staged(path) as partial:
        partial.write_text(to_toml(config), encoding="utf-8")


def owner_of(folder: Folder) -> str | None:
    """The id of the run whose curves these are."""
    return (folder / OWNER).read_text() if (folder / OWNER).exists() else None


def earlier_configs(folder: Folder) -> dict[int, Folder]:
    """Each under the last step that it was in force for."""
    found = (re.fullmatch(r"config\.until-step-(\d+)\.toml", p.name) for p in folder.glob("*"))
    return {int(match[1]): folder / match[0] for match in found if match}


def read_metrics(folder: Folder) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record's step, and its other values."""
    with (folder / METRICS).open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                if record := {**json.loads(line.strip() or b"{}")}:
                    yield int(record.pop("step")), record
            except (ValueError, TypeError, KeyError):
                if line.endswith(b"\n"):  # else a kill has truncated it, or a run is writing it
                    raise ConfigError(f"Line {number} of {file.name} is no record.") from None


def _supersede_records_after(path: Path, step: int) -> None:
    """Move them to a file of their own. A last line that a kill has truncated is dropped."""
    if not path.exists():
        return
    size = 0
    with path.open("rb") as file:
        for line in file:
            found = re.search(rb'"step": ?(\d+)', line)
            if not line.endswith(b"\n") or (found and int(found[1]) > step):
                break
            size += len(line)
        file.seek(size)
        if later := [line for line in file if line.endswith(b"\n")]:
            with naming(kept := path.with_name(SUPERSEDED)), kept.open("ab") as superseded:
                superseded.writelines(later)
    os.truncate(path, size)
