"""Where a step's named scalars go: the terminal, metrics.jsonl and TensorBoard."""

import json
import logging
import math
import socket
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from minitrain.files import naming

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


def as_record(step: int, scalars: Scalars, weights_hash: str | None) -> dict[str, Any]:
    record: dict[str, Any] = {"step": step}
    record |= {k: x if math.isfinite(x) else None for k, x in scalars.items()}  # no NaN in JSON
    if weights_hash:
        record["weights_hash"] = weights_hash
    if sources := _sources(scalars):
        record = {
            k: v for k, v in record.items() if not k.startswith(("data/tokens/", "data/epochs/"))
        }
        record["sources"] = sources
    return record


def append_record(path: Path, record: dict[str, Any]) -> None:
    with naming(path), path.open("a") as file:
        file.write(json.dumps(record) + "\n")


class TensorBoard:
    """`SummaryWriter` would write from a thread, where a full disk gives only a traceback."""

    def __init__(self, folder: Path, purge_step: int | None) -> None:
        """`purge_step` hides what an interrupted run logged past its last checkpoint."""
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._append(file_version="brain.Event:2")
        if purge_step is not None:
            self._append(step=purge_step, session_log=SessionLog(status=SessionLog.START))

    def __call__(self, step: int, scalars: Scalars) -> None:
        values = [
            Summary.Value(tag=TENSORBOARD_TAGS.get(name, name), simple_value=float(value))
            for name, value in scalars.items()
        ]
        self._append(step=step, summary=Summary(value=values))

    def write_text(self, step: int, tag: str, text: str) -> None:
        """TensorBoard renders Markdown, which shows an indented block as it is."""
        block = "".join(f"    {line}\n" for line in text.splitlines())
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        value = Summary.Value(tag=tag, metadata=metadata, tensor=make_tensor_proto(block))
        self._append(step=step, summary=Summary(value=[value]))

    def _append(self, **fields: Any) -> None:
        with naming(self._path), self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def log_line(
    step: int,
    steps: int,
    scalars: Scalars,
    own: Scalars,
    validated: list[str],
    weights_hash: str | None,
) -> None:
    """The few of `scalars` that fit on a line, those named in `validated`, and all of `own`."""
    parts = [f"step {step:>{len(str(steps))}}/{steps}"]
    if "step_time_s" in scalars:
        seconds = max(steps - step, 0) * scalars["step_time_s"]
        left = timedelta(seconds=round(min(seconds, 1e13)))
        parts += [
            f"loss {scalars['loss']:7.4f}",
            f"grad norm {scalars['grad_norm']:7.3f}",
            f"lr {scalars['lr']:.2e}",
            f"epoch {scalars['epoch']:.2f}",
            f"{scalars['tokens_per_s']:>9,.0f} tok/s",
        ]
        if "mfu(%)" in scalars:
            parts.append(f"mfu {scalars['mfu(%)']:4.1f}%")
        parts.append(f"{left} left")
    if "val_loss" in scalars:
        parts.append(f"val loss {scalars['val_loss']:.4f}")
    if "val_perplexity" in scalars:
        parts[-1] += f", perplexity {scalars['val_perplexity']:.2f}"
    if "val_bits_per_byte" in scalars:
        parts[-1] += f", {scalars['val_bits_per_byte']:.4f} bits per byte"
    shown = ("val_loss/", "val_acc/", "val_acc_norm/")
    apart = [name for name in scalars if name.startswith(shown) or name in validated]
    parts += [f"{name} {scalars[name]:.4f}" for name in apart if name not in own]
    parts += [f"{name} {value:.4g}" for name, value in own.items()]
    for name, used in _sources(scalars).items():
        parts.append(f"{name}: {used['tokens']:,} tokens, {used['epochs']:.2f} epochs")
    if weights_hash:
        parts.append(f"weights {weights_hash}")
    logger.info("%s", " | ".join(parts))


def _sources(scalars: Scalars) -> dict[str, dict[str, float]]:
    names = [k.removeprefix("data/tokens/") for k in scalars if k.startswith("data/tokens/")]
    return {n: {key: scalars[f"data/{key}/{n}"] for key in ("tokens", "epochs")} for n in names}
