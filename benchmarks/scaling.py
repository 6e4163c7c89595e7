"""One rank's start-up time and memory as the world grows, on a fake process group.

python -m benchmarks.scaling

The rank builds, shards, allocates and initialises a real model and its optimizer. The model is
small, so that what grows with the world size is not hidden by what shrinks with it.
"""

import multiprocessing
import time
from datetime import timedelta

import torch

from minitrain import load_config, torch_private
from minitrain.models import build_model
from minitrain.models.init import allocate, initialize
from minitrain.optim import AdamW
from minitrain.parallel import Mesh, ParallelDims, parallelize
from minitrain.training.metrics import peak_memory

JOB = """
    --config debug_moe.toml --parallelism.pipeline_parallel_degree 2
    --parallelism.tensor_parallel_degree 2 --parallelism.expert_parallel_degree 4
"""


def start_up(world_size: int) -> tuple[float, int]:
    config, cpu, start = load_config(JOB.split()), torch.device("cpu"), time.perf_counter()
    torch_private.join_fake_world(0, world_size)
    mesh = Mesh(ParallelDims.of(config.parallelism, world_size), cpu, timedelta(minutes=1))
    model = build_model(config.model)
    parallelize(model, mesh, config, torch.float32)
    allocate(model, cpu)
    initialize(model, seed=0)
    AdamW(model.named_parameters(), config.optimizer)
    return time.perf_counter() - start, peak_memory(cpu)["max_resident"]


if __name__ == "__main__":
    print("| ranks | start-up | peak resident memory |\n| --- | --- | --- |")
    for size in (8, 64, 512, 2048):
        with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
            took, memory = fresh_process.apply(start_up, [size])
        print(f"| {size:,} | {took:.1f} s | {memory / 2**20:.0f} MiB |", flush=True)
