"""Check a config for any world size, and show its mesh, batch, checkpoint size and memory per rank.

Takes --config FILE and overrides, as `minitrain train` does. Needs no GPU and reads no data.
"""

import argparse
from contextlib import suppress

from minitrain.batch import BatchPlan
from minitrain.checkpoint.state import count_bytes, declare_tensors
from minitrain.cli.arguments import count, size_in_bytes
from minitrain.cli.plan.memory import Memory, memory_of, planned_dtype
from minitrain.config import Config, load_config, with_settings
from minitrain.errors import ConfigError, in_bytes
from minitrain.models.info import ModelInfo
from minitrain.optim.groups import assign_groups, build_optimizer
from minitrain.parallel import ParallelDims
from minitrain.parallel.pipeline import plan_stages
from minitrain.training.memory import optimizer_bytes
from minitrain.training.objectives import build_objective
from minitrain.training.setup import whole_model
from minitrain.training.summary import as_table, describe_layout, doubts


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="minitrain plan", description=__doc__, allow_abbrev=False)
    parser.add_argument("--world-size", type=count, help="default: the fewest ranks that fit")
    parser.add_argument("--device-memory", type=size_in_bytes, help="such as 80GiB")
    options, overrides = parser.parse_known_args(arguments)
    config = load_config(overrides)
    world_size = options.world_size or ParallelDims.smallest(config.parallelism).world_size
    dims = ParallelDims.of(config.parallelism, world_size)
    plan, (model, _) = BatchPlan.of(config, dims.dp), whole_model(config, planned_dtype(config))
    groups = assign_groups(model, config.optimizer)
    build_optimizer(dict(model.named_parameters()), groups, config.optimizer)
    build_objective(config.objective)
    info = ModelInfo.of(model, config.training.seq_len)

    memories = [memory_of(config, world_size, rank) for rank in range(dims.pp)]
    fullest = max(range(dims.pp), key=lambda rank: memories[rank].total)
    memory = memories[fullest]
    left_out = info.base_names if config.model.from_pretrained else ()
    saved = count_bytes({k: x for k, x in declare_tensors(info, None).items() if k not in left_out})
    saved += optimizer_bytes(model, groups, config.optimizer)
    lines = [
        *describe_layout(config, info, dims, plan_stages(model, config), plan),
        ("compute", str(planned_dtype(config)).removeprefix("torch.")),
        ("checkpoint", in_bytes(saved)),
    ]
    print(as_table(lines))
    for doubt in doubts(config, model.config.max_position_embeddings, plan):
        print(f"Warning: {doubt}")
    print(f"\nMemory of rank {fullest * world_size // dims.pp}, which needs the most:")
    print(_memory_table(memory))
    if options.device_memory is None:
        return
    if memory.total <= options.device_memory:
        spare = in_bytes(options.device_memory - memory.total)
        print(f"\nIt fits in {in_bytes(options.device_memory)}, with about {spare} to spare.")
        return
    print(f"\nIt does not fit in {in_bytes(options.device_memory)}.")
    savings = _savings(
        with_settings(config, {"training.global_batch_size": plan.rows}), dims, fullest, memory
    )
    for saved, setting in savings[:3]:
        most = " the most," if setting == savings[0][1] else ""
        print(f"  {setting} would save{most} about {in_bytes(saved)}")
    if not savings:
        print("  No one setting saves more. Use more ranks.")


def _memory_table(memory: Memory) -> str:
    exact = {"weights": memory.weights, "gradients": memory.gradients}
    exact["optimizer state"] = memory.optimizer
    rows = [(name, size, f"{size:,} bytes") for name, size in exact.items()]
    rows += [
        ("activations", memory.activations, "estimate; assumes balanced routing, no compiling"),
        (
            "working memory",
            memory.working,
            "estimate; gathered weights, unreduced gradients, logits",
        ),
        ("total", memory.total, "estimate"),
    ]
    return "\n".join(f"  {name:<16}{in_bytes(size):>12}  ({note})" for name, size, note in rows)


def _savings(config: Config, dims: ParallelDims, rank: int, now: Memory) -> list[tuple[int, str]]:
    """What each single change would save on that pipeline rank, the largest saving first."""
    changes = {
        "activation_checkpoint.mode": "full",
        "training.local_batch_size": 1,
        "optimizer.state_dtype": "float8",
        "parallelism.fsdp_reshard_after_forward": "default",
        "parallelism.data_parallel_replicate_degree": 1,
        "parallelism.tensor_parallel_degree": 2 * dims.tp,
        "parallelism.context_parallel_degree": 2 * dims.cp,
        "parallelism.expert_parallel_degree": 2 * dims.ep,
    }
    savings = []
    for key, value in changes.items():
        with suppress(ConfigError):  # a change that this model or world does not allow
            if (changed := with_settings(config, {key: value})) != config:
                after = memory_of(changed, dims.world_size, rank)
                savings.append((now.total - after.total, f"--{key} {value}"))
    return sorted((pair for pair in savings if pair[0] > 0), reverse=True)
