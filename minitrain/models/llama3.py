"""Llama 3: grouped-query attention and a gated feed-forward layer."""

from dataclasses import dataclass

from minitrain.models.config import DecoderConfig
from minitrain.models.parts.gqa import GQA, GQA_ROLES
from minitrain.models.spec import ModelSpec, feed_forward_roles
from minitrain.nn import Block, CausalAttention, FeedForward, Rope

__all__ = ["SPEC", "GroupedQueryAttention", "LlamaConfig", "build_block"]


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(DecoderConfig):
    attention_bias: bool = False
    mlp_bias: bool = False

    def check(self) -> None:
        super().check()
        self.require_multiple("hidden_size", "num_attention_heads")  # or transformers refuses it


class GroupedQueryAttention(GQA):
    def __init__(self, config: LlamaConfig) -> None:
        attend = CausalAttention(scale=config.head_size**-0.5)
        super().__init__(config, attend, bias=config.attention_bias)


def build_block(config: LlamaConfig, _number: int) -> Block:
    mlp = FeedForward(config.hidden_size, config.intermediate_size, config.mlp_bias)
    return Block(GroupedQueryAttention(config), mlp, config.hidden_size, config.rms_norm_eps)


def _llama_3_1(dim: int, width: int, layers: int, heads: int) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=128_256,
        hidden_size=dim,
        intermediate_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_parameters=Rope(
            "llama3",
            rope_theta=500_000.0,
            factor=8.0,
            original_max_position_embeddings=8192,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
        ),
    )


SPEC = ModelSpec(
    block=build_block,
    flavors={
        "debugmodel": LlamaConfig(
            vocab_size=2048,
            hidden_size=128,
            intermediate_size=352,
            num_hidden_layers=4,
            num_attention_heads=8,
            num_key_value_heads=4,
        ),
        "8B": _llama_3_1(dim=4096, width=14_336, layers=32, heads=32),
        "70B": _llama_3_1(dim=8192, width=28_672, layers=80, heads=64),
        "405B": _llama_3_1(dim=16_384, width=53_248, layers=126, heads=128),
    },
    tp_roles=GQA_ROLES | feed_forward_roles("mlp"),
    hf_model_type="llama",
    hf_architecture="LlamaForCausalLM",
)
