"""DeepSeek-V3: multi-head latent attention, and a mixture of experts after some dense layers."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from minitrain.models.config import DecoderConfig
from minitrain.models.parts.experts import ONE_TENSOR_PER_EXPERT, check_groups
from minitrain.models.parts.latent import LATENT_ROLES, LatentConfig, latent_block, long_context
from minitrain.models.spec import ModelSpec
from minitrain.nn import Block, Router


@dataclass(frozen=True, kw_only=True)
class DeepSeekConfig(LatentConfig):
    max_position_embeddings: int = 4096
    rope_interleave: bool = True
    first_k_dense_replace: int = 3
    moe_intermediate_size: int = 2048
    n_routed_experts: int = 256
    n_shared_experts: int = 1
    num_experts_per_tok: int = 8
    n_group: int = 8
    topk_group: int = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.5

    ONLY: ClassVar[Mapping[str, tuple]] = {
        **DecoderConfig.ONLY,
        "moe_layer_freq": (1,),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
    }

    @property
    def rotates_neighbours(self) -> bool:
        return self.rope_interleave

    def check(self) -> None:
        super().check()
        self.require_positive("n_group", "topk_group")
        check_groups(self, self.n_group, self.topk_group, smallest=2)

    def to_hf(self) -> dict[str, Any]:
        # Without these, vLLM routes by softmax.
        fixed = {
            key: self.ONLY[key][0] for key in ("scoring_func", "topk_method", "moe_layer_freq")
        }
        return super().to_hf() | fixed

    def shrunk(self) -> "DeepSeekConfig":
        return dataclasses.replace(super().shrunk(), n_group=min(self.n_group, 2), topk_group=1)


def build_block(config: DeepSeekConfig, number: int) -> Block:
    def router() -> Router:
        return Router(
            config.hidden_size,
            config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            n_groups=config.n_group,
            top_groups=config.topk_group,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )

    return latent_block(config, number, router)


FLAVORS = {
    "debugmodel": DeepSeekConfig(
        vocab_size=2048, hidden_size=128, intermediate_size=352, num_hidden_layers=4,
        num_attention_heads=4, q_lora_rank=None, kv_lora_rank=32,
        qk_nope_head_dim=16, qk_rope_head_dim=16, v_head_dim=32,
        first_k_dense_replace=1, moe_intermediate_size=64, n_routed_experts=8, n_shared_experts=1,
        num_experts_per_tok=2, n_group=1, topk_group=1, routed_scaling_factor=1.0,
    ),
    "16B": DeepSeekConfig(
        vocab_size=102_400, hidden_size=2048, intermediate_size=10_944, num_hidden_layers=27,
        num_attention_heads=16, q_lora_rank=None, **long_context(0.707),
        first_k_dense_replace=1, moe_intermediate_size=1408, n_routed_experts=64,
        n_shared_experts=2, num_experts_per_tok=6, n_group=1, topk_group=1,
    ),
    "236B": DeepSeekConfig(
        vocab_size=102_400, hidden_size=5120, intermediate_size=12_288, num_hidden_layers=60,
        num_attention_heads=128, **long_context(0.707),
        first_k_dense_replace=1, moe_intermediate_size=1536, n_routed_experts=160,
        n_shared_experts=2, num_experts_per_tok=6, n_group=8, topk_group=3,
    ),
    "671B": DeepSeekConfig(
        vocab_size=129_280, hidden_size=7168, intermediate_size=18_432, num_hidden_layers=61,
        num_attention_heads=128, **long_context(1.0),
    ),
}  # fmt: skip

SPEC = ModelSpec(
    block=build_block,
    flavors=FLAVORS,
    tp_roles=LATENT_ROLES,
    hf_model_type="deepseek_v3",
    hf_architecture="DeepseekV3ForCausalLM",
    hf_names=ONE_TENSOR_PER_EXPERT,
)
