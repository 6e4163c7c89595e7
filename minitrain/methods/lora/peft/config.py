"""PEFT's adapter_config.json: the options that decide an adapter's logits."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minitrain.errors import ConfigError
from minitrain.files import read_json
from minitrain.hf.stored import spellings
from minitrain.runtime.hub import local_folder

KEY = "lora.from_pretrained"
CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
EXTRAS_FILE = "extra_layers.safetensors"
"""What the adapter has for layers that PEFT's model lacks: those of multi-token prediction."""
QUANTIZE, DROPOUT = "minitrain_quantize", "minitrain_dropout"
"""In the metadata of `WEIGHTS_FILE`, where it draws no warning from PEFT."""
MERGE = "Merge it with PEFT's merge_and_unload(), and give the result as model.from_pretrained."

# These change no logits, or the tensors show what they did.
_IGNORED = {
    "target_parameters", "layers_pattern", "auto_mapping", "inference_mode", "peft_version",
    "fan_in_fan_out", "megatron_config", "megatron_core", "qalora_group_size", "runtime_config",
    "eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config",
}  # fmt: skip
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")
_LACKING = {
    "use_dora": f"DoRA also rescales each weight's rows, which minitrain lacks. {MERGE}",
    "lora_bias": "it adds a bias to each adapted layer, and the model has no place for those.",
    "layer_replication": f"it repeats the base's layers, which minitrain lacks. {MERGE}",
    "alora_invocation_tokens": "it acts only after those tokens, and minitrain adapts every token.",
}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_list(value: Any, kind: type) -> bool:
    return type(value) is list and all(type(x) is kind for x in value)


def _is_regex(value: Any) -> bool:
    try:
        return bool(re.compile(value))
    except (re.error, TypeError, OverflowError, RecursionError):
        return False


def _is_patterns(value: Any) -> bool:
    if type(value) is not dict:
        return False
    return all(_is_regex(f"({key})") and _is_number(x) for key, x in value.items())


def _is_tokens(value: Any) -> bool:
    return all(_is_list(x, int) for x in (value.values() if type(value) is dict else [value]))


_TEXT = (lambda x: type(x) is str), "a string"
_FLAG = (lambda x: x in (True, False)), "true or false"
_NAMES = (lambda x: _is_list(x, str) or _is_regex(x)), "a list of names or a regular expression"
_PATTERNS = _is_patterns, "a table from regular expressions to numbers"
# For each field of PeftConfig, a test of its value and what that asks for.
_FORMS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "r": (lambda x: type(x) is int and x > 0, "a whole number above 0"),
    "lora_alpha": (_is_number, "a number"),
    "use_rslora": _FLAG,
    "rank_pattern": _PATTERNS,
    "alpha_pattern": _PATTERNS,
    "target_modules": _NAMES,
    "exclude_modules": _NAMES,
    "layers_to_transform": (lambda x: type(x) is int or _is_list(x, int), "layers' numbers"),
    "modules_to_save": (lambda x: _is_list(x, str), "a list of names"),
    "ensure_weight_tying": _FLAG,
    "trainable_token_indices": (_is_tokens, "token ids"),
    "bias": (lambda x: x in ("none", "all", "lora_only"), "none, all or lora_only"),
    "lora_dropout": (lambda x: _is_number(x) and 0 <= x <= 1, "a number from 0 to 1"),
    "init_lora_weights": (lambda x: type(x) in (bool, str), "true, false or a method's name"),
    "velora_config": (lambda x: type(x) is dict, "a table"),
    "base_model_name_or_path": _TEXT,
    "revision": _TEXT,
}


@dataclass(frozen=True)
class PeftConfig:
    """With the names and defaults of `peft.LoraConfig`."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    bias: str = "none"
    lora_dropout: float = 0.0
    init_lora_weights: bool | str = True
    velora_config: dict[str, Any] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None

    @classmethod
    def read(cls, name: str) -> "PeftConfig":
        if not is_adapter(folder := local_folder(name, [CONFIG_FILE], KEY)):
            raise ConfigError(
                f'{KEY} = "{name}" has no {CONFIG_FILE}. Give the folder that does, such as a '
                "run's adapter/. A full model goes in model.from_pretrained."
            )
        table = read_json(folder / CONFIG_FILE, ConfigError)
        if "peft_type" not in table:
            raise ConfigError(f'{folder / CONFIG_FILE} has no peft_type. For LoRA it is "LORA".')
        for key in sorted(table, key="peft_type".__ne__):  # which explains any other
            if fault := _fault(key, table[key]):
                shown = json.dumps(table[key])[:200]
                raise ConfigError(f"{folder / CONFIG_FILE} has {key} = {shown}: {fault}")
        return cls(**{key: table[key] for key in _FORMS if table.get(key) is not None})

    def rank(self, name: str) -> int:
        return _matched(self.rank_pattern, name, self.r)

    def alpha(self, name: str, rank: int) -> float:
        """The one that gives PEFT's scale when divided by `rank`."""
        alpha = float(_matched(self.alpha_pattern, name, self.lora_alpha))
        return alpha * rank**0.5 if self.use_rslora else alpha

    def adapts(self, module: str) -> bool:
        """Whether PEFT would give factors to that linear layer of a block."""
        if self.exclude_modules and _is_named(module, self.exclude_modules):
            return False
        targets, layers = self.target_modules, self.layers_to_transform
        if not targets or str(targets).lower() == "all-linear":
            return True
        layers = [layers] if isinstance(layers, int) else layers
        if layers and isinstance(targets, list) and not {*spellings(module)} & {*targets}:
            return int(module.split(".")[2]) in layers and _is_named(module, targets)
        return _is_named(module, targets)

    def trains_in_full(self, key: str) -> bool:
        """Whether the tensor is in one of `modules_to_save`, which are any ends of names."""
        return any(f"{x}." in name for x in self.modules_to_save or () for name in spellings(key))


def _fault(key: str, value: Any) -> str | None:
    if key == "peft_type":
        return None if value == "LORA" else "minitrain reads only LoRA adapters."
    if key == "task_type":
        return None if value in (None, "CAUSAL_LM") else "minitrain's models are CAUSAL_LM."
    if key not in _FORMS:  # an option that is off changes nothing
        unknown = "minitrain lacks that option, which may change what the adapter computes."
        return _LACKING.get(key, unknown) if value and key not in _IGNORED else None
    is_valid, wanted = _FORMS[key]
    may_be_null = key not in ("r", "lora_alpha")
    if not ((value is None and may_be_null) or is_valid(value)):
        return f"it must be {wanted}."
    if key == "init_lora_weights" and value not in _KEEP_THE_BASE:
        return (
            "that initialisation changes the base's weights, and the folder does not hold the "
            f"change. {MERGE} If model.from_pretrained is the changed base, set it to true."
        )
    return None


def _matched(patterns: dict[str, Any] | None, name: str, default: Any) -> Any:
    """The value of the first pattern that matches an end of the name."""
    for pattern, value in (patterns or {}).items():
        if any(re.fullmatch(rf"(.*\.)?({pattern})(\.weight)?", x) for x in spellings(name)):
            return value
    return default


def _is_named(module: str, names: list[str] | str) -> bool:
    if isinstance(names, str):
        return any(re.fullmatch(names, x) for x in spellings(module))
    return any(f".{x}".endswith(f".{name}") for name in names for x in spellings(module))


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG_FILE).exists()


def adapter_base(name: str) -> tuple[str | None, str | None]:
    """The base that an adapter's folder or hub id names, and that base's revision."""
    config = PeftConfig.read(name)
    return config.base_model_name_or_path or None, config.revision or None
