"""Kill an exact MoE run at random moments, restart it on a random mesh each time, and check that
it ends on the bits of one unbroken process.

python scripts/soak.py [--kills 30] [--grpo] [--store s3://bucket/soak]

With --store, the checkpoints go there, and every start has new, empty disks.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import shutil
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from itertools import product, zip_longest
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from minitrain import CommError, Trainer, load_config
from minitrain.checkpoint import Manifest
from minitrain.checkpoint.bucket import open_store
from minitrain.checkpoint.dcp_io import read_tensors
from minitrain.config.values import is_url
from minitrain.cpu import tune_process
from minitrain.errors import listed
from minitrain.parallel.dims import KEYS, ParallelDims
from minitrain.runtime.remote import folder_at
from minitrain.shards import bitwise_equal

MOST_RANKS = 4
INTERVAL = 2
# Five microbatches, the last one short, so that no mesh deals them out evenly.
JOB = f"""
    --config debug_moe.toml --job.device cpu --training.exact --training.seq_len 16
    --training.global_batch_size 9 --training.local_batch_size 2 --lr_scheduler.total_steps 1000
    --model.overrides.num_hidden_layers 2 --model.overrides.hidden_size 32
    --model.overrides.intermediate_size 45 --model.overrides.moe_intermediate_size 13
    --model.overrides.n_routed_experts 4 --model.overrides.n_group 2
    --model.overrides.topk_group 1 --model.overrides.num_experts_per_tok 2
    --metrics.log_freq 1 --metrics.no-enable_tensorboard
    --checkpoint.enable --checkpoint.interval {INTERVAL} --checkpoint.keep_latest_k 2
"""
DIGITS = Path(__file__).parents[1] / "examples" / "reverse_digits"
# Completions of uneven lengths, and a reference model that every resume must bring back.
GRPO = """
    --objective.name grpo --grpo.reward_funcs regex,length --grpo.reward_kwargs.pattern 1|2
    --grpo.reward_kwargs.target_length 3 --grpo.beta 0.05 --rollout.num_generations 3
    --rollout.max_completion_length 4 --rollout.stop_token_ids 0,10 --model.overrides.vocab_size 11
"""
MESHES = [
    ParallelDims(pp, replicate, shard, ep=ep)
    for pp, replicate, shard, ep in product((1, 2), (1, 2), (1, 2, 3, 4), (1, 2, 4))
    if pp * replicate * shard <= MOST_RANKS and shard % ep == 0
]
RECOMPUTING = ("none", "selective", "full")

# Ranks are forked from a server that has done the slow imports, so a restart takes a second.
FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["minitrain.training.trainer", "torch._dynamo", "s3fs"])


def run_rank(environment: dict[str, str], arguments: list[str], report: Connection) -> None:
    gc.freeze()  # or the collector would walk, and so copy, all that the server has imported
    os.environ.update(environment)
    tune_process()
    trainer = Trainer(load_config(arguments))
    report.send(trainer.progress.step)
    try:
        trainer.train()
    except CommError:
        os._exit(1)


class Run:
    """One job through all its starts. With a `url`, each rank has a disk of its own."""

    def __init__(self, folder: Path, job: list[str], url: str | None = None) -> None:
        self.folder, self.job, self.url = folder, job, url
        self.store = open_store(folder_at(url or "checkpoint", folder))

    def dump_folder(self, rank: int = 0) -> Path:
        return self.folder / f"disk-{rank}" if self.url else self.folder

    def newest(self) -> int:
        return max(self.store.steps(), default=0)

    def saves_under_way(self) -> set[Path]:
        """A save to a URL is on rank 0's disk until it is complete."""
        pattern = ".scratch.*.partial" if self.url else "checkpoint/.step-*.partial"
        return set(self.dump_folder().glob(pattern))

    def has_half_an_upload(self) -> bool:
        steps = self.store.folder.glob("step-*") if self.url else []
        begun = {int(path.name[5:]) for path in steps if path.name[5:].isdecimal()}
        return max(begun, default=0) > self.newest()

    def start(self, mesh: ParallelDims, options: list[str]) -> list:
        """The ranks, once they have resumed from the newest checkpoint."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        size, expected = mesh.world_size, self.newest()
        world |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOG_RANK"), str(size))
        arguments = [*self.job, *options, f"--checkpoint.folder={self.url or 'checkpoint'}"]
        arguments += [f"--parallelism.{key}={getattr(mesh, axis)}" for axis, key in KEYS.items()]
        if self.url:
            shutil.rmtree(self.folder, ignore_errors=True)
        (reports, report), ranks = FORK.Pipe(duplex=False), []
        for rank, disk in enumerate(map(self.dump_folder, range(size))):
            own = {"RANK": str(rank)} | ({"XDG_CACHE_HOME": str(disk)} if self.url else {})
            given = world | own, [*arguments, f"--job.dump_folder={disk}"], report
            ranks.append(FORK.Process(target=run_rank, args=given, daemon=True))
            ranks[-1].start()
        report.close()
        if (steps := [reports.recv() for _ in ranks]) != [expected] * size:
            sys.exit(f"The ranks resumed from steps {steps}, not from {expected}.")
        return ranks

    def kill_once(self, mesh: ParallelDims, options: list[str], rng: random.Random) -> str:
        """Start or resume, and kill one rank or all. Tells what was under way."""
        ranks = self.start(mesh, options)

        def wait_for(condition: Callable[[], Any]) -> Any:
            while not (found := condition()):
                if not all(rank.is_alive() for rank in ranks):
                    sys.exit("A rank ended before it was killed.")
                time.sleep(0.01)
            return found

        span = 1.0
        if rng.random() < 0.75:
            # Time one save and aim at the next, so that every part of it is hit on any machine.
            timed, began = wait_for(self.saves_under_way), time.monotonic()
            wait_for(lambda: not timed & self.saves_under_way())
            span = time.monotonic() - began
            wait_for(self.saves_under_way)
        time.sleep(rng.uniform(0, span))
        moment = "in a save" if self.saves_under_way() else "between saves"
        for victim in rng.choice([[rng.choice(ranks)], ranks]):
            victim.kill()
        for rank in ranks:
            rank.join()
        return "in an upload" if self.has_half_an_upload() else moment

    def finish(self, mesh: ParallelDims, steps: int) -> tuple[dict[str, torch.Tensor], list[tuple]]:
        """The last checkpoint's tensors, and the curve."""
        for rank in self.start(
            mesh, [f"--training.steps={steps}", "--checkpoint.interval=1000000"]
        ):
            rank.join()
            if rank.exitcode:
                sys.exit(f"The last run in {self.folder.name} failed.")
        entries = Manifest.read(checkpoint := self.store.path(steps)).tensors.items()
        tensors = {k: torch.empty(v["shape"], dtype=getattr(torch, v["dtype"])) for k, v in entries}
        read_tensors(tensors, checkpoint)
        rows = map(json.loads, (self.dump_folder() / "metrics.jsonl").read_text().splitlines())
        return tensors, [
            (row["step"], row["weights_hash"], row["loss"], row["grad_norm"]) for row in rows
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--state-dtype", default="float8")
    parser.add_argument("--dtype", default="auto", help="the compute dtype")
    parser.add_argument("--grpo", action="store_true", help="train on the model's own completions")
    parser.add_argument("--store", metavar="URL", help="an empty folder in an object store")
    arguments = parser.parse_args()
    if arguments.store and not (
        is_url(arguments.store) and not folder_at(arguments.store).exists()
    ):
        parser.error("--store takes the URL of a folder that does not exist yet")
    rng, moments, used = random.Random(arguments.seed), Counter(), [ParallelDims()]
    job = [
        *JOB.split(),
        f"--optimizer.state_dtype={arguments.state_dtype}",
        f"--training.mixed_precision_param={arguments.dtype}",
        "--activation_checkpoint.selective_ac_option=op",
    ]
    if arguments.grpo:
        job += [*GRPO.split(), f"--model.hf_assets_path={DIGITS}"]
        job.append(f"--training.dataset={DIGITS / 'prompts.jsonl'}")

    def next_mesh() -> ParallelDims:
        used.append(rng.choice([x for x in MESHES if x.world_size != used[-1].world_size]))
        return used[-1]

    with tempfile.TemporaryDirectory() as scratch:
        killed = Run(Path(scratch, "killed"), job, arguments.store)
        for kill in range(1, arguments.kills + 1):
            mode, once = ("disabled", "async")[kill % 2], rng.choice(["false", "true"])
            mesh, recomputing = next_mesh(), rng.choice(RECOMPUTING)
            leg = ["--training.steps=1000000", f"--checkpoint.async_mode={mode}"]
            leg.append(f"--activation_checkpoint.mode={recomputing}")
            leg.append(f"--parallelism.fsdp_once_per_step={once}")
            moments[moment := killed.kill_once(mesh, leg, rng)] += 1
            print(
                f"kill {kill}: {moment}, at step {killed.newest()}, on {mesh.describe()} "
                f"(recomputing {recomputing}, async_mode {mode}, fsdp_once_per_step {once})",
                flush=True,
            )
        steps = killed.newest() + 4
        found, curve = killed.finish(next_mesh(), steps)
        expected, expected_curve = Run(Path(scratch, "unbroken"), job).finish(ParallelDims(), steps)
    for row, expected_row in zip_longest(curve, expected_curve):
        if row != expected_row:
            sys.exit(f"The step, hash, loss and norm are {row}, and {expected_row} if unbroken.")
    if wrong := [name for name in expected if not bitwise_equal(found[name], expected[name])]:
        sys.exit(f"The last checkpoints differ in {listed(wrong)}.")
    print(
        f"{arguments.kills} kills on {len(set(used[1:-1]))} meshes, "
        f"{listed(f'{count} {moment}' for moment, count in moments.most_common())}: all "
        f"{len(found)} tensors and {len(curve)} logged steps have the bits of one unbroken process."
    )


if __name__ == "__main__":
    main()
