"""OLMo 3: norms after each sublayer and none before, a QK-norm that spans all heads, and three
windowed layers to each full one. Only the full layers' rope is scaled."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from minitrain.families.parts.layer_types import FULL, SLIDING, LocalRopeConfig
from minitrain.models.parts.gqa import GQA_ROLES, QK_NORM_ROLES
from minitrain.models.spec import ModelSpec, Role, feed_forward_roles
from minitrain.nn import CausalAttention, Context, FeedForward, Linear, Rope, rotate


@dataclass(frozen=True, kw_only=True)
class Olmo3Config(LocalRopeConfig):
    rope_parameters: Rope = Rope(rope_theta=500_000.0)  # noqa: RUF009 (it is frozen)
    rope_local_base_freq: float | None = 500_000.0  # whatever a flat rope_theta says
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False

    def usual_layer_type(self, number: int) -> str:
        return SLIDING if (number + 1) % 4 else FULL

    def to_hf(self) -> dict[str, Any]:
        return {key: x for key, x in super().to_hf().items() if key != "rope_local_base_freq"}


class AllHeadsRMSNorm(nn.Module):
    """One RMSNorm over all of a token's heads, of which a TP rank has only some."""

    def __init__(self, heads: int, head_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(heads * head_size))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """`x` is [B, S, H, D]."""
        squares = context.shard.mean_over_heads(x.float().square().mean(-1, keepdim=True))
        weight = context.shard.by_head(self.weight.view(-1, x.shape[-1]), dim=0)
        return (x * (squares + self.eps).rsqrt() * weight).type_as(x)


class Olmo3Attention(nn.Module):
    def __init__(self, config: Olmo3Config, number: int) -> None:
        super().__init__()
        dim, size, bias = config.hidden_size, config.head_size, config.attention_bias
        heads, kv_heads, eps = config.num_attention_heads, config.kv_heads, config.rms_norm_eps
        self.head_size, self.rope = size, config.rope(number)
        self.q_proj = Linear(dim, heads * size, bias=bias)
        self.q_norm = AllHeadsRMSNorm(heads, size, eps)
        self.k_proj = Linear(dim, kv_heads * size, bias=bias)
        self.k_norm = AllHeadsRMSNorm(kv_heads, size, eps)
        self.v_proj = Linear(dim, kv_heads * size, bias=bias)
        self.attend = CausalAttention(size**-0.5, config.window(number))
        self.o_proj = Linear(heads * size, dim, bias=bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        assert context.positions is not None
        cos, sin = self.rope.tables(context.positions, self.head_size)
        heads = (-1, self.head_size)  # as many as this rank holds
        q = rotate(self.q_norm(self.q_proj(x).unflatten(-1, heads), context), cos, sin)
        k = rotate(self.k_norm(self.k_proj(x).unflatten(-1, heads), context), cos, sin)
        v = self.v_proj(x).unflatten(-1, heads)
        return self.o_proj(self.attend(q, k, v, context.mask).flatten(-2))


class Olmo3Block(nn.Module):
    def __init__(self, config: Olmo3Config, number: int) -> None:
        super().__init__()
        self.self_attn = Olmo3Attention(config, number)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = FeedForward(config.hidden_size, config.intermediate_size)
        self.post_feedforward_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, None]:
        x = x + self.post_attention_layernorm(self.self_attn(x, context))
        return x + self.post_feedforward_layernorm(self.mlp(x)), None


_PUBLISHED: dict[str, Any] = {
    "vocab_size": 100_278, "max_position_embeddings": 65_536, "rms_norm_eps": 1e-6,
    "rope_parameters": Rope(
        "yarn", rope_theta=500_000.0, factor=8.0, original_max_position_embeddings=8192,
        beta_fast=32.0, beta_slow=1.0, attention_factor=1.2079441541679836,
    ),
}  # fmt: skip

FLAVORS = {
    "debugmodel": Olmo3Config(
        vocab_size=2048, hidden_size=128, intermediate_size=352, num_hidden_layers=4,
        num_attention_heads=8, num_key_value_heads=4, sliding_window=16,
    ),
    "7B": Olmo3Config(
        hidden_size=4096, intermediate_size=11_008, num_hidden_layers=32, num_attention_heads=32,
        **_PUBLISHED,
    ),
    "32B": Olmo3Config(
        hidden_size=5120, intermediate_size=27_648, num_hidden_layers=64, num_attention_heads=40,
        num_key_value_heads=8, **_PUBLISHED,
    ),
}  # fmt: skip

SPEC = ModelSpec(
    block=Olmo3Block,
    flavors=FLAVORS,
    tp_roles={
        **{path: role for path, role in GQA_ROLES.items() if path != "input_layernorm"},
        **QK_NORM_ROLES,
        **feed_forward_roles("mlp"),
        "post_feedforward_layernorm": Role.REPLICATED,
    },
    hf_model_type="olmo3",
    hf_architecture="Olmo3ForCausalLM",
)
