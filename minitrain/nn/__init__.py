"""The layers that models are made of. Plain PyTorch: nothing here knows about other ranks."""

from minitrain.nn.attention import CausalAttention
from minitrain.nn.block import Block, Context
from minitrain.nn.feed_forward import FeedForward
from minitrain.nn.linear import Linear
from minitrain.nn.moe import Experts, MoE, Router, Routing
from minitrain.nn.rope import Rope, rotate

__all__ = [
    "Block",
    "CausalAttention",
    "Context",
    "Experts",
    "FeedForward",
    "Linear",
    "MoE",
    "Rope",
    "Router",
    "Routing",
    "rotate",
]
