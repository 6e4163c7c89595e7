"""Trace a NaN or an infinity to its source. This runs only after a step has gone wrong."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from minitrain.batch import Batch
from minitrain.errors import ReductionError, listed
from minitrain.parallel.world import Channel
from minitrain.passes import Passes


def explain_non_finite(
    passes: Passes,
    channel: Channel,
    batches: Sequence[Batch],
    names: list[str],
    spoiled: list[str],
    step: int,
) -> ReductionError:
    """`spoiled` are those of all `names` whose gradient is not finite. All ranks call this."""
    # A NaN born in forward spoils every gradient, so the gradients cannot tell where it was.
    found = {name for mine in channel.gather(_replay(passes, batches)) for name in mine}
    if source := next((name for name in names if name in found), None):
        where = "Its module is the first whose output is not finite: check its weights and input."
    else:
        # Backward runs from the last parameter to the first, and spoils all that follow a NaN.
        source = (spoiled or names)[-1]
        where = "The forward pass is finite, and backward reaches this parameter first."
    others = [name for name in reversed(spoiled) if name != source]
    samples = [sample for batch in batches for sample in batch.get("samples", ())]
    lines = [
        f"The parameter {source} has a non-finite gradient (NaN or infinity) in step {step}.",
        where,
        f"Also affected: {listed(others)}." if others else "",
        f"Samples in the batch: {listed(samples, limit=64)}." if samples else "",
    ]
    return ReductionError("\n".join(filter(None, lines)), source)


def _replay(passes: Passes, batches: Sequence[Batch]) -> list[str]:
    """For the first module with a non-finite output on this rank, its first parameter."""
    found: list[str] = []

    def inspect(name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        value = output[0] if isinstance(output, tuple) else output
        if not found and isinstance(value, torch.Tensor) and not value.isfinite().all():
            found.append(name)

    names = {parameter: name for name, parameter in passes.model.named_parameters()}
    hooks = [
        module.register_forward_hook(partial(inspect, names[first]))
        for module in passes.model.modules()
        if (first := next(module.parameters(), None)) is not None
    ]
    try:
        with torch.compiler.set_stance("force_eager"):
            for batch in batches:
                passes.evaluate(batch)
    finally:
        for hook in hooks:
            hook.remove()
    return found
