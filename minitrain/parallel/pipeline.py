"""Pipeline parallelism. Stage `s` runs on pipeline rank `s % pp`.

A rank keeps one `Decoder` with the layers of all its stages, so the optimizer and checkpoints
know nothing of stages. Only hidden states travel: every rank reads the batch for itself.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from minitrain.config import Config
from minitrain.errors import ConfigError
from minitrain.models import Decoder
from minitrain.models.decoder import Stage
from minitrain.parallel.mesh import Mesh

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
    """Cut so that each stage takes an even share of the work left. The last cost is the head's."""
    before, layers, edges = [0, *accumulate(costs)], len(costs) - 1, [0]
    for left in range(stages, 1, -1):
        goal = before[edges[-1]] + (before[-1] - before[edges[-1]]) / left
        allowed = range(edges[-1] + 1, layers - left + 2)
        edges.append(min((abs(before[edge] - goal), edge) for edge in allowed)[1])
    return [*edges, layers]


def keep_only(model: Decoder, stages: Sequence[Stage]) -> None:
    if not stages[-1].last:
        model.model.mtp.clear()
    for number in list(model.model.layers):
        if not (number in model.model.mtp or any(int(number) in stage.layers for stage in stages)):
            del model.model.layers[number]
    if not (stages[0].first or (stages[-1].last and model.ends_with_embedding)):
        model.model.embed_tokens = None  # type: ignore[assignment]
    if not stages[-1].last:
        model.model.norm = model.lm_head = None  # type: ignore[assignment]


class Pipeline:
    def __init__(self, stages: Sequence[Stage], mesh: Mesh, dtype: torch.dtype) -> None:
        self.mesh, self.dtype, self.n_stages = mesh, dtype, len(stages)
        own = list(enumerate(stages))[mesh.rank("pp") :: mesh.dims.pp]
        self.modules = {index: _StageModule(stage) for index, stage in own}
        self._schedules: dict[tuple, Any] = {}

    def run(self, run: StageRun, count: int, hidden_shape: tuple[int, ...]) -> None:
        """Run `count` microbatches forward and, unless gradients are off, backward."""
        key = (count, hidden_shape, self.mesh.groups["pp"], training := torch.is_grad_enabled())
        if key not in self._schedules:
            # A schedule holds a buffer for each microbatch, so drop those of a replaced group,
            # and that of a batch size which training has left behind.
            self._schedules = {
                k: v
                for k, v in self._schedules.items()
                if k[2] is key[2] and not (training and k[3])
            }
            self._schedules[key] = self._schedule(count, hidden_shape)
        for module in self.modules.values():
            module.run = run
        numbers = torch.arange(count)
        step = self._schedules[key].step if training else self._schedules[key].eval
        first_input = (numbers,) if 0 in self.modules else ()
        step(*first_input, number=numbers, target=numbers, return_outputs=False)

    def _schedule(self, count: int, hidden_shape: tuple[int, ...]) -> Any:
        from torch.distributed import pipelining  # slow to import

        # With the shapes given, pipelining does not run the model once more to find them.
        hidden = torch.empty(hidden_shape, dtype=self.dtype, device="meta", requires_grad=True)
        number = torch.empty(1, dtype=torch.int64, device="meta")
        loss = torch.empty((), device="meta", requires_grad=True)
        stages = [
            pipelining.PipelineStage(
                module,
                index,
                self.n_stages,
                self.mesh.device,
                input_args=number if module.stage.first else hidden,
                output_args=loss if module.stage.last else hidden,
                group=self.mesh.groups["pp"],
            )
            for index, module in self.modules.items()
        ]
        # The last stage returns the loss itself, already divided by the count of labels.
        options: dict = {"loss_fn": lambda loss, _target: loss, "scale_grads": False}
        if len(stages) == 1:
            return pipelining.Schedule1F1B(stages[0], count, **options)
        return pipelining.ScheduleInterleaved1F1B([*stages], count, **options)


class _StageModule(nn.Module):
    """What pipelining takes for the stage. It hides FSDP, whose reductions stay in our hands."""

    run: StageRun

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, hidden: Tensor, number: Tensor) -> Tensor:
        return self.run(self.stage, int(number), None if self.stage.first else hidden)
