"""Put a run's export in its dump folder, and lose nothing that a user has changed there."""

import dataclasses
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from minitrain.checkpoint.dcp_io import explained, pieces_of, read_tensors, write_pieces
from minitrain.checkpoint.manifest import describe_file
from minitrain.checkpoint.store import files_in, set_aside
from minitrain.files import staged
from minitrain.hf.origin import FILE, Origin
from minitrain.models.converter import Read
from minitrain.runtime.remote import Folder
from minitrain.runtime.world import Channel

logger = logging.getLogger(__name__)

Files = dict[str, Any]


class Staging:
    """Where the ranks put an export together: in a folder that they all see."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    def folder(self, out: Path, origin: Origin) -> AbstractContextManager[Path]:
        """An empty one, whose files become `out`."""
        return _replacing(out, origin, self.channel)

    @contextmanager
    def stored(self, tensors: Mapping[str, Tensor], folder: Path) -> Iterator[Read]:
        """Lets any rank read any of the sharded `tensors`, from a temporary checkpoint."""
        write_pieces(pieces_of(tensors), folder / "weights", self.channel.group)
        yield partial(read_tensors, folder=folder / "weights")
        with self.channel.sync_errors(), explained("Writing", folder):
            if self.channel.group.rank() == 0:
                shutil.rmtree(folder / "weights")


@contextmanager
def _replacing(out: Path, origin: Origin, channel: Channel) -> Iterator[Path]:
    is_first, place = channel.group.rank() == 0, None
    with ExitStack() as staging:
        with channel.sync_errors(), explained("Writing", out):
            if is_first:
                (folder := staging.enter_context(staged(out))).mkdir()
                place = folder.relative_to(out.parent)
        yield (folder := out.parent / channel.broadcast(place))

        new = dataclasses.replace(origin, files=describe_export(folder, channel))
        old = channel.broadcast(Origin.read(out))
        written = old.files if old and old.run_id == origin.run_id else None
        present = describe_export(out, channel) if written else {}
        with channel.sync_errors(), explained("Writing", out):
            if is_first and written and old == new and has_all_weights(present, written):
                shutil.rmtree(folder)
                logger.info("%s already has these weights, and is left as it is.", out)
            elif is_first:
                new.write(folder)
                is_unedited = present == written and not out.is_symlink()
                if out.exists():
                    earlier = set_aside(out, "earlier", aloud=not is_unedited)
                staging.close()  # here, so that all ranks hear if it fails
                if is_unedited:
                    shutil.rmtree(earlier)


def describe_export(folder: Folder, channel: Channel) -> Files:
    """The size and checksum of each file. The ranks share the reading."""
    with channel.sync_errors():
        names = [] if channel.group.rank() else files_in(folder)
    names = [name for name in channel.broadcast(names) if name != FILE]
    with channel.sync_errors(), explained("Reading", folder):
        turn = names[channel.group.rank() :: channel.group.size()]
        own = {name: describe_file(folder / name) for name in turn}
    return {name: file for part in channel.gather(own) for name, file in part.items()}


def has_all_weights(present: Files, written: Files) -> bool:
    """Other files may have been edited, or added. A repeated run mends what is missing."""
    weights = (name for name in written if name.endswith(".safetensors"))
    return present.keys() >= written.keys() and all(present[x] == written[x] for x in weights)
