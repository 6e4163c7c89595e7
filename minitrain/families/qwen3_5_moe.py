"""Qwen3.5-MoE: Gated DeltaNet and gated attention, softmax routing and a gated shared expert."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from minitrain.families.parts.fla import check_fla
from minitrain.families.parts.hybrid import (
    HYBRID_NAMES,
    HYBRID_ROLES,
    PUBLISHED,
    HybridConfig,
    hybrid_block,
    hybrid_layouts,
)
from minitrain.families.parts.layers import GatedSharedExpert, ZeroCenteredRMSNorm
from minitrain.families.parts.softmax_moe import SoftmaxMoEConfig, softmax_moe
from minitrain.models.parts.experts import ONE_TENSOR_PER_EXPERT
from minitrain.models.spec import ModelSpec, Role, feed_forward_roles
from minitrain.nn import Block


@dataclass(frozen=True, kw_only=True)
class Qwen35MoeConfig(HybridConfig, SoftmaxMoEConfig):
    hidden_size: int = 2048
    intermediate_size: int = 512
    """Not used, since no layer is dense."""
    num_hidden_layers: int = 40
    num_key_value_heads: int | None = 2
    num_experts: int = 256
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512

    ONLY: ClassVar[Mapping[str, tuple]] = {
        **HybridConfig.ONLY,
        "norm_topk_prob": (True,),
        "decoder_sparse_step": (1,),
    }

    def check(self) -> None:
        super().check()
        self.require_positive("shared_expert_intermediate_size")

    def shrunk(self) -> "Qwen35MoeConfig":
        return dataclasses.replace(super().shrunk(), shared_expert_intermediate_size=32)


def build_block(config: Qwen35MoeConfig, number: int) -> Block:
    shared = GatedSharedExpert(config.hidden_size, config.shared_expert_intermediate_size)
    return hybrid_block(config, number, softmax_moe(config, normalize=True, shared=shared))


def _large(dim: int, layers: int, experts: int, per_token: int) -> Qwen35MoeConfig:
    return Qwen35MoeConfig(
        hidden_size=dim,
        num_hidden_layers=layers,
        num_attention_heads=32,
        linear_num_value_heads=64,
        num_experts=experts,
        num_experts_per_tok=per_token,
        moe_intermediate_size=1024,
        shared_expert_intermediate_size=1024,
        **PUBLISHED,
    )


FLAVORS = {
    "debugmodel": Qwen35MoeConfig(
        vocab_size=2048, hidden_size=128, num_hidden_layers=4, num_attention_heads=8,
        num_key_value_heads=4, head_dim=32, linear_num_key_heads=8, linear_num_value_heads=16,
        linear_key_head_dim=16, linear_value_head_dim=16, num_experts=8, num_experts_per_tok=2,
        moe_intermediate_size=64, shared_expert_intermediate_size=64,
    ),
    "35B-A3B": Qwen35MoeConfig(**PUBLISHED),
    "122B-A10B": _large(3072, layers=48, experts=256, per_token=8),
    "397B-A17B": _large(4096, layers=60, experts=512, per_token=10),
}  # fmt: skip

SPEC = ModelSpec(
    block=build_block,
    norm=lambda config: ZeroCenteredRMSNorm(config.hidden_size, config.rms_norm_eps),
    flavors=FLAVORS,
    tp_roles={
        **HYBRID_ROLES,
        "mlp.gate": Role.REPLICATED,
        **feed_forward_roles("mlp.shared_experts"),
        "mlp.shared_experts.output_gate": Role.REPLICATED,
    },
    hf_model_type="qwen3_5_moe_text",
    hf_wrapper_type="qwen3_5_moe",
    hf_architecture="Qwen3_5MoeForCausalLM",
    hf_names={
        **HYBRID_NAMES,
        **ONE_TENSOR_PER_EXPERT,
        **{
            f"shared_experts.{name}.weight": f"shared_expert.{name}.weight"
            for name in ("gate_proj", "up_proj", "down_proj")
        },
        "shared_experts.output_gate.weight": "shared_expert_gate.weight",
    },
    check_kernels=check_fla,
    hf_layouts=hybrid_layouts,
)
