"""DeepSeek-V2: multi-head latent attention, and softmax routing, perhaps within the best groups."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from minitrain.models.config import DecoderConfig
from minitrain.models.parts.experts import ONE_TENSOR_PER_EXPERT, check_groups
from minitrain.models.parts.latent import LATENT_ROLES, LatentConfig, latent_block, long_context
from minitrain.models.spec import ModelSpec
from minitrain.nn import Block, Router


@dataclass(frozen=True, kw_only=True)
class DeepSeekV2Config(LatentConfig):
    first_k_dense_replace: int = 0
    moe_intermediate_size: int = 1407
    n_routed_experts: int = 64
    n_shared_experts: int = 2
    num_experts_per_tok: int
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    n_group: int | None = None
    topk_group: int | None = None
    routed_scaling_factor: float = 1.0

    ALIASES: ClassVar[Mapping[str, str]] = {"num_experts": "n_routed_experts"}
    ONLY: ClassVar[Mapping[str, tuple]] = {
        **DecoderConfig.ONLY,
        "moe_layer_freq": (1,),
        "scoring_func": ("softmax",),
        # transformers passes over it and DeepSeek's own code does not, so no value could suit both.
        "norm_topk_prob": (False,),
        "rope_interleave": (True,),
    }

    @property
    def groups(self) -> tuple[int, int]:
        """How many groups of experts there are, and from how many of them a token may choose."""
        if self.topk_method == "greedy":
            return 1, 1
        return self.n_group or 1, self.topk_group or 1

    def check(self) -> None:
        super().check()
        self.require_multiple("hidden_size", "num_attention_heads")  # or transformers refuses it
        self.require_positive("n_group", "topk_group")
        check_groups(self, *self.groups, smallest=1)

    def to_hf(self) -> dict[str, Any]:
        fixed = {k: self.ONLY[k][0] for k in ("moe_layer_freq", "scoring_func", "norm_topk_prob")}
        groups = {"n_group": self.n_group or 1, "topk_group": self.topk_group or 1}
        return super().to_hf() | fixed | groups

    def shrunk(self) -> "DeepSeekV2Config":
        return dataclasses.replace(super().shrunk(), n_group=min(self.groups[0], 2), topk_group=1)


def build_block(config: DeepSeekV2Config, number: int) -> Block:
    def router() -> Router:
        return Router(
            config.hidden_size,
            config.n_routed_experts,
            config.num_experts_per_tok,
            *config.groups,
            normalize=False,
            scale=config.routed_scaling_factor,
            score_func="softmax",
            balancing_bias=False,
            group_top_k=1,
        )

    return latent_block(config, number, router)


FLAVORS = {
    "debugmodel": DeepSeekV2Config(
        vocab_size=2048, hidden_size=128, intermediate_size=352, num_hidden_layers=4,
        num_attention_heads=4, q_lora_rank=None, kv_lora_rank=32,
        qk_nope_head_dim=16, qk_rope_head_dim=16, v_head_dim=32,
        first_k_dense_replace=1, moe_intermediate_size=64, n_routed_experts=8,
        num_experts_per_tok=2,
    ),
    "Lite": DeepSeekV2Config(
        vocab_size=102_400, hidden_size=2048, intermediate_size=10_944, num_hidden_layers=27,
        num_attention_heads=16, q_lora_rank=None, **long_context(0.707),
        first_k_dense_replace=1, moe_intermediate_size=1408, num_experts_per_tok=6,
    ),
    "236B": DeepSeekV2Config(
        vocab_size=102_400, hidden_size=5120, intermediate_size=12_288, num_hidden_layers=60,
        num_attention_heads=128, **long_context(0.707),
        first_k_dense_replace=1, moe_intermediate_size=1536, n_routed_experts=160,
        num_experts_per_tok=6, topk_method="group_limited_greedy", n_group=8, topk_group=3,
        routed_scaling_factor=16.0,
    ),
}  # fmt: skip

SPEC = ModelSpec(
    block=build_block,
    flavors=FLAVORS,
    tp_roles=LATENT_ROLES,
    hf_model_type="deepseek_v2",
    hf_architecture="DeepseekV2ForCausalLM",
    hf_names=ONE_TENSOR_PER_EXPERT,
)
