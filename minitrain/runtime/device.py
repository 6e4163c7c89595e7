"""Choose this rank's device and compute dtype, and set the process up to use them well."""

import os
from contextlib import suppress

import psutil
import torch

from minitrain.config import Config
from minitrain.cpu.allocator import keep_freed_memory
from minitrain.errors import ConfigError


def device_type(choice: str, local_ranks: int) -> str:
    gpus = torch.cuda.device_count()
    if choice == "cpu" or (choice == "auto" and not gpus):
        return "cpu"
    if local_ranks > gpus:
        raise ConfigError(
            f"{local_ranks} rank(s) on this host need a GPU each, but it has {gpus}. "
            "Start fewer (NGPU), or use --job.device cpu."
        )
    return "cuda"


def claim_device(config: Config) -> torch.device:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device_type(config.job.device, local_ranks) == "cpu":
        _take_share_of_cores(local_ranks)
        keep_freed_memory()
        return torch.device("cpu")
    if config.debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def usable_cores() -> int:
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return min(filter(None, [allowed, psutil.cpu_count(logical=False)]), default=1)


def is_fast_at_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _take_share_of_cores(local_ranks: int) -> None:
    # torchrun sets one thread per rank when the user has set nothing.
    if local_ranks > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        torch.set_num_threads(max(usable_cores() // local_ranks, 1))
    # Otherwise gloo's polling thread keeps preempting the thread whose lock it is waiting for.
    if local_ranks > 1 and hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
