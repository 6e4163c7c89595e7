"""`norm.item()` on a DTensor gives one shard's value. Within an optimizer, make it the whole's."""

from contextlib import AbstractContextManager, nullcontext

import torch

from minitrain import torch_private
from minitrain.optim.groups import Combined
from minitrain.optim.moments import MomentOptimizer


def whole_scalars(optimizer: torch.optim.Optimizer) -> AbstractContextManager:
    parts = optimizer.parts if isinstance(optimizer, Combined) else [optimizer]
    if all(isinstance(part, MomentOptimizer) for part in parts):  # these see no DTensor
        return nullcontext()
    return torch_private.WholeScalars()
