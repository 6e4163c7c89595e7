"""What each rank of `minitrain topk` does."""

from minitrain.config import Config
from minitrain.methods.distill import top_k
from minitrain.methods.distill.teacher import Teacher
from minitrain.models import build_model
from minitrain.parallel import ParallelDims
from minitrain.parallel.mesh import make_mesh
from minitrain.runtime.logs import set_up_logging
from minitrain.runtime.world import World
from minitrain.training.build.data import open_data
from minitrain.training.build.seams import Seams


def store_top_k(config: Config) -> None:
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
