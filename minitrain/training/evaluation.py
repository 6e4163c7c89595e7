"""Validation: each term's sum over all the data, divided by its count."""

from collections import Counter
from collections.abc import Iterable

import torch
import torch.distributed as dist

from minitrain.batch import Batch
from minitrain.training.microbatches import Goal, MicrobatchRunner, StepSums
from minitrain.training.objectives import Objective


def validate(
    runner: MicrobatchRunner, objective: Objective, batches: Iterable[Batch]
) -> dict[str, float]:
    goal, sums, counts = Goal(objective), StepSums(), Counter[str]()
    modes = {module: module.training for module in runner.model.modules()}
    runner.model.eval()
    try:
        for batch in batches:
            runner.evaluate(batch, goal, sums)
            counts.update(goal.divisors(batch))
    finally:
        for module, mode in modes.items():
            module.training = mode
    zero = torch.zeros((), dtype=torch.float64, device=runner.mesh.device)
    totals = torch.stack([sums.terms.get(name, zero) for name in objective.terms])
    dist.all_reduce(totals)
    return {name: x / (counts[name] or 1) for name, x in zip(objective.terms, totals.tolist())}
