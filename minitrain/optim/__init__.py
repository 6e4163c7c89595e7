"""Optimizers, the formats of their state, parameter groups and the learning-rate schedule."""

from minitrain.optim.adamw import AdamW
from minitrain.optim.matrices import map_matrices
from minitrain.optim.moments import MomentOptimizer
from minitrain.optim.muon import Muon

__all__ = ["AdamW", "MomentOptimizer", "Muon", "map_matrices"]
