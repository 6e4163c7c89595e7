"""The layers that models are made of. Plain PyTorch: nothing here knows about other ranks.

In shapes, B is sequences, S their tokens, D the hidden or head size, H heads, V the vocabulary,
E experts and K experts per token.
"""

from minitrain.nn.attention import CausalAttention, SinkAttention
from minitrain.nn.block import Block
from minitrain.nn.context import Context
from minitrain.nn.delta_net import GatedDeltaNet
from minitrain.nn.embedding import Embedding, ScaledEmbedding
from minitrain.nn.feed_forward import FeedForward, GatedSharedExpert
from minitrain.nn.grouped import grouped_linear
from minitrain.nn.linear import Linear
from minitrain.nn.lm_head import OutputHead
from minitrain.nn.mixer import TokenMixer
from minitrain.nn.moe import Experts, MoE, Routing
from minitrain.nn.norm import ZeroCenteredRMSNorm
from minitrain.nn.rope import Rope, rotate
from minitrain.nn.router import Router

__all__ = [
    "Block",
    "CausalAttention",
    "Context",
    "Embedding",
    "Experts",
    "FeedForward",
    "GatedDeltaNet",
    "GatedSharedExpert",
    "Linear",
    "MoE",
    "OutputHead",
    "Rope",
    "Router",
    "Routing",
    "ScaledEmbedding",
    "SinkAttention",
    "TokenMixer",
    "ZeroCenteredRMSNorm",
    "grouped_linear",
    "rotate",
]
