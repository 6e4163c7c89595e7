"""One file for each kind of parallelism, and the accounts kept on the way to a weight update."""

from minitrain.parallel.apply import parallelize
from minitrain.parallel.dims import ParallelDims
from minitrain.parallel.mesh import Mesh
from minitrain.parallel.world import World

__all__ = ["Mesh", "ParallelDims", "World", "parallelize"]
