"""Check on CPU ranks that your model, objective and optimizer compute on your mesh what
they compute on one process. Under training.exact, it must be bitwise identical.

Takes --config FILE and overrides, as `minitrain train` does. Exits with 1 on a mismatch.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from minitrain.checkpoint.dcp_io import read_tensors
from minitrain.checkpoint.overlay import overlay_of
from minitrain.config import Config, load_config, to_toml, with_settings
from minitrain.hooks.summary import as_table, describe_layout
from minitrain.parallel import ParallelDims
from minitrain.runtime.launch import count_from, launch
from minitrain.shards import local
from minitrain.tools.arguments import count
from minitrain.tools.verify.compare import BFLOAT16_TOLERANCE, TOLERANCE, gaps
from minitrain.tools.verify.model import check_model
from minitrain.tools.verify.steps import extra_keys_file, quiet_trainer, record_folder, step
from minitrain.tools.verify.trial import STEPS, design_trial, on_one_process
from minitrain.training.build.model import full_model
from minitrain.training.build.seams import Seams

MOST_SHOWN = 5


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="minitrain verify", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--world-size", type=count, help="default: NGPU, or enough to use FSDP too")
    parser.add_argument("--bfloat16", action="store_true", help="compute in it on the mesh")
    parser.add_argument("--compile", action="store_true", help="compile on the mesh")
    parser.add_argument(
        "--extra-key", action="append", default=[], help="add a number per token to each batch"
    )
    options, overrides = parser.parse_known_args(arguments)
    config = load_config(overrides)
    smallest = ParallelDims.smallest(config.parallelism)
    adds_fsdp = smallest.shard == 1 and config.parallelism.data_parallel_shard_degree < 0
    adds_fsdp &= not 0 < config.training.global_batch_size < 2 * smallest.dp
    world_size = options.world_size or count_from("NGPU", smallest.world_size * (1 + adds_fsdp))

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        trial, notes = design_trial(config, world_size, folder)
        settings: dict[str, object] = {"job.dump_folder": str(folder / "mesh")}
        if options.bfloat16:
            settings["training.mixed_precision_param"] = "bfloat16"
        if options.compile:
            settings["compile.enable"] = True
        extra_keys_file(trial).write_text("\n".join(options.extra_key), encoding="utf-8")
        trial = with_settings(trial, settings)
        if config.training.is_bitwise:  # or the launcher would share the cores out, by the ranks
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        may_round = options.bfloat16 or config.training.mixed_precision_param != "float32"
        _run(trial, notes, folder, may_round)
        if config.training.is_bitwise:
            from minitrain.tools.verify.bitwise import require_identical  # needs methods/exact

            dtype = "bfloat16" if options.bfloat16 else config.training.mixed_precision_param
            require_identical(trial, dtype, folder)
    print("\nVerified: the mesh computes what one process computes.")


def _run(trial: Config, notes: list[str], folder: Path, may_round: bool) -> None:
    dims = ParallelDims.smallest(trial.parallelism)
    plain = with_settings(on_one_process(trial), {"job.dump_folder": str(folder / "one")})
    single = quiet_trainer(plain, trial)
    lines = describe_layout(
        trial, single.info, dims, [], Seams.of(trial).reducer.batch_plan.of(trial, dims.dp)
    )
    way = trial.training.mixed_precision_param + ", compiled" * bool(trial.compile.enable)
    lines.append(("inputs", f"random tokens, weights from the seed, {way}, on CPU ranks"))
    print(as_table([*lines, ("shrunk from", "; ".join(notes))]), end="\n\n", flush=True)
    model = full_model(trial, torch.float32)
    check_model(model.plain_copy(model.config))
    if (overlay := overlay_of(model)) and may_round:
        overlay.check_rounding(model, bool(trial.compile.enable))

    (folder / "trial.toml").write_text(to_toml(trial), encoding="utf-8")
    failure = launch(
        "minitrain.tools.verify", ["--config", str(folder / "trial.toml")], dims.world_size
    )
    # Even if the mesh failed later, what it wrote may show why.
    for number in range(1, STEPS + 1):
        step(single, partial(_compare, f"step {number}", trial, number, failure), trial)
    single.close()
    if failure:
        sys.exit(failure)
    print("save and resume on the mesh: bitwise identical")

    checkpoint = Path(trial.job.dump_folder, trial.checkpoint.folder, f"step-{STEPS - 1}")
    resuming = {"initial_load_path": str(checkpoint), "initial_load_model_only": False}
    moved = quiet_trainer(with_settings(plain, {"checkpoint": resuming}), trial)
    step(moved, partial(_compare, "resume on one process", trial, STEPS, None), trial)
    moved.close()


def _compare(
    label: str, trial: Config, number: int, failure: str | None, kind: str, own: dict[str, Tensor]
) -> None:
    if not ((folder := record_folder(trial, kind, number)) / ".metadata").exists():
        sys.exit(failure)
    expected = {name: local(tensor) for name, tensor in own.items()}
    found = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
    read_tensors(found, folder)
    tolerance = TOLERANCE
    if kind == "updates":  # a last bit can still tip a sign, or the rounding of a moment
        ranked = gaps(found, expected, outliers=1e-3)
    else:
        ranked = gaps(found, expected)
        if trial.training.mixed_precision_param == "bfloat16":
            tolerance = BFLOAT16_TOLERANCE
        # Both optimizers get the same gradients, so that neither magnifies their rounding.
        for name, gradient in expected.items():
            gradient.copy_(found[name])
    if not (wrong := [gap for gap in ranked if gap.error > tolerance]):
        print(f"{label}: all {len(ranked)} {kind} agree, the worst to {ranked[0].error:.0e}")
        return
    print(f"{label}: {len(wrong)} of {len(ranked)} {kind} differ from one process. The worst:")
    dims, worst = ParallelDims.smallest(trial.parallelism), wrong[:MOST_SHOWN]
    width = max(len(gap.name) for gap in worst)
    for gap in worst:
        hint = gap.hint(dims) if kind == "gradients" else ""
        print(f"  {gap.name:<{width}}  error {gap.error:.1e}  ratio {gap.ratio:.3f}  {hint}")
    if kind == "updates":
        print("The gradients agree, so the optimizer depends on shards. See optim.map_matrices.")
    elif trial.objective.name != "next_token" and 2 * len(wrong) > len(ranked):
        print("Most differ. Does the objective give sums, and not means, over its microbatch?")
    sys.exit(1)
