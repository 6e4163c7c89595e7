"""`minitrain plan`'s estimate of activations, against what a real forward pass keeps on rank 0.

torchrun --standalone --nproc-per-node 4 -m benchmarks.activations --config FILE [overrides]
"""

import multiprocessing
import shlex
import sys

from torch.distributed.fsdp import FSDPModule

from benchmarks.common import trainer_for
from minitrain import load_config
from minitrain.cli.plan.memory import memory_of
from minitrain.torch_private import AllocationLog

if __name__ == "__main__":
    # Weights stay gathered, so that they are not counted as activations.
    arguments = [
        "--job.dump_folder=outputs/activations",
        *sys.argv[1:],
        "--job.device=cpu",
        "--parallelism.fsdp_reshard_after_forward=never",
    ]
    with trainer_for(shlex.join(arguments)) as trainer:
        trainer.train_step()
        for unit in trainer.model.modules():
            if isinstance(unit, FSDPModule):
                unit.unshard()
        first, *_ = trainer.plan.cut(trainer.next_batch(), trainer.mesh.dp_rank)
        with AllocationLog() as log:
            output = trainer.model(first["input_ids"], first["labels"])
    if trainer.world.rank == 0:
        with multiprocessing.get_context("spawn").Pool(1) as planner:
            estimate = planner.apply(memory_of, [load_config(arguments), trainer.world.size])
        real = log.bytes_alive()
        print(
            f"{real / 2**20:.1f} MiB kept; the estimate is {estimate.activations / real - 1:+.1%}"
        )
