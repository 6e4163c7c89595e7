"""Forward passes with no gradient: for validation, tasks, a reference model and tracing a NaN."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from minitrain.data.batch import Batch, count_sequences
from minitrain.models.decoder import Stage
from minitrain.nn.predictions import HeadRequest, Predictions
from minitrain.training.batch import Microbatch
from minitrain.training.objective import Objective

if TYPE_CHECKING:
    from minitrain.training.engine import Engine


class SharedPrompts(Objective):
    """For `score`, where a sequence's documents begin alike."""

    shares_prompts = True

    def __init__(self, head: HeadRequest = Objective.head) -> None:
        self.head = head


@torch.inference_mode(False)
@torch.no_grad()
def each_microbatch(
    engine: "Engine",
    batch: Batch,
    objective: Objective,
    visit: Callable[[Microbatch, Predictions], None],
) -> None:
    """`visit` gets each microbatch's real sequences, on the ranks of the last pipeline stage."""
    if not batch.is_global:
        engine.world.control.raise_if_any(batch.fault)
    for guard in engine.guards:
        guard.before_score(batch)

    def forward(microbatch: Microbatch, stage: Stage, hidden: Tensor | None) -> Tensor:
        output = engine.passes.call_model(microbatch, stage, hidden, objective.head)
        if output.predictions and microbatch.indices:
            visit(microbatch, output.predictions.take(slice(len(microbatch.indices))))
        return output.hidden

    engine.reshard()
    with engine.model.evaluating():
        engine.passes.run(
            engine.split(batch, objective), forward, objective.head, objective.annotate
        )
    engine.reshard()


@torch.inference_mode(False)
def score(engine: "Engine", batch: Batch, objective: Objective) -> Predictions:
    """Each rank fills in what it has computed, and a sum over the ranks gives all the rest."""
    mesh, found = engine.mesh, list[tuple[int, Tensor]]()
    each_microbatch(
        engine, batch, objective, lambda m, p: found.append((m.indices[0], p.stacked()))
    )

    rows = {index: row for row, index in enumerate(batch.indices or range(count_sequences(batch)))}
    results = torch.zeros(*batch["input_ids"].shape, objective.head.channels, device=mesh.device)
    is_replica = batch.is_global and mesh.rank("sequence") > 0
    for first, values in [] if is_replica else found:  # [B, S, C]
        results[rows[first] :][: len(values)] = values
    dist.all_reduce(results, group=None if batch.is_global else mesh.groups["pp"])
    return Predictions.unstacked(results, objective.head)
