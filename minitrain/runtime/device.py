"""Choose this rank's device and compute dtype."""

import os

import torch

from minitrain.config import Config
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
        return torch.device("cpu")
    if config.debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def is_fast_at_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
