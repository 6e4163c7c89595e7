"""What the results of an exact run depend on, besides its model, data and optimizer."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

import torch

from minitrain.checkpoint.manifest import Manifest
from minitrain.config import Config
from minitrain.config.schema import ParallelismConfig
from minitrain.errors import ConfigError, listed
from minitrain.parallel.dims import KEYS, ParallelDims
from minitrain.runtime.world import Channel

logger = logging.getLogger(__name__)

NumericsFingerprint = dict[str, Any]
THREADS = "threads per rank (OMP_NUM_THREADS)"


def describe(
    config: Config,
    dims: ParallelDims,
    device: torch.device,
    dtype: torch.dtype,
    compiled: Collection[str],
) -> NumericsFingerprint:
    """Under the names of the config's keys, where they have one."""
    numerics: NumericsFingerprint = {
        "training.local_batch_size": config.training.local_batch_size,
        **{f"parallelism.{KEYS[axis]}": getattr(dims, axis) for axis in ("tp", "cp", "etp")},
        "training.mixed_precision_param": str(dtype).removeprefix("torch."),
        "compile.components": sorted(compiled),
        "torch": str(torch.__version__),
    }
    if device.type == "cuda":
        return numerics | {"device": torch.cuda.get_device_name(device)}
    name, vectors = (
        torch.cpu.get_capabilities()["cpu_name"],
        torch.backends.cpu.get_cpu_capability(),
    )
    return numerics | {"device": f"{name} ({vectors})", THREADS: torch.get_num_threads()}


def on_fewest_ranks(config: Config) -> Config:
    """With only the degrees that the results depend on."""
    kept = {KEYS[axis]: getattr(config.parallelism, KEYS[axis]) for axis in ("tp", "cp", "etp")}
    return dataclasses.replace(config, parallelism=ParallelismConfig(**kept))


def differences(was: NumericsFingerprint, now: NumericsFingerprint) -> list[str]:
    shared = (key for key in was if key in now and was[key] != now[key])
    return [f"{key} was {was[key]} and is now {now[key]}" for key in shared]


def check(numerics: NumericsFingerprint | None, resumed: Manifest | None, channel: Channel) -> None:
    """Every rank must call this. `numerics` is None unless the run is exact."""
    if numerics:
        first = channel.broadcast(numerics)
        with channel.sync_errors():
            if unlike := [key for key in first if first[key] != numerics.get(key)]:
                found = listed(f"{key} {numerics.get(key)}, not {first[key]}" for key in unlike)
                raise ConfigError(
                    f"training.exact needs ranks that are alike, but rank {channel.group.rank()} "
                    f"has {found} as on rank 0."
                )
    if not (resumed and resumed.recipe):
        return
    changes = differences(resumed.recipe, numerics) if numerics else ["training.exact is now off"]
    if changes:
        logger.warning(
            "The bits will differ from those of an unbroken run after step %d: %s.",
            resumed.progress.step,
            listed(changes, limit=len(changes)),
        )
