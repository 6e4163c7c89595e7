"""Wire the parts together, and run the loop."""

import dataclasses
import logging
import time

from minitrain import checkpoint
from minitrain.batch import Batch, BatchPlan
from minitrain.checkpoint.state import count_bytes
from minitrain.checkpoint.store import require_room
from minitrain.checks.replicas import find_drift
from minitrain.checks.watchdog import Watchdog
from minitrain.config import Config, to_toml, with_settings
from minitrain.cpu.allocator import pool_tensors
from minitrain.data import Loader, load_data, load_tokenizer
from minitrain.errors import CommError, ConfigError, DataError
from minitrain.hf.export import Export
from minitrain.hf.load import Pretrained
from minitrain.models import build_model
from minitrain.models.info import ModelInfo
from minitrain.models.init import allocate, initialize
from minitrain.optim import AdamW
from minitrain.parallel import ParallelDims, parallelize
from minitrain.parallel.compile import compiled_components, cpp_compiler
from minitrain.runtime.logs import set_up_logging
from minitrain.runtime.profiling import profiled
from minitrain.runtime.run_folder import RunFolder
from minitrain.runtime.signals import on_stop_signal
from minitrain.runtime.world import World
from minitrain.training.evaluation import validate
from minitrain.training.metrics import Metrics
from minitrain.training.microbatches import MicrobatchRunner
from minitrain.training.step import Stepper, StepResult
from minitrain.training.summary import as_table, describe_layout

logger = logging.getLogger(__name__)


class Trainer:
    """This rank's part of a run. Every rank makes one, and calls the same methods in order."""

    def __init__(self, config: Config) -> None:
        set_up_logging(color=not config.metrics.disable_color_printing)
        self.config = config
        self.world = World(config)
        self.dims = ParallelDims.of(config.parallelism, self.world.size)
        self._watch = Watchdog(on_gpu=self.world.device.type == "cuda")
        self._signalled = False
        with self._watch.phase("start-up"):
            self.folder = RunFolder(config, self.world)
            try:
                self._set_up()
            except BaseException:
                self.folder.release()
                raise

    def _set_up(self) -> None:
        """Whatever can be wrong is found here, the cheap checks first."""
        config, world = self.config, self.world
        self.mesh = world.mesh(self.dims)
        self.dtype = world.compute_dtype(config.training.mixed_precision_param)
        self._store = checkpoint.Store(self.folder.path / config.checkpoint.folder)
        start = checkpoint.find_start(config.checkpoint, self._store, world)
        resumed = start.manifest if start and not start.weights_only else None
        self.progress = dataclasses.replace(resumed.progress) if resumed else checkpoint.Progress()

        with world.control.together():
            earlier_rows = resumed.config["training"]["global_batch_size"] if resumed else None
            self.plan = BatchPlan.of(config, self.dims.dp, earlier_rows)
            pretrained = self._build_model(start)
        self._open_data(start, resumed.data if resumed else None)
        with world.control.together():
            self._allocate_state()
            if pretrained:
                pretrained.load_into(self.model)
            elif not start:
                initialize(self.model, config.training.seed)
        if start:
            checkpoint.load(start, self._state, world)

        keep, flops = config.checkpoint.keep_latest_k, self.outline.flops_per_token
        self._saver = checkpoint.Saver(self._store, world, keep, self.data.tokenizer)
        self._stepper = Stepper(
            config, world, self.outline, self._passes, self.optimizer, self.progress
        )
        self._loader = Loader(self.data, self.plan.rows, self.progress.position)
        self._resolved = with_settings(config, {"training.global_batch_size": self.plan.rows})
        done = self.progress.step
        with world.control.together():
            self.folder.begin(self._resolved, resumed.run_id if resumed else None, done)
            self._metrics = Metrics(config, self.folder.path, world, flops, done)
        self._set_timeout(config.comm.init_timeout_seconds)
        self._announce(start)

    def _build_model(self, start: checkpoint.Start | None) -> Pretrained | None:
        """On the meta device. Stored weights are checked against it before it is cut up."""
        config, pretrained = self.config, None
        self.model = build_model(config.model)
        self.outline = ModelInfo.of(self.model, config.training.seq_len)
        if start:
            start.check_model(self.outline)
        elif config.model.from_pretrained:
            pretrained = Pretrained(config.model.from_pretrained, self.model)
        self._compiled = compiled = compiled_components(config, self.outline.n_parameters)
        stages = parallelize(self.model, self.mesh, config, self.dtype, compiled)
        self._passes = MicrobatchRunner(
            self.model, stages, self.mesh, self.plan, self.dtype, self._watch, "model" in compiled
        )
        return pretrained

    def _open_data(self, start: checkpoint.Start | None, recorded: dict | None) -> None:
        config, control = self.config, self.world.control
        with control.together():
            tokenizer, vocab_size = load_tokenizer(config), self.model.config.vocab_size
            self.data = load_data(config, tokenizer, vocab_size, self.plan.rows, recorded)
            if start:
                start.check_data(self.data.record, config.checkpoint.allow_data_change)
        first = control.from_first(self.data.record["fingerprint"])
        with control.together():
            if first != self.data.record["fingerprint"]:
                rank = self.world.rank
                raise DataError(
                    f"Rank {rank} reads other data than rank 0. Do the hosts' files differ?"
                )

    def _allocate_state(self) -> None:
        """Also checks all that the first save and the export will need."""
        config = self.config
        if self._compiled and self.world.device.type == "cpu":
            pool_tensors(cpp_compiler())
        allocate(self.model, self.world.device)
        named, seed = self.model.named_parameters(), config.training.seed
        self.optimizer = AdamW(named, config.optimizer, seed, "optimizer" in self._compiled)
        self._state = checkpoint.State(self.outline, self.model, self.optimizer)
        self._state.check()
        self._export = Export(self.outline, config.checkpoint.export_dtype)
        if self.world.rank == 0 and config.checkpoint.enable:
            self._store.prepare(count_bytes(self._state.declared()))
        if self.world.rank == 0 and self._exports:  # the weights pass through a float32 copy
            require_room(self.folder.path, self._export.size + 4 * self.outline.n_parameters)

    def _announce(self, start: checkpoint.Start | None) -> None:
        config = self.config
        compute = f"{self.world.device.type}, {self.dtype}, {config.optimizer.state_dtype} moments"
        origin = start and f"{'Weights' if start.weights_only else 'Resuming'} from {start.folder}"
        lines = [
            *describe_layout(config, self.outline, self.dims, self._passes.stages, self.plan),
            ("compute", compute.replace("torch.", "") + (", compiled" if self._compiled else "")),
            *(("data", line) for line in self.data.describe()),
            ("start", origin or ""),
            ("output", str(self.folder.path)),
        ]
        logger.info("%s\n", as_table(lines))
        if config.job.print_config:
            logger.info("%s", to_toml(self._resolved))

    def train(self) -> None:
        """Run up to `training.steps`, or until a signal asks to stop."""
        if self.progress.step >= self.config.training.steps:
            logger.warning(
                "The run is at step %d already. Raise training.steps to go on, "
                "or set checkpoint.load_step to go back.",
                self.progress.step,
            )
        try:
            with on_stop_signal(lambda _: self.request_stop()):
                while self.progress.step < self.config.training.steps:
                    if self._step_and_report().stop_requested:
                        break
                self.wait_for_save()
                if self.progress.step < self.config.training.steps:
                    logger.info("Stopped on request after step %d.", self.progress.step)
                elif self._exports:
                    self.export()
        except CommError:
            self._saver.abandon()  # it needs the rank that was lost
            raise
        finally:
            self.close()

    def _step_and_report(self) -> StepResult:
        config, step = self.config, self.progress.step + 1
        with profiled(config.profiling, self.folder.path, step, self.world.rank):
            began = time.perf_counter()
            batch = self.next_batch()
            fetched = time.perf_counter()
            self.forward_backward(batch)
            self.reduce_gradients()
            result = self.update()
            self._metrics.count(result, time.perf_counter() - began, fetched - began)

        is_last = step == config.training.steps
        validates = config.validation.enable and (is_last or step % config.validation.freq == 0)
        val_loss = self.validate() if validates else None
        ends = is_last or result.stop_requested
        if step == 1 or step % config.metrics.log_freq == 0 or ends or validates or result.skipped:
            sources = self.data.progress(self.progress.position)
            with self._watch.phase("log"), self.world.control.together():
                self._metrics.log(result, self.progress, val_loss, sources)
        # After the log, so that a checkpoint's rows are on disk before it is.
        if config.checkpoint.enable and (ends or step % config.checkpoint.interval == 0):
            self.save(wait=ends or config.checkpoint.async_mode == "disabled")
        return result

    def train_step(self) -> StepResult:
        self.forward_backward(self.next_batch())
        self.reduce_gradients()
        return self.update()

    def next_batch(self) -> Batch:
        """The next global batch, whole and the same on every rank."""
        return next(self._loader)

    def forward_backward(self, batch: Batch) -> None:
        """Cut the global batch, and run this rank's microbatches."""
        self._stepper.forward_backward(batch)

    def reduce_gradients(self) -> None:
        """Sum whatever backward has not. Call it exactly once before `update`."""
        self._stepper.reduce_gradients()

    def update(self) -> StepResult:
        """Clip, step the optimizer and the schedule, and move the expert bias."""
        # A failed save also ends the loop, whose last save then raises the failure on all ranks.
        result = self._stepper.update(request_stop=self._signalled or self._saver.has_failed)
        self.progress.position = self._loader.position
        if self._watch.timeout != (timeout := self.config.comm.train_timeout_seconds):
            self._set_timeout(timeout)
        every = self.config.debug.check_replicas_freq
        if every and result.step % every == 0:
            self.check_replicas()
        return result

    def request_stop(self) -> None:
        """Make `train` end after the current step, on all ranks. One rank's request is enough."""
        self._signalled = True

    def validate(self) -> float:
        """The mean loss per label of the validation data."""
        if not self.config.validation.enable:
            raise ConfigError("There is nothing to validate on. Set validation.enable.")
        with self._watch.phase("validation"):
            return validate(self._passes, self.data.validation_batches(self.plan.rows))

    def check_replicas(self) -> None:
        """Raise `ReductionError` on all ranks if the copies of any tensor differ."""
        self._passes.reshard()
        with self._watch.phase("replica check"):
            drift = find_drift(self.model.tensors(), self.mesh, self.progress.step)
            self.world.control.raise_if_any(drift)

    def save(self, wait: bool = True) -> None:
        """Write a checkpoint. Without `wait`, return once the state has been copied."""
        self.wait_for_save()
        self._passes.reshard()
        with self._watch.phase("checkpoint"):
            with self.world.control.together():
                self._state.check()
            self.check_replicas()
            manifest = checkpoint.Manifest(
                progress=dataclasses.replace(self.progress),
                run_id=self.folder.run_id,
                mesh=dataclasses.asdict(self.dims),
                config=dataclasses.asdict(self._resolved),
                model=self.outline.hf_config,
                data=self.data.record,
                tensors=self._state.declared(),
            )
            self._saver.save(self._state.tensors(), manifest, background=not wait)

    def wait_for_save(self) -> None:
        """Finish a save in the background, and raise its failure if it had one."""
        with self._watch.phase("checkpoint"):
            self._saver.wait()

    def export(self) -> None:
        """Write the weights to `hf/` in the dump folder."""
        self.wait_for_save()
        self.check_replicas()
        out = self.folder.path / "hf"
        with self._watch.phase("export"):
            self._export.from_live(
                self._state, self.world, out, self.data.tokenizer, self.folder.run_id
            )
        logger.info("Exported %s", out)

    def close(self) -> None:
        """Finish writing, and let go of the dump folder. `train` does so itself."""
        self._loader.close()
        self._metrics.close()
        try:
            self.wait_for_save()
        finally:
            self.folder.release()

    @property
    def _exports(self) -> bool:
        settings = self.config.checkpoint
        return settings.last_save_in_hf or (settings.enable and settings.last_save_model_only)

    def _set_timeout(self, seconds: float) -> None:
        self._watch.timeout = seconds
        self.world.set_timeout(self.mesh, seconds)
