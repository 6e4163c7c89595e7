"""DeepSeek-V3: multi-head latent attention, and a mixture of experts after some dense layers."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from minitrain.errors import ConfigError
from minitrain.models.config import DecoderConfig
from minitrain.models.spec import ModelSpec, Role, feed_forward_roles
from minitrain.nn import (
    Block,
    CausalAttention,
    Context,
    Experts,
    FeedForward,
    Linear,
    MoE,
    Rope,
    Router,
    rotate,
)

# transformers gives the two latent norms this value, whatever rms_norm_eps says.
LATENT_NORM_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class DeepSeekConfig(DecoderConfig):
    max_position_embeddings: int = 4096
    q_lora_rank: int | None = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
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
    def rotary_size(self) -> int:
        return self.qk_rope_head_dim

    @property
    def attention_size(self) -> int:
        per_head = self.qk_nope_head_dim + self.qk_rope_head_dim + self.v_head_dim
        return self.num_attention_heads * per_head

    def check(self) -> None:
        super().check()
        self.require_positive("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "v_head_dim")
        self.require_positive("moe_intermediate_size", "n_routed_experts", "num_experts_per_tok")
        self.require_positive("n_group", "topk_group")
        self.require_not_negative("qk_nope_head_dim", "n_shared_experts", "first_k_dense_replace")
        self.require_multiple("n_routed_experts", "n_group")
        if self.kv_heads != self.num_attention_heads:
            raise ConfigError(
                f"The model's num_key_value_heads = {self.kv_heads} must equal its "
                f"num_attention_heads = {self.num_attention_heads}: latent attention has no groups."
            )
        group_size = self.n_routed_experts // self.n_group
        within_reach = group_size * self.topk_group
        if group_size < 2 or not self.num_experts_per_tok <= within_reach <= self.n_routed_experts:
            raise ConfigError(
                f"The model cannot choose num_experts_per_tok = {self.num_experts_per_tok} experts "
                f"from topk_group = {self.topk_group} of n_group = {self.n_group} groups of "
                f"{group_size}. The groups must hold enough experts, and two or more each."
            )

    def to_hf(self) -> dict[str, Any]:
        # Without these, vLLM routes by softmax, and looks for a multi-token layer.
        fixed = {
            key: self.ONLY[key][0] for key in ("scoring_func", "topk_method", "moe_layer_freq")
        }
        return super().to_hf() | fixed | {"num_nextn_predict_layers": 0}

    def shrunk(self) -> "DeepSeekConfig":
        return dataclasses.replace(
            super().shrunk(),
            q_lora_rank=self.q_lora_rank and 32,
            kv_lora_rank=16,
            qk_nope_head_dim=16,
            qk_rope_head_dim=8,
            v_head_dim=16,
            first_k_dense_replace=min(self.first_k_dense_replace, 1),
            moe_intermediate_size=32,
            n_routed_experts=8,
            num_experts_per_tok=2,
            n_group=min(self.n_group, 2),
            topk_group=1,
        )


class LatentAttention(nn.Module):
    """Keys and values grow from one small vector per token; all heads share the rotary key."""

    def __init__(self, config: DeepSeekConfig) -> None:
        super().__init__()
        self.config = config
        dim, heads = config.hidden_size, config.num_attention_heads
        query_size = config.qk_nope_head_dim + config.qk_rope_head_dim
        linear = partial(Linear, bias=False)
        if config.q_lora_rank is None:
            self.q_proj = linear(dim, heads * query_size)
        else:
            self.q_a_proj = linear(dim, config.q_lora_rank)
            self.q_a_layernorm = nn.RMSNorm(config.q_lora_rank, LATENT_NORM_EPS)
            self.q_b_proj = linear(config.q_lora_rank, heads * query_size)
        self.kv_a_proj_with_mqa = linear(dim, config.kv_lora_rank + config.qk_rope_head_dim)
        self.kv_a_layernorm = nn.RMSNorm(config.kv_lora_rank, LATENT_NORM_EPS)
        self.kv_b_proj = linear(
            config.kv_lora_rank, heads * (config.qk_nope_head_dim + config.v_head_dim)
        )
        gain = config.rope_parameters.yarn_gain(config.rope_parameters.mscale_all_dim)
        self.attend = CausalAttention(scale=query_size**-0.5 * gain**2)
        self.o_proj = linear(heads * config.v_head_dim, dim)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        config = self.config
        plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        if config.q_lora_rank is None:
            q = self.q_proj(x)
        else:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        q_plain, q_rotary = q.unflatten(-1, (-1, plain + rotary)).split([plain, rotary], dim=-1)

        latent, k_rotary = self.kv_a_proj_with_mqa(x).split([config.kv_lora_rank, rotary], dim=-1)
        kv = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (-1, plain + value))
        k_plain, v = kv.split([plain, value], dim=-1)

        q_rotary = rotate(q_rotary, context.cos, context.sin, config.rope_interleave)
        k_rotary = rotate(k_rotary[:, :, None], context.cos, context.sin, config.rope_interleave)
        q = torch.cat([q_plain, q_rotary], dim=-1)
        k = torch.cat([k_plain, k_rotary.expand_as(q_rotary)], dim=-1)
        return self.o_proj(self.attend(q, k, v, context.mask).flatten(-2))


def build_block(config: DeepSeekConfig, number: int) -> Block:
    dim, width = config.hidden_size, config.moe_intermediate_size
    if number < config.first_k_dense_replace:
        mlp: nn.Module = FeedForward(dim, config.intermediate_size)
    else:
        router = Router(
            dim,
            config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            n_groups=config.n_group,
            top_groups=config.topk_group,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        shared_width = width * config.n_shared_experts
        shared = FeedForward(dim, shared_width) if shared_width else None
        mlp = MoE(router, Experts(config.n_routed_experts, dim, width), shared)
    return Block(LatentAttention(config), mlp, dim, config.rms_norm_eps)


def _long_context(mscale: float) -> dict:
    yarn = Rope(
        "yarn",
        factor=40.0,
        original_max_position_embeddings=4096,
        mscale=mscale,
        mscale_all_dim=mscale,
    )
    return {"rope_parameters": yarn, "max_position_embeddings": 163_840}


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
        num_attention_heads=16, q_lora_rank=None, **_long_context(0.707),
        first_k_dense_replace=1, moe_intermediate_size=1408, n_routed_experts=64,
        n_shared_experts=2, num_experts_per_tok=6, n_group=1, topk_group=1,
    ),
    "236B": DeepSeekConfig(
        vocab_size=102_400, hidden_size=5120, intermediate_size=12_288, num_hidden_layers=60,
        num_attention_heads=128, **_long_context(0.707),
        first_k_dense_replace=1, moe_intermediate_size=1536, n_routed_experts=160,
        n_shared_experts=2, num_experts_per_tok=6, n_group=8, topk_group=3,
    ),
    "671B": DeepSeekConfig(
        vocab_size=129_280, hidden_size=7168, intermediate_size=18_432, num_hidden_layers=61,
        num_attention_heads=128, **_long_context(1.0),
    ),
}  # fmt: skip

SPEC = ModelSpec(
    block=build_block,
    flavors=FLAVORS,
    tp_roles={
        "input_layernorm": Role.REPLICATED,
        "self_attn.q_proj": Role.COLUMN,
        "self_attn.q_a_proj": Role.REPLICATED,
        "self_attn.q_a_layernorm": Role.REPLICATED,
        "self_attn.q_b_proj": Role.COLUMN,
        "self_attn.kv_a_proj_with_mqa": Role.REPLICATED,
        "self_attn.kv_a_layernorm": Role.REPLICATED,
        "self_attn.kv_b_proj": Role.COLUMN,
        "self_attn.o_proj": Role.ROW,
        "post_attention_layernorm": Role.REPLICATED,
        "mlp.gate": Role.REPLICATED,
        **feed_forward_roles("mlp"),
        **feed_forward_roles("mlp.shared_experts"),
    },
    hf_model_type="deepseek_v3",
    hf_architecture="DeepseekV3ForCausalLM",
    hf_names={
        f"experts.{name}": f"experts.{{}}.{name}.weight"
        for name in ("gate_proj", "up_proj", "down_proj")
    },
)
