"""Qwen3-MoE: Qwen3's attention, and softmax routing over experts of which none is shared."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from minitrain.errors import ConfigError
from minitrain.families.parts.layer_types import FULL, SLIDING
from minitrain.families.parts.qwen import QwenConfig
from minitrain.families.parts.softmax_moe import SoftmaxMoEConfig, softmax_moe
from minitrain.models.parts.experts import ONE_TENSOR_PER_EXPERT
from minitrain.models.parts.gqa import GQA, GQA_ROLES, QK_NORM_ROLES
from minitrain.models.spec import ModelSpec, Role, feed_forward_roles
from minitrain.nn import Block, CausalAttention, FeedForward, Rope


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(SoftmaxMoEConfig, QwenConfig):
    attention_bias: bool = False
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] | None = None

    ALIASES: ClassVar[Mapping[str, str]] = {"num_local_experts": "num_experts"}

    def has_experts(self, number: int) -> bool:
        is_dense = number in (self.mlp_only_layers or ())
        return not is_dense and (number + 1) % self.decoder_sparse_step == 0

    def usual_layer_type(self, number: int) -> str:
        """In this family transformers gives a window to all layers or to none."""
        return SLIDING if self.use_sliding_window and self.sliding_window is not None else FULL

    def check(self) -> None:
        super().check()
        self.require_positive("decoder_sparse_step")
        if set(self.all_layer_types) != {self.usual_layer_type(0)}:
            raise ConfigError(
                "In qwen3_moe, use_sliding_window decides for all layers. Remove layer_types."
            )

    def shrunk(self) -> "Qwen3MoeConfig":
        small, kinds = super().shrunk(), list(map(self.has_experts, range(self.num_hidden_layers)))
        layers = max(small.num_hidden_layers, *(kinds.index(kind) + 1 for kind in kinds))
        return dataclasses.replace(small, num_hidden_layers=layers)

    def to_hf(self) -> dict[str, Any]:
        return super().to_hf() | {"mlp_only_layers": list(self.mlp_only_layers or ())}


def build_block(config: Qwen3MoeConfig, number: int) -> Block:
    attend = CausalAttention(config.head_size**-0.5, config.window(number))
    attention = GQA(config, attend, bias=config.attention_bias, qk_norm=nn.RMSNorm)
    if config.has_experts(number):
        mlp: nn.Module = softmax_moe(config, config.norm_topk_prob)
    else:
        mlp = FeedForward(config.hidden_size, config.intermediate_size)
    return Block(attention, mlp, config.hidden_size, config.rms_norm_eps)


def _qwen_3(dim: int, expert_width: int, layers: int, heads: int) -> Qwen3MoeConfig:
    return Qwen3MoeConfig(
        vocab_size=151_936,
        hidden_size=dim,
        intermediate_size=3 * dim,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=4,
        head_dim=128,
        max_position_embeddings=40_960,
        rope_parameters=Rope(rope_theta=1e6),
        num_experts=128,
        moe_intermediate_size=expert_width,
        norm_topk_prob=True,
    )


FLAVORS = {
    "debugmodel": Qwen3MoeConfig(
        vocab_size=2048, hidden_size=128, intermediate_size=352, num_hidden_layers=4,
        num_attention_heads=8, num_key_value_heads=4, mlp_only_layers=(0,),
        num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, norm_topk_prob=True,
    ),
    "30B-A3B": _qwen_3(2048, expert_width=768, layers=48, heads=32),
    "235B-A22B": _qwen_3(4096, expert_width=1536, layers=94, heads=64),
}  # fmt: skip

SPEC = ModelSpec(
    block=build_block,
    flavors=FLAVORS,
    tp_roles=GQA_ROLES | QK_NORM_ROLES | feed_forward_roles("mlp") | {"mlp.gate": Role.REPLICATED},
    hf_model_type="qwen3_moe",
    hf_architecture="Qwen3MoeForCausalLM",
    hf_names=ONE_TENSOR_PER_EXPERT,
)
