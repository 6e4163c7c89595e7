"""A run's checkpoints: the one that it starts from, and those that it writes."""

import dataclasses
import logging
from typing import Any

import torch

from minitrain.checkpoint import inputs, restore
from minitrain.checkpoint.batch_size import BatchSizeNote
from minitrain.checkpoint.bucket import Bucket, open_store
from minitrain.checkpoint.manifest import Manifest, SavedProgress
from minitrain.checkpoint.mirror import Mirror
from minitrain.checkpoint.overlay import as_trained, describe_base, overlay_of
from minitrain.checkpoint.resume import find_start, list_checkpoints
from minitrain.checkpoint.save import DiskSaver, Saver
from minitrain.checkpoint.state import ADDED, LiveState, Stateful, count_bytes
from minitrain.checkpoint.store import Store
from minitrain.checkpoint.upload import Uploader
from minitrain.config import Config
from minitrain.errors import CheckpointError, listed
from minitrain.ingest.load import RunData
from minitrain.optim import AdamW
from minitrain.parallel import ParallelDims
from minitrain.runtime import remote
from minitrain.runtime.run_folder import RunFolder
from minitrain.runtime.world import World

logger = logging.getLogger(__name__)
LAST = "last"


class Checkpointer:
    """Every rank makes the same calls."""

    state: LiveState
    saver: Saver
    uploader: Uploader | None = None
    """The saver, in a run that keeps its checkpoints in an object store."""

    def __init__(self, config: Config, folder: RunFolder, world: World, dims: ParallelDims) -> None:
        self._settings, self._world, self._dims = config.checkpoint, world, dims
        self._folder, self._tensorboard = folder, config.metrics.save_tb_folder
        remote.patience = config.comm.save_timeout_seconds / 2  # the other ranks must outwait it
        place = remote.folder_at(config.checkpoint.folder, folder.path)
        self._store = open_store(place, folder.start_id)
        self._last = Store(folder.path / LAST, True)
        if isinstance(self._store, Bucket) and config.checkpoint.enable:
            self._refuse_local_namesake()
            self._store.probe(world.control)
        self.keeps_last = config.checkpoint.enable is None
        """Whether `train` keeps its latest checkpoint in `last/`, where no run resumes from."""
        if config.lr_scheduler.continues_run:
            self._settings = dataclasses.replace(self._settings, initial_load_model_only=False)
        self._tables = dataclasses.asdict(dataclasses.replace(config, checkpoint=self._settings))
        self._found = list_checkpoints(self._store, world) if config.checkpoint.enable else {}
        self.start = start = find_start(self._settings, self._found, place, world)
        self.resumed = start.manifest if start and not start.weights_only else None
        # A script brings its own objects after start-up, so until the first step there is
        # state that still waits for them.
        self._waiting = start if self.resumed else None
        self._optimizer_assigned = self._known_to_save = False
        self.batch_size = BatchSizeNote(config, place, self.resumed, world)

    def _refuse_local_namesake(self) -> None:
        """The first releases took a URL for a path, and such a run must not start afresh."""
        with self._world.control.sync_errors():
            if Store(local := self._folder.path / self._settings.folder).steps():
                raise CheckpointError(
                    f"An earlier release has saved this run to the local folder {local}. To resume "
                    f'there, set checkpoint.folder = "{local.relative_to(self._folder.path)}". '
                    "Or move its step-N folders to the store."
                )

    def check_inputs(self) -> None:
        with self._world.control.sync_errors():
            if self._world.rank == 0 and self.start and self.start.is_own:
                inputs.require_same(self._tables, self.start)
            start, last = self.start, self._last.folder.resolve()
            if (
                self.keeps_last
                and start
                and start.weights_only
                and start.folder.resolve().parent == last
            ):
                raise CheckpointError(
                    f"{start.folder} is where this run saves, so it could take the place of the "
                    "weights that it began from. Use another job.dump_folder."
                )

    def attach(self, state: LiveState, data: RunData) -> None:
        """Load `state`, and make sure that it can be saved."""
        self.state, self._data = state, data
        store, keep, disk = self._store, self._settings.keep_latest_k, self._folder.path
        if isinstance(store, Bucket):
            mirror = Mirror(disk, store, self._tensorboard)
            self.saver = Uploader(store, self._world, keep, data.tokenizer, disk, mirror)
            self.uploader = self.saver if self._settings.enable else None
        else:
            self.saver = DiskSaver(store, self._world, keep, data.tokenizer)
        with self._world.control.sync_errors():
            state.check()
            if self._settings.enable:
                self.saver.prepare(count_bytes(state.declared()))
            self._inputs = {}  # rank 0 writes the manifest
            if self._world.rank == 0:
                is_own = self.start and self.start.is_own and self.resumed
                self._inputs = is_own.inputs if is_own else inputs.fingerprints(self._tables)
        if self.start:
            restore.load(self.start, state, self._world)
        if self._settings.enable and self._settings.async_mode != "disabled":
            with self._world.control.sync_errors():
                self.saver.reserve(state.tensors())

    def prepare_last(self) -> None:
        with self._world.control.sync_errors():
            if self._world.rank == 0 and self.keeps_last:
                try:
                    self._last.prepare(count_bytes(self.state.declared()))
                except CheckpointError as error:
                    advice = "To train without saving, set checkpoint.enable = false."
                    raise CheckpointError(f"{error} {advice}") from None

    def follow_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.state = dataclasses.replace(self.state, optimizer=optimizer)
        self._optimizer_assigned, self._known_to_save = True, False
        if start := self._waiting:
            differences = self._world.control.gather(restore.other_optimizer(start, self.state))
            if difference := next(filter(None, differences), None):
                logger.warning("%s. The optimizer's state starts afresh.", difference)
            else:
                restore.load_optimizer(start, self.state, self._world)

    def add(self, name: str, stateful: Stateful) -> None:
        self.state.added[name], self._known_to_save = stateful, False
        if (start := self._waiting) and ADDED + name in start.manifest.values:
            restore.load_added(start, self.state, name, self._world)
            restore.load_group_settings(
                start, self.state
            )  # a new scheduler has reset the learning rates

    def end_resume(self) -> None:
        """Called before the first step. Warns of saved state that the script has not registered."""
        if not (start := self._waiting):
            return
        if start.manifest.optimizer_assigned and not self._optimizer_assigned:
            raise CheckpointError(
                f"{start.folder} holds the state of an optimizer that a script assigned. Set "
                "trainer.optimizer before the first step, as that script did."
            )
        names = (key.removeprefix(ADDED) for key in start.manifest.values if key.startswith(ADDED))
        if unclaimed := [name for name in names if name not in self.state.added]:
            logger.warning(
                "%s holds the added state %s, which add_state() has not claimed before the first "
                "step. It is not loaded, and later checkpoints will lack it.",
                start.folder,
                listed(unclaimed),
            )
        self._waiting = None

    def fetch_records(self) -> None:
        """On rank 0, into the dump folder: the curves and configs of this run's earlier hosts."""
        if isinstance(self.saver, Uploader):
            self.saver.mirror.follow(self._folder.logs)
            if self.resumed:
                self.saver.mirror.download(self._folder.run_id)

    def claim(self) -> None:
        """Before the first step, save or export. Until then, a job that is running may go on."""
        if isinstance(self.saver, Uploader):
            self.saver.claim(self._folder.run_id, self._found)

    def upload_records(self) -> None:
        if self.uploader:
            self.uploader.upload_records()

    def check_early(self) -> None:
        """State that appears only in a step should fail after that step, and not hours later."""
        if self._settings.enable and not self._known_to_save:
            if self.state.added or type(self.state.optimizer) is not AdamW:
                self.state.contents(self._world.control, self._dims.pp)
            self._known_to_save = True

    def save(
        self,
        progress: SavedProgress,
        run_id: str,
        config: dict[str, Any],
        fields: dict[str, Any],
        wait: bool,
        as_last: bool = False,
    ) -> None:
        contents = self.state.contents(self._world.control, self._dims.pp)
        overlay = overlay_of(self.state.info)
        manifest = Manifest(
            progress=dataclasses.replace(progress),
            run_id=run_id,
            mesh=dataclasses.asdict(self._dims),
            config=config,
            model=self.state.info.hf_config,
            data=self._data.record | {"phase": self._data.phase.table()},
            optimizer_assigned=self._optimizer_assigned,
            adapter=overlay.describe() if overlay else None,
            base=self.state.base,
            **fields,
            source=(name := self.state.info.source) and as_trained(describe_base(name, [])),
            inputs=self._inputs,
            **contents._asdict(),
        )
        saver = self.saver
        if as_last:
            saver = DiskSaver(self._last, self._world, 1, self._data.tokenizer)
        self.claim()
        saver.save(self.state.tensors(), manifest, background=not wait)
        if wait:
            self.batch_size.remove()
