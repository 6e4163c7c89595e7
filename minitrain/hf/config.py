"""An export's config.json, where it has more than the model's own settings."""

from collections.abc import Mapping
from typing import Any

from minitrain.models.config import ROPE_KEYS
from minitrain.runtime.config_json import FROM_THE_WRAPPER


def wrapped_config(wrapper: Mapping[str, Any], text: Mapping[str, Any]) -> dict[str, Any]:
    """A source's config.json with `text` as its text model, unquantised and with no code named."""
    stale = ("quantization_config", "auto_map", "_name_or_path")
    table = {key: value for key, value in wrapper.items() if key not in stale}
    shared = (*FROM_THE_WRAPPER, "dtype", "torch_dtype", "transformers_version")
    table |= {key: text[key] for key in shared if key in text}
    inner = {key: value for key, value in text.items() if key != "architectures"}
    # M-RoPE's settings matter only to images, so the text model has not kept them.
    old = wrapper["text_config"]
    rope = old.get("rope_scaling") or old.get("rope_parameters") or {}
    mrope = {key: value for key, value in rope.items() if key.startswith("mrope_")}
    inner |= {key: inner[key] | mrope for key in ROPE_KEYS if inner.get(key)}
    return table | {"text_config": inner}


def with_rope_defaults(table: dict[str, Any]) -> dict[str, Any]:
    """`transformers` requires these two of a Llama 3 rope, where `Rope` has defaults."""
    usual = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    inner = {key: with_rope_defaults(x) for key, x in table.items() if isinstance(x, dict)}
    return (usual if table.get("rope_type") == "llama3" else {}) | table | inner
