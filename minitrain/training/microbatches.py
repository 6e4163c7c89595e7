"""Run a global batch through this rank's part of the model, one microbatch after another."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from minitrain.batch import Batch, BatchPlan, count_rows
from minitrain.checks.tp_plan import regions
from minitrain.checks.watchdog import Watchdog
from minitrain.errors import DataError
from minitrain.models import Decoder
from minitrain.models.decoder import Output, Stage
from minitrain.nn import CausalAttention, MoE
from minitrain.parallel import Mesh, ParallelDims, fsdp
from minitrain.parallel.anchors import Anchors, with_side_loss
from minitrain.parallel.context import own_tokens
from minitrain.parallel.pipeline import Pipeline, StageRun


@dataclass
class StepSums:
    """This rank's share of what a step adds up. Summed over all ranks, it is the batch's total."""

    loss: Tensor
    balance_loss: Tensor
    loads: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def empty(cls, device: torch.device) -> "StepSums":
        return cls(*torch.zeros(2, dtype=torch.float64, device=device))


class MicrobatchRunner:
    def __init__(
        self,
        model: Decoder,
        stages: list[Stage],
        mesh: Mesh,
        plan: BatchPlan,
        dtype: torch.dtype,
        watch: Watchdog,
        compiled: bool,
    ) -> None:
        self.model, self.stages, self.mesh, self.plan, self.watch = model, stages, mesh, plan, watch
        self.pipeline = Pipeline(stages, mesh, dtype) if len(stages) > 1 else None
        self.units = fsdp.units_of(model)
        self.anchors = Anchors(_modules_with_collectives(model, mesh.dims, compiled))

    def forward_backward(self, batch: Batch, tally: StepSums, balance_weight: float) -> None:
        """Sum everywhere, divide once: by the labels, and the rows, of the whole global batch."""
        labels, rows = max(count_labels(batch), 1), count_rows(batch)
        microbatches = self._microbatches(batch)
        backwards_left = len(microbatches) * len(self.stages) // self.mesh.dims.pp

        def before_backward(_grad: Tensor) -> None:
            nonlocal backwards_left
            backwards_left -= 1
            fsdp.before_backward(self.units, backwards_left == 0, self.pipeline is not None)

        def run(stage: Stage, number: int, hidden: Tensor | None) -> Tensor:
            self.anchors.start(self.mesh.device)
            value, routing = self._forward(microbatches[number], stage, hidden)
            side_loss = self.anchors.finish()
            for layer, (load, balance_loss) in routing.items():
                tally.loads[layer] = tally.loads.get(layer, 0) + load
                tally.balance_loss += balance_loss.detach() / rows
                if balance_weight:
                    side_loss = side_loss + balance_loss * (balance_weight / rows)
            if stage.last:
                value = value / labels
                tally.loss += value.detach()
            value = with_side_loss(value, side_loss)
            value.register_hook(before_backward)
            return value

        with torch.enable_grad():
            self._run_all(run, microbatches)

    @torch.inference_mode(False)  # FSDP2 keeps what it makes on first use
    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Tensor:
        """This rank's share of the batch's summed loss. Nothing else is changed or counted."""
        microbatches = self._microbatches(batch)
        loss = torch.zeros((), dtype=torch.float64, device=self.mesh.device)

        def run(stage: Stage, number: int, hidden: Tensor | None) -> Tensor:
            value, _ = self._forward(microbatches[number], stage, hidden)
            if stage.last:
                loss.add_(value)
            return value

        self._run_all(run, microbatches)
        self.reshard()
        return loss

    def reshard(self) -> None:
        """After a forward pass with no backward, some units would keep their gathered weights."""
        for unit in self.units:
            unit.reshard()

    def _microbatches(self, batch: Batch) -> list[dict[str, Tensor]]:
        self._check(batch)
        plan = dataclasses.replace(self.plan, rows=count_rows(batch))
        return [own_tokens(part, self.mesh) for part in plan.cut(batch, self.mesh.dp_rank)]

    def _check(self, batch: Batch) -> None:
        """A loop may have edited it. Under TP, an id that no rank holds would pass in silence."""
        ids, vocab_size = batch["input_ids"], self.model.config.vocab_size
        for id_ in (int(ids.min()), int(ids.max()), max(int(batch["labels"].max()), 0)):
            if not 0 <= id_ < vocab_size:
                raise DataError(f"The batch has the id {id_}, but the model only {vocab_size} ids.")
        if ids.shape[1] % (parts := self.mesh.groups["row"].size()):
            raise DataError(f"Rows of {ids.shape[1]} cannot be cut over {parts} TP and CP ranks.")

    def _forward(self, inputs: dict[str, Tensor], stage: Stage, hidden: Tensor | None) -> Output:
        inputs = {key: _to_device(value, self.mesh.device) for key, value in inputs.items()}
        with self.watch.phase("forward"):
            return self.model(**inputs | ({} if hidden is None else {"x": hidden}), stage=stage)

    def _run_all(self, run: StageRun, microbatches: list[dict[str, Tensor]]) -> None:
        if self.pipeline:
            hidden_shape = (*microbatches[0]["is_token"].shape, self.model.config.hidden_size)
            with self.watch.phase("pipeline"):
                self.pipeline.run(run, len(microbatches), hidden_shape)
            return
        for number in range(len(microbatches)):
            loss = run(self.stages[0], number, None)
            if torch.is_grad_enabled():
                with self.watch.phase("backward"):
                    loss.backward()


def count_labels(batch: Batch) -> int:
    return int((batch["labels"] >= 0).sum())


def _to_device(tensor: Tensor, device: torch.device) -> Tensor:
    # From pinned memory the copy is queued like a kernel, and the host runs on.
    pinned = tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor
    return pinned.to(device, non_blocking=True)


def _modules_with_collectives(model: Decoder, dims: ParallelDims, compiled: bool) -> list[Any]:
    found: list[Any] = [*fsdp.units_of(model)[1:], model.model.embed_tokens, model.lm_head]
    for block in () if compiled else model.model.layers.values():  # else it is one node to autograd
        found += regions(model.spec, block).values() if dims.tp > 1 else ()
        found += [m for m in block.modules() if isinstance(m, MoE) and dims.ep * dims.etp > 1]
        found += [m for m in block.modules() if isinstance(m, CausalAttention) and dims.cp > 1]
    return [module for module in found if module is not None]
