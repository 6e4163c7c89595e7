"""What a published config.json has around the text model's own settings."""

from collections.abc import Mapping
from typing import Any

from minitrain.errors import ConfigError

CUSTOM_NAME = "minitrain_model_name"
"""The key under which an export notes a spec that is not built in."""
CUSTOM_CONVERTERS = "minitrain_converters"
"""And the entries of `training.plugins` that the weights need."""
EXTRA_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
EXTRA_LAYER_KEYS = (*EXTRA_LAYER_COUNTS, "mtp_layer_types")
# Keys that have no bearing on the logits.
BOOKKEEPING = {
    "_name_or_path", "_attn_implementation_autoset", "architectures", "auto_map", "aux_loss_alpha",
    "dtype", "ep_size", "is_llama_config", "model_type", "output_router_logits", "pretraining_tp",
    "qk_head_dim", "router_aux_loss_coef", "seq_aux", "torch_dtype", "transformers.js_config",
    "transformers_version", "use_cache", CUSTOM_NAME, CUSTOM_CONVERTERS, *EXTRA_LAYER_KEYS,
}  # fmt: skip

# A wrapper that has these decides for its text model.
FROM_THE_WRAPPER = (
    "tie_word_embeddings", "quantization_config", "bos_token_id", "eos_token_id", "pad_token_id",
)  # fmt: skip


def text_config(table: Mapping[str, Any], wrapper_type: str | None, source: str) -> dict[str, Any]:
    """The text model's table: `table` itself, unless its `model_type` is `wrapper_type`."""
    if wrapper_type is None or table.get("model_type") != wrapper_type:
        return dict(table)
    if not isinstance(text := table.get("text_config"), Mapping):
        raise ConfigError(f'{source} has model_type = "{wrapper_type}", but no text_config.')
    return {**text, **{key: table[key] for key in FROM_THE_WRAPPER if table.get(key) is not None}}


def extra_layers_in(table: Mapping[str, Any]) -> int:
    """How many layers the files hold beyond `num_hidden_layers`."""
    return next(filter(None, map(table.get, EXTRA_LAYER_COUNTS)), 0)


def check_scheme(config: Any) -> None:
    """Refuse a `quantization_config` whose weights cannot be dequantised."""
    if config is None:
        return
    method = config.get("quant_method") if isinstance(config, Mapping) else None
    if method not in ("fp8", "mxfp4", "bitsandbytes"):
        raise unsupported_scheme(f"quant_method = {method!r}")
    if method == "bitsandbytes" and not config.get("load_in_4bit"):
        raise unsupported_scheme('"bitsandbytes" in 8 bits')
    if method == "fp8":
        block = config.get("weight_block_size")
        sizes = block if isinstance(block, list | tuple) else []
        if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
            raise unsupported_scheme(f'"fp8" with weight_block_size = {block!r}')


def unsupported_scheme(scheme: str) -> ConfigError:
    return ConfigError(
        f"quantization_config has {scheme}, which is not implemented; only block-scaled "
        '"fp8", "mxfp4" and "bitsandbytes" in 4 bits are. Start from the unquantised weights.'
    )
