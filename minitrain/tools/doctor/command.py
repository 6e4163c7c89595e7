"""Run every check on every rank, and print what they found."""

import argparse
import os
import shutil
import socket
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from minitrain.checkpoint.bucket import Bucket, open_store
from minitrain.config import Config, load_config
from minitrain.errors import ConfigError, MinitrainError, in_bytes, listed
from minitrain.parallel import ParallelDims
from minitrain.parallel.mesh import make_mesh
from minitrain.runtime.logs import set_up_logging
from minitrain.runtime.remote import folder_at
from minitrain.runtime.run_folder import check_sharing
from minitrain.runtime.watchdog import Watchdog
from minitrain.runtime.world import World
from minitrain.tools.doctor import gradients, host, speed
from minitrain.tools.doctor.finding import Finding
from minitrain.tools.train import start_ranks
from minitrain.train import run_rank
from minitrain.training.build.cpu import tune_process


def main(arguments: list[str]) -> None:
    argparse.ArgumentParser(
        prog="minitrain doctor",
        usage="%(prog)s [--config FILE] [--section.key VALUE ...]",
        description="Check the machines that `minitrain train` would use with these arguments. "
        "It starts its ranks as that does, by NGPU, NNODES and RDZV_ENDPOINT, unless RANK is set.",
        epilog="It reads job.device, job.dump_folder, training.mixed_precision_param, "
        "checkpoint.folder, compile.enable, [parallelism] and [comm]. "
        "The exit status is 1 if a check fails.",
        allow_abbrev=False,
    ).parse_known_args(arguments)
    if "RANK" in os.environ:
        run_rank(examine, arguments)
    else:
        start_ranks("minitrain.tools.doctor", arguments, load_config(arguments))


def examine(config: Config) -> None:
    """This rank's part. All ranks raise if any check fails."""
    set_up_logging()
    world, failed = World(config), []
    if world.device.type == "cpu":
        tune_process()
    with Watchdog(on_gpu=False).phase("doctor"):
        for name, findings in _checks(config, world):
            for status, text in findings:
                if world.rank == 0:
                    print(f"{status:<6}{name:<13}{text}".replace("\n", "\n" + " " * 19), flush=True)
            if any(finding.status == "FAIL" for finding in findings):
                failed.append(name)
        world.control.gather(None)  # the first rank to fail ends rank 0, which may be printing
    if failed:
        raise MinitrainError(f"These checks failed: {listed(failed)}.")


def _checks(config: Config, world: World) -> Iterator[tuple[str, list[Finding]]]:
    """One at a time, so that what has passed is shown even if the network then hangs."""
    device, hosts = world.device, world.control.gather(socket.gethostname())
    dims = ParallelDims.of(config.parallelism, world.size)

    def on_every_rank(check: Callable[[], Finding]) -> list[Finding]:
        try:
            mine = check()
        except Exception as error:  # a kernel that does not build, say: the rest can still be tried
            mine = Finding("FAIL", f"{type(error).__name__}: {error}")
        ranks = defaultdict(list)
        for rank, finding in enumerate(world.control.gather(mine)):
            ranks[finding].append(rank)
        if len(ranks) == 1:
            return [*ranks]
        return [
            Finding(
                status,
                f"rank(s) {listed(some)} on {listed(sorted({hosts[r] for r in some}))}: {text}",
            )
            for (status, text), some in ranks.items()
        ]

    yield "ranks", [Finding("ok", f"{world.size} on {len(set(hosts))} host(s): {dims.describe()}")]
    if len(versions := on_every_rank(host.versions)) > 1:
        versions.append(Finding("FAIL", "These differ. Install the same on every host."))
    yield "versions", versions
    yield "device", on_every_rank(lambda: host.device(device))
    yield "compiler", on_every_rank(lambda: host.compiler(device, config.compile.enable))
    yield "limits", on_every_rank(lambda: host.limits(device, world.size))
    yield "dump folder", [_dump_folder(config, world)]
    if config.checkpoint.uploads:
        yield "store", [_store(config.checkpoint.folder, world)]
    yield "collectives", speed.collectives(make_mesh(world, dims), world)
    dtype = world.compute_dtype(config.training.mixed_precision_param)
    rates = world.control.gather(speed.matmul_rate(device, dtype))
    yield "matmul", speed.compare_rates(rates, hosts, device, dtype)
    yield "gradients", on_every_rank(lambda: gradients.compare(device, dtype))


def _store(url: str, world: World) -> Finding:
    try:
        bucket = open_store(folder_at(url), world.control.broadcast(uuid.uuid4().hex))
        assert isinstance(bucket, Bucket)
        bucket.probe(world.control)
    except MinitrainError as error:
        return Finding("FAIL", str(error))
    return Finding("ok", f"all ranks can write to {url}")


def _dump_folder(config: Config, world: World) -> Finding:
    folder = Path(name := config.job.dump_folder).expanduser()
    try:
        key = f'job.dump_folder = "{name}"'
        is_shared = check_sharing(folder, key, world, not config.checkpoint.uploads)
    except ConfigError as error:
        return Finding("FAIL", str(error))
    free = in_bytes(shutil.disk_usage(folder).free)
    seen = "all ranks see" if is_shared else "each host has its own"
    return Finding("ok", f"{seen} {folder}, which has {free} free")
