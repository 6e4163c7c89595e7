"""The loop, the step, and what they minimise and report."""

from minitrain.nn.lm_head import Predictions
from minitrain.training.objectives import NextToken, Objective, Term

__all__ = ["NextToken", "Objective", "Predictions", "Term"]
