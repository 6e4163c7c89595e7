"""Report each logged step: a line on the terminal, a row of metrics.jsonl, TensorBoard scalars."""

import json
import logging
import math
import resource
import sys
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from minitrain.checkpoint import Progress
from minitrain.config import Config
from minitrain.models.decoder import layer_of
from minitrain.runtime.run_folder import METRICS
from minitrain.runtime.world import World
from minitrain.training.step import StepResult

logger = logging.getLogger(__name__)

# Dense bfloat16 FLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAK_FLOPS = {
    "H100 NVL": 835e12, "H100 PCIe": 756e12, "H100": 989e12, "H200 NVL": 835e12, "H200": 989e12,
    "A100": 312e12, "GB200": 2500e12, "B200": 2250e12, "L40S": 362e12,
}  # fmt: skip


class Metrics:
    def __init__(
        self, config: Config, folder: Path, world: World, flops_per_token: int, done: int
    ) -> None:
        self.config, self.world, self.flops_per_token = config, world, flops_per_token
        self._path, self._board = folder / METRICS, None
        self._steps, self._tokens, self._seconds, self._data_seconds = 0, 0, 0.0, 0.0
        if world.rank == 0 and config.metrics.enable_tensorboard:
            from torch.utils.tensorboard import SummaryWriter  # slow to import

            # purge_step hides what an interrupted run logged past its last checkpoint.
            board = folder / config.metrics.save_tb_folder
            goes_on = 0 < done < config.training.steps
            self._board = SummaryWriter(str(board), purge_step=done + 1 if goes_on else None)

    def count(self, result: StepResult, seconds: float, data_seconds: float) -> None:
        self._steps += 1
        self._tokens += result.tokens
        self._seconds += seconds
        self._data_seconds += data_seconds

    def log(
        self,
        result: StepResult,
        progress: Progress,
        val_loss: float | None,
        sources: dict[str, tuple[int, float]],
    ) -> None:
        """Speeds are means over the steps counted since the last call."""
        row: dict[str, Any] = {
            "step": result.step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": result.lr,
            "n_tokens_seen": progress.tokens_seen,
            "step_time_s": self._seconds / self._steps,
            "tokens_per_s": self._tokens / self._seconds,
        }
        if result.loads:
            row["aux_loss"] = result.balance_loss
        if result.skipped:
            row["skipped"] = True
        if val_loss is not None:
            row |= {"val_loss": val_loss, "val_perplexity": math.exp(min(val_loss, 700))}
        if len(sources) > 1:
            row["sources"] = {name: {"tokens": n, "epochs": e} for name, (n, e) in sources.items()}
        scalars = self._scalars(result, row)
        self._steps, self._tokens, self._seconds, self._data_seconds = 0, 0, 0.0, 0.0

        logger.info("%s", self._line(row, scalars.get("mfu(%)")))
        if self.world.rank == 0:
            # JSON has no NaN.
            row = {
                k: None if type(v) is float and not math.isfinite(v) else v for k, v in row.items()
            }
            with self._path.open("a") as file:
                file.write(json.dumps(row) + "\n")
        if self._board:
            for tag, value in scalars.items():
                self._board.add_scalar(tag, value, result.step)
            self._board.flush()

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _scalars(self, result: StepResult, row: dict[str, Any]) -> dict[str, float]:
        device, per_device = self.world.device, row["tokens_per_s"] / self.world.size
        flops = per_device * self.flops_per_token
        scalars = {
            "loss_metrics/global_avg_loss": result.loss,
            **{key: row[key] for key in ("grad_norm", "lr", "n_tokens_seen")},
            "throughput(tps)": per_device,
            "tflops": flops / 1e12,
            "time_metrics/end_to_end(s)": row["step_time_s"],
            "time_metrics/data_loading(s)": self._data_seconds / self._steps,
            "time_metrics/data_loading(%)": 100 * self._data_seconds / self._seconds,
            **{f"memory/{name}(GiB)": size / 2**30 for name, size in peak_memory(device).items()},
        }
        model = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        if peak := next((peak for name, peak in PEAK_FLOPS.items() if name in model), None):
            scalars["mfu(%)"] = 100 * flops / peak
        for layer, load in result.loads.items():
            scalars["moe/aux_loss"] = result.balance_loss
            scalars[f"moe/max_over_mean_load/layer_{layer}"] = float(load.max() / load.mean())
            scalars[f"moe/idle_experts/layer_{layer}"] = int((load == 0).sum())
        if "val_loss" in row:
            scalars["validation_metrics/loss"] = row["val_loss"]
            scalars["validation_metrics/perplexity"] = row["val_perplexity"]
        for name, used in row.get("sources", {}).items():
            scalars |= {f"data/{key}/{name}": value for key, value in used.items()}
        if self.config.metrics.log_layer_grad_norms:
            layers = defaultdict(list)
            for name, norm in result.grad_norms.items():
                layers[layer_of(name)].append(norm)
            scalars |= {f"grad_norm/{name}": math.hypot(*norms) for name, norms in layers.items()}
        return scalars

    def _line(self, row: dict[str, Any], mfu: float | None) -> str:
        steps = self.config.training.steps
        left = timedelta(seconds=round(max(steps - row["step"], 0) * row["step_time_s"]))
        parts = [
            f"step {row['step']:>{len(str(steps))}}/{steps}",
            f"loss {row['loss']:7.4f}",
            f"grad norm {row['grad_norm']:7.3f}",
            f"lr {row['lr']:.2e}",
            f"{row['tokens_per_s']:>9,.0f} tok/s",
            *([f"mfu {mfu:4.1f}%"] if mfu else []),
            f"{left} left",
        ]
        if "val_loss" in row:
            parts.append(f"val loss {row['val_loss']:.4f}, perplexity {row['val_perplexity']:.2f}")
        for name, used in row.get("sources", {}).items():
            parts.append(f"{name}: {used['tokens']:,} tokens, {used['epochs']:.2f} epochs")
        return " | ".join(parts)


def peak_memory(device: torch.device) -> dict[str, int]:
    if device.type == "cuda":
        return {
            "max_active": torch.cuda.max_memory_allocated(device),
            "max_reserved": torch.cuda.max_memory_reserved(device),
        }
    unit = 1 if sys.platform == "darwin" else 1024
    return {"max_resident": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
