"""What a step has gathered so far, what it gives in the end, and who may check it on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from minitrain.data.batch import Batch
from minitrain.errors import MinitrainError
from minitrain.training.objective import Objective
from minitrain.training.sums import Totals


@dataclass
class StepState:
    number: int = 1
    batches: list[Batch] = field(default_factory=list)
    tokens: int = 0
    names: list[str] = field(default_factory=lambda: ["loss", "aux_loss"])
    """Of the logged terms."""
    terms: Totals = field(default_factory=Totals)
    loads: dict[int, Tensor] = field(default_factory=dict)


@dataclass
class StepResult:
    """What a step did, the same on every rank."""

    step: int
    loss: float
    balance_loss: float
    """Summed over the layers, before its weight."""
    grad_norm: float
    grad_norms: dict[str, float]
    """By parameter, before clipping."""
    loads: dict[int, Tensor]
    """Tokens per expert, by layer."""
    lr: float
    tokens: int
    skipped: bool
    """The loss or a gradient was not finite, so no weight has changed."""
    stop_requested: bool
    metrics: dict[str, float] = field(default_factory=dict)
    """The other terms, before their weights."""
    weights_hash: str | None = None
    """Of all weights after this step, if a hook has taken one."""


class Guard:
    """Watches an engine's steps, and raises where one would go wrong."""

    def before_forward(self, batch: Batch, objective: Objective) -> MinitrainError | None:
        """Returns an error that this rank may have alone. All ranks then raise it."""
        return None

    def before_score(self, batch: Batch) -> None: ...

    def before_generate(self, copy_bytes: int) -> None:
        """Before that much is allocated for a full copy of the model."""

    def allows_cache(self) -> bool:
        """Unless a guard has shown that a KV cache is right for the model, none is used."""
        return False

    def before_reduce(self) -> None: ...

    def before_update(self) -> Mapping[str, Sequence[float]]:
        """Returns numbers for the step's all-reduce. `check_result` gets their sums."""
        return {}

    def check_result(self, result: StepResult, totals: Mapping[str, Tensor]) -> None:
        """Before any weight changes."""

    def reset(self) -> None:
        """The step is over, or has failed."""
