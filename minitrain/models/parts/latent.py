"""What DeepSeek-V2 and V3 share: multi-head latent attention (MLA), and the block around it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from minitrain.errors import ConfigError
from minitrain.models.config import DecoderConfig
from minitrain.models.spec import Role, feed_forward_roles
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

L = TypeVar("L", bound="LatentConfig")

LATENT_ROLES = {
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
}


@dataclass(frozen=True, kw_only=True)
class LatentConfig(DecoderConfig):
    q_lora_rank: int | None = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    first_k_dense_replace: int
    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int
    num_experts_per_tok: int

    @property
    def rotates_neighbours(self) -> bool:
        return True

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
        self.require_not_negative("qk_nope_head_dim", "n_shared_experts", "first_k_dense_replace")
        if self.kv_heads != self.num_attention_heads:
            raise ConfigError(
                f"The model's num_key_value_heads = {self.kv_heads} must equal its "
                f"num_attention_heads = {self.num_attention_heads}: latent attention has no groups."
            )

    def shrunk(self: L) -> L:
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
        )


class LatentAttention(nn.Module):
    """Keys and values grow from one small vector per token; all heads share the rotary key."""

    def __init__(self, config: LatentConfig) -> None:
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

        q_rotary = rotate(q_rotary, context.cos, context.sin, config.rotates_neighbours)
        k_rotary = rotate(k_rotary[:, :, None], context.cos, context.sin, config.rotates_neighbours)
        q = torch.cat([q_plain, q_rotary], dim=-1)
        k = torch.cat([k_plain, k_rotary.expand_as(q_rotary)], dim=-1)
        return self.o_proj(self.attend(q, k, v, context.mask).flatten(-2))


def latent_block(config: LatentConfig, number: int, router: Callable[[], Router]) -> Block:
    dim, width = config.hidden_size, config.moe_intermediate_size
    if number < config.first_k_dense_replace:
        mlp: nn.Module = FeedForward(dim, config.intermediate_size)
    else:
        shared_width = width * config.n_shared_experts
        shared = FeedForward(dim, shared_width) if shared_width else None
        mlp = MoE(router(), Experts(config.n_routed_experts, dim, width), shared)
    return Block(LatentAttention(config), mlp, dim, config.rms_norm_eps)


def long_context(mscale: float) -> dict:
    yarn = Rope(
        "yarn",
        factor=40.0,
        original_max_position_embeddings=4096,
        mscale=mscale,
        mscale_all_dim=mscale,
    )
    return {"rope_parameters": yarn, "max_position_embeddings": 163_840}
