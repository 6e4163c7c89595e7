"""Mixtral: Mistral with softmax routing over eight wide experts in every layer."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from minitrain.errors import ConfigError
from minitrain.families.parts.layer_types import FULL, SLIDING, WindowConfig
from minitrain.families.parts.softmax_moe import require_enough_experts
from minitrain.models.config import DecoderConfig
from minitrain.models.parts.gqa import GQA, GQA_ROLES
from minitrain.models.spec import ModelSpec, Role
from minitrain.nn import Block, CausalAttention, Experts, MoE, Rope, Router


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(WindowConfig):
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131_072
    rope_parameters: Rope = Rope(rope_theta=1e6)  # noqa: RUF009 (it is frozen)
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    num_local_experts: int = 8
    num_experts_per_tok: int = 2

    ALIASES: ClassVar[Mapping[str, str]] = {"num_experts": "num_local_experts"}
    ONLY: ClassVar[Mapping[str, tuple]] = {**DecoderConfig.ONLY, "router_jitter_noise": (0,)}

    def usual_layer_type(self, number: int) -> str:
        return FULL if self.sliding_window is None else SLIDING

    def check(self) -> None:
        super().check()
        require_enough_experts(self, "num_local_experts")
        if set(self.all_layer_types) != {self.usual_layer_type(0)}:
            raise ConfigError(
                "In mixtral, sliding_window decides for all layers. Remove layer_types."
            )

    def shrunk(self) -> "MixtralConfig":
        return dataclasses.replace(
            super().shrunk(), intermediate_size=32, num_local_experts=8, num_experts_per_tok=2
        )

    def to_hf(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_hf().items() if key != "layer_types"}


def build_block(config: MixtralConfig, number: int) -> Block:
    dim, count, top_k = config.hidden_size, config.num_local_experts, config.num_experts_per_tok
    attention = GQA(config, CausalAttention(config.head_size**-0.5, config.window(number)))
    router = Router(dim, count, top_k, score_func="softmax", balancing_bias=False)
    moe = MoE(router, Experts(count, dim, config.intermediate_size), None)
    return Block(attention, moe, dim, config.rms_norm_eps)


FLAVORS = {
    "debugmodel": MixtralConfig(
        vocab_size=2048, hidden_size=128, intermediate_size=64, num_hidden_layers=4,
        num_attention_heads=8, num_key_value_heads=4,
    ),
    "8x7B": MixtralConfig(
        vocab_size=32_000, hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32,
        num_attention_heads=32, max_position_embeddings=32_768,
    ),
    "8x22B": MixtralConfig(
        vocab_size=32_000, hidden_size=6144, intermediate_size=16_384, num_hidden_layers=56,
        num_attention_heads=48, max_position_embeddings=65_536,
    ),
}  # fmt: skip

SPEC = ModelSpec(
    block=build_block,
    flavors=FLAVORS,
    tp_roles=GQA_ROLES | {"mlp.gate": Role.REPLICATED},
    hf_model_type="mixtral",
    hf_architecture="MixtralForCausalLM",
    hf_names={
        "mlp.gate.weight": "block_sparse_moe.gate.weight",
        "mlp.experts.gate_proj": "block_sparse_moe.experts.{}.w1.weight",
        "mlp.experts.down_proj": "block_sparse_moe.experts.{}.w2.weight",
        "mlp.experts.up_proj": "block_sparse_moe.experts.{}.w3.weight",
    },
)
