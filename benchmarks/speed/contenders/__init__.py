"""One module per trainer. Each has `build(case, compiled)`, which every rank calls."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn


class Loop(NamedTuple):
    step: Callable[[], object]
    """One whole optimizer step, from reading the batch on."""
    model: nn.Module | None = None
