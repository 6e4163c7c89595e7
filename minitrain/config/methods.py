"""Each folder under methods/ declares its keys and its parts in a `plugin.py`, found by name."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import Any, NamedTuple

from minitrain.config import schema
from minitrain.config.values import key_types
from minitrain.errors import ConfigError

# Only so that a config which needs a folder that was deleted can say which.
_SHIPPED = {
    "dpo": ("objective.beta", "objective.name=dpo"),
    "distill": ("distill.", "objective.name=distill"),
    "grpo": ("grpo.", "objective.name=grpo"),
    "rollouts": ("rollout.", "objective.name=grpo", "objective.name=distill"),
    "exact": ("training.exact",),
    "lora": ("lora.",),
    "mtp": ("objective.mtp_",),
    "phases": (
        "training.epochs", "training.batch_ramp", "lr_scheduler.cooldown_",
        "lr_scheduler.warmup_ratio",
    ),
}  # fmt: skip


class Trial(NamedTuple):
    """The small run on random tokens that `verify` makes of a config."""

    seq_len: int
    vocab_size: int
    model: Any
    """The config's own `Decoder`, at full size and on the meta device."""
    random_model: Callable[[], str]
    """Writes a Hugging Face folder of its architecture, with other weights."""


@dataclass(frozen=True)
class Method:
    """Its `plugin.py` must not import torch, so that `--help` and a mistyped key are quick."""

    keys: Mapping[str, type] = field(default_factory=dict)
    """By table: a dataclass of keys. It may also override the properties of a table that exists."""
    objectives: Mapping[str, str] = field(default_factory=dict)
    """For each new `objective.name`, its `module:NAME`."""
    replaces: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each key, while it is set, stands in place of these others."""
    seams: Callable[[Any], Iterable[object]] = lambda config: ()
    """The converters, hooks and other parts that it adds to a run with this config."""
    restore: Callable[[Any], Iterable[Any]] = lambda manifest: ()
    """The converters that the model of a checkpoint with this manifest was built with."""
    check: Callable[[Any], None] = lambda config: None
    warnings: Callable[[Any], Iterable[str]] = lambda config: ()
    summary: Callable[[Any], Iterable[str]] = lambda config: ()
    """More lines about the batch, for start-up and for `plan`."""
    evaluated: tuple[str, ...] = ()
    """How those of its keys begin that `evaluate` needs for its objective."""
    trains: tuple[str, ...] = ()
    """How those begin that change the weights, so that a finished run refuses a change."""
    weights: Callable[[Mapping], Iterable[str]] = lambda tables: ()
    """Its keys that name weights which this run reads, and which a resume must find unchanged."""
    trial: Callable[[Any, Trial], Mapping[str, Any]] = lambda config, small: {}
    """The settings that fit it into that run."""


def find_methods() -> dict[str, Method]:
    files = sorted(Path(__file__).parents[1].glob("methods/*/plugin.py"))
    names = [file.parent.name for file in files]
    return {n: importlib.import_module(f"minitrain.methods.{n}.plugin").METHOD for n in names}


def with_keys(methods: Iterable[Method], namespace: dict[str, Any]) -> type[schema.Config]:
    """`Config` with these methods' keys. The new classes go into `namespace`, for pickle."""
    parts: dict[str, list[type]] = {name: [cls] for name, cls in key_types(schema.Config).items()}
    for method in methods:
        for name, cls in method.keys.items():
            parts.setdefault(name, []).insert(0, cls)

    def joined(name: str, bases: list[type], fields: list) -> type:
        namespace[name] = cls = make_dataclass(name, fields, bases=tuple(bases), frozen=True)
        cls.__module__ = namespace["__name__"]
        return cls

    tables = {k: joined(x[-1].__name__, x, []) if len(x) > 1 else x[0] for k, x in parts.items()}
    fields = [(name, cls, field(default_factory=cls)) for name, cls in tables.items()]
    return joined("Config", [schema.Config], fields)


def without_deleted(settings: Mapping[str, Any], found: Iterable[str]) -> dict[str, Any]:
    """Refuses a setting that needs a folder which is not among those `found`, unless it is off."""
    kept = dict(settings)
    for folder in _SHIPPED.keys() - set(found):
        for key, value in settings.items():
            if not f"{key}={value}".startswith(_SHIPPED[folder]):
                continue
            is_on = value and str(value).lower() not in ("0", "false", "none")
            # A stored config has every table. Those of an objective are off unless it is chosen.
            if is_on and not key.startswith(("distill.", "grpo.", "rollout.")):
                raise ConfigError(
                    f"{key} = {value} needs minitrain/methods/{folder}/, which is gone."
                )
            del kept[key]
    return kept
