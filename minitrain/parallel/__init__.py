"""One file for each kind of parallelism. `apply.py` puts them on a model, in order."""

import importlib
from typing import Any

from minitrain.parallel.apply import parallelize
from minitrain.parallel.dims import ParallelDims
from minitrain.parallel.mesh import Mesh

__all__ = ["Mesh", "ParallelDims", "World", "parallelize"]


def __getattr__(name: str) -> Any:
    if name != "World":
        raise AttributeError(f"module 'minitrain.parallel' has no attribute {name!r}")
    # It makes meshes, so its own package imports this one.
    return importlib.import_module("minitrain.runtime.world").World
