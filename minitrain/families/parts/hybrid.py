"""Qwen3.5's token mixing: Gated DeltaNet in most layers, and gated attention in the others."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from torch import nn

from minitrain.families.parts.delta_net import GatedDeltaNet
from minitrain.families.parts.layer_types import FULL, LINEAR, LayerTypesConfig
from minitrain.families.parts.layers import ZeroCenteredRMSNorm
from minitrain.families.parts.partial_rope import PartialRopeConfig
from minitrain.models.config import ROPE_KEYS, DecoderConfig
from minitrain.models.layouts import ByHead, Layout
from minitrain.models.parts.gqa import GQA, GQA_ROLES, QK_NORM_ROLES
from minitrain.models.spec import Role
from minitrain.nn import Block, CausalAttention, Rope

H = TypeVar("H", bound="HybridConfig")

HYBRID_ROLES = {
    **GQA_ROLES,
    **QK_NORM_ROLES,
    **{f"linear_attn.in_proj_{name}": Role.COLUMN for name in ("qkv", "a", "b", "z")},
    "linear_attn.norm": Role.REPLICATED,
    "linear_attn.out_proj": Role.ROW,
}
HYBRID_NAMES = {
    "recurrence.conv1d": "conv1d.weight",
    "recurrence.dt_bias": "dt_bias",
    "recurrence.A_log": "A_log",
}
PUBLISHED: dict[str, Any] = {
    "max_position_embeddings": 262_144,
    "rope_parameters": Rope(rope_theta=1e7),
}
"""What every published size has, beyond the defaults."""


@dataclass(frozen=True, kw_only=True)
class HybridConfig(LayerTypesConfig, PartialRopeConfig):
    vocab_size: int = 248_320
    num_attention_heads: int = 16
    head_dim: int | None = 256
    max_position_embeddings: int = 32_768
    attention_bias: bool = False
    partial_rotary_factor: float = 0.25
    full_attention_interval: int = 4
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4

    LAYER_TYPES: ClassVar[tuple[str, ...]] = (FULL, LINEAR)
    PATTERN_KEYS: ClassVar[tuple[str, ...]] = ("full_attention_interval",)
    ONLY: ClassVar[Mapping[str, tuple]] = {
        **DecoderConfig.ONLY,
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "mlp_only_layers": ([],),
        "mtp_use_dedicated_embeddings": (False,),
    }
    UNREAD: ClassVar[tuple[str, ...]] = ("mamba_ssm_dtype",)

    def usual_layer_type(self, number: int) -> str:
        return LINEAR if (number + 1) % self.full_attention_interval else FULL

    def attention_cost(self, number: int, seq_len: int) -> int:
        if self.layer_type(number) == FULL:
            return super().attention_cost(number, seq_len)
        # A token reads the state with its key, writes to it, and reads it with its query.
        state = self.linear_key_head_dim * self.linear_value_head_dim
        return 3 * self.linear_num_value_heads * state

    def check(self) -> None:
        super().check()
        self.require_positive("full_attention_interval", "linear_conv_kernel_dim")
        self.require_positive("linear_num_key_heads", "linear_num_value_heads")
        self.require_positive("linear_key_head_dim", "linear_value_head_dim")
        self.require_multiple("linear_num_value_heads", "linear_num_key_heads")

    def shrunk(self: H) -> H:
        is_grouped = self.linear_num_value_heads > self.linear_num_key_heads
        return dataclasses.replace(
            super().shrunk(),
            linear_num_key_heads=4,
            linear_num_value_heads=8 if is_grouped else 4,
            linear_key_head_dim=16,
            linear_value_head_dim=16,
        )

    def to_hf(self) -> dict[str, Any]:
        return super().to_hf() | {"mtp_num_hidden_layers": 0}

    @classmethod
    def _normalised(cls, table: dict[str, Any], prefix: str) -> dict[str, Any]:
        # M-RoPE's three positions are equal for text, which makes it the plain rope.
        for key in ROPE_KEYS:
            if isinstance(rope := table.get(key), Mapping):
                table[key] = {k: v for k, v in rope.items() if not k.startswith("mrope_")}
        return super()._normalised(table, prefix)


class DeltaNetBlock(Block):
    attention_name = "linear_attn"


def hybrid_block(config: HybridConfig, number: int, mlp: nn.Module) -> Block:
    dim, eps = config.hidden_size, config.rms_norm_eps
    if config.layer_type(number) == FULL:
        attention = GQA(
            config,
            CausalAttention(config.head_size**-0.5),
            bias=config.attention_bias,
            qk_norm=ZeroCenteredRMSNorm,
            gated=True,
        )
        return Block(attention, mlp, dim, eps, ZeroCenteredRMSNorm)
    delta_net = GatedDeltaNet(
        dim,
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        kernel_size=config.linear_conv_kernel_dim,
        eps=eps,
    )
    return DeltaNetBlock(delta_net, mlp, dim, eps, ZeroCenteredRMSNorm)


def hybrid_layouts(config: HybridConfig) -> dict[str, Layout]:
    heads, key = config.linear_num_key_heads, config.linear_key_head_dim
    values = config.linear_num_value_heads // heads * config.linear_value_head_dim
    layout = ByHead(heads, (key, key, values))
    return {"in_proj_qkv.weight": layout, "recurrence.conv1d": layout}
