"""Qwen3 (dense) as a plug-in. It is Llama with a norm on each query and key head.

minitrain verify --config debug.toml --model.name examples.qwen3:SPEC \\
    --parallelism.tensor_parallel_degree 2
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from minitrain import ConfigError
from minitrain.models import DecoderConfig, ModelSpec, Role, feed_forward_roles
from minitrain.nn import Block, CausalAttention, Context, FeedForward, Rope, rotate


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(DecoderConfig):
    head_dim: int | None = 128

    ONLY: ClassVar[Mapping[str, tuple]] = {**DecoderConfig.ONLY, "use_sliding_window": (False,)}

    @classmethod
    def from_hf(cls, table: Mapping[str, Any], source: str) -> "Qwen3Config":
        if set(table.get("layer_types") or ()) - {"full_attention"}:
            raise ConfigError(
                f"{source}: layer_types other than full_attention are not implemented."
            )
        # These mean nothing while use_sliding_window is off.
        unused = ("layer_types", "max_window_layers", "sliding_window")
        return super().from_hf({k: v for k, v in table.items() if k not in unused}, source)


class Attention(nn.Module):
    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        dim, self.head_size = config.hidden_size, config.head_size
        self.q_proj = nn.Linear(dim, config.num_attention_heads * self.head_size, bias=False)
        self.q_norm = nn.RMSNorm(self.head_size, config.rms_norm_eps)
        self.k_proj = nn.Linear(dim, config.kv_heads * self.head_size, bias=False)
        self.k_norm = nn.RMSNorm(self.head_size, config.rms_norm_eps)
        self.v_proj = nn.Linear(dim, config.kv_heads * self.head_size, bias=False)
        self.attend = CausalAttention(scale=self.head_size**-0.5)
        self.o_proj = nn.Linear(config.num_attention_heads * self.head_size, dim, bias=False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        heads = (-1, self.head_size)  # -1, because under TP a rank holds only some of them
        q = rotate(self.q_norm(self.q_proj(x).unflatten(-1, heads)), context.cos, context.sin)
        k = rotate(self.k_norm(self.k_proj(x).unflatten(-1, heads)), context.cos, context.sin)
        v = self.v_proj(x).unflatten(-1, heads)
        return self.o_proj(self.attend(q, k, v, context.mask).flatten(-2))


def build_block(config: Qwen3Config, _number: int) -> Block:
    mlp = FeedForward(config.hidden_size, config.intermediate_size)
    return Block(Attention(config), mlp, config.hidden_size, config.rms_norm_eps)


SPEC = ModelSpec(
    block=build_block,
    flavors={
        "debugmodel": Qwen3Config(
            vocab_size=2048,
            hidden_size=128,
            intermediate_size=352,
            num_hidden_layers=4,
            num_attention_heads=8,
            num_key_value_heads=4,
            head_dim=32,
        ),
        "0.6B": Qwen3Config(
            vocab_size=151_936,
            hidden_size=1024,
            intermediate_size=3072,
            num_hidden_layers=28,
            num_attention_heads=16,
            num_key_value_heads=8,
            max_position_embeddings=40_960,
            rope_parameters=Rope(rope_theta=1e6),
            tie_word_embeddings=True,
        ),
    },
    tp_roles={
        "input_layernorm": Role.REPLICATED,
        "self_attn.q_proj": Role.COLUMN,
        "self_attn.q_norm": Role.REPLICATED,
        "self_attn.k_proj": Role.COLUMN,
        "self_attn.k_norm": Role.REPLICATED,
        "self_attn.v_proj": Role.COLUMN,
        "self_attn.o_proj": Role.ROW,
        "post_attention_layernorm": Role.REPLICATED,
        **feed_forward_roles("mlp"),
    },
    hf_model_type="qwen3",
    hf_architecture="Qwen3ForCausalLM",
)
