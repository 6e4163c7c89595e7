"""A model's architecture, under the names and with the defaults of Hugging Face's config.json."""

import dataclasses
import logging
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from minitrain.config.values import build, convert, key_types
from minitrain.errors import ConfigError, listed
from minitrain.nn import Rope
from minitrain.runtime.config_json import BOOKKEEPING, check_scheme

logger = logging.getLogger(__name__)

C = TypeVar("C", bound="DecoderConfig")

MOST_SIZE = 2**26
LIMITS = {"num_hidden_layers": 2048, "max_position_embeddings": 2**63, "sliding_window": 2**63}
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
ROPE_KEYS = ("rope_scaling", "rope_parameters")  # the old spelling and the new


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """What all decoders share. A model adds its own fields in a subclass."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rope_parameters: Rope = Rope()  # noqa: RUF009 (it is frozen)
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    token_ids: dict[str, Any] = field(default_factory=dict)
    """The special ids of an imported config.json, kept for the export."""

    ONLY: ClassVar[Mapping[str, tuple]] = {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "attention_dropout": (0,),
        "mlp_bias": (False,),
        "partial_rotary_factor": (1,),
        "quantization_config": (),
        "rope_interleaved": (False,),
        "sliding_window": (),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        "is_causal": (True,),
        "per_layer_config": ({},),
    }
    """Options of config.json that are implemented for these values only, unless made a field."""
    UNREAD: ClassVar[tuple[str, ...]] = ()
    """More keys of config.json that have no bearing on the logits."""
    ALIASES: ClassVar[Mapping[str, str]] = {}
    """Other names that config.json may have for a field."""

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def kv_heads_in(self, number: int) -> int:
        """For a model whose layers differ in that."""
        return self.kv_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        return self.head_size

    @property
    def attention_size(self) -> int:
        """Multiply-adds that one layer spends on a pair of tokens."""
        return 2 * self.num_attention_heads * self.head_size

    def attention_cost(self, number: int, seq_len: int) -> int:
        """Multiply-adds that layer `number` spends on mixing one token with the others."""
        return self.attention_size * seq_len

    def check(self) -> None:
        """Refuse sizes that make no model."""
        for name, value in vars(self).items():
            limit = LIMITS.get(name, MOST_SIZE)
            if type(value) is int and value > limit:
                raise ConfigError(f"The model's {name} = {value} is past the limit of {limit:,}.")
        self.require_positive(*(f.name for f in dataclasses.fields(DecoderConfig)))
        self.require_multiple("num_attention_heads", "num_key_value_heads")
        rope = self.rope_parameters
        if not (rope.rope_theta > 1 and (rope.factor is None or rope.factor > 0)):
            raise ConfigError("The model's rope_theta must be above 1, and its factor above 0.")
        if self.rotary_size % 2 or not self.rotary_size:
            raise ConfigError(
                f"The model's rotary head size is {self.rotary_size}, but must be 2, 4, 6, ... "
                "Change hidden_size, num_attention_heads or the head size."
            )

    def require_positive(self, *names: str) -> None:
        for name in names:
            if type(value := getattr(self, name)) in (int, float) and not value > 0:
                raise ConfigError(f"The model's {name} = {value} must be above 0.")

    def require_not_negative(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) < 0:
                raise ConfigError(f"The model's {name} = {value} must be at least 0.")

    def require_multiple(self, total: str, part: str) -> None:
        if getattr(self, total) % (getattr(self, part) or 1):
            raise ConfigError(
                f"The model's {total} = {getattr(self, total)} is not a multiple of its "
                f"{part} = {getattr(self, part)}. Change one in model.overrides."
            )

    def shrunk(self: C) -> C:
        """A tiny model with the same kinds of layers, for `minitrain verify`."""
        return dataclasses.replace(
            self,
            vocab_size=256,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=min(self.num_hidden_layers, 4),
            num_attention_heads=4,
            num_key_value_heads=4 if self.kv_heads == self.num_attention_heads else 2,
            head_dim=16,
        )

    def to_hf(self) -> dict[str, Any]:
        table = dataclasses.asdict(self)
        rope = {key: value for key, value in table["rope_parameters"].items() if value is not None}
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        # Both spellings of the rope settings, for transformers 5 and for older readers.
        table |= {"rope_parameters": rope, "rope_theta": rope["rope_theta"]}
        table["rope_scaling"] = None if rope["rope_type"] == "default" else scaling
        table |= {"num_key_value_heads": self.kv_heads, "head_dim": self.rotary_size}
        return {"hidden_act": "silu", **table.pop("token_ids"), **table}

    @classmethod
    def from_hf(cls: type[C], table: Mapping[str, Any], source: str) -> C:
        """The architecture in a config.json."""
        unread = {*BOOKKEEPING, *cls.UNREAD} - set(key_types(cls))
        table = {key: value for key, value in table.items() if key not in unread}
        check_scheme(table.pop("quantization_config", None))  # the weights are dequantised
        table["token_ids"] = {key: table.pop(key) for key in _TOKEN_IDS if key in table}
        table = cls._normalised(table, f"{source}: ")
        if table["rope_parameters"].get("truncate", True) is None:  # transformers reads it as false
            table["rope_parameters"]["truncate"] = False
        # As in transformers, which ignores a rope key that it does not know, such as attn_factor.
        rope, unknown = table["rope_parameters"], sorted(set(table) - set(key_types(cls)))
        table["rope_parameters"] = {key: rope[key] for key in key_types(Rope) if key in rope}
        if unknown := unknown + [f"the rope's {key}" for key in rope if key not in key_types(Rope)]:
            logger.warning("%s has keys that this model does not read: %s", source, listed(unknown))
        known = {key: value for key, value in table.items() if key not in unknown}
        return build(cls, known, f"{source}: ")

    def overridden(self: C, overrides: Mapping[str, Any]) -> C:
        table, changes, prefix = dataclasses.asdict(self), dict(overrides), "model.overrides."
        rope = table["rope_parameters"]
        for key in filter(changes.__contains__, ROPE_KEYS):
            change = rope_table(changes.pop(key), prefix + key)
            if "attn_factor" in change:  # no slip for attention_factor, which means another thing
                raise ConfigError(
                    f"{prefix}{key}.attn_factor is ignored by transformers, and so it is not "
                    "implemented. Remove it to get the model that transformers computes."
                )
            # A type in the old spelling starts afresh, as does "none".
            if not change or (key == "rope_scaling" and "rope_type" in change):
                rope = {"rope_theta": rope["rope_theta"]}
            rope |= change
            factor = convert(change.get("factor"), float | None, f"{prefix}{key}.factor")
            if factor is not None and rope.get("rope_type", "default") == "default":
                raise ConfigError(f"{prefix}{key}.factor does nothing without a rope_type.")
        rope["rope_theta"] = changes.pop("rope_theta", rope["rope_theta"])
        table |= changes | {"rope_parameters": rope}
        return build(type(self), self._normalised(table, prefix), prefix)

    @classmethod
    def _normalised(cls, table: dict[str, Any], prefix: str) -> dict[str, Any]:
        """`table` with one spelling of each setting, and without the options in `ONLY`."""
        for alias in set(table) & set(cls.ALIASES):
            table[cls.ALIASES[alias]] = table.pop(alias)
        old, new = (rope_table(table.pop(key, None), prefix + key) for key in ROPE_KEYS)
        theta = table.pop("rope_theta", None)
        usual = getattr(cls, "rope_parameters", Rope())  # a default_factory leaves no attribute
        rope = {"rope_theta": usual.rope_theta if theta is None else theta, **(old or new)}
        if theta is None and new.get("rope_theta", rope["rope_theta"]) != rope["rope_theta"]:
            raise ConfigError(
                f"{prefix}rope_scaling hides rope_parameters and its rope_theta. Keep one of them."
            )
        kind = rope.setdefault("rope_type", "default")
        if kind == "default":
            rope.pop("factor", None)  # unused, and `overridden` would not take it back
        if "partial_rotary_factor" in rope:
            table["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        if kind in ("llama3", "yarn"):
            original = "original_max_position_embeddings"
            longest = table.get("max_position_embeddings", cls.max_position_embeddings)
            rope[original] = table.pop(original, None) or rope.get(original) or longest
            if kind == "yarn" and rope.get("factor", 0) is None:  # null, and not absent
                lengths = (convert(n, int, prefix + original) for n in (longest, rope[original]))
                rope["factor"] = operator.truediv(*lengths)
        if kind in ("linear", "llama3", "yarn") and rope.get("factor") is None:
            raise ConfigError(f'{prefix}rope_type = "{kind}" needs a factor.')

        for key in sorted(set(table) & set(cls.ONLY) - set(key_types(cls))):
            if (value := table.pop(key)) not in (None, *cls.ONLY[key]):
                allowed = listed(map(repr, cls.ONLY[key]), "or") or "a model without it"
                raise ConfigError(
                    f"{prefix}{key} = {value!r} is not implemented; only {allowed} is."
                )
        return table | {"rope_parameters": rope}


def rope_table(value: Any, key: str) -> dict[str, Any]:
    table = convert(value, dict[str, Any] | None, key) or {}
    if "type" in table:
        table.setdefault("rope_type", table.pop("type"))
    return table
