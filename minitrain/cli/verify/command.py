"""Check on CPU ranks that your model, on your mesh, computes what one process computes.

Takes --config FILE and overrides, as `minitrain train` does. Exits with 1 on a mismatch.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from minitrain.batch import BatchPlan
from minitrain.checkpoint.dcp_io import read_tensors
from minitrain.cli.arguments import count
from minitrain.cli.verify.compare import TOLERANCE, gaps
from minitrain.cli.verify.steps import gradients_folder, quiet_trainer, step
from minitrain.cli.verify.trial import STEPS, design_trial, on_one_process
from minitrain.config import Config, load_config, to_toml, with_settings
from minitrain.parallel import ParallelDims
from minitrain.runtime.launch import count_from, launch
from minitrain.shards import local
from minitrain.training.summary import as_table, describe_layout
from minitrain.training.trainer import Trainer


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="minitrain verify", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--world-size", type=count, help="default: NGPU, or enough to use FSDP too")
    options, overrides = parser.parse_known_args(arguments)
    config = load_config(overrides)
    smallest = ParallelDims.smallest(config.parallelism)
    adds_fsdp = smallest.shard == 1 and config.parallelism.data_parallel_shard_degree < 0
    adds_fsdp &= not 0 < config.training.global_batch_size < 2 * smallest.dp
    world_size = options.world_size or count_from("NGPU", smallest.world_size * (1 + adds_fsdp))

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        trial, notes = design_trial(config, world_size, folder)
        trial = with_settings(trial, {"job.dump_folder": str(folder / "mesh")})
        _run(trial, notes, folder)
    print("\nVerified: the mesh computes what one process computes.")


def _run(trial: Config, notes: list[str], folder: Path) -> None:
    dims = ParallelDims.smallest(trial.parallelism)
    plain = with_settings(on_one_process(trial), {"job.dump_folder": str(folder / "one")})
    single = quiet_trainer(plain)
    lines = describe_layout(trial, single.outline, dims, [], BatchPlan.of(trial, dims.dp))
    lines.append(("inputs", "random tokens, weights from the seed, float32, on CPU ranks"))
    print(as_table([*lines, ("shrunk from", "; ".join(notes))]), end="\n\n", flush=True)

    (folder / "trial.toml").write_text(to_toml(trial), encoding="utf-8")
    failure = launch(
        "minitrain.cli.verify", ["--config", str(folder / "trial.toml")], dims.world_size
    )
    # Even if the mesh failed later, the gradients that it wrote may show why.
    for number in range(1, STEPS + 1):
        if (gradients_folder(trial, number) / ".metadata").exists():
            step(single, partial(_compare, f"step {number}", trial, number))
    single.close()
    if failure:
        sys.exit(failure)
    print("save and resume on the mesh: bit-identical")

    checkpoint = Path(trial.job.dump_folder, trial.checkpoint.folder, f"step-{STEPS - 1}")
    whole = {"initial_load_path": str(checkpoint), "initial_load_model_only": False}
    moved = Trainer(with_settings(plain, {"checkpoint": whole}))
    step(moved, partial(_compare, "resume on one process", trial, STEPS))
    moved.close()


def _compare(label: str, trial: Config, number: int, gradients: dict[str, Tensor]) -> None:
    expected = {name: local(gradient) for name, gradient in gradients.items()}
    found = {name: torch.empty_like(gradient) for name, gradient in expected.items()}
    read_tensors(found, gradients_folder(trial, number))
    ranked = gaps(found, expected)
    if not (wrong := [gap for gap in ranked if gap.error > TOLERANCE]):
        print(f"{label}: all {len(ranked)} gradients agree, the worst to {ranked[0].error:.0e}")
        return
    print(f"{label}: {len(wrong)} of {len(ranked)} gradients differ from one process, worst first:")
    width, dims = max(len(gap.name) for gap in wrong), ParallelDims.smallest(trial.parallelism)
    for gap in wrong:
        print(
            f"  {gap.name:<{width}}  error {gap.error:.1e}  ratio {gap.ratio:.3f}  {gap.hint(dims)}"
        )
    sys.exit(1)
