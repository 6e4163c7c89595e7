"""The few lines that say what is about to run."""

from collections.abc import Sequence

from minitrain.batch import BatchPlan
from minitrain.config import Config
from minitrain.models.decoder import Stage
from minitrain.models.info import ModelInfo
from minitrain.parallel import ParallelDims


def describe_layout(
    config: Config, outline: ModelInfo, dims: ParallelDims, stages: Sequence[Stage], plan: BatchPlan
) -> list[tuple[str, str]]:
    model = config.model.from_pretrained or f"{config.model.name} {config.model.flavor}"
    size = f"{outline.n_parameters:,} parameters"
    if outline.experts:
        size += f", {outline.n_active_parameters:,} active per token"
    lines = [
        ("job", config.job.description),
        ("model", f"{model}: {size}"),
        ("mesh", f"{dims.world_size} rank(s): {dims.describe()}"),
    ]
    if len(stages) > 1:
        layers = ", ".join(str(len(stage.layers)) for stage in stages)
        lines.append(
            ("stages", f"{config.parallelism.pipeline_parallel_schedule}: {layers} layers")
        )
    lines.append(("batch", f"{plan.describe()}; {config.training.seq_len} tokens a row"))
    if config.training.global_batch_size < 0:
        lines.append(("", "training.global_batch_size is unset, so the result depends on the mesh"))
    return lines


def as_table(lines: Sequence[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in lines)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in lines if text)
