"""`minitrain train`: start this host's ranks."""

import logging
import math
import os
import sys
from contextlib import suppress

from minitrain.config import Config, load_config
from minitrain.errors import ConfigError, listed
from minitrain.train import exit_on_help

logger = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    exit_on_help(arguments)
    start_ranks("minitrain.train", arguments, load_config(arguments), can_resume=True)


def start_ranks(
    module: str, arguments: list[str], config: Config, can_resume: bool = False
) -> None:
    # These take seconds to import, which a mistake in the config need not wait for.
    import torch

    from minitrain.parallel import ParallelDims
    from minitrain.runtime.device import device_type
    from minitrain.runtime.launch import check_ranks_per_host, count_from, elastic_hosts, launch
    from minitrain.runtime.limits import require_open_files

    counts = elastic_hosts() if can_resume else None
    hosts = counts[-1] if counts else count_from("NNODES", 1)
    needed = ParallelDims.smallest(config.parallelism).world_size
    if device_type(config.job.device, 1) == "cuda":
        default = torch.cuda.device_count()
    elif config.parallelism.data_parallel_shard_degree > 0:
        default = math.ceil(needed / hosts)
    else:
        default = max(math.ceil(needed / hosts), 2)
    ranks = count_from("NGPU", default)
    kind = device_type(config.job.device, ranks)
    check_ranks_per_host(ranks)  # these two first: more open files would not help them
    ParallelDims.of(config.parallelism, ranks * hosts)
    require_open_files(ranks * hosts, kind)
    if counts:
        _check_elastic(config, ranks, counts)

    if config.training.is_bitwise:  # or the launcher would share the cores out, by the ranks
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    endpoint = os.environ.get("RDZV_ENDPOINT", "")
    timeouts = config.comm.init_timeout_seconds, config.comm.save_timeout_seconds
    sys.exit(launch(module, arguments, ranks, counts or hosts, endpoint, *timeouts))


def _check_elastic(config: Config, ranks: int, counts: range) -> None:
    """Now, and not on the day that a host leaves or joins."""
    from minitrain.parallel import ParallelDims

    nodes, training = f"NNODES={counts[0]}:{counts[-1]}", config.training
    if not config.checkpoint.enable or config.checkpoint.load_step >= 0:
        raise ConfigError(
            f"With {nodes}, each change of hosts resumes from the newest checkpoint. "
            "Set checkpoint.enable or checkpoint.folder, and no checkpoint.load_step."
        )
    replicas = {}  # data-parallel ranks, by hosts
    for hosts in counts:
        with suppress(ConfigError):
            replicas[hosts] = ParallelDims.of(config.parallelism, ranks * hosts).dp
    if unfit := [hosts for hosts in counts if hosts not in replicas]:
        logger.warning(
            f"No mesh with these degrees fits {listed(unfit, 'or')} host(s) of {ranks} rank(s). "
            "With so many, the job waits for another number."
        )
    size, most = training.global_batch_size, max(replicas.values())
    if (size if size > 0 else training.local_batch_size * min(replicas.values())) < most:
        raise ConfigError(
            f"{nodes} allows {most} data-parallel ranks, and the global batch stays as the run "
            f"begins. Set training.global_batch_size to {most} or more."
        )
