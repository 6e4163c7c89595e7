"""The note in an export that says which run wrote it, at which step, and with which files."""

import dataclasses
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from minitrain.runtime.remote import Folder

FILE, VERSION = ".minitrain.json", 1


@dataclass(frozen=True)
class Origin:
    run_id: str
    step: int | None = None
    """None in an export that has only a `.run_id`, as those of earlier releases."""
    files: dict[str, Any] | None = None
    """The size and checksum of each, where the run may replace the folder."""

    def write(self, folder: Folder) -> None:
        table = {"format_version": VERSION, **dataclasses.asdict(self)}
        (folder / FILE).write_text(json.dumps(table, indent=1))

    @classmethod
    def read(cls, folder: Folder) -> "Origin | None":
        """None for a folder that minitrain did not write."""
        with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            table = json.loads((folder / FILE).read_bytes())
            step = None if table["step"] is None else int(table["step"])
            return cls(str(table["run_id"]), step, table["files"] and dict(table["files"]))
        with suppress(OSError, ValueError):
            return cls((folder / ".run_id").read_text())
        return None
