"""Keys of torchtitan 0.2 for things that minitrain lacks."""

import json
from typing import Any

from minitrain.config.values import convert
from minitrain.errors import ConfigError

# Each key maps to the value that means "off", or what minitrain does anyway. `None` marks a setting
# that changes no result, or matters only while one of the others is on, and may hold anything.
LACKING: dict[str, Any] = {
    "checkpoint.create_seed_checkpoint": False,
    "checkpoint.enable_first_step_checkpoint": False,
    "checkpoint.exclude_from_loading": (),
    "checkpoint.initial_load_in_hf": False,
    "checkpoint.initial_load_in_hf_quantized": False,
    "checkpoint.load_only": False,
    "compile.backend": "inductor",
    "debug.moe_force_load_balance": False,
    "fault_tolerance.enable": False,
    "memory_estimation.enable": False,
    "metrics.save_for_all_ranks": False,
    "model.converters": (),
    "optimizer.early_step_in_backward": False,
    "optimizer.implementation": "fused",
    "parallelism.disable_loss_parallel": False,
    "parallelism.enable_async_tensor_parallel": False,
    "parallelism.expert_parallel_comm_backend": "standard",
    "profiling.enable_memory_snapshot": False,
    "profiling.save_memory_snapshot_folder": None,
    "quantize": None,
    "training.dtype": "float32",
    "training.enable_cpu_offload": False,
    "training.gc_freq": None,
    "training.mixed_precision_reduce": "float32",
}


def drop_lacking(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings`, by dotted key, without the lacking ones. One that is switched on is refused."""
    kept = {}
    for key, value in settings.items():
        name = next((name for name in LACKING if f"{key}.".startswith(f"{name}.")), None)
        if name is None:
            kept[key] = value
        elif (off := LACKING[name]) is not None and _read_like(off, value, key) != off:
            raise ConfigError(
                f"{key} asks for a torchtitan feature that minitrain does not have. "
                f"Set it to {json.dumps(off)}, or remove the key."
            )
    return kept


def _read_like(off: Any, value: Any, key: str) -> Any:
    return convert(value, tuple[str, ...] if isinstance(off, tuple) else type(off), key)
