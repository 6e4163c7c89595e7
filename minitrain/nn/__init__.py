"""The layers that models are made of. Plain PyTorch, with no process groups: where a layer
needs other ranks, it calls a function that parallel/ sets.

In shapes, B is sequences, S their tokens, D the hidden or head size, H heads, V the vocabulary,
E experts and K experts per token.
"""

from minitrain.nn.attention import CausalAttention
from minitrain.nn.block import Block
from minitrain.nn.context import Context
from minitrain.nn.grouped import grouped_linear
from minitrain.nn.layers import Embedding, FeedForward, Linear
from minitrain.nn.lm_head import OutputHead
from minitrain.nn.mixer import TokenMixer
from minitrain.nn.moe import Experts, MoE, Routing
from minitrain.nn.rope import Rope, rotate
from minitrain.nn.router import Router

__all__ = [
    "Block",
    "CausalAttention",
    "Context",
    "Embedding",
    "Experts",
    "FeedForward",
    "Linear",
    "MoE",
    "OutputHead",
    "Rope",
    "Router",
    "Routing",
    "TokenMixer",
    "grouped_linear",
    "rotate",
]
