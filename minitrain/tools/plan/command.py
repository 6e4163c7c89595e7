"""Check a config for any world size, and show its mesh, memory and traffic, or search for a layout.

Takes --config FILE and overrides, as `minitrain train` does. Needs no GPU and reads no data.
"""

import argparse
import dataclasses
import json
import shlex
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch

from minitrain.checkpoint.state import count_bytes, declare_tensors
from minitrain.config import Config, load_config, with_settings
from minitrain.config.load import settings_in
from minitrain.errors import ConfigError, in_bytes, listed
from minitrain.guards.memory import optimizer_bytes
from minitrain.hooks.summary import as_table, config_warnings, describe_layout
from minitrain.models.info import ModelInfo
from minitrain.optim.groups import Assignment, assign_groups, build_optimizer
from minitrain.parallel import ParallelDims
from minitrain.parallel.dims import check_world_size
from minitrain.tools.arguments import count, size_in_bytes
from minitrain.tools.plan import speed
from minitrain.tools.plan.memory import (
    MOST_PIPELINE_RANKS,
    Memory,
    exact_memory,
    fullest_rank,
    layout_of,
)
from minitrain.tools.plan.parts import Layout, ModelParts
from minitrain.tools.plan.sampling import copy_bytes
from minitrain.tools.plan.search import EXACT_NUMERICS, USABLE_MEMORY, Search
from minitrain.tools.plan.speed import DEVICES, Hardware
from minitrain.tools.plan.traffic import AxisGroup, most_traffic
from minitrain.training.build.defaults import report_idle_keys

MOST_LAYOUTS, MOST_BYTES = 100, 2**50
LIMITS = {
    "training.seq_len": 2**24,
    "training.global_batch_size": 2**24,
    "training.local_batch_size": 2**24,
    "parallelism.pipeline_parallel_degree": MOST_PIPELINE_RANKS,
}


def main(arguments: list[str]) -> None:
    options, overrides = _parse(arguments)
    config = load_config(overrides)
    world_size = options.world_size or ParallelDims.smallest(config.parallelism).world_size
    _check_limits(config, world_size)
    parts = ModelParts(config)
    hardware = _hardware(options, parts.dtype)
    groups = assign_groups(parts.model, config.optimizer)
    build_optimizer(dict(parts.model.named_parameters()), groups, config.optimizer)
    info = parts.info
    _report_idle_keys(parts, groups)
    if hardware and options.search:
        search = Search(parts, world_size, hardware, pinned=settings_in(overrides))
        _show_search(search, options.top or 5, info)
        return

    layout = layout_of(parts, config, world_size)
    rank, _ = fullest_rank(parts, layout)
    memory = exact_memory(parts, layout, rank)
    tensors = declare_tensors(info, None)
    saved = count_bytes({name: x for name, x in tensors.items() if name not in parts.unsaved})
    saved += optimizer_bytes(parts.model, groups, config.optimizer)
    lines = [
        *describe_layout(config, info, layout.dims, layout.stages, layout.batch),
        ("compute", str(parts.dtype).removeprefix("torch.")),
        ("checkpoint", in_bytes(saved)),
        *_costs(parts, layout, hardware, info),
    ]
    print(as_table(lines))
    context = parts.model.config.max_position_embeddings
    for warning in (
        *config_warnings(config, context, layout.batch),
        *_crossings(layout, options.ranks_per_host),
    ):
        print(f"Warning: {warning}")
    print(f"\nMemory of rank {rank * world_size // layout.dims.pp}, which needs the most:")
    print(_memory_table(memory, parts.on_cpu))
    if memory.save_copy and not parts.on_cpu:
        ranks = min(options.ranks_per_host, world_size)
        print(
            f"\nThe async save also keeps {in_bytes(memory.save_copy)} of pinned host memory for "
            f"this rank, or {in_bytes(ranks * memory.save_copy)} on a host of {ranks} like it."
        )
    if config.validation.prompts and (copy := copy_bytes(parts, layout)):
        print(
            f"\nBetween steps, validation.prompts needs a full copy of {in_bytes(copy)} "
            "on each rank."
        )
    if room := hardware.memory if hardware else options.device_memory:
        _show_fit(parts, layout, memory.total, room)
    _show_assumptions(parts, hardware)


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(prog="minitrain plan", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--world-size", type=count, help="default: the fewest ranks that fit")
    add("--ranks-per-host", type=count, default=8, help="default: 8")
    add("--device", type=str.upper, choices=DEVICES, help="to estimate a step's time")
    add("--device-memory", type=size_in_bytes, help="such as 80GiB")
    add("--device-tflops", type=_tflops, help="the peak, in place of the device's")
    add("--host-bandwidth", type=size_in_bytes, help="a rank's, a second, one way: such as 450GB")
    add("--network-bandwidth", type=size_in_bytes, help="likewise between hosts: such as 50GB")
    add("--search", action="store_true", help="list the fastest layouts that fit; overrides stay")
    add("--top", type=count, help=f"how many; default: 5, at most {MOST_LAYOUTS}")
    options, overrides = parser.parse_known_args(arguments)
    needs = dict.fromkeys(["device_tflops", "host_bandwidth", "network_bandwidth"], ("device",))
    for name, others in (needs | {"top": ("search",), "search": ("world_size", "device")}).items():
        if getattr(options, name) and not all(getattr(options, other) for other in others):
            message = f"--{name} needs {listed(f'--{other}' for other in others)}"
            parser.error(message.replace("_", "-"))
    if (options.top or 0) > MOST_LAYOUTS:
        parser.error(f"--top {options.top} is past the limit of {MOST_LAYOUTS}")
    for name in ("device_memory", "host_bandwidth", "network_bandwidth"):
        if (size := getattr(options, name)) is not None and not 1 <= size <= MOST_BYTES:
            parser.error(f"--{name.replace('_', '-')} must be from 1B to {in_bytes(MOST_BYTES)}")
    return options, overrides


def _check_limits(config: Config, world_size: int) -> None:
    """Past these, tensors' sizes overflow, or the search does not end."""
    check_world_size(world_size)
    for key, limit in LIMITS.items():
        if (value := attrgetter(key)(config)) > limit:
            raise ConfigError(f"{key} = {value} is past plan's limit of {limit:,}.")


def _report_idle_keys(parts: ModelParts, groups: dict[str, Assignment]) -> None:
    config, routers = parts.config, parts.model.trained_routers().values()
    if config.training.reads_all_data or config.lr_scheduler.continues_run:
        # The data or a checkpoint gives its length, so no key can be said to come too late.
        endless = dataclasses.replace(config.training, steps=sys.maxsize)
        config = dataclasses.replace(config, training=endless)
    report_idle_keys(config, parts.info, groups, any(list(r.buffers()) for r in routers), None)


def _tflops(text: str) -> float:
    with suppress(ValueError):
        if 1e-9 < float(text) < 1e9:
            return float(text) * 1e12
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of TFLOP/s, such as 989")


def _hardware(options: argparse.Namespace, dtype: torch.dtype) -> Hardware | None:
    if not options.device:
        return None
    device = DEVICES[options.device]
    if dtype == torch.float32:
        device = dataclasses.replace(device, flops=device.float32_flops)
    given = {
        "memory": options.device_memory,
        "flops": options.device_tflops,
        "host_bandwidth": options.host_bandwidth,
        "network_bandwidth": options.network_bandwidth,
        "ranks_per_host": options.ranks_per_host,
    }
    return dataclasses.replace(device, **{k: x for k, x in given.items() if x})


def _costs(
    parts: ModelParts, layout: Layout, hardware: Hardware | None, info: ModelInfo
) -> Iterator[tuple[str, str]]:
    if sent := most_traffic(parts, layout):
        by_axis = ", ".join(f"{axis} {in_bytes(size)}" for axis, size in sent.items())
        yield "traffic", f"{by_axis}, sent by a rank in a step"
    if layout.dims.pp > 1:
        idle = speed.idle_share(layout)
        yield "bubble", f"{idle / (1 + idle):.1%} of the step"
    if hardware:
        seconds = speed.step_seconds(parts, layout, hardware)
        tokens = layout.batch.global_batch_size * parts.width / layout.dims.world_size
        mfu = tokens * info.flops_per_token / (seconds * hardware.flops)
        yield "step", f"about {seconds:.3g} s, or {mfu:.0%} MFU"


def _crossings(layout: Layout, ranks_per_host: int) -> Iterator[str]:
    """The axes whose collectives every layer waits for."""
    dims = layout.dims
    for axis, keys in {"tp": ["tp"], "cp": ["cp"], "ep": ["ep", "etp"]}.items():
        group = AxisGroup.of(axis, dims)
        if group.on_one_host(dims.world_size, ranks_per_host) < group.ranks:
            settings = listed(dims.setting(key) for key in keys if getattr(dims, key) > 1)
            yield (
                f"With {settings}, groups cross hosts of {ranks_per_host} ranks "
                "(--ranks-per-host), so layers wait for the network. --search compares layouts."
            )


def _show_search(search: Search, top: int, info: ModelInfo) -> None:
    parts, hardware, layouts = search.parts, search.hardware, search.best(top)
    where = f"{search.world_size} rank(s), in {USABLE_MEMORY:.0%} of {in_bytes(hardware.memory)}"
    if not layouts:
        raise ConfigError(
            f"No layout of {search.sequences} sequences fits on {where}. Try another --world-size, "
            "fewer overrides of the layout, or --optimizer.state_dtype float8."
            + (f"\nOne that would is refused: {search.refusal}" if search.refusal else "")
        )
    print(f"The fastest layouts for {search.sequences} sequences a step that fit on {where}.")
    if parts.exact:
        print("The microbatch and the TP, CP and ETP degrees stay: an exact run depends on them.")
    print("Add one's flags to this command's --config and overrides.")
    for place, layout in enumerate(layouts, start=1):
        config, dims, batch, stages = layout
        settings = config.activation_checkpoint
        recompute = f" {settings.selective_ac_option}" * (settings.mode == "selective")
        passes = f"{batch.microbatches} microbatch(es) of {batch.microbatch_size}"
        passes += f", {len(stages) // dims.pp} stage(s) a rank" * (dims.pp > 1)
        lines = [
            ("batch", f"{passes}; recomputation: {settings.mode}{recompute}"),
            ("memory", in_bytes(fullest_rank(parts, layout)[1].total)),
            *_costs(parts, layout, hardware, info),
            ("flags", _as_flags(search.changes(layout)) or "(none: the config as it is)"),
        ]
        print(f"\n{place}. {dims.describe()}\n{textwrap.indent(as_table(lines), '   ')}")
    _show_assumptions(parts, hardware)


def _as_flags(settings: dict[str, Any]) -> str:
    words = []
    for key, value in settings.items():
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        words += [f"--{key}", text]
    return shlex.join(words)


def _show_assumptions(parts: ModelParts, hardware: Hardware | None) -> None:
    model = parts.model.config
    is_grouped = model.kv_heads < model.num_attention_heads
    if is_grouped and parts.dtype == torch.float32 and not parts.on_cpu:
        print("\nNot counted: in float32, a GPU repeats GQA's key-value heads for each query head.")
    if not hardware:
        return
    if parts.generates or parts.beside:
        print("\nNot in the time: generation, and a teacher's or a reference's forward passes.")
    text = (
        f"Times are estimates, and have not been compared with a run on GPUs. They assume "
        f"{speed.COMPUTE_SHARE:.0%} of {hardware.flops / 1e12:g} TFLOP/s; "
        f"{speed.BANDWIDTH_SHARE:.0%} of a rank's {hardware.memory_bandwidth / 1e9:.0f} GB/s to "
        f"its memory, {hardware.host_bandwidth / 1e9:.3g} GB/s within a host of "
        f"{hardware.ranks_per_host} and {hardware.network_bandwidth / 1e9:.3g} GB/s between hosts; "
        f"{speed.SECONDS_PER_CALL * 1e6:.0f} us for a collective and "
        f"{speed.SECONDS_PER_PEER * 1e6:.0f} us for each peer in it; balanced routing; and that "
        f"computation hides up to {speed.HIDDEN_SHARE:.0%} of FSDP2's traffic, and no other."
    )
    print(f"\n{textwrap.fill(text, 100)}")


def _memory_table(memory: Memory, on_cpu: bool) -> str:
    exact = {"weights": memory.weights, "gradients": memory.gradients}
    exact["optimizer state"] = memory.optimizer
    if on_cpu and memory.save_copy:
        exact["async save"] = memory.save_copy
    rows = [(name, size, f"{size:,} bytes") for name, size in exact.items()]
    rows += [(name, size, "estimate") for name, size in memory.objective.items()]
    rows += [
        ("activations", memory.activations, "estimate; assumes balanced routing, no compiling"),
        (
            "working memory",
            memory.working,
            "estimate; gathered weights, unsharded gradients, logits",
        ),
        ("total", memory.total, "estimate of the peak, when not all of these need be held"),
    ]
    return "\n".join(f"  {name:<16}{in_bytes(size):>12}  ({note})" for name, size, note in rows)


def _show_fit(parts: ModelParts, layout: Layout, needed: int, room: int) -> None:
    if parts.generates and (copy := copy_bytes(parts, layout)) > room:
        raise ConfigError(
            f"To sample, each rank needs a full copy of the model, {in_bytes(copy)}, and a device "
            f"has {in_bytes(room)}. No mesh helps with that: use a smaller model."
        )
    if needed <= room:
        print(f"\nIt fits in {in_bytes(room)}, with about {in_bytes(room - needed)} to spare.")
        if needed > USABLE_MEMORY * room:
            print("That is little for the CUDA context, NCCL's buffers and fragmentation.")
        return
    print(f"\nIt does not fit in {in_bytes(room)}.")
    savings = _savings(parts, layout)
    for saved, setting in savings[:3]:
        most = " the most," if setting == savings[0][1] else ""
        print(f"  {setting} would save{most} about {in_bytes(saved)}")
    if not savings:
        print("  No one setting saves more. Use more ranks, or try --search.")


def _savings(parts: ModelParts, layout: Layout) -> list[tuple[int, str]]:
    """What each single change would save, the largest saving first."""
    dims, now = layout.dims, fullest_rank(parts, layout)[1].total
    config = with_settings(
        layout.config, {"training.global_batch_size": layout.batch.global_batch_size}
    )
    changes = {
        "activation_checkpoint.mode": "full",
        "training.local_batch_size": 1,
        "optimizer.state_dtype": "float8",
        "parallelism.fsdp_reshard_after_forward": "default",
        "parallelism.fsdp_once_per_step": False,
        "parallelism.data_parallel_replicate_degree": 1,
        "parallelism.tensor_parallel_degree": 2 * dims.tp,
        "parallelism.context_parallel_degree": 2 * dims.cp,
        "parallelism.expert_parallel_degree": 2 * dims.ep,
    }
    if parts.exact:  # these would change its results
        changes = {key: value for key, value in changes.items() if key not in EXACT_NUMERICS}
    savings = []
    for key, value in changes.items():
        with suppress(ConfigError):  # a change that this model or world does not allow
            if (changed := with_settings(config, {key: value})) != config:
                own = ModelParts(changed) if key.startswith("optimizer.") else parts
                _, after = fullest_rank(own, layout_of(own, changed, dims.world_size))
                savings.append((now - after.total, f"--{key} {value}"))
    return sorted((pair for pair in savings if pair[0] > 0), reverse=True)
