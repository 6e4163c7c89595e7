"""Value residuals (arXiv 2410.17897): each Llama layer mixes the first layer's values into its own.

The first block declares that it passes its values on, and the others that they take them. The
decoder does the rest, on any mesh:

minitrain verify --config debug.toml --model.name examples.value_residual:SPEC \\
    --parallelism.pipeline_parallel_degree 2 --activation_checkpoint.mode full
"""

import dataclasses

import torch
from torch import Tensor, nn

from minitrain.models import Passed, Role, llama3
from minitrain.nn import Block, Context, FeedForward, rotate


class Attention(llama3.GroupedQueryAttention):
    def __init__(self, config: llama3.LlamaConfig, number: int) -> None:
        super().__init__(config)
        if number > 0:
            self.first_share = nn.Parameter(torch.full([1], 0.5))

    def forward(self, x: Tensor, context: Context, *taken: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """TP sums the first result over its ranks, and leaves each rank its heads of the rest."""
        heads = (-1, self.head_size)
        q = rotate(self.q_proj(x).unflatten(-1, heads), context.cos, context.sin)
        k = rotate(self.k_proj(x).unflatten(-1, heads), context.cos, context.sin)
        v = self.v_proj(x).unflatten(-1, heads)
        if taken:
            v = v + self.first_share * (taken[0] - v)
        return self.o_proj(self.attend(q, k, v, context.mask).flatten(-2)), v


class ValueResidualBlock(Block):
    def __init__(self, config: llama3.LlamaConfig, number: int) -> None:
        mlp = FeedForward(config.hidden_size, config.intermediate_size, config.mlp_bias)
        super().__init__(Attention(config, number), mlp, config.hidden_size, config.rms_norm_eps)
        if number == 0:
            self.passes = {"first values": Passed(config.head_size, heads=config.kv_heads)}
        else:
            self.takes = ("first values",)

    def forward(self, x: Tensor, context: Context, *taken: Tensor) -> tuple:
        update, values = self.get_submodule("self_attn")(self.input_layernorm(x), context, *taken)
        x = x + update
        x = x + self.mlp(self.post_attention_layernorm(x))
        return (x, None) if taken else (x, None, values)  # None: it has no routing to report


SPEC = dataclasses.replace(
    llama3.SPEC,
    block=ValueResidualBlock,
    tp_roles={**llama3.SPEC.tp_roles, "self_attn": Role.REPLICATED},  # it holds first_share
)
