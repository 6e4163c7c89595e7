"""SmolLM3: Llama with no rope (NoPE) in every fourth layer."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from minitrain.families.parts.layer_types import FULL, SLIDING, WindowSwitchConfig
from minitrain.models.parts.gqa import GQA, GQA_ROLES
from minitrain.models.spec import ModelSpec, feed_forward_roles
from minitrain.nn import Block, CausalAttention, Context, FeedForward, Rope


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(WindowSwitchConfig):
    num_key_value_heads: int | None = 4
    rope_parameters: Rope = Rope(rope_theta=2e6)  # noqa: RUF009 (it is frozen)
    tie_word_embeddings: bool = True
    sliding_window: int | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    no_rope_layer_interval: int = 4
    no_rope_layers: tuple[int, ...] | None = None
    """Despite the name, 1 for a layer with rope. It repeats, and hides the interval."""

    PATTERN_KEYS: ClassVar[tuple[str, ...]] = (
        "use_sliding_window", "no_rope_layers", "no_rope_layer_interval",
    )  # fmt: skip
    UNREAD: ClassVar[tuple[str, ...]] = ("max_window_layers",)

    def has_rope(self, number: int) -> bool:
        if self.no_rope_layers:
            return bool(self.no_rope_layers[number % len(self.no_rope_layers)])
        return (number + 1) % self.no_rope_layer_interval > 0

    def usual_layer_type(self, number: int) -> str:
        return SLIDING if self.has_window and not self.has_rope(number) else FULL

    def check(self) -> None:
        self.require_positive("no_rope_layer_interval")
        super().check()

    def to_hf(self) -> dict[str, Any]:
        layers = [int(self.has_rope(number)) for number in range(self.num_hidden_layers)]
        # The default id in transformers would lie outside a smaller vocabulary.
        return {"pad_token_id": None} | super().to_hf() | {"no_rope_layers": layers}

    def overridden(self, overrides: Mapping[str, Any]) -> "SmolLM3Config":
        config = super().overridden(overrides)
        if "no_rope_layer_interval" in overrides and "no_rope_layers" not in overrides:
            return dataclasses.replace(config, no_rope_layers=None)
        return config


class NoPEAttention(GQA):
    def forward(self, x: Tensor, context: Context) -> Tensor:
        heads = (-1, self.head_size)  # as many as this rank holds
        q, k, v = (proj(x).unflatten(-1, heads) for proj in (self.q_proj, self.k_proj, self.v_proj))
        return self.o_proj(self.attend(q, k, v, context.mask).flatten(-2))


def build_block(config: SmolLM3Config, number: int) -> Block:
    attend = CausalAttention(config.head_size**-0.5, config.window(number))
    kind = GQA if config.has_rope(number) else NoPEAttention
    attention = kind(config, attend, bias=config.attention_bias)
    mlp = FeedForward(config.hidden_size, config.intermediate_size, config.mlp_bias)
    return Block(attention, mlp, config.hidden_size, config.rms_norm_eps)


FLAVORS = {
    "debugmodel": SmolLM3Config(
        vocab_size=2048, hidden_size=128, intermediate_size=352, num_hidden_layers=4,
        num_attention_heads=8, no_rope_layer_interval=2,
    ),
    "3B": SmolLM3Config(
        vocab_size=128_256, hidden_size=2048, intermediate_size=11_008, num_hidden_layers=36,
        num_attention_heads=16, max_position_embeddings=65_536,
        rope_parameters=Rope(rope_theta=5e6),
    ),
}  # fmt: skip

SPEC = ModelSpec(
    block=build_block,
    flavors=FLAVORS,
    tp_roles=GQA_ROLES | feed_forward_roles("mlp"),
    hf_model_type="smollm3",
    hf_architecture="SmolLM3ForCausalLM",
)
