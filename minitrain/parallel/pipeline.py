"""Pipeline parallelism. Stage `s` runs on pipeline rank `s % pp`.

A rank keeps one `Decoder` with the layers of all its stages, so the optimizer and checkpoints
know nothing of stages. Only hidden states travel, and with them in one tensor whatever blocks pass
to later stages: every rank reads the batch for itself.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minitrain.config import Config
from minitrain.errors import ConfigError
from minitrain.models import Decoder
from minitrain.models.decoder import Stage
from minitrain.parallel.mesh import Mesh
from minitrain.parallel.schedule import Pass, program

# Runs one stage on the microbatch of that number, given the hidden states of the stage before.
StageRun = Callable[[Stage, int, Tensor | None], Tensor]


def plan_stages(model: Decoder, config: Config) -> list[Stage]:
    settings, layers = config.parallelism, model.config.num_hidden_layers
    degree, sizes = settings.pipeline_parallel_degree, settings.pipeline_parallel_stage_layers
    if degree == 1:
        return [Stage(range(layers))]
    schedule = settings.pipeline_parallel_schedule
    fewest = degree if schedule == "1F1B" else 2 * degree
    if sizes:
        key = f"parallelism.pipeline_parallel_stage_layers = {list(sizes)}"
        if len(sizes) % degree or (len(sizes) == degree) != (schedule == "1F1B"):
            wanted = fewest if schedule == "1F1B" else f"{fewest}, {fewest + degree}, ..."
            raise ConfigError(f"{key} has {len(sizes)} stages; {schedule} here takes {wanted}.")
        if sum(sizes) != layers or 0 in sizes[1:-1]:
            raise ConfigError(
                f"{key} must add up to the model's {layers} layers, "
                "with at least one in each stage but the first and the last."
            )
        edges = [0, *accumulate(sizes)]
    elif layers < fewest:
        raise ConfigError(
            f"parallelism.pipeline_parallel_degree = {degree} makes {fewest} stages under "
            f"{schedule}, more than the model's {layers} layers. "
            f"Use at most {max(layers * degree // fewest, 1)}."
        )
    else:
        edges = _balanced_edges(model.layer_flops(config.training.seq_len), fewest)
    return [
        Stage(range(start, stop), first=index == 0, last=index == len(edges) - 2)
        for index, (start, stop) in enumerate(pairwise(edges))
    ]


def _balanced_edges(costs: Sequence[int], stages: int) -> list[int]:
    """Each stage takes an even share of the work left. The last cost is the head's."""
    before, layers, edges = [0, *accumulate(costs)], len(costs) - 1, [0]
    for left in range(stages, 1, -1):
        goal = before[edges[-1]] + (before[-1] - before[edges[-1]]) / left
        allowed = range(edges[-1] + 1, layers - left + 2)
        edges.append(min((abs(before[edge] - goal), edge) for edge in allowed)[1])
    return [*edges, layers]


def keep_only(model: Decoder, stages: Sequence[Stage]) -> None:
    kept = {number for stage in stages for number in stage.layers} | model.extra_blocks.keys()
    dropped = [f"model.layers.{number}" for number, _ in model.blocks() if number not in kept]
    for name in dropped + ([] if stages[-1].last else model.extra_parts):
        parent, _, last = name.rpartition(".")
        delattr(model.get_submodule(parent), last)
    if not (stages[0].first or (stages[-1].last and model.ends_with_embedding)):
        model.model.embed_tokens = None  # type: ignore[assignment]
    if not stages[-1].last:
        model.model.norm = model.lm_head = None  # type: ignore[assignment]


class Pipeline:
    """Memory follows the passes in flight, and not the number of microbatches."""

    def __init__(self, stages: Sequence[Stage], mesh: Mesh, dtype: torch.dtype) -> None:
        self.stages, self.mesh, self.dtype = stages, mesh, dtype

    def run(
        self,
        forward: StageRun,
        before_backward: Callable[[Stage, bool], None],
        count: int,
        shapes: Sequence[tuple[int, ...]],
    ) -> None:
        """Run `count` microbatches forward and, unless gradients are off, backward.
        `before_backward` hears of each pass's stage, and whether it is this rank's last.
        `shapes` are those of the stages' inputs."""
        group, training = self.mesh.groups["pp"], torch.is_grad_enabled()
        degree, rank = group.size(), group.rank()
        inbox: dict[Pass, tuple[Tensor, Any]] = {}
        in_flight: dict[Pass, tuple[Tensor | None, Tensor]] = {}  # each one's input and output
        sends: deque[Any] = deque()
        result: Any = None
        actions = program(degree, len(self.stages) // degree, rank, count)
        last = [action for action in actions if isinstance(action, Pass)][-1]

        def take(one: Pass) -> Tensor | None:
            tensor, arrival = inbox.pop(one, (None, None))
            if arrival:
                arrival.wait()
            return tensor

        def run_pass(one: Pass) -> Tensor | None:
            if one.backward:
                hidden, output = in_flight.pop(one._replace(backward=False))
                before_backward(self.stages[one.stage], one == last)
                output.backward(take(one))  # the last stage's output is the loss
                return None if hidden is None else hidden.grad
            if (hidden := take(one)) is not None:
                hidden.requires_grad_(training)
            output = forward(self.stages[one.stage], one.microbatch, hidden)
            if training:
                in_flight[one] = hidden, output
            return output.detach()

        for action in actions:
            if (action if isinstance(action, Pass) else action.needed_by).backward and not training:
                continue
            if isinstance(action, Pass):
                result = run_pass(action)
                continue
            shape = shapes[action.needed_by.stage + action.needed_by.backward]
            if action.source != rank:
                buffer = torch.empty(shape, dtype=self.dtype, device=self.mesh.device)
                arrival = dist.irecv(buffer, group=group, group_src=action.source)
                inbox[action.needed_by] = buffer, arrival
            elif action.target != rank:
                self._check(result, shape, action.needed_by)
                sends.append(dist.isend(result.contiguous(), group=group, group_dst=action.target))
                if len(sends) > degree:  # a send holds its tensor until it is waited for
                    sends.popleft().wait()
            else:
                inbox[action.needed_by] = result, None
        for send in sends:
            send.wait()

    def _check(self, hidden: Tensor, shape: tuple[int, ...], needed_by: Pass) -> None:
        """The receiver would take the bytes for what it expects."""
        if (hidden.shape, hidden.dtype) != (shape, self.dtype):
            raise ConfigError(
                f"Pipeline stage {needed_by.stage} expects {self.dtype} of shape {list(shape)}, "
                f"and the stage before gives {hidden.dtype} of shape {list(hidden.shape)}. A block "
                "must return hidden states of its input's dtype and shape."
            )
