"""A step with and without `parallelism.fsdp_once_per_step`, on two ranks with 8 microbatches.

torchrun --standalone --nproc-per-node 2 -m benchmarks.once_per_step [--section.key VALUE ...]

The two trainers take steps in turn, so that both meet the same machine.
"""

import shlex
import sys
import tempfile
from contextlib import ExitStack

import torch.distributed as dist

from benchmarks.common import seconds, spread, trainer_for
from minitrain import load_config
from minitrain.runtime.world import World

ROUNDS = 7
JOB = """
    --config debug.toml --compile.no-enable --metrics.no-enable_tensorboard
    --training.global_batch_size 16 --training.local_batch_size 1
    --model.overrides.hidden_size 384 --model.overrides.intermediate_size 1024
"""


def compare(tokens: int, world: World) -> str:
    with ExitStack() as stack:
        trainers = []
        for once in ("false", "true"):
            folder = world.control.broadcast(stack.enter_context(tempfile.TemporaryDirectory()))
            own = f"--job.dump_folder {folder} --parallelism.fsdp_once_per_step {once}"
            arguments = JOB, f"--training.seq_len {tokens}", shlex.join(sys.argv[1:]), own
            trainers.append(stack.enter_context(trainer_for(*arguments)))
        _, *times = ([seconds(x.train_step) for x in trainers] for _ in range(1 + ROUNDS))
        dist.barrier()
    each, once = zip(*times)
    cells = tokens, spread(each), spread(once), spread([a / b for a, b in times])
    return f"| {trainers[0].info.n_parameters:,} | {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    world = World(load_config([*JOB.split(), *sys.argv[1:]]))
    lines = ["| parameters | tokens a microbatch | each microbatch (s) | once (s) | speed-up |"]
    lines += ["| --- " * 5 + "|", *(compare(tokens, world) for tokens in (32, 256))]
    if world.rank == 0:
        print("\n".join(lines))
