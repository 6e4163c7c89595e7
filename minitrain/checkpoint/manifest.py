"""manifest.json: a readable account of a checkpoint, with a checksum for each of its files."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from minitrain.checkpoint.migrate import migrate
from minitrain.errors import CheckpointError
from minitrain.runtime.remote import Folder

FORMAT_VERSION = 3
FILE = "manifest.json"


class DamagedCheckpoint(CheckpointError):
    """A file is missing, or is not as it was written."""


@dataclass
class SavedProgress:
    """How far a run has come. The schedule and the data order follow from it."""

    step: int = 0
    position: int = 0
    """Sequences of the global order that have been used."""
    tokens_seen: int = 0
    skipped_in_a_row: int = 0


@dataclass(frozen=True)
class Manifest:
    progress: SavedProgress
    run_id: str
    mesh: dict[str, int]
    config: dict[str, Any]
    model: dict[str, Any]
    """A Hugging Face config.json."""
    data: dict[str, Any]
    tensors: dict[str, dict[str, Any]]
    """The dtype and global shape of each."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The size and checksum of each."""
    values: dict[str, Any] = field(default_factory=dict)
    """State that nobody declared, as `values.py` writes it."""
    optimizers: dict[str, str] = field(default_factory=dict)
    """The optimizer's class for each parameter, where that is not AdamW."""
    optimizer_assigned: bool = False
    """Whether a script gave the trainer its optimizer, and not the config."""
    adapter: dict[str, Any] | None = None
    """What `Overlay.describe` gave."""
    base: dict[str, str] | None = None
    """The pretrained model that has the frozen tensors, which are left out."""
    recipe: dict[str, Any] | None = None
    """What else bitwise identical results depend on. It is left out where they are not promised."""
    source: str | None = None
    """The pretrained model that the weights began as: a folder, or a hub id at a commit."""
    inputs: dict[str, str] = field(default_factory=dict)
    """A fingerprint of the starting weights, under each key that named some."""

    def write(self, folder: Path) -> None:
        table = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        if self.recipe is None:
            del table["recipe"]
        (folder / FILE).write_text(json.dumps(table | {"checksum": _checksum(table)}, indent=1))

    @classmethod
    def read(cls, folder: Folder) -> "Manifest":
        path = folder / FILE
        try:
            table = dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{path} is missing") from None
        except (ValueError, TypeError) as error:
            raise DamagedCheckpoint(f"{path} is not valid JSON ({error})") from None
        if isinstance(version := table.get("format_version"), int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format version {version}, and this minitrain reads up to "
                f"{FORMAT_VERSION}. Upgrade minitrain."
            )
        if table.pop("checksum", None) != _checksum(table):
            raise DamagedCheckpoint(f"{path} does not match its checksum")
        try:
            table = migrate(table)
            manifest = cls(progress=SavedProgress(**table.pop("progress")), **table)
        except (KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{path} is no checkpoint's manifest ({error})") from None
        for name in manifest.files:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise DamagedCheckpoint(f"{path} lists {name!r}, which is outside its folder")
        return manifest

    def damage(self, folder: Folder, names: Iterable[str]) -> list[str]:
        """What is wrong with those files, if anything."""
        faults = []
        for name in names:
            path, written = folder / name, self.files[name]
            if not path.is_file():
                faults.append(f"{path} is missing")
            elif (size := path.stat().st_size) != written["bytes"]:
                faults.append(f"{path} has {size} bytes, not {written['bytes']}")
            elif describe_file(path) != written:
                faults.append(f"{path} does not match its checksum")
        return faults


def describe_file(path: Folder) -> dict[str, Any]:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
        return {"bytes": file.tell(), "xxh3_128": digest.hexdigest()}


def _checksum(table: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(table, sort_keys=True).encode())
