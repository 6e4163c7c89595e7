"""Kill a 4-rank MoE run at random moments, and check that it ends on an unbroken run's bits.

python scripts/soak.py [--kills 30]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from minitrain.checkpoint import Manifest, Store
from minitrain.checkpoint.dcp_io import read_tensors

JOB = """
    --config debug_moe.toml --job.device cpu --training.seq_len 32 --training.global_batch_size 6
    --parallelism.data_parallel_shard_degree 2 --parallelism.tensor_parallel_degree 2
    --parallelism.expert_parallel_degree 2 --model.overrides.num_hidden_layers 2
    --checkpoint.enable --checkpoint.interval 2 --checkpoint.keep_latest_k 2 --metrics.log_freq 1
"""


def start(folder: Path, options: list[str]) -> subprocess.Popen:
    command = [sys.executable, "-m", "minitrain", "train", *JOB.split(), *options]
    return subprocess.Popen(
        [*command, f"--job.dump_folder={folder}"], stdout=subprocess.PIPE, text=True
    )


def wait_for(job: subprocess.Popen, condition: Callable[[], object]) -> None:
    while not condition():
        if job.poll() is not None:
            sys.exit(f"The run ended with status {job.returncode} before it could be killed.")
        time.sleep(0.005)


def newest(folder: Path) -> int:
    return max(Store(folder / "checkpoint").steps(), default=0)


def is_saving(folder: Path) -> bool:
    return any(folder.glob("checkpoint/.step-*.partial"))


def kill_once(folder: Path, options: list[str], rng: random.Random) -> bool:
    """Start or resume, and kill one rank or everything. Tells whether a save was under way."""
    resumes_from, job = newest(folder), start(folder, options)
    assert job.stdout
    summary = "".join(iter(lambda: job.stdout.readline().strip(), ""))  # type: ignore[union-attr]
    if resumes_from and f"step-{resumes_from}" not in summary:
        sys.exit(f"The run did not resume from step {resumes_from}: {summary}")
    ranks = psutil.Process(job.pid).children()
    job.stdout.readline()  # the first step's line
    if rng.random() < 0.5:
        wait_for(job, lambda: newest(folder) > resumes_from)
    if rng.random() < 0.6:
        wait_for(job, lambda: is_saving(folder))
    time.sleep(rng.uniform(0, 0.3))
    in_a_save = is_saving(folder)
    for victim in rng.choice([[rng.choice(ranks)], [*ranks, psutil.Process(job.pid)]]):
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    job.communicate()
    return in_a_save


def final_state(folder: Path) -> tuple[dict[str, torch.Tensor], list[tuple]]:
    checkpoint = folder / "checkpoint" / f"step-{newest(folder)}"
    entries = Manifest.read(checkpoint).tensors.items()
    tensors = {k: torch.empty(v["shape"], dtype=getattr(torch, v["dtype"])) for k, v in entries}
    read_tensors(tensors, checkpoint)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return tensors, [(row["step"], row["loss"], row["grad_norm"]) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--state-dtype", default="float8")
    arguments = parser.parse_args()
    rng, in_saves = random.Random(arguments.seed), 0
    options = [
        "--lr_scheduler.total_steps=1000",
        f"--optimizer.state_dtype={arguments.state_dtype}",
    ]

    with tempfile.TemporaryDirectory() as scratch:
        killed, unbroken = Path(scratch, "killed"), Path(scratch, "unbroken")
        for kill in range(1, arguments.kills + 1):
            mode = ("disabled", "async")[kill % 2]
            leg = [*options, "--training.steps=1000", f"--checkpoint.async_mode={mode}"]
            in_saves += (in_a_save := kill_once(killed, leg, rng))
            moment = "in a save" if in_a_save else "between saves"
            print(
                f"kill {kill}: {moment}, async {mode}, at checkpoint {newest(killed)}", flush=True
            )

        end = [*options, f"--training.steps={newest(killed) + 4}", "--checkpoint.interval=1000"]
        for folder in (killed, unbroken):
            (job := start(folder, end)).communicate()
            if job.returncode:
                sys.exit(f"The last run in {folder.name} failed.")
        (found, curve), (expected, expected_curve) = final_state(killed), final_state(unbroken)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    if curve != expected_curve:
        sys.exit("The logged curves differ.")
    print(
        f"{arguments.kills} kills, {in_saves} of them in a save: all {len(found)} tensors and "
        f"{len(curve)} logged steps are bit-identical to an unbroken run's."
    )


if __name__ == "__main__":
    main()
