"""Make the parts of a run from its config, and offer scripts the calls that go to the services."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, SupportsFloat

import torch

from minitrain.checkpoint import LiveState, SavedProgress
from minitrain.checkpoint.checkpointer import Checkpointer
from minitrain.checkpoint.state import Stateful
from minitrain.config import Config, to_toml, with_settings
from minitrain.data import BatchSource, Loader
from minitrain.errors import CommError, ConfigError
from minitrain.guards import edits
from minitrain.guards.batches import BatchGuard
from minitrain.guards.generation import GenerationGuard
from minitrain.guards.gradients import GradientGuard
from minitrain.guards.memory import require_memory
from minitrain.guards.non_finite import NonFiniteGuard
from minitrain.guards.objectives import check_objective
from minitrain.guards.replicas import ReplicaCheck
from minitrain.guards.stalls import Timeouts
from minitrain.hooks.export import Exporting
from minitrain.hooks.generations import SampleGenerations
from minitrain.hooks.metrics import Logging, Metrics
from minitrain.hooks.profiling import Profiling
from minitrain.hooks.progress_bar import ProgressBar
from minitrain.hooks.saving import SaveCheck, Saving
from minitrain.hooks.summary import Summary
from minitrain.hooks.validation import Validation
from minitrain.hooks.wandb import require_wandb
from minitrain.hooks.writers import Writer
from minitrain.optim.schedule import set_learning_rates
from minitrain.parallel import ParallelDims
from minitrain.parallel.mesh import make_mesh
from minitrain.plugins import import_folder
from minitrain.runtime.logs import set_up_logging
from minitrain.runtime.run_folder import RunFolder
from minitrain.runtime.world import World
from minitrain.training import AuxiliaryLoss, Hook, Objective
from minitrain.training.build import model as build_model
from minitrain.training.build.data import check_masks, open_data, with_datasets
from minitrain.training.build.defaults import report_idle_keys, with_defaults
from minitrain.training.build.seams import Resolver, Seams
from minitrain.training.build.text import EngineTextGenerator
from minitrain.training.engine import Engine
from minitrain.training.objective import build_objective
from minitrain.training.progress import Progress

logger = logging.getLogger(__name__)


class Run(EngineTextGenerator):
    """What a `Trainer` is made of. Whatever can be wrong is found here, the cheap checks first."""

    @torch.inference_mode(False)
    def __init__(
        self: Any, config: Config, train_dataset: Any = None, eval_dataset: Any = None
    ) -> None:
        """The datasets are records in memory, in place of those that a config names."""
        set_up_logging(color=not config.metrics.disable_color_printing)
        config = with_settings(config, {})  # a script may have built it by hand
        self.world = World(config)
        self.dims = ParallelDims.of(config.parallelism, self.world.size)
        self._signalled = self._in_train = False
        with self.world.watch.phase("start-up"):
            config = with_datasets(
                config, self.world.control, train_dataset=train_dataset, eval_dataset=eval_dataset
            )
            self.folder = RunFolder(config, self.world, self.close)
            try:
                seams, objective = self._build_engine_and_data(config)
                self._build_the_rest(seams, objective)
            except BaseException:
                self.folder.release()
                raise

    def _build_engine_and_data(self, config: Config) -> tuple[Seams, Objective]:
        world, sync_errors = self.world, self.world.control.sync_errors
        with sync_errors():
            objective, seams = build_objective(config), Seams.of(config)
            reducer = seams.reducer
            require_wandb(config)
        self.mesh = make_mesh(world, self.dims, reducer.extend_mesh)
        self.dtype = world.compute_dtype(config.training.mixed_precision_param)
        self.checkpoints = Checkpointer(config, self.folder, world, self.dims)
        start, resumed = self.checkpoints.start, self.checkpoints.resumed
        with sync_errors():
            for resolver in seams.all(Resolver):
                resolver.check(config, start)
        self.checkpoints.check_inputs()

        with sync_errors():
            earlier_size = self.checkpoints.batch_size.earlier
            self.plan = reducer.batch_plan.of(config, self.dims.dp, earlier_size)
            built = build_model.shard_model(config, self.mesh, self.dtype, seams, start)
            self._exporting = Exporting(config, built.sharded.info, self.folder, not resumed)
        sharded, batch_size = built.sharded, self.plan.global_batch_size
        self.model, self.info, self.compiled = sharded.model, sharded.info, sharded.compiled
        unsaved = self.info.base_names if built.pretrained else set()
        require_memory(config, sharded, built.groups, unsaved, self.plan, world)
        if check_kernels := self.model.spec.check_kernels:
            check_kernels(self.model, self.mesh, self.dtype, world.control)
        self.data = open_data(config, world.control, self.info.config.vocab_size, batch_size, start)
        self.tokenizer = self.data.tokenizer

        with sync_errors():
            check_masks(self.data, world.device)
            for resolver in seams.all(Resolver):
                config = with_settings(
                    config, resolver.settings(config, start, self.data, batch_size)
                )
            report_idle_keys(config, self.info, built.groups, built.trains_routing_bias, resumed)
            config, reasons = with_defaults(config, objective, built, start)
            build_model.fill_model(built, world.device, config.training.seed, start)
            optimizer = build_model.make_optimizer(built, config, self.dtype)
        self.engine = Engine(config, sharded, world, self.plan, reducer, seams.all(AuxiliaryLoss))
        self.engine.optimizer = optimizer
        self.summary = Summary(sharded.stages, reasons)
        self._base = build_model.find_base(config, built, world.control, start)
        return seams, objective

    def _build_the_rest(self: Any, seams: Seams, objective: Objective) -> None:
        engine, resumed = self.engine, self.checkpoints.resumed
        source = objective.batch_source(seams.one(BatchSource) or Loader(self.data))
        source.batch_size = self._batch_size
        saved = resumed.progress if resumed else SavedProgress()
        self.source, source.position = source, saved.position
        self.progress = Progress(source, saved.step, saved.tokens_seen, saved.skipped_in_a_row)
        engine.state.number = saved.step + 1
        self.follow_schedule()
        self.checkpoints.attach(
            LiveState(self.info, self.model, engine.optimizer, base=self._base), self.data
        )
        if source.state_dict().keys() != {"position"}:
            self.add_state("batch_source", source)
        engine.guards += [GradientGuard(engine), edits.ModelAsBuilt(engine), BatchGuard(engine)]
        engine.guards += [NonFiniteGuard(engine, self.progress), GenerationGuard(engine)]

        self.metrics, self._saving = Metrics(self.world, self.info.flops_per_token), Saving()
        self._validation = Validation(engine, self.data.validation, self.tokenizer)
        self.tasks = None
        if self.config.evaluation.tasks:
            self.tasks = import_folder("tasks", "hook", "evaluation.tasks").Tasks(
                engine, self.tokenizer
            )
        self.hooks: list[Hook] = [
            *filter(None, [Profiling(), self._validation, self.tasks, SampleGenerations()]),
            *seams.all(Hook),
            *(self.metrics, Logging(), ProgressBar(), Timeouts(), ReplicaCheck()),
            *(SaveCheck(), self._saving, self._exporting),  # after the log, which must not lag
        ]
        self.objective = objective
        for hook in self.hooks:
            self._set_up_hook(hook)
        with self.world.control.sync_errors():
            run_id, earlier = (resumed.run_id, resumed.config) if resumed else (None, None)
            fetch = self.checkpoints.fetch_records
            self.folder.begin(self.resolved_config, saved.step, run_id, earlier, fetch)
            self._recorded = self.config if saved.step < self.config.training.steps else None
            self.metrics.open_writers(self)
        self.summary.announce(self)
        if self.config.job.print_config:
            logger.info("%s", to_toml(self.resolved_config))

    def _set_up_hook(self: Any, hook: Hook) -> None:
        hook.setup(self)
        twins = [other for other in self.hooks if type(other) is type(hook)]
        if type(hook).__module__.startswith("minitrain.") and not hook.state_dict():
            return
        self.add_state(f"hook {type(hook).__name__} {twins.index(hook)}", hook)

    def _batch_size(self, step: int) -> int:
        return self.config.training.count_sequences(self.plan.global_batch_size, step - 1, step)

    # ---- For the loop

    def begin_step(self: Any) -> None:
        """Before each batch. By now a script has assigned and added all that it will."""
        self.end_resume()
        if self.config is not self._recorded:
            self._recorded = self.config
            self.folder.record(self.resolved_config, self.progress.step)
        self.metrics.start_clock()

    def end_resume(self: Any) -> None:
        if hasattr(self, "state_dict") and "trainer" not in self.checkpoints.state.added:
            self.add_state("trainer", self)  # a subclass's own state
        self.checkpoints.end_resume()
        if self.checkpoints.uploader:
            self.checkpoints.claim()
        self.checkpoints.batch_size.write(self.plan.global_batch_size)
        self.folder.rewind()

    @contextmanager
    def running(self: Any) -> Iterator[None]:
        """Around `train`: hold the dump folder, and finish all writing at the end."""
        self.folder.claim()
        self._in_train = True
        try:
            yield
        except CommError:
            self.checkpoints.saver.abandon()  # it needs the rank that was lost
            raise
        except Exception:
            self._saving.rescue(self)
            raise
        finally:
            self._in_train = self._signalled = False
            self.close()

    @property
    def wants_stop(self) -> bool:
        # A failed save also ends the loop, whose last save then raises the failure on all ranks.
        return self._signalled or self.checkpoints.saver.has_failed

    # ---- For scripts

    def request_stop(self) -> None:
        """Make `train` end after the current step, on all ranks. One rank's request is enough."""
        self._signalled = True

    def log(self: Any, scalars: Mapping[str, SupportsFloat] | None = None) -> None:
        """Write the latest step's metrics and these. Within `train`, they join the step's own."""
        self.metrics.own |= {k: float(v) for k, v in (scalars or {}).items() if k != "step"}
        if not self._in_train:
            self.metrics.write(self)

    def add_writer(self, writer: Writer) -> None:
        """On rank 0, call `writer(step, scalars)` whenever metrics are written."""
        self.metrics.writers.append(writer)

    def add_hook(self, hook: Hook) -> None:
        """It runs after validation, and before the log is written."""
        self.hooks.insert(self.hooks.index(self.metrics), hook)
        self._set_up_hook(hook)

    def add_state(self, name: str, stateful: Stateful) -> None:
        """Save its `state_dict()` in checkpoints. In a resumed run, load it now."""
        self.checkpoints.add(name, stateful)

    def validate(self) -> float:
        """The objective's `loss` on the validation data."""
        return self._validation.run(self.objective)["loss"]

    def score_tasks(self) -> dict[str, float]:
        """`acc/NAME` and `acc_norm/NAME` for each of `evaluation.tasks`."""
        return self.tasks.run() if self.tasks else {}

    def check_replicas(self: Any) -> None:
        """Raise `ReductionError` on all ranks if the replicas of any tensor differ."""
        ReplicaCheck.run(self)

    def save(self: Any, wait: bool = True) -> None:
        """Write a checkpoint. Without `wait`, return once the state has been copied."""
        self._saving.save(self, wait)

    def wait_for_save(self) -> None:
        """Finish a save in the background, and raise its failure if it had one."""
        with self.world.watch.phase("checkpoint"):
            self.checkpoints.saver.wait()

    def export(self: Any, merged: bool = True) -> None:
        """Write the weights to `hf/`, in the dump folder or beside checkpoints at a URL. Without
        `merged`, write only what is trained over a frozen base."""
        self._exporting.export(self, overlay_only=not merged)

    def close(self: Any) -> None:
        """Finish writing, and let go of the dump folder. `train` does so itself."""
        if "metrics" not in vars(self):  # start-up has failed
            return self.folder.release()
        self.source.close()
        try:
            self.wait_for_save()
            self.checkpoints.upload_records()
        finally:
            self.folder.release()
            self.metrics.close()

    @property
    def config(self) -> Config:
        """Assign another to change the keys that each step reads anew."""
        return self.engine.config

    @config.setter
    def config(self, config: Config) -> None:
        edits.check_config_change(self.engine.config, config)
        self.engine.config = config

    @property
    def resolved_config(self) -> Config:
        """As it is stored: with the global batch size, which may have followed from the mesh."""
        size = self.plan.global_batch_size
        return with_settings(self.config, {"training.global_batch_size": size})

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """Assign your own, over `model.parameters()`. Each group's `lr` is its peak."""
        return self.engine.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.engine.reshard()
        named = self.model.named_parameters()
        self.world.control.raise_if_any(edits.find_mismatch(named, optimizer))
        set_learning_rates(optimizer, 1.0)  # the peak, for a scheduler that the script may add next
        self.engine.optimizer = optimizer
        self.checkpoints.follow_optimizer(optimizer)

    @property
    def objective(self) -> Objective:
        return self._objective

    @objective.setter
    def objective(self, objective: Objective) -> None:
        check_objective(objective, self.engine)
        previous, added = vars(self).get("_objective"), self.checkpoints.state.added
        if previous and objective.records and objective.records != previous.records:
            raise ConfigError(edits.OWN_DATA.format(type(objective).__name__))
        if previous and objective.batch_source(self.source) is not self.source:
            raise ConfigError(edits.OWN_DATA.format(type(objective).__name__))
        before = dict(added)
        added.pop("objective", None)
        try:
            if hasattr(objective, "state_dict"):
                self.add_state("objective", objective)  # type: ignore[arg-type]
            objective.setup(self.engine, self.data, previous)
        except BaseException:
            added.pop("objective", None)
            added.update(before)
            raise
        self._objective = objective

    def __setattr__(self, name: str, value: Any) -> None:
        """The parts were wired together at start-up, so a new one would be passed over."""
        if name in edits.FIXED_ATTRIBUTES and vars(self).get(name, value) is not value:
            raise ConfigError(f"trainer.{name} cannot be replaced. {edits.FIXED_ATTRIBUTES[name]}")
        if name in ("next_batch", "forward_backward"):
            self.needs_global_batch = True
        super().__setattr__(name, value)
