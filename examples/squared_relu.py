"""Llama with squared-ReLU experts beside each feed-forward layer, behind a zero-initialised gate.

So it starts as the Llama that it is given:

minitrain train --config smollm2_chat.toml --model.name examples.squared_relu:SPEC \\
    --model.new_parameters '*.moe.*,*.moe_gate'
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.models import Role, llama3
from minitrain.nn import Context, Experts, MoE, Router, Routing

EXPERTS, TOP_K, WIDTH = 4, 2, 24


def squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


class Block(nn.Module):
    def __init__(self, config: llama3.LlamaConfig, number: int) -> None:
        super().__init__()
        for name, module in llama3.build_block(config, number).named_children():
            self.add_module(name, module)
        dim = config.hidden_size
        router = Router(dim, EXPERTS, TOP_K, score_func="softmax", balancing_bias=False)
        experts = Experts(EXPERTS, dim, WIDTH, activation=squared_relu, gated=False)
        self.moe = MoE(router, experts, shared_experts=None)
        self.moe_gate = nn.Parameter(torch.zeros(dim))

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Routing]:
        x = x + self.self_attn(self.input_layernorm(x), context)
        normed = self.post_attention_layernorm(x)
        routed, routing = self.moe(normed, context.is_token)
        return x + self.mlp(normed) + self.moe_gate * routed, routing


SPEC = dataclasses.replace(
    llama3.SPEC,
    block=Block,
    # "" is the block itself, which holds the gate.
    tp_roles={**llama3.SPEC.tp_roles, "": Role.REPLICATED, "moe.gate": Role.REPLICATED},
)
