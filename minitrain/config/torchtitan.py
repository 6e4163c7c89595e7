"""Keys of torchtitan 0.2 for things that minitrain lacks."""

from typing import Any

from minitrain.config.values import convert
from minitrain.errors import ConfigError

# Each key maps to its type and the value that means "off". `None` marks a setting that matters
# only while one of the others is on, and may therefore hold anything.
LACKING: dict[str, tuple[Any, Any] | None] = {
    "metrics.enable_wandb": (bool, False),
    "model.converters": (tuple[str, ...], ()),
    "parallelism.enable_async_tensor_parallel": (bool, False),
    "profiling.enable_memory_snapshot": (bool, False),
    "profiling.save_memory_snapshot_folder": None,
    "quantize.grouped_mm.float8": None,
    "quantize.linear.float8": None,
    "training.enable_cpu_offload": (bool, False),
}


def drop_lacking(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings`, by dotted key, without the lacking ones. One that is switched on is refused."""
    kept = {}
    for key, value in settings.items():
        name = next((name for name in LACKING if f"{key}.".startswith(f"{name}.")), None)
        if name is None:
            kept[key] = value
        elif (switch := LACKING[name]) and convert(value, switch[0], key) != switch[1]:
            raise ConfigError(
                f"{key} asks for a torchtitan feature that minitrain does not have. "
                "Switch it off or remove the key."
            )
    return kept
