"""An unset global batch size follows from the run's first mesh, and then stays.

A checkpoint records it. For hosts that change before the first one, so does a note in its place.
"""

import logging
from contextlib import suppress

from minitrain.checkpoint.manifest import Manifest
from minitrain.config import Config
from minitrain.runtime import elastic
from minitrain.runtime.remote import Folder
from minitrain.runtime.world import World

logger = logging.getLogger(__name__)


class BatchSizeNote:
    """Every rank makes the same calls."""

    def __init__(self, config: Config, folder: Folder, resumed: Manifest | None, world: World):
        training, saving, self._world = config.training, config.checkpoint, world
        # Another microbatch size asks for another global one, as after running out of memory.
        self._path = folder / f".global_batch_size-for-{training.local_batch_size}"
        self.earlier = resumed.config["training"]["global_batch_size"] if resumed else None
        may_move = saving.uploads or (saving.enable and elastic.is_restarted())
        self._is_due = bool(may_move and not resumed and training.global_batch_size < 0)
        self._may_exist = bool(may_move)
        if self._is_due:
            with world.control.sync_errors(), suppress(FileNotFoundError, ValueError):
                self.earlier = None if world.rank else int(self._path.read_text())
            self.earlier = world.control.broadcast(self.earlier)
            if self.earlier:
                logger.info("The global batch stays at %d, as in %s.", self.earlier, self._path)

    def write(self, size: int) -> None:
        """Before the first step."""
        is_due, self._is_due = self._is_due, False
        if is_due:
            with self._world.watch.phase("checkpoint"), self._world.control.sync_errors():
                if self._world.rank == 0:
                    self._path.write_text(str(size))

    def remove(self) -> None:
        """Once a checkpoint has the size. It must not pass to a later run in this folder."""
        may_exist, self._may_exist = self._may_exist, False
        if may_exist:
            with self._world.storage.sync_errors(), suppress(FileNotFoundError):
                if self._world.rank == 0:
                    self._path.unlink()
