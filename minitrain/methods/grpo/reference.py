"""The starting model, for the KL term: a second set of this rank's shards, swapped in to score.

So it needs no second engine, costs only the adapter under LoRA, and is saved in checkpoints.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from minitrain.errors import CheckpointError
from minitrain.runtime.signals import deferring_interrupts
from minitrain.shards import local
from minitrain.training import Hook

if TYPE_CHECKING:
    from minitrain import Trainer


class Reference(Hook):
    def setup(self, trainer: "Trainer") -> None:
        self._engine, start = trainer.engine, trainer.checkpoints.start
        self._values = {name: x.detach().clone() for name, x in self._live().items()}
        trainer.objective.reference = self  # type: ignore[attr-defined]
        resumed = trainer.checkpoints.resumed
        if start and start.is_own and resumed and not resumed.config.get("grpo", {}).get("beta"):
            raise CheckpointError(
                f"{start.folder} was trained with grpo.beta = 0, and so lacks the starting model. "
                "Keep it at 0, or start a run with these weights as its reference: set "
                "checkpoint.initial_load_path and another job.dump_folder."
            )

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within, the model has the starting weights and routing biases."""
        self._is_swapped = False
        try:
            self._swap()
            yield
        finally:
            if self._is_swapped:
                self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        with deferring_interrupts():  # half a swap could not be taken back
            for name, tensor in self._live().items():
                live, kept = local(tensor), local(self._values[name])
                before = live.clone()
                live.copy_(kept)
                kept.copy_(before)
            self._is_swapped = not self._is_swapped

    def _live(self) -> dict[str, Tensor]:
        self._engine.reshard()
        tensors, base = self._engine.model.tensors(), self._engine.info.base_names
        return {name: tensor for name, tensor in tensors.items() if name not in base}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._values)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._values = {name: state[name] for name in self._values}
