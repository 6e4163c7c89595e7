"""An embedding whose gradient is added in float32."""

from functools import cache
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.nn.declared import Dims


class Embedding(nn.Embedding):
    vocab_dims: ClassVar[Dims] = {"weight": 0}

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or self.weight.dtype == torch.float32 or self.scale_grad_by_freq:
            return super().forward(input)
        # The CPU kernel adds an id's gradients in the weight's dtype, and in bfloat16 4,096 ones
        # sum to 256. So look each id up once, and repeat it in float32.
        if torch.compiler.is_compiling():  # where shapes cannot depend on data
            vectors = F.embedding(input, self.weight.float(), self.padding_idx, self.max_norm)
            return vectors.to(self.weight.dtype)
        distinct, places = input.unique(return_inverse=True)
        vectors = super().forward(distinct)
        return F.embedding(places, vectors.float()).type_as(vectors)


class ScaledEmbedding(Embedding):
    """Times the square root of the width, as in Gemma."""

    vocab_dims: ClassVar[Dims] = {"weight": 0}

    def forward(self, input: Tensor) -> Tensor:
        vectors = super().forward(input)
        # transformers rounds the factor to the weight's dtype too.
        return vectors * vectors.new_full((), self.embedding_dim**0.5)


def widen_embeddings(model: nn.Module) -> None:
    """Put `Embedding` under every `nn.Embedding`. A subclass keeps its own `forward`."""
    for module in model.modules():
        if isinstance(module, nn.Embedding) and not isinstance(module, Embedding):
            module.__class__ = _widened(type(module))  # type: ignore[arg-type]


@cache
def _widened(cls: type) -> type:
    return Embedding if cls is nn.Embedding else type(cls.__name__, (cls, Embedding), {})
