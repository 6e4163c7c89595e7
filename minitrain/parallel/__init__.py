"""One file for each kind of parallelism. `apply.py` puts them on a model, in order."""

from minitrain.parallel.apply import ShardedModel, parallelize
from minitrain.parallel.dims import ParallelDims
from minitrain.parallel.mesh import Mesh
