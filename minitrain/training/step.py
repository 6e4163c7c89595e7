"""One optimizer step: forward and backward, the reductions, and the update."""

import logging
import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from minitrain import rng
from minitrain.batch import Batch
from minitrain.checkpoint import Progress
from minitrain.checks.gradients import GradientTracker
from minitrain.checks.non_finite import explain_non_finite
from minitrain.config import Config
from minitrain.errors import ReductionError, listed
from minitrain.models.info import ModelInfo
from minitrain.optim import AdamW, lr_factor
from minitrain.parallel import grads
from minitrain.runtime.world import World
from minitrain.training.microbatches import MicrobatchRunner, StepSums

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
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
    stop_requested: bool


class Stepper:
    def __init__(
        self,
        config: Config,
        world: World,
        outline: ModelInfo,
        passes: MicrobatchRunner,
        optimizer: AdamW,
        progress: Progress,
    ) -> None:
        self.config, self.world, self.outline = config, world, outline
        self.passes, self.optimizer, self.progress = passes, optimizer, progress
        self.mesh, self.watch, self.routers = passes.mesh, passes.watch, passes.model.routers()
        self.ledger = GradientTracker(passes.model)
        self._names = list(outline.parameters)
        self._reported_unused: set[str] = set()
        self._begin_step()

    def forward_backward(self, batch: Batch) -> None:
        self.ledger.begin_backward()
        self.watch.step = self.ledger.step
        with self.watch.phase("forward"):
            self.ledger.agree_on_frozen(self._names, self.world.control)
        self._batches.append(batch)
        draw = self.config.training.seed, self.ledger.step, len(self._batches), self.world.rank
        with rng.seeding_torch(self.mesh.device, *draw):
            self.passes.forward_backward(batch, self._tally, self.config.moe.aux_loss_weight)

    def reduce_gradients(self) -> None:
        self.ledger.close()
        with self.watch.phase("gradient reduction"):
            grads.sum_over_tp(self.ledger.parameters.values(), self.mesh)

    def update(self, request_stop: bool = False) -> StepResult:
        self.ledger.consume()
        self.passes.reshard()
        try:
            with self.watch.phase("update"):
                result = self._add_up(request_stop)
                if result.skipped:
                    self._skip_or_stop(result)
                else:
                    self._apply(result)
            self.progress.step += 1
            self.progress.tokens_seen += result.tokens
            self.progress.skipped_in_a_row = (self.progress.skipped_in_a_row + 1) * result.skipped
        finally:
            self._begin_step()
        return result

    def _begin_step(self) -> None:
        config, done = self.config, self.progress.step
        lr = config.optimizer.lr * lr_factor(config.lr_scheduler, config.training.steps, done)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.zero_grad()
        self.ledger.reset(done + 1)
        self._tally = StepSums.empty(self.mesh.device)
        self._batches: list[Batch] = []

    def _add_up(self, request_stop: bool) -> StepResult:
        """All that the ranks must agree on, in one all-reduce and one wait for the device."""
        ledger, tally, device = self.ledger, self._tally, self.mesh.device
        flags = [ledger.fault is not None, request_stop]
        flags += [flag for name in self._names for flag in ledger.status(name)]
        shares = [
            torch.stack([tally.loss, tally.balance_loss]),
            torch.tensor(flags).to(device, non_blocking=True),
            grads.squared_norms(ledger.parameters, self._names, self.mesh),
            *(
                tally.loads[layer] if layer in tally.loads else torch.zeros(experts, device=device)
                for layer, experts in self.outline.experts.items()
            ),
        ]
        totals = torch.cat([share.double() for share in shares])
        dist.all_reduce(totals)
        losses, agreed, squares, *loads = totals.cpu().split([len(share) for share in shares])

        any_fault, any_stop = agreed[:2].tolist()
        used, present, absent = agreed[2:].view(-1, 3).T.tolist()
        if partly := [name for name, *both in zip(self._names, present, absent) if all(both)]:
            ledger.note_if_absent(partly[0])
        if any_fault or partly:
            self.world.control.raise_if_any(ledger.fault)
        norms = dict(zip(self._names, squares.sqrt().tolist()))
        self._drop_unused([name for name, n in zip(self._names, used) if not (n or norms[name])])
        (loss, balance_loss), grad_norm = losses.tolist(), float(squares.sum().sqrt())
        return StepResult(
            step=ledger.step,
            loss=loss,
            balance_loss=balance_loss,
            grad_norm=grad_norm,
            grad_norms=norms,
            loads=dict(zip(self.outline.experts, loads)),
            lr=self.optimizer.param_groups[0]["lr"],
            tokens=sum(map(_count_tokens, self._batches)),
            skipped=not math.isfinite(loss + grad_norm),
            stop_requested=bool(any_stop),
        )

    def _drop_unused(self, names: list[str]) -> None:
        """As in plain PyTorch, a parameter that nothing used is not updated, nor decayed."""
        for name in names:
            if name in self.ledger.parameters:
                self.ledger.parameters[name].grad = None
        if news := [name for name in names if name not in self._reported_unused]:
            self._reported_unused.update(news)
            logger.warning(
                "No rank used %s in step %d. If that is intended, set requires_grad to False.",
                listed(news, limit=64),
                self.ledger.step,
            )

    def _apply(self, result: StepResult) -> None:
        if (factor := self.config.training.max_norm / (result.grad_norm + 1e-6)) < 1:
            grads.scale_gradients(self.ledger.parameters.values(), factor)
        self.optimizer.step()
        for layer, router in self.routers.items():
            load = result.loads[layer].to(self.mesh.device, non_blocking=True)
            router.rebalance(load, self.config.moe.bias_update_rate)

    def _skip_or_stop(self, result: StepResult) -> None:
        norms, control = result.grad_norms, self.world.control
        error = explain_non_finite(
            self.passes, control, self._batches, norms, result.loss, result.step
        )
        allowed = self.config.training.max_skipped_steps
        if self.progress.skipped_in_a_row >= allowed:
            raise ReductionError(
                f"{error}\nNo weight was changed. That makes {allowed + 1} such step(s) in a row, "
                f"and training.max_skipped_steps = {allowed}.",
                error.parameter,
            )
        logger.warning("%s\nThe step is skipped.", error)


def _count_tokens(batch: Batch) -> int:
    return int(batch["is_token"].sum()) if "is_token" in batch else batch["input_ids"].numel()
