"""`minitrain topk`: run a teacher over a run's data once, and store each token's top K."""

import sys

from minitrain.config import Config, load_config
from minitrain.errors import ConfigError
from minitrain.plugins import import_folder
from minitrain.tools.train import start_ranks
from minitrain.train import run_rank

USAGE = """\
usage: minitrain topk --config FILE [--section.key VALUE ...]

Runs distill.teacher over the training and validation data, on the config's mesh, and stores its
distill.top_k likeliest tokens for each label in distill.top_k_folder. `minitrain train` with the
same config then needs no teacher. The config and its overrides are those of `minitrain train`."""


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        return print(USAGE)
    config = load_config(arguments)
    store = import_folder("methods/distill", "top_k", "minitrain topk")
    if not (config.distill.teacher and config.distill.top_k_folder):
        raise ConfigError("Set distill.teacher, and distill.top_k_folder for what is stored.")
    store.require_new(config)
    start_ranks("minitrain.tools.topk", arguments, config)


def store_top_k(config: Config) -> None:
    """This rank's part."""
    from minitrain.methods.distill import top_k
    from minitrain.methods.distill.teacher import Teacher
    from minitrain.models import build_model
    from minitrain.parallel import ParallelDims
    from minitrain.parallel.mesh import make_mesh
    from minitrain.runtime.logs import set_up_logging
    from minitrain.runtime.world import World
    from minitrain.training.build.data import open_data
    from minitrain.training.build.seams import Seams

    set_up_logging()
    world, reducer = World(config), Seams.of(config).reducer
    dims = ParallelDims.of(config.parallelism, world.size)
    mesh = make_mesh(world, dims, reducer.extend_mesh)
    dtype = world.compute_dtype(config.training.mixed_precision_param)
    with world.control.sync_errors():
        plan, size = (
            reducer.batch_plan.of(config, dims.dp),
            build_model(config.model).config.vocab_size,
        )
    data = open_data(config, world.control, size, plan.global_batch_size, None)
    teacher = Teacher(config, world, mesh, dtype, plan)
    with world.control.sync_errors():
        common = teacher.common_vocabulary(data.tokenizer, size)
    with world.watch.phase("evaluation"):
        top_k.write(config, teacher.engine, data.sources, (size, common))


if __name__ == "__main__":
    run_rank(store_top_k, sys.argv[1:])
