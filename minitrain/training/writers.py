"""Where a step's named scalars go: the terminal, metrics.jsonl and TensorBoard."""

import json
import logging
import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

Scalars = Mapping[str, float]
Writer = Callable[[int, Scalars], None]
"""Gets the step and its scalars."""

# torchtitan's names for the same things.
TENSORBOARD_TAGS = {
    "loss": "loss_metrics/global_avg_loss",
    "aux_loss": "moe/aux_loss",
    "step_time_s": "time_metrics/end_to_end(s)",
    "val_loss": "validation_metrics/loss",
    "val_perplexity": "validation_metrics/perplexity",
}


def write_json_line(path: Path, step: int, scalars: Scalars) -> None:
    record: dict[str, Any] = {"step": step}
    record |= {
        name: x if math.isfinite(x) else None for name, x in scalars.items()
    }  # no NaN in JSON
    if sources := _sources(scalars):
        record = {
            k: v for k, v in record.items() if not k.startswith(("data/tokens/", "data/epochs/"))
        }
        record["sources"] = sources
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


class TensorBoard:
    def __init__(self, folder: Path, purge_step: int | None) -> None:
        """`purge_step` hides what an interrupted run logged past its last checkpoint."""
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        self._board = SummaryWriter(str(folder), purge_step=purge_step)

    def __call__(self, step: int, scalars: Scalars) -> None:
        for name, value in scalars.items():
            self._board.add_scalar(TENSORBOARD_TAGS.get(name, name), value, step)
        self._board.flush()

    def close(self) -> None:
        self._board.close()


def log_line(step: int, steps: int, scalars: Scalars, own: Scalars) -> None:
    """The few of `scalars` that fit on a line, and all of `own`."""
    parts = [f"step {step:>{len(str(steps))}}/{steps}"]
    if "step_time_s" in scalars:
        left = timedelta(seconds=round(max(steps - step, 0) * scalars["step_time_s"]))
        parts += [
            f"loss {scalars['loss']:7.4f}",
            f"grad norm {scalars['grad_norm']:7.3f}",
            f"lr {scalars['lr']:.2e}",
            f"{scalars['tokens_per_s']:>9,.0f} tok/s",
        ]
        if "mfu(%)" in scalars:
            parts.append(f"mfu {scalars['mfu(%)']:4.1f}%")
        parts.append(f"{left} left")
    if "val_loss" in scalars:
        parts.append(f"val loss {scalars['val_loss']:.4f}")
    if "val_perplexity" in scalars:
        parts[-1] += f", perplexity {scalars['val_perplexity']:.2f}"
    parts += [f"{name} {value:.4g}" for name, value in own.items()]
    for name, used in _sources(scalars).items():
        parts.append(f"{name}: {used['tokens']:,} tokens, {used['epochs']:.2f} epochs")
    logger.info("%s", " | ".join(parts))


def _sources(scalars: Scalars) -> dict[str, dict[str, float]]:
    names = [k.removeprefix("data/tokens/") for k in scalars if k.startswith("data/tokens/")]
    return {n: {key: scalars[f"data/{key}/{n}"] for key in ("tokens", "epochs")} for n in names}
