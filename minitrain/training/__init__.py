"""The loop, the step, and what they minimise. Begin with trainer.py, then engine.py."""

from typing import Any

from minitrain.data import BatchSource
from minitrain.nn.predictions import HeadRequest, Predictions, VocabularySum, entropy, log_probs_at
from minitrain.training.engine import Engine
from minitrain.training.hook import Hook
from minitrain.training.loss import AuxiliaryLoss
from minitrain.training.objective import Objective, Term, built_in_objectives, find_objective
from minitrain.training.reducer import Reducer
from minitrain.training.sampler import Completion, Sampling
from minitrain.training.step import StepResult

__all__ = [
    "AuxiliaryLoss",
    "BatchSource",
    "Completion",
    "Engine",
    "HeadRequest",
    "Hook",
    "Objective",
    "Predictions",
    "Reducer",
    "Sampling",
    "StepResult",
    "Term",
    "VocabularySum",
    "entropy",
    "log_probs_at",
]
__all__ += [path.rpartition(":")[2] for path in built_in_objectives().values()]


def __getattr__(name: str) -> Any:
    """Each built-in objective, under the name of its class."""
    for key, path in built_in_objectives().items():
        if path.endswith(f":{name}"):
            return find_objective(key)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
