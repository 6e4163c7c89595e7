"""GLM-4.5 to 4.7: DeepSeek-V3's experts and routing, under GQA with a partial rope."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import nn

from minitrain.families.parts.partial_rope import PartialRopeConfig
from minitrain.models.parts.experts import ONE_TENSOR_PER_EXPERT, check_groups
from minitrain.models.parts.gqa import GQA, GQA_ROLES, QK_NORM_ROLES
from minitrain.models.spec import ModelSpec, Role, feed_forward_roles
from minitrain.nn import Block, CausalAttention, Experts, FeedForward, MoE, Rope, Router


@dataclass(frozen=True, kw_only=True)
class Glm4MoeConfig(PartialRopeConfig):
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131_072
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: int = 1
    moe_intermediate_size: int = 1408
    n_routed_experts: int = 128
    n_shared_experts: int = 1
    num_experts_per_tok: int = 8
    n_group: int = 1
    topk_group: int = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    def check(self) -> None:
        super().check()
        self.require_positive("moe_intermediate_size", "n_routed_experts", "num_experts_per_tok")
        self.require_positive("n_group", "topk_group")
        self.require_not_negative("n_shared_experts", "first_k_dense_replace")
        check_groups(self, self.n_group, self.topk_group, smallest=2)

    def shrunk(self) -> "Glm4MoeConfig":
        return dataclasses.replace(
            super().shrunk(),
            first_k_dense_replace=min(self.first_k_dense_replace, 1),
            moe_intermediate_size=32,
            n_routed_experts=8,
            num_experts_per_tok=2,
            n_group=min(self.n_group, 2),
            topk_group=1,
        )

    def to_hf(self) -> dict[str, Any]:
        # Unless told, transformers expects a layer of multi-token prediction.
        return super().to_hf() | {"num_nextn_predict_layers": 0}


def build_moe(config: Glm4MoeConfig) -> MoE:
    dim, count, width = config.hidden_size, config.n_routed_experts, config.moe_intermediate_size
    router = Router(
        dim,
        count,
        top_k=config.num_experts_per_tok,
        n_groups=config.n_group,
        top_groups=config.topk_group,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )
    shared = FeedForward(dim, width * config.n_shared_experts) if config.n_shared_experts else None
    return MoE(router, Experts(count, dim, width), shared)


def build_block(config: Glm4MoeConfig, number: int) -> Block:
    attention = GQA(
        config,
        CausalAttention(config.head_size**-0.5),
        bias=config.attention_bias,
        output_bias=False,
        qk_norm=nn.RMSNorm if config.use_qk_norm else None,
    )
    dim, is_dense = config.hidden_size, number < config.first_k_dense_replace
    mlp = FeedForward(dim, config.intermediate_size) if is_dense else build_moe(config)
    return Block(attention, mlp, dim, config.rms_norm_eps)


_PUBLISHED: dict[str, Any] = {
    "vocab_size": 151_552, "num_attention_heads": 96, "head_dim": 128, "attention_bias": True,
    "rope_parameters": Rope(rope_theta=1e6),
}  # fmt: skip

FLAVORS = {
    "debugmodel": Glm4MoeConfig(
        vocab_size=2048, hidden_size=128, intermediate_size=352, num_hidden_layers=4,
        num_attention_heads=8, num_key_value_heads=4, head_dim=32, attention_bias=True,
        use_qk_norm=True, n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=64,
    ),
    "106B-A12B": Glm4MoeConfig(  # GLM-4.5-Air
        hidden_size=4096, intermediate_size=10_944, num_hidden_layers=46, **_PUBLISHED
    ),
    "355B-A32B": Glm4MoeConfig(
        hidden_size=5120, intermediate_size=12_288, num_hidden_layers=92, use_qk_norm=True,
        first_k_dense_replace=3, n_routed_experts=160, moe_intermediate_size=1536,
        routed_scaling_factor=2.5, **_PUBLISHED,
    ),
}  # fmt: skip

SPEC = ModelSpec(
    block=build_block,
    flavors=FLAVORS,
    tp_roles={
        **GQA_ROLES,
        **QK_NORM_ROLES,
        **feed_forward_roles("mlp"),
        "mlp.gate": Role.REPLICATED,
        **feed_forward_roles("mlp.shared_experts"),
    },
    hf_model_type="glm4_moe",
    hf_architecture="Glm4MoeForCausalLM",
    hf_names=ONE_TENSOR_PER_EXPERT,
)
