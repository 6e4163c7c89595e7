"""The engine: a model on a mesh. It knows no data, folder or loop, so a run may have several.

A step is `forward_backward`, `reduce_gradients` and `step`. Every rank makes the same calls.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minitrain import rng, torch_private
from minitrain.config import Config
from minitrain.data.batch import Batch, count_tokens, to_device
from minitrain.data.sharing import padded_width
from minitrain.errors import ConfigError, MinitrainError
from minitrain.models.decoder import Stage
from minitrain.nn.predictions import Predictions
from minitrain.parallel import ShardedModel, fsdp, grads
from minitrain.runtime.world import World
from minitrain.training import generation, scoring
from minitrain.training.batch import BatchPlan, Microbatch
from minitrain.training.loss import AuxiliaryLoss, LoadBalancing, Loss, ZLoss
from minitrain.training.objective import NextToken, Objective, prepared
from minitrain.training.passes import Passes
from minitrain.training.reducer import Reducer
from minitrain.training.sampler import Completion, Sampling
from minitrain.training.step import Guard, StepResult, StepState
from minitrain.training.sums import numbers, sum_over_ranks
from minitrain.training.usage import Usage


class Engine:
    optimizer: torch.optim.Optimizer
    """Only an engine that is trained has one."""

    def __init__(
        self,
        config: Config,
        sharded: ShardedModel,
        world: World,
        plan: BatchPlan,
        reducer: Reducer,
        auxiliary: Sequence[AuxiliaryLoss] = (),
    ) -> None:
        self.config, self.world, self.plan, self.reducer = config, world, plan, reducer
        self.model, self.info, self.mesh = sharded.model, sharded.info, sharded.mesh
        self.dtype, self.compiled = sharded.dtype, sharded.compiled
        self.auxiliary = [LoadBalancing(), ZLoss(), *auxiliary]
        # Code that reads hidden states may count on each token being where the batch has it.
        self._may_read_any_token = self.model.is_custom or bool(auxiliary)
        self.shares_prompts = self.info.shares_prompts and not self._may_read_any_token
        for loss in self.auxiliary:
            loss.setup(self.info)
        reducer.attach(sharded)
        self.passes = Passes(sharded, reducer, world.watch)
        self.usage = Usage(sharded, reducer.fsdp_reduces)
        self.guards: list[Guard] = []
        self.state, self.is_validating = StepState(), False

    # ---- Training

    @torch.inference_mode(False)
    @torch.enable_grad()
    def forward_backward(self, batch: Mapping[str, Any], objective: Objective, step: int) -> None:
        """Add the gradient of the batch's mean loss. `step` seeds any random numbers."""
        self.state.number = self.world.watch.step = step
        batch, loss = Batch.of(batch), Loss(objective, self.auxiliary, self.config)
        batch, divisors = self._begin_batch(batch, loss)
        key = self.config.training.seed, step, len(self.state.batches)

        def forward(microbatch: Microbatch, stage: Stage, hidden: Tensor | None) -> Tensor:
            anchors, is_replica = self.passes.anchors, self.mesh.rank("sequence") > 0
            seeding = self.reducer.forward_pass(*key, microbatch.indices.start)
            with seeding, anchors.recording(stage, hidden) as hidden:
                output = self.passes.call_model(microbatch, stage, hidden, loss.head)
            real = to_device(microbatch.real, self.mesh.device)
            value, means = loss(output, real, divisors, is_replica)
            self.state.terms.add(means)
            for layer, report in output.routing.items():
                self.state.loads[layer] = self.state.loads.get(layer, 0) + report.load
            return anchors.to_backpropagate(None if stage.last else output.hidden, value)

        try:
            with rng.seeding_torch(self.mesh.device, *key, self.world.rank):
                microbatches = self.split(batch, objective, key)
                self.passes.run(microbatches, forward, loss.head, objective.annotate)
            with self.world.watch.phase("gradient reduction"):
                self.reducer.after_backward()
        except BaseException:  # Ctrl-C too: the step begins again, with no half-made gradient
            self.reset()
            raise

    def reduce_gradients(self) -> None:
        for guard in self.guards:
            guard.before_reduce()
        with self.world.watch.phase("gradient reduction"):
            self.reducer.reduce()

    @torch.inference_mode(False)
    def step(self, stop: bool = False) -> StepResult:
        """Clip, step the optimizer, move the routing bias, and zero the gradients. If any rank
        passes `stop`, the result says so on all."""
        votes = {key: x for guard in self.guards for key, x in guard.before_update().items()}
        try:
            with self.world.watch.phase("update"):
                result, totals = self._add_up(votes | {"stop": [stop]})
                for guard in self.guards:
                    guard.check_result(result, totals)
                if not result.skipped:
                    self._update(result, self.usage.unused(totals["used"], result.grad_norms))
        finally:
            self.reset()
        self.state.number += 1
        return result

    def reset(self) -> None:
        """Forget the step under way, and its gradients."""
        self.reshard()
        torch_private.drop_fsdp_gradients(self.reducer.units)
        for parameter in self.usage.parameters.values():
            parameter.grad = None
        self.usage.used.clear()
        self.state = StepState(self.state.number)
        self.reducer.reset()
        for guard in self.guards:
            guard.reset()

    # ---- Without gradients

    def score(self, batch: Mapping[str, Any], objective: Objective | None = None) -> Predictions:
        """The head's results for each token of these sequences, on every rank that has them."""
        return scoring.score(self, Batch.of(batch), objective or NextToken())

    def generate(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling
    ) -> list[list[Completion]]:
        """Each prompt's completions, on every rank."""
        return generation.generate(self, prompts, sampling)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """So that an objective's `prepare` can tell that its batch belongs to no step."""
        self.is_validating = True
        try:
            with self.model.evaluating():
                yield
        finally:
            self.is_validating = False

    # ---- The parts of a step

    def local_indices(self, global_batch_size: int) -> list[int]:
        return self.plan.local_indices(self.mesh.dp_rank, global_batch_size)

    def counts_here(self, batch: Batch) -> bool:
        """Whether this rank counts the batch, so that a sum over ranks has each sequence once."""
        is_replica = self.mesh.rank("pp") or self.mesh.rank("sequence")
        return not is_replica and not (batch.is_global and self.mesh.dp_rank)

    def reshard(self) -> None:
        """A forward pass with no backward, or one that failed, leaves weights gathered."""
        fsdp.reshard(self.model)

    def split(self, batch: Batch, objective: Objective, key: tuple = ()) -> list[Microbatch]:
        """In training, `key` has the seed and what else tells this batch from all others."""
        parts = self.plan.split(batch, self.mesh.dp_rank)
        if key:
            parts = [part.with_random_bits(key[0], f"batch {key[1:]}") for part in parts]
        # A bitwise run takes its one width from the global batch.
        has_width = batch.is_global or not self.config.training.is_bitwise
        may_share = objective.shares_prompts and has_width and "positions" in batch
        if not may_share or self._may_read_any_token:
            return parts
        # Each width costs a compilation. On a GPU, attention with a mask is always compiled.
        is_compiled = self.passes.compiles or self.mesh.device.type == "cuda"
        # The load-balancing loss is a sum over sequences, so it needs them apart.
        packs = self.shares_prompts and not (self.info.experts or self.plan.has_one_shape)
        # A sum of several lengths varies less, so it meets fewer of the widths.
        steps = (8 if packs and self.plan.microbatch_size > 2 else 4) if is_compiled else 32
        width = partial(padded_width, multiple=self.mesh.groups["sequence"].size(), steps=steps)
        return self.plan.shared(batch, parts, self.shares_prompts, width, packs)

    def _begin_batch(self, batch: Batch, loss: Loss) -> tuple[Batch, dict[str, float]]:
        """One all-reduce gives the global batch's divisors, and shows that the ranks agree."""
        self.reshard()
        batch = prepared(loss.objective, batch)
        errors: list[MinitrainError | None] = [batch.fault]
        if not batch.fault:
            errors += [guard.before_forward(batch, loss.objective) for guard in self.guards]
            own = [count_tokens(batch), *loss.counts(batch).values()]
        error = next(filter(None, errors), None)
        votes = {
            "failed": [error is not None],
            "global": [batch.is_global],
            "counts": own if self.counts_here(batch) and not error else [0] * (1 + len(loss.terms)),
            "freezing": self.usage.freezing(),
        }
        with self.world.watch.phase("forward"):
            totals = sum_over_ranks(votes, self.mesh.device)
            if totals["failed"]:
                self.world.control.raise_if_any(error)
            if 0 < totals["global"] < self.world.size:
                raise ConfigError(
                    "Override next_batch() and forward_backward() on all ranks or none."
                )
            trained = self.usage.agree_on_trained(
                totals["freezing"], self.world.control, self.state.number
            )
        self.passes.anchors.set_trained(trained)
        tokens, *divisors = totals["counts"].tolist()
        self.state.batches.append(batch)
        self.state.tokens += int(tokens)
        self.state.names = list(dict.fromkeys([*self.state.names, *loss.logged]))
        return batch, dict(zip(loss.terms, divisors))

    def _add_up(self, votes: Mapping[str, Sequence[float]]) -> tuple[StepResult, dict[str, Tensor]]:
        """One all-reduce sums the loss, each gradient's norm, the experts' loads and `votes`."""
        state, device, experts = self.state, self.mesh.device, self.info.experts
        self.reshard()
        parts = {
            "terms": state.terms.digits(state.names, device),
            "squares": self.reducer.squared_norms(),
            "used": self.usage.used_or_frozen(),
            **{f"load {layer}": state.loads.get(layer, [0] * n) for layer, n in experts.items()},
        }
        totals = sum_over_ranks({**parts, **votes}, device)
        terms = dict(zip(state.names, numbers(totals["terms"])))
        loss, grad_norm = terms.pop("loss"), float(totals["squares"].sum().sqrt())
        result = StepResult(
            step=state.number,
            loss=loss,
            balance_loss=terms.pop("aux_loss"),
            grad_norm=grad_norm,
            grad_norms=dict(zip(self.usage.names, totals["squares"].sqrt().tolist())),
            loads={layer: totals[f"load {layer}"] for layer in experts},
            lr=float(self.optimizer.param_groups[0].get("lr", math.nan)),
            tokens=state.tokens,
            skipped=not math.isfinite(loss + grad_norm),
            stop_requested=bool(totals["stop"]),
            metrics=terms,
        )
        return result, totals

    def _update(self, result: StepResult, unused: list[str]) -> None:
        parameters = self.usage.parameters
        for name in parameters.keys() & unused:  # as in plain PyTorch: not updated, nor decayed
            parameters[name].grad = None
        grads.clip(parameters.values(), result.grad_norm, self.config.training.max_norm)
        with self.reducer.stepping(self.optimizer):
            self.optimizer.step()
        self.model.rebalance(result.loads, self.config.moe.bias_update_rate or 0.0)
