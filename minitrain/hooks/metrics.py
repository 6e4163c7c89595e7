"""Gather a step's named scalars in one dict, and hand it to each writer."""

import logging
import math
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from minitrain.hooks.wandb import WandB
from minitrain.hooks.writers import TensorBoard, Writer, append_record, as_record, log_line
from minitrain.models.decoder import layer_of
from minitrain.runtime.run_folder import METRICS
from minitrain.runtime.world import World
from minitrain.training import Hook
from minitrain.training.step import StepResult

if TYPE_CHECKING:
    from minitrain import Trainer

logger = logging.getLogger(__name__)

# Dense bfloat16 FLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAK_FLOPS = {
    "H100 NVL": 835e12, "H100 PCIe": 756e12, "H100": 989e12, "H200 NVL": 835e12, "H200": 989e12,
    "A100": 312e12, "GB200": 2500e12, "B200": 2250e12, "L40S": 362e12,
}  # fmt: skip


class Metrics(Hook):
    """Counts each step, and keeps what the next record will hold."""

    every_update = True

    def __init__(self, world: World, flops_per_token: int) -> None:
        self.world, self.flops_per_token = world, flops_per_token
        self.writers: list[Writer] = []
        self.history: list[dict] = []
        self.own: dict[str, float] = {}
        """A script's scalars. They wait for the next `write`, as do those of `validation`."""
        self.validation: dict[str, float] = {}
        self.weights_hash: str | None = None
        self._began: float | None = None
        self._latest: StepResult | None = None
        self._steps, self._tokens, self._seconds, self._data_seconds = 0, 0, 0.0, 0.0
        self._is_first_step = True

    def open_writers(self, trainer: "Trainer") -> None:
        config, folder, done = trainer.resolved_config, trainer.folder.path, trainer.progress.step
        self._by_layer, self._compiles = config.metrics.log_layer_grad_norms, bool(trainer.compiled)
        if self.world.rank == 0 and config.metrics.enable_tensorboard:
            purge_step = done + 1 if 0 < done < config.training.steps else None
            self.writers.append(TensorBoard(folder / config.metrics.save_tb_folder, purge_step))
        if self.world.rank == 0 and config.metrics.enable_wandb:
            self.writers.append(WandB(config, folder, trainer.folder.run_id))

    def close(self) -> None:
        for writer in self.writers:
            if isinstance(writer, WandB):
                writer.close()

    def start_clock(self) -> None:
        if self._is_first_step and self._compiles:
            logger.info("The first step compiles the model, which can take some minutes.")
        self._began, self._is_first_step = self._began or time.perf_counter(), False

    @contextmanager
    def timing_data(self) -> Iterator[None]:
        self.start_clock()
        began = time.perf_counter()
        yield
        self._data_seconds += time.perf_counter() - began

    def after_step(self, trainer: "Trainer", result: StepResult) -> None:
        self.start_clock()
        self._seconds += time.perf_counter() - (self._began or 0)
        self._steps += 1
        self._tokens += result.tokens
        self._began, self._latest, self.weights_hash = None, result, result.weights_hash

    def write(self, trainer: "Trainer") -> None:
        """Speeds are means over the steps counted since the last call."""
        trainer.folder.require_ours()
        trainer.folder.rewind()
        scalars, own, progress = dict[str, float](), self.own, trainer.progress
        if result := self._latest:
            scalars = self._of_step(result, trainer) | self._of_speed() | self._of_layers(result)
            own = result.metrics | own
            if len(sources := trainer.data.progress(progress.position)) > 1:
                for name, (tokens, epochs) in sources.items():
                    scalars |= {f"data/tokens/{name}": tokens, f"data/epochs/{name}": epochs}
        scalars |= {f"val_{name}": value for name, value in self.validation.items()} | own
        self.own, self.validation, self._latest = {}, {}, None
        self._steps, self._tokens, self._seconds, self._data_seconds = 0, 0, 0.0, 0.0

        terms, steps = trainer.objective.terms, trainer.config.training.steps
        shown = {k: x for k, x in own.items() if k not in terms or terms[k].shown}
        validated = [f"val_{name}" for name, term in terms.items() if term.shown and name != "loss"]
        log_line(progress.step, steps, scalars, shown, validated, self.weights_hash)
        self.history.append(record := as_record(progress.step, scalars, self.weights_hash))
        if self.world.rank == 0:
            append_record(trainer.folder.path / METRICS, record)
            for writer in self.writers:
                writer(progress.step, scalars)

    def _of_step(self, result: StepResult, trainer: "Trainer") -> dict[str, float]:
        scalars = {
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": result.lr,
            "n_tokens_seen": trainer.progress.tokens_seen,
            "epoch": trainer.data.epoch(trainer.progress.position),
        }
        if result.loads:
            scalars["aux_loss"] = result.balance_loss
        if result.skipped:
            scalars["skipped"] = True
        return scalars

    def _of_speed(self) -> dict[str, float]:
        device, per_device = self.world.device, self._tokens / self._seconds / self.world.size
        flops = per_device * self.flops_per_token
        scalars = {
            "step_time_s": self._seconds / self._steps,
            "tokens_per_s": self._tokens / self._seconds,
            "throughput(tps)": per_device,
            "tflops": flops / 1e12,
            "time_metrics/data_loading(s)": self._data_seconds / self._steps,
            "time_metrics/data_loading(%)": 100 * self._data_seconds / self._seconds,
            **{f"memory/{name}(GiB)": size / 2**30 for name, size in peak_memory(device).items()},
        }
        model = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        if peak := next((peak for name, peak in PEAK_FLOPS.items() if name in model), None):
            scalars["mfu(%)"] = 100 * flops / peak
        return scalars

    def _of_layers(self, result: StepResult) -> dict[str, float]:
        scalars: dict[str, float] = {}
        for layer, load in result.loads.items():
            scalars[f"moe/max_over_mean_load/layer_{layer}"] = float(load.max() / load.mean())
            scalars[f"moe/idle_experts/layer_{layer}"] = int((load == 0).sum())
        if self._by_layer:
            layers = defaultdict(list)
            for name, norm in result.grad_norms.items():
                layers[layer_of(name)].append(norm)
            scalars |= {f"grad_norm/{name}": math.hypot(*norms) for name, norms in layers.items()}
        return scalars


class Logging(Hook):
    """Decides which steps of `train` get a record."""

    def before_step(self, trainer: "Trainer") -> None:
        if trainer.metrics.validation:  # of the starting weights
            self._write(trainer)

    def after_step(self, trainer: "Trainer", result: StepResult) -> None:
        is_due = result.step == 1 or result.step % trainer.config.metrics.log_freq == 0
        if is_due or trainer.is_last_step or trainer.metrics.validation or result.skipped:
            self._write(trainer)
        elif trainer.metrics.own:  # perhaps on this rank alone
            trainer.metrics.write(trainer)

    def _write(self, trainer: "Trainer") -> None:
        with trainer.world.watch.phase("log"), trainer.world.control.sync_errors():
            trainer.metrics.write(trainer)


def peak_memory(device: torch.device) -> dict[str, int]:
    if device.type == "cuda":
        return {
            "max_active": torch.cuda.max_memory_allocated(device),
            "max_reserved": torch.cuda.max_memory_reserved(device),
        }
    unit = 1 if sys.platform == "darwin" else 1024
    return {"max_resident": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
