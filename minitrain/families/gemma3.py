"""Gemma 3: five windowed layers to each full one, a rope for each kind, and norms on both sides."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from minitrain.families.parts.layer_types import FULL, SLIDING, LocalRopeConfig
from minitrain.families.parts.layers import GELU, ScaledEmbedding, ZeroCenteredRMSNorm, gelu
from minitrain.models.config import DecoderConfig
from minitrain.models.parts.gqa import GQA, GQA_ROLES, QK_NORM_ROLES
from minitrain.models.spec import ModelSpec, Role, feed_forward_roles
from minitrain.nn import CausalAttention, Context, FeedForward, Rope


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(LocalRopeConfig):
    # The published files leave out whatever has its default.
    vocab_size: int = 262_208
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 26
    num_attention_heads: int = 8
    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    max_position_embeddings: int = 131_072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: int = 256
    sliding_window_pattern: int = 6
    rope_parameters: Rope = Rope(rope_theta=1e6)  # noqa: RUF009 (it is frozen)
    rope_local_base_freq: float | None = 10_000.0

    PATTERN_KEYS: ClassVar[tuple[str, ...]] = ("sliding_window_pattern",)
    UNREAD: ClassVar[tuple[str, ...]] = ("_sliding_window_pattern", "cache_implementation")
    ONLY: ClassVar[Mapping[str, tuple]] = {
        **DecoderConfig.ONLY,
        "hidden_act": (GELU,),
        "hidden_activation": (GELU,),
        "use_bidirectional_attention": (False,),
    }

    def usual_layer_type(self, number: int) -> str:
        return SLIDING if (number + 1) % self.sliding_window_pattern else FULL

    def check(self) -> None:
        self.require_positive("query_pre_attn_scalar", "sliding_window_pattern")
        super().check()
        self.require_multiple("hidden_size", "num_attention_heads")  # or transformers refuses it

    def to_hf(self) -> dict[str, Any]:
        table = super().to_hf()
        del table["hidden_act"]
        return table | {"hidden_activation": GELU}


class Gemma3Block(nn.Module):
    def __init__(self, config: Gemma3Config, number: int) -> None:
        super().__init__()
        norm = partial(ZeroCenteredRMSNorm, config.hidden_size, config.rms_norm_eps)
        window = config.window(number)
        self.input_layernorm = norm()
        self.self_attn = GQA(
            config,
            CausalAttention(config.query_pre_attn_scalar**-0.5, window),
            bias=config.attention_bias,
            qk_norm=ZeroCenteredRMSNorm,
            rope=config.rope(number) if window else None,
        )
        self.post_attention_layernorm = norm()
        self.pre_feedforward_layernorm = norm()
        self.mlp = FeedForward(config.hidden_size, config.intermediate_size, activation=gelu)
        self.post_feedforward_layernorm = norm()

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, None]:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), context))
        x = x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        return x, None


def _gemma_3(dim: int, width: int, layers: int, **others: Any) -> Gemma3Config:
    return Gemma3Config(
        hidden_size=dim, intermediate_size=width, num_hidden_layers=layers, **others
    )


_SMALL = {
    "vocab_size": 262_144, "num_attention_heads": 4, "num_key_value_heads": 1,
    "max_position_embeddings": 32_768, "sliding_window": 512,
}  # fmt: skip
_LARGE = {"sliding_window": 1024, "rope_parameters": Rope("linear", rope_theta=1e6, factor=8.0)}

FLAVORS = {
    "debugmodel": _gemma_3(
        128, 352, layers=4, vocab_size=2048, head_dim=16, query_pre_attn_scalar=16,
        sliding_window=16, sliding_window_pattern=2,
    ),
    "270M": _gemma_3(640, 2048, layers=18, **_SMALL),
    "1B": _gemma_3(1152, 6912, layers=26, **_SMALL),
    "4B": _gemma_3(2560, 10_240, layers=34, **_LARGE),
    "12B": _gemma_3(
        3840, 15_360, layers=48, num_attention_heads=16, num_key_value_heads=8, **_LARGE
    ),
    "27B": _gemma_3(
        5376, 21_504, layers=62, num_attention_heads=32, num_key_value_heads=16, head_dim=128,
        query_pre_attn_scalar=168, **_LARGE,
    ),
}  # fmt: skip

SPEC = ModelSpec(
    block=Gemma3Block,
    embedding=lambda config: ScaledEmbedding(config.vocab_size, config.hidden_size),
    norm=lambda config: ZeroCenteredRMSNorm(config.hidden_size, config.rms_norm_eps),
    flavors=FLAVORS,
    tp_roles={
        **GQA_ROLES,
        **QK_NORM_ROLES,
        "pre_feedforward_layernorm": Role.REPLICATED,
        **feed_forward_roles("mlp"),
        "post_feedforward_layernorm": Role.REPLICATED,
    },
    hf_model_type="gemma3_text",
    hf_wrapper_type="gemma3",
    hf_architecture="Gemma3ForCausalLM",
)
