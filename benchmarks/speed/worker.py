"""One rank of one contender: builds its loop, then sleeps on a pipe until it is told to step."""

import contextlib
import dataclasses
import importlib
import math
import os
import resource
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.speed.workloads import Case

OUR_VARIANTS = {"exact": "--training.exact", "unmasked": "--data.no-document_masks"}


def serve(case: Case, name: str, rank: int, folder: Path, pipe: Connection) -> None:
    """Answers each number of steps with the seconds they took and the peak bytes so far."""
    with open(folder / f"rank{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(
        dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(case.ranks))
        | dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
        | {"OMP_NUM_THREADS": str(case.threads)}
    )
    trainer, _, variant = name.partition("-")
    if trainer == "baseline":
        sys.path.insert(0, case.baseline)
    if trainer in ("minitrain", "baseline", *OUR_VARIANTS):
        with contextlib.suppress(ImportError):  # as its own commands do, if it is new enough
            importlib.import_module("minitrain.runtime.openmp").limit_spinning()
    import torch  # only now, as it reads the environment while it loads
    import torch.distributed as dist

    cuda = case.device == "cuda"
    if cuda:
        torch.cuda.set_device(rank)
    # Meeting in a file needs no free port, and opens none to the network.
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if cuda else "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=case.ranks,
    )
    torch.manual_seed(0)
    if trainer == "baseline":
        trainer = "minitrain"
    elif trainer in OUR_VARIANTS:
        overrides = (*case.minitrain_overrides, OUR_VARIANTS[trainer])
        trainer, case = "minitrain", dataclasses.replace(case, minitrain_overrides=overrides)
    elif case.same_malloc and not cuda:
        from minitrain.cpu.allocator import keep_freed_memory

        keep_freed_memory()
    module = importlib.import_module(f"benchmarks.speed.contenders.{trainer}")
    loop = module.build(case, variant == "compiled")
    torch.set_num_threads(case.threads)  # a trainer may have helped itself to more
    if loop.model is not None and case.ranks == 1 and case.is_counted:
        count = sum(parameter.numel() for parameter in loop.model.parameters())
        if not math.isclose(count, case.parameters(), rel_tol=1e-3):
            raise ValueError(f"built {count:,} parameters instead of {case.parameters():,}")

    while steps := pipe.recv():
        start = time.perf_counter()
        for _ in range(steps):
            loop.step()
        if cuda:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        rss *= 1 if sys.platform == "darwin" else 1024
        pipe.send((seconds, torch.cuda.max_memory_allocated() if cuda else rss))
