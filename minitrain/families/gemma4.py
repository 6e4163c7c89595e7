"""Gemma 4: Gemma 3 with wider heads in the full layers, normed values and capped logits.

The small sizes give each layer an embedding of its own, and their last layers share earlier ones'
keys and values. The large sizes use keys as values, and one has experts beside the feed-forward.
"""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.config.values import convert
from minitrain.errors import ConfigError
from minitrain.families.parts.layer_types import FULL, SLIDING, LocalRopeConfig
from minitrain.families.parts.layers import GELU, ScaledEmbedding, gelu
from minitrain.families.parts.partial_rope import require_a_share
from minitrain.models.config import DecoderConfig, rope_table
from minitrain.models.parts.gqa import GQA_ROLES, QK_NORM_ROLES
from minitrain.models.passing import Passed
from minitrain.models.spec import ModelSpec, Role, feed_forward_roles
from minitrain.nn import (
    CausalAttention,
    Context,
    Experts,
    FeedForward,
    Linear,
    MoE,
    OutputHead,
    Rope,
    Router,
    rotate,
)
from minitrain.nn.layers import Dims

EXPERT_KEYS = ("num_experts", "top_k_experts", "moe_intermediate_size")
SWITCHES = {
    "num_global_key_value_heads": "attention_k_eq_v",
    **dict.fromkeys(EXPERT_KEYS, "enable_moe_block"),
}
"""Keys that transformers ignores while another is off."""


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(LocalRopeConfig):
    vocab_size: int = 262_144
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 30
    num_attention_heads: int = 8
    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    max_position_embeddings: int = 131_072
    tie_word_embeddings: bool = True
    sliding_window: int | None = 512
    attention_bias: bool = False
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: str | None = None
    """The value "vision" matters only to images, and is kept for the export."""
    # The full layers.
    global_head_dim: int = 512
    attention_k_eq_v: bool = False
    num_global_key_value_heads: int | None = None
    rope_parameters: Rope = Rope(rope_theta=1e6)  # noqa: RUF009 (it is frozen)
    partial_rotary_factor: float = 0.25
    """The "proportional" rope: of a full rope's pairs, only this share turns, the fastest."""
    rope_local_base_freq: float | None = 10_000.0
    # The last layers.
    num_kv_shared_layers: int = 0
    use_double_wide_mlp: bool = False
    # Per-layer embeddings.
    hidden_size_per_layer_input: int | None = 256
    vocab_size_per_layer_input: int = 262_144
    # Experts.
    enable_moe_block: bool = False
    num_experts: int | None = None
    top_k_experts: int | None = None
    moe_intermediate_size: int | None = None

    UNREAD: ClassVar[tuple[str, ...]] = ("expert_intermediate_size",)
    ONLY: ClassVar[Mapping[str, tuple]] = {
        **DecoderConfig.ONLY,
        "hidden_act": (GELU,),
        "hidden_activation": (GELU,),
    }

    def usual_layer_type(self, number: int) -> str:
        return SLIDING if (number + 1) % 6 else FULL

    def layer_type(self, number: int) -> str:
        """As in transformers, the last layer is full whatever `layer_types` says."""
        return FULL if number == self.num_hidden_layers - 1 else super().layer_type(number)

    def head_size_in(self, number: int) -> int:
        return self.global_head_dim if self.layer_type(number) == FULL else self.head_size

    def has_keys_as_values(self, number: int) -> bool:
        return self.attention_k_eq_v and self.layer_type(number) == FULL

    def kv_heads_in(self, number: int) -> int:
        own = self.has_keys_as_values(number) and self.num_global_key_value_heads
        return own or self.kv_heads

    @property
    def layers_with_keys(self) -> range:
        return range(self.num_hidden_layers - self.num_kv_shared_layers)

    def key_source(self, number: int) -> int | None:
        """The layer that makes its keys and values: itself, or the last of its type to make any."""
        alike = (n for n in self.layers_with_keys if self.layer_type(n) == self.layer_type(number))
        return number if number in self.layers_with_keys else max(alike, default=None)

    def attention_cost(self, number: int, seq_len: int) -> int:
        return super().attention_cost(number, seq_len) * self.head_size_in(number) // self.head_size

    def check(self) -> None:
        super().check()
        self.require_positive("global_head_dim", "final_logit_softcapping", *SWITCHES)
        self.require_not_negative("num_kv_shared_layers")
        self.require_multiple("num_attention_heads", "num_global_key_value_heads")
        require_a_share(self.partial_rotary_factor)
        if self.global_head_dim % 2:
            raise ConfigError(f"The model's global_head_dim = {self.global_head_dim} must be even.")
        if self.use_bidirectional_attention not in (None, "vision"):
            raise ConfigError(
                f'use_bidirectional_attention = "{self.use_bidirectional_attention}" is not '
                'implemented; only "vision" is.'
            )
        kind = self.rope_parameters.rope_type
        if kind not in ("default", "linear") and self.partial_rotary_factor < 1:
            raise ConfigError(f'In gemma4, rope_type = "{kind}" needs partial_rotary_factor = 1.')
        if None in map(self.key_source, range(self.num_hidden_layers)):
            raise ConfigError(
                f"The model's num_kv_shared_layers = {self.num_kv_shared_layers} must leave a "
                f"layer of each type before them, among its {self.num_hidden_layers}. Lower it."
            )
        if self.hidden_size_per_layer_input:
            self.require_positive("hidden_size_per_layer_input")
            if (ids := self.vocab_size_per_layer_input) < self.vocab_size:
                raise ConfigError(
                    f"The model's vocab_size_per_layer_input = {ids} is below its vocab_size."
                )
        experts, top_k, width = (getattr(self, key) or 0 for key in EXPERT_KEYS)
        if self.enable_moe_block and not (width and 0 < top_k <= experts):
            raise ConfigError(
                "enable_moe_block needs a moe_intermediate_size, top_k_experts, and at least that "
                "many num_experts."
            )

    def shrunk(self) -> "Gemma4Config":
        small = dataclasses.replace(
            super().shrunk(),
            num_hidden_layers=4,
            layer_types=tuple(sorted(set(self.all_layer_types), reverse=True)),
            global_head_dim=32,
            num_global_key_value_heads=1 if self.attention_k_eq_v else None,
            num_kv_shared_layers=min(self.num_kv_shared_layers, 2),
            hidden_size_per_layer_input=self.hidden_size_per_layer_input and 8,
            vocab_size_per_layer_input=256,
        )
        sizes = (8, 2, 32) if self.enable_moe_block else (None, None, None)
        return dataclasses.replace(small, **dict[str, Any](zip(EXPERT_KEYS, sizes)))

    def to_hf(self) -> dict[str, Any]:
        table = super().to_hf()
        full, share = table["rope_parameters"][FULL], table.pop("partial_rotary_factor")
        if share < 1:
            full |= {"rope_type": "proportional", "partial_rotary_factor": share}
        # transformers would let rope_scaling replace both ropes.
        for key in ("hidden_act", "rope_scaling", "rope_theta", "rope_local_base_freq"):
            del table[key]
        return table | {"hidden_activation": GELU}

    @classmethod
    def from_hf(cls, table: Mapping[str, Any], source: str) -> "Gemma4Config":
        """transformers saves the full layers' sizes as `per_layer_config`, which then decides."""
        table = dict(table)
        key = f"{source}: per_layer_config"
        by_layer = convert(table.pop("per_layer_config", None), dict[str, Any] | None, key)
        config = super().from_hf(table, source)
        if by_layer is None:
            return config
        own = {number.lstrip("0") or "0": x for number, x in by_layer.items() if x}
        full = [str(n) for n, kind in enumerate(config.all_layer_types) if kind == FULL]
        sizes = convert(next(iter(own.values()), {}), dict[str, Any], key)
        known = {"head_dim", *["num_key_value_heads"] * config.attention_k_eq_v}
        if own and (own != dict.fromkeys(full, sizes) or sizes.keys() - known):
            raise ConfigError(
                f"{key} is implemented only where it gives all the layers of {FULL}, and no "
                "others, one head_dim and, with attention_k_eq_v, one num_key_value_heads."
            )
        heads = convert(sizes.get("num_key_value_heads"), int | None, key)
        size = convert(sizes.get("head_dim", config.head_size), int, key)
        return dataclasses.replace(config, global_head_dim=size, num_global_key_value_heads=heads)

    def overridden(self, overrides: Mapping[str, Any]) -> "Gemma4Config":
        config = super().overridden(overrides)
        for key, switch in SWITCHES.items():
            if getattr(config, key) not in (None, getattr(self, key)) and not getattr(
                config, switch
            ):
                raise ConfigError(f"model.overrides.{key} does nothing without {switch} = true.")
        types, layers = config.layer_types or (), config.num_hidden_layers
        if types != self.layer_types and len(types) == layers and types[-1] != FULL:
            raise ConfigError(f"In gemma4, model.overrides.layer_types must end with {FULL}.")
        is_in_step = self.vocab_size_per_layer_input == self.vocab_size
        if is_in_step and "vocab_size_per_layer_input" not in overrides:
            return dataclasses.replace(config, vocab_size_per_layer_input=config.vocab_size)
        return config

    @classmethod
    def _normalised(cls, table: dict[str, Any], prefix: str) -> dict[str, Any]:
        key = f"{prefix}rope_parameters"
        rope = rope_table(table.get("rope_parameters"), key)
        if full := rope_table(rope.get(FULL), f"{key}.{FULL}"):
            kind, share = full.get("rope_type", "default"), full.pop("partial_rotary_factor", 1.0)
            table["partial_rotary_factor"] = 1.0 if kind == "default" else share
            if kind == "proportional":
                full["rope_type"] = "linear" if "factor" in full else "default"
            table["rope_parameters"] = rope | {FULL: full}
        return super()._normalised(table, prefix)


class Gemma4Attention(nn.Module):
    def __init__(self, config: Gemma4Config, number: int) -> None:
        super().__init__()
        dim, size, bias = config.hidden_size, config.head_size_in(number), config.attention_bias
        queries, keys = config.num_attention_heads * size, config.kv_heads_in(number) * size
        self.head_size, self.eps, self.rope = size, config.rms_norm_eps, config.rope(number)
        share = 1 if config.window(number) else config.partial_rotary_factor
        self.turning_pairs = int(share * size // 2)
        self.q_proj = Linear(dim, queries, bias=bias)
        self.q_norm = nn.RMSNorm(size, self.eps)
        if number in config.layers_with_keys:
            self.k_proj = Linear(dim, keys, bias=bias)
            self.k_norm = nn.RMSNorm(size, self.eps)
            self.v_proj = None if config.has_keys_as_values(number) else Linear(dim, keys, bias)
        self.attend = CausalAttention(1.0, config.window(number))  # the norms set the scale
        self.o_proj = Linear(queries, dim, bias=bias)

    def forward(self, x: Tensor, context: Context, *shared: Tensor) -> tuple[Tensor, ...]:
        """Its output, and the keys and values that it used."""
        assert context.positions is not None
        cos, sin = self.rope.tables(context.positions, self.head_size)
        if still := self.head_size // 2 - self.turning_pairs:
            cos = F.pad(cos[..., :-still], (0, still), value=1)
            sin = F.pad(sin[..., :-still], (0, still))
        heads = (-1, self.head_size)  # as many as this rank holds
        q = rotate(self.q_norm(self.q_proj(x).unflatten(-1, heads)), cos, sin)
        if shared:
            k, v = shared
        else:
            k = self.k_proj(x).unflatten(-1, heads)
            v = k if self.v_proj is None else self.v_proj(x).unflatten(-1, heads)
            k, v = rotate(self.k_norm(k), cos, sin), F.rms_norm(v, v.shape[-1:], eps=self.eps)
        return self.o_proj(self.attend(q, k, v, context.mask).flatten(-2)), k, v


class Gemma4Router(Router):
    """It norms its own input, and learns a factor for each expert's output."""

    def __init__(self, dim: int, n_experts: int, top_k: int, eps: float) -> None:
        super().__init__(dim, n_experts, top_k, score_func="softmax", balancing_bias=False)
        self.eps = eps
        self.input_scale = nn.Parameter(torch.ones(dim))
        self.per_expert_scale = nn.Parameter(torch.ones(n_experts))

    def scores(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x.float(), x.shape[-1:], self.input_scale.float(), self.eps)
        return super().scores(normed * x.shape[-1] ** -0.5)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores, weights, chosen = super().forward(x)
        # Indexing's backward would add the tokens' gradients in no fixed order.
        factors = self.per_expert_scale.float().expand_as(scores).gather(-1, chosen)
        return scores, weights * factors, chosen


class FusedExperts(Experts):
    """Gate and up are one tensor, [E, 2, width, D], as transformers loads no other form."""

    etp_dims: ClassVar[Dims] = {"gate_up_proj": 2, "down_proj": 2}

    def __init__(self, n_experts: int, dim: int, width: int) -> None:
        super().__init__(n_experts, dim, width, gelu, gated=False)
        del self.up_proj
        self.gate_up_proj = nn.Parameter(torch.empty(n_experts, 2, width, dim))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        gate, up = self.project("gate_up_proj", rows, counts).chunk(2, dim=-1)
        return self.project("down_proj", self.activation(gate) * up, counts)


@dataclass(frozen=True)
class Halves:
    """The `Layout` of that tensor, which the files hold as [E, 2 width, D]."""

    width: int

    def to_hf(self, full: Tensor) -> Tensor:
        return full.flatten(1, 2)

    def read(self, stored: Any, part: tuple[slice, ...]) -> Tensor:
        (experts, halves, units, inputs), width = part, self.width
        gate, up = (stored[experts, n + units.start : n + units.stop, inputs] for n in (0, width))
        return torch.stack([gate, up], dim=1)[:, halves]


class Gemma4Block(nn.Module):
    """The first block's input is the embedding, so that block makes every layer's own input."""

    layer_scalar: Tensor

    def __init__(self, config: Gemma4Config, number: int) -> None:
        super().__init__()
        dim, eps, layers = config.hidden_size, config.rms_norm_eps, config.num_hidden_layers
        norm, size = partial(nn.RMSNorm, dim, eps), config.hidden_size_per_layer_input or 0
        self.per_layer_size, self.is_first = size, number == 0
        self.takes: list[str] = []
        self.passes: dict[str, Passed] = {}
        if size and self.is_first:
            ids = config.vocab_size_per_layer_input
            self.embed_tokens_per_layer = ScaledEmbedding(ids, layers * size, scaled_as=size)
            self.per_layer_model_projection = Linear(dim, layers * size, bias=False)
            self.per_layer_projection_norm = nn.RMSNorm(size, eps)
            self.passes |= {f"input of layer {n}": Passed(size) for n in range(1, layers)}
        elif size:
            self.takes.append(f"input of layer {number}")

        source, is_shared = config.key_source(number), number not in config.layers_with_keys
        names = [f"keys of layer {source}", f"values of layer {source}"]
        sharing = range(len(config.layers_with_keys), layers)
        self.passes_keys = number in map(config.key_source, sharing)
        if is_shared:
            self.takes += names
        elif self.passes_keys:
            by_head = Passed(config.head_size_in(number), config.kv_heads_in(number))
            self.passes |= dict.fromkeys(names, by_head)

        self.input_layernorm = norm()
        self.self_attn = Gemma4Attention(config, number)
        self.post_attention_layernorm = norm()
        self.pre_feedforward_layernorm = norm()
        width = config.intermediate_size * (2 if is_shared and config.use_double_wide_mlp else 1)
        self.mlp = FeedForward(dim, width, activation=gelu)
        self.has_experts = config.enable_moe_block
        if self.has_experts:
            count, top_k, width = (getattr(config, key) for key in EXPERT_KEYS)
            self.post_feedforward_layernorm_1 = norm()
            self.pre_feedforward_layernorm_2 = norm()
            self.moe = MoE(
                Gemma4Router(dim, count, top_k, eps), FusedExperts(count, dim, width), None
            )
            self.post_feedforward_layernorm_2 = norm()
        self.post_feedforward_layernorm = norm()
        if size:
            self.per_layer_input_gate = Linear(dim, size, bias=False)
            self.per_layer_projection = Linear(size, dim, bias=False)
            self.post_per_layer_input_norm = norm()
        self.register_buffer("layer_scalar", torch.ones(1))

    def reset_buffers(self) -> None:
        self.layer_scalar.fill_(1)

    def forward(self, x: Tensor, context: Context, *taken: Tensor) -> tuple[Any, ...]:
        passed: list[Tensor] = []
        shared, routing = list(taken), None
        if self.per_layer_size and self.is_first:
            own_input, *passed = self._per_layer_inputs(x, context).unbind(-2)
        elif self.per_layer_size:
            own_input, *shared = taken

        update, k, v = self.self_attn(self.input_layernorm(x), context, *shared)
        passed += [k, v] if self.passes_keys else []
        x = x + self.post_attention_layernorm(update)

        update = self.mlp(self.pre_feedforward_layernorm(x))
        if self.has_experts:
            update = self.post_feedforward_layernorm_1(update)
            routed, routing = self.moe(self.pre_feedforward_layernorm_2(x), context.is_token, x)
            update = update + self.post_feedforward_layernorm_2(routed)
        x = x + self.post_feedforward_layernorm(update)

        if self.per_layer_size:
            update = self.per_layer_projection(gelu(self.per_layer_input_gate(x)) * own_input)
            x = x + self.post_per_layer_input_norm(update)
        return (x * self.layer_scalar).type_as(x), routing, *passed

    def _per_layer_inputs(self, embeddings: Tensor, context: Context) -> Tensor:
        """[B, S, layers, size]: from each token's id, and from its embedding."""
        by_layer = (-1, self.per_layer_size)
        looked_up = self.embed_tokens_per_layer(context.per_token("input_ids", embeddings))
        projected = self.per_layer_model_projection(embeddings) * embeddings.shape[-1] ** -0.5
        projected = self.per_layer_projection_norm(projected.unflatten(-1, by_layer))
        return (projected + looked_up.unflatten(-1, by_layer)) * 2**-0.5


class CappedHead(OutputHead):
    vocab_dims: ClassVar[Dims] = {"weight": 0}

    def __init__(self, dim: int, vocab_size: int, cap: float) -> None:
        super().__init__(dim, vocab_size)
        self.cap = cap

    def logits(self, hidden: Tensor) -> Tensor:
        return (super().logits(hidden) / self.cap).tanh() * self.cap


def build_head(config: Gemma4Config) -> OutputHead:
    sizes, cap = (config.hidden_size, config.vocab_size), config.final_logit_softcapping
    return CappedHead(*sizes, cap) if cap else OutputHead(*sizes)


def is_unused(config: Gemma4Config, hf_name: str) -> bool:
    """Published files have key and value weights even for the layers that share others'."""
    found = re.match(r"model\.layers\.(\d+)\.self_attn\.(k_proj|v_proj|k_norm)\.", hf_name)
    return bool(found and len(config.layers_with_keys) <= int(found[1]) < config.num_hidden_layers)


_PUBLISHED: dict[str, Any] = {"final_logit_softcapping": 30.0}
_LARGE: dict[str, Any] = _PUBLISHED | {
    "max_position_embeddings": 262_144, "sliding_window": 1024, "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision",
}  # fmt: skip

FLAVORS = {
    "debugmodel": Gemma4Config(
        vocab_size=2048, hidden_size=128, intermediate_size=352, num_hidden_layers=4, head_dim=16,
        global_head_dim=32, sliding_window=16, layer_types=(SLIDING, FULL), num_kv_shared_layers=2,
        hidden_size_per_layer_input=16, vocab_size_per_layer_input=2048, **_PUBLISHED,
    ),
    "E2B": Gemma4Config(
        hidden_size=1536, intermediate_size=6144, num_hidden_layers=35, num_key_value_heads=1,
        layer_types=(*[SLIDING] * 4, FULL), num_kv_shared_layers=20, use_double_wide_mlp=True,
        **_PUBLISHED,
    ),
    "E4B": Gemma4Config(
        hidden_size=2560, intermediate_size=10_240, num_hidden_layers=42, num_key_value_heads=2,
        num_kv_shared_layers=18, **_PUBLISHED,
    ),
    "26B-A4B": Gemma4Config(
        hidden_size=2816, intermediate_size=2112, num_attention_heads=16, num_key_value_heads=8,
        num_global_key_value_heads=2, enable_moe_block=True, num_experts=128, top_k_experts=8,
        moe_intermediate_size=704, **_LARGE,
    ),
    "31B": Gemma4Config(
        hidden_size=5376, intermediate_size=21_504, num_hidden_layers=60, num_attention_heads=32,
        num_key_value_heads=16, num_global_key_value_heads=4, **_LARGE,
    ),
}  # fmt: skip

_OF_THE_MODEL = "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"
_REPLICATED = (
    *_OF_THE_MODEL, "pre_feedforward_layernorm", "post_feedforward_layernorm", "moe.gate",
    "post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2",
    "per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm",
)  # fmt: skip

SPEC = ModelSpec(
    block=Gemma4Block,
    embedding=lambda config: ScaledEmbedding(config.vocab_size, config.hidden_size),
    head=build_head,
    flavors=FLAVORS,
    tp_roles={
        **GQA_ROLES,
        **QK_NORM_ROLES,
        **feed_forward_roles("mlp"),
        **dict.fromkeys(_REPLICATED, Role.REPLICATED),
    },
    hf_model_type="gemma4_text",
    hf_wrapper_type="gemma4",
    hf_architecture="Gemma4ForCausalLM",
    hf_names={
        **{f"layers.0.{name}.weight": f"{name}.weight" for name in _OF_THE_MODEL},
        "moe.gate.weight": "router.proj.weight",
        "moe.gate.input_scale": "router.scale",
        "moe.gate.per_expert_scale": "router.per_expert_scale",
        "moe.experts.gate_up_proj": "experts.gate_up_proj",
        "moe.experts.down_proj": "experts.down_proj",
    },
    hf_layouts=lambda config: {"experts.gate_up_proj": Halves(config.moe_intermediate_size)},
    hf_unused=is_unused,
)
