"""Kill a 4-rank MoE run at random moments, and check that it ends on an unbroken run's bits.

python scripts/soak.py [--kills 30]
"""

import argparse
import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from minitrain import CommError, Trainer, load_config
from minitrain.checkpoint import Manifest, Store
from minitrain.checkpoint.dcp_io import read_tensors
from minitrain.cpu import tune_process

RANKS = 4
INTERVAL = 2
JOB = f"""
    --config debug_moe.toml --job.device cpu --training.seq_len 32 --training.global_batch_size 6
    --parallelism.tensor_parallel_degree 2 --parallelism.expert_parallel_degree 2
    --model.overrides.num_hidden_layers 2 --metrics.log_freq 1 --metrics.no-enable_tensorboard
    --checkpoint.enable --checkpoint.interval {INTERVAL} --checkpoint.keep_latest_k 2
"""

# Ranks are forked from a server that has done the slow imports, so a restart takes a second.
FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["minitrain.training.trainer", "torch._dynamo"])


def run_rank(environment: dict[str, str], arguments: list[str], report: Connection) -> None:
    os.environ.update(environment)
    tune_process()
    trainer = Trainer(load_config(arguments))
    report.send(trainer.progress.step)
    try:
        trainer.train()
    except CommError:
        os._exit(1)


def start(folder: Path, options: list[str]) -> list:
    """The ranks, once they have resumed from the newest checkpoint."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    world |= {"WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS), "LOG_RANK": str(RANKS)}
    arguments, expected = [*JOB.split(), *options, f"--job.dump_folder={folder}"], newest(folder)
    reports, report = FORK.Pipe(duplex=False)
    ranks = [
        FORK.Process(
            target=run_rank, args=(world | {"RANK": str(n)}, arguments, report), daemon=True
        )
        for n in range(RANKS)
    ]
    for rank in ranks:
        rank.start()
    report.close()
    if (steps := [reports.recv() for _ in ranks]) != [expected] * RANKS:
        sys.exit(f"The ranks resumed from steps {steps}, not from {expected}.")
    return ranks


def newest(folder: Path) -> int:
    return max(Store(folder / "checkpoint").steps(), default=0)


def is_saving(folder: Path) -> bool:
    return any((folder / "checkpoint").glob(".step-*.partial"))


def kill_once(folder: Path, options: list[str], rng: random.Random) -> bool:
    """Start or resume, and kill one rank or all. Tells whether a save was under way."""
    resumed_from, ranks = newest(folder), start(folder, options)
    store = Store(folder / "checkpoint")

    def wait_for(condition: Callable[[], bool]) -> None:
        while not condition():
            if not all(rank.is_alive() for rank in ranks):
                sys.exit("A rank ended before it was killed.")
            time.sleep(0.005)

    def wait_for_save() -> int:
        """Until the next save begins. Gives its step."""
        step = newest(folder) + INTERVAL
        wait_for(lambda: store.scratch(step).exists() or newest(folder) >= step)
        return step

    span = 1.0
    if rng.random() < 0.7:
        # Time one save and aim at the next, so that every part of it is hit on any machine.
        # A run's first save is slower than the rest.
        wait_for(lambda: newest(folder) > resumed_from)
        timed, began = wait_for_save(), time.monotonic()
        wait_for(lambda: newest(folder) >= timed)
        span = time.monotonic() - began
        wait_for_save()
    time.sleep(rng.uniform(0, span))
    in_a_save = is_saving(folder)
    for victim in rng.choice([[rng.choice(ranks)], ranks]):
        victim.kill()
    for rank in ranks:
        rank.join()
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
                f"kill {kill}: {moment} (async_mode {mode}), at step {newest(killed)}", flush=True
            )

        end = [*options, f"--training.steps={newest(killed) + 4}", "--checkpoint.interval=1000"]
        for folder in (killed, unbroken):
            for rank in start(folder, end):
                rank.join()
                if rank.exitcode:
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
