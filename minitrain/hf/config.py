"""What a published config.json has around the text model's own settings."""

from collections.abc import Mapping
from typing import Any

from minitrain.errors import ConfigError

CUSTOM_NAME = "minitrain_model_name"
"""The key under which an export notes a spec that is not built in."""

# A wrapper that has these decides for its text model.
_FROM_THE_WRAPPER = (
    "tie_word_embeddings", "quantization_config", "bos_token_id", "eos_token_id", "pad_token_id",
)  # fmt: skip


def text_config(table: Mapping[str, Any], wrapper_type: str | None, source: str) -> dict[str, Any]:
    """The text model's table: `table` itself, unless its `model_type` is `wrapper_type`."""
    if wrapper_type is None or table.get("model_type") != wrapper_type:
        return dict(table)
    if not isinstance(text := table.get("text_config"), Mapping):
        raise ConfigError(f'{source} has model_type = "{wrapper_type}", but no text_config.')
    return {**text, **{key: table[key] for key in _FROM_THE_WRAPPER if table.get(key) is not None}}


def mtp_layers_in(table: dict[str, Any]) -> int:
    """How many layers of multi-token prediction a config.json names."""
    keys = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
    return next(filter(None, map(table.get, keys)), 0)
