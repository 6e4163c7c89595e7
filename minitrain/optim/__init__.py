"""AdamW, the formats of its state, and the learning-rate schedule."""

from minitrain.optim.adamw import AdamW
from minitrain.optim.schedule import lr_factor

__all__ = ["AdamW", "lr_factor"]
