"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamp."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.families.parts.layer_types import FULL, SLIDING, WindowConfig
from minitrain.families.parts.layers import SinkAttention
from minitrain.families.parts.softmax_moe import require_enough_experts
from minitrain.models.config import ROPE_KEYS
from minitrain.models.layouts import Interleaved, Transposed
from minitrain.models.parts.gqa import GQA, GQA_ROLES
from minitrain.models.spec import ModelSpec, Role
from minitrain.nn import Block, Experts, MoE, Rope, Router
from minitrain.nn.layers import Dims

YARN: dict[str, Any] = {
    "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096,
    "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(WindowConfig):
    num_key_value_heads: int | None = 8
    head_dim: int | None = 64
    max_position_embeddings: int = 131_072
    rope_parameters: Rope = Rope(rope_theta=150_000.0, **YARN)  # noqa: RUF009 (it is frozen)
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = 128
    attention_bias: bool = True
    num_local_experts: int = 128
    num_experts_per_tok: int = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    ALIASES: ClassVar[Mapping[str, str]] = {"num_experts": "num_local_experts"}
    UNREAD: ClassVar[tuple[str, ...]] = ("experts_per_token", "initial_context_length")

    def usual_layer_type(self, number: int) -> str:
        return FULL if number % 2 else SLIDING

    def check(self) -> None:
        super().check()
        self.require_positive("swiglu_limit")
        require_enough_experts(self, "num_local_experts")

    def shrunk(self) -> "GptOssConfig":
        return dataclasses.replace(
            super().shrunk(), intermediate_size=32, num_local_experts=8, num_experts_per_tok=2
        )

    @classmethod
    def _normalised(cls, table: dict[str, Any], prefix: str) -> dict[str, Any]:
        if all(table.get(key) is None for key in ROPE_KEYS):
            table["rope_parameters"] = YARN
        return super()._normalised(table, prefix)


class BiasedRouter(Router):
    """A softmax over the chosen logits is the softmax over all, normalised over the chosen."""

    def __init__(self, dim: int, n_experts: int, top_k: int) -> None:
        super().__init__(dim, n_experts, top_k, score_func="softmax", balancing_bias=False)
        self.bias = nn.Parameter(torch.zeros(n_experts))

    def scores(self, x: Tensor) -> Tensor:
        return F.linear(x.float(), self.weight.float(), self.bias.float()).softmax(-1)


class ClampedExperts(Experts):
    etp_dims: ClassVar[Dims] = {
        "gate_up_proj": 2, "gate_up_proj_bias": 2, "down_proj": 2, "down_proj_bias": "once",
    }  # fmt: skip

    def __init__(self, n_experts: int, dim: int, width: int, alpha: float, limit: float) -> None:
        super().__init__(n_experts, dim, width, gated=False)
        self.alpha, self.limit = alpha, limit
        del self.up_proj  # gate and up are one tensor, as in the files
        self.gate_up_proj = nn.Parameter(torch.empty(n_experts, 2, width, dim))
        self.gate_up_proj_bias = nn.Parameter(torch.zeros(n_experts, 2, width))
        self.down_proj_bias = nn.Parameter(torch.zeros(n_experts, dim))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        # Biases are picked by a matmul, whose backward adds in float32 and in a fixed order.
        places, ends = torch.arange(rows.shape[0], device=rows.device)[:, None], counts.cumsum(0)
        one_hot = ((places >= ends - counts) & (places < ends)).type_as(rows)  # [N, E]
        hidden = self.project("gate_up_proj", rows, counts)
        gate, up = hidden.addmm(one_hot, self.gate_up_proj_bias.flatten(1)).chunk(2, dim=-1)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        hidden = gate * torch.sigmoid(self.alpha * gate) * (up + 1)
        return self.project("down_proj", hidden, counts).addmm(one_hot, self.down_proj_bias)


def build_block(config: GptOssConfig, number: int) -> Block:
    dim, count = config.hidden_size, config.num_local_experts
    heads, window = config.num_attention_heads, config.window(number)
    attend = SinkAttention(config.head_size**-0.5, heads, window)
    router = BiasedRouter(dim, count, config.num_experts_per_tok)
    experts = ClampedExperts(
        count, dim, config.intermediate_size, config.swiglu_alpha, config.swiglu_limit
    )
    attention = GQA(config, attend, bias=config.attention_bias)
    return Block(attention, MoE(router, experts, None), dim, config.rms_norm_eps)


def _gpt_oss(layers: int, experts: int) -> GptOssConfig:
    return GptOssConfig(
        vocab_size=201_088,
        hidden_size=2880,
        intermediate_size=2880,
        num_hidden_layers=layers,
        num_attention_heads=64,
        num_local_experts=experts,
    )


FLAVORS = {
    "debugmodel": GptOssConfig(
        vocab_size=2048, hidden_size=128, intermediate_size=64, num_hidden_layers=4,
        num_attention_heads=8, num_key_value_heads=4, head_dim=16, sliding_window=16,
        num_local_experts=8, num_experts_per_tok=2,
    ),
    "20b": _gpt_oss(layers=24, experts=32),
    "120b": _gpt_oss(layers=36, experts=128),
}  # fmt: skip

SPEC = ModelSpec(
    block=build_block,
    flavors=FLAVORS,
    tp_roles=GQA_ROLES | {"mlp.gate": Role.REPLICATED},
    hf_model_type="gpt_oss",
    hf_architecture="GptOssForCausalLM",
    hf_names={
        "attend.sinks": "sinks",
        "gate.weight": "router.weight",
        "gate.bias": "router.bias",
    },
    hf_layouts=lambda _: {
        "experts.gate_up_proj": Interleaved(),
        "experts.gate_up_proj_bias": Interleaved(),
        "experts.down_proj": Transposed(),
    },
)
