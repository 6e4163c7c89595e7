"""Configs whose layers differ in their attention: full, over a sliding window, or linear."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from minitrain.errors import ConfigError, listed
from minitrain.models.config import DecoderConfig, rope_table
from minitrain.nn import Rope

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

L = TypeVar("L", bound="LayerTypesConfig")
W = TypeVar("W", bound="WindowConfig")
S = TypeVar("S", bound="WindowSwitchConfig")


@dataclass(frozen=True, kw_only=True)
class LayerTypesConfig(DecoderConfig):
    layer_types: tuple[str, ...] | None = None
    """Repeats if an override adds layers. None: as `usual_layer_type` says."""

    LAYER_TYPES: ClassVar[tuple[str, ...]] = (FULL, SLIDING)
    PATTERN_KEYS: ClassVar[tuple[str, ...]] = ()
    """The fields that `usual_layer_type` reads."""

    def usual_layer_type(self, number: int) -> str:
        raise NotImplementedError

    def layer_type(self, number: int) -> str:
        if self.layer_types:
            return self.layer_types[number % len(self.layer_types)]
        return self.usual_layer_type(number)

    @property
    def all_layer_types(self) -> list[str]:
        return [self.layer_type(number) for number in range(self.num_hidden_layers)]

    def check(self) -> None:
        super().check()
        if unknown := sorted(set(self.layer_types or ()) - set(self.LAYER_TYPES)):
            raise ConfigError(
                f"The model's layer_types has {listed(unknown)}, but only "
                f"{listed(self.LAYER_TYPES)} are implemented."
            )

    def shrunk(self: L) -> L:
        types = self.all_layer_types
        small = super().shrunk()
        layers = max(small.num_hidden_layers, *(types.index(kind) + 1 for kind in types))
        return dataclasses.replace(small, num_hidden_layers=layers)

    def to_hf(self) -> dict[str, Any]:
        return super().to_hf() | {"layer_types": self.all_layer_types}

    @classmethod
    def from_hf(cls: type[L], table: Mapping[str, Any], source: str) -> L:
        config = super().from_hf(table, source)
        if config.layer_types is not None and len(config.layer_types) != config.num_hidden_layers:
            raise ConfigError(
                f"{source}: layer_types has {len(config.layer_types)} entries, but "
                f"num_hidden_layers = {config.num_hidden_layers}."
            )
        return config

    def overridden(self: L, overrides: Mapping[str, Any]) -> L:
        config = super().overridden(overrides)
        changed = any(getattr(config, key) != getattr(self, key) for key in self.PATTERN_KEYS)
        if changed and "layer_types" not in overrides:  # the old list would hide the change
            return dataclasses.replace(config, layer_types=None)
        return config


@dataclass(frozen=True, kw_only=True)
class WindowConfig(LayerTypesConfig):
    sliding_window: int | None = 4096

    def window(self, number: int) -> int | None:
        return self.sliding_window if self.layer_type(number) == SLIDING else None

    def attention_cost(self, number: int, seq_len: int) -> int:
        return self.attention_size * min(self.window(number) or seq_len, seq_len)

    def check(self) -> None:
        super().check()
        self.require_positive("sliding_window")
        if self.sliding_window is None and SLIDING in self.all_layer_types:
            raise ConfigError(f"The model has layers of {SLIDING}, but no sliding_window.")

    def shrunk(self: W) -> W:
        window = self.sliding_window and min(self.sliding_window, 7)  # or no test would reach it
        return dataclasses.replace(super().shrunk(), sliding_window=window)


@dataclass(frozen=True, kw_only=True)
class WindowSwitchConfig(WindowConfig):
    use_sliding_window: bool = False

    @property
    def has_window(self) -> bool:
        return self.use_sliding_window and self.sliding_window is not None

    def check(self) -> None:
        if SLIDING in self.all_layer_types and not self.use_sliding_window:
            raise ConfigError(f"The model has layers of {SLIDING}, but use_sliding_window is off.")
        super().check()

    def overridden(self: S, overrides: Mapping[str, Any]) -> S:
        config = super().overridden(overrides)
        is_unused = config.sliding_window is not None and not config.use_sliding_window
        if is_unused and "sliding_window" in overrides and "use_sliding_window" not in overrides:
            raise ConfigError(
                "model.overrides.sliding_window does nothing without use_sliding_window = true."
            )
        return config


@dataclass(frozen=True, kw_only=True)
class LocalRopeConfig(WindowConfig):
    """`rope_parameters` is for the full layers. The windowed ones have a rope with no scaling."""

    rope_local_base_freq: float | None = None
    """Its theta. None: as the full layers'."""

    @property
    def local_rope(self) -> Rope:
        return Rope(rope_theta=self.rope_local_base_freq or self.rope_parameters.rope_theta)

    def rope(self, number: int) -> Rope:
        return self.local_rope if self.window(number) else self.rope_parameters

    def check(self) -> None:
        super().check()
        if self.rope_local_base_freq is not None and not self.rope_local_base_freq > 1:
            raise ConfigError("The model's rope_local_base_freq must be above 1.")

    def to_hf(self) -> dict[str, Any]:
        table = super().to_hf()
        local = {"rope_type": "default", "rope_theta": self.local_rope.rope_theta}
        return table | {"rope_parameters": {FULL: table["rope_parameters"], SLIDING: local}}

    @classmethod
    def _normalised(cls, table: dict[str, Any], prefix: str) -> dict[str, Any]:
        """transformers 5 has a table in `rope_parameters` for each type of layer."""
        key = f"{prefix}rope_parameters"
        rope = rope_table(table.get("rope_parameters"), key)
        full, local = (rope_table(rope.pop(x, None), f"{key}.{x}") for x in (FULL, SLIDING))
        if "rope_theta" in local:
            table["rope_local_base_freq"] = local.pop("rope_theta")
        if local not in ({}, {"rope_type": "default"}):
            raise ConfigError(f"{key}.{SLIDING} has {local}; only a rope_theta is implemented.")
        scaling = rope_table(table.pop("rope_scaling", None), f"{prefix}rope_scaling")
        return super()._normalised(table | {"rope_parameters": rope | full | scaling}, prefix)
