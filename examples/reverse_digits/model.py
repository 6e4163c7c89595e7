"""Llama with learned positions. With rope alone, it takes three times the steps to find the middle
digit, and only while a KL term keeps it exploring."""

import dataclasses

import torch
from torch import Tensor, nn

from minitrain.models import llama3


class PlacedEmbedding(nn.Embedding):
    def __init__(self, config: llama3.LlamaConfig) -> None:
        super().__init__(config.vocab_size, config.hidden_size)
        self.places = nn.Parameter(torch.empty(config.max_position_embeddings, config.hidden_size))

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        return super().forward(ids) + nn.functional.embedding(positions, self.places)


TINY = llama3.LlamaConfig(
    vocab_size=11,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=16,
    initializer_range=0.1,
)
SPEC = dataclasses.replace(llama3.SPEC, embedding=PlacedEmbedding, flavors={"debugmodel": TINY})
