"""The two moves that every kind of parallelism makes on a module. Neither changes a name."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from minitrain.errors import ConfigError


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *bound: Any) -> None:
    """Make `module(...)` run `wrapper(*bound, forward, ...)`. Hooks stay on the outside."""
    module.forward = partial(wrapper, *bound, module.forward)


def shard_parameter(
    name: str, whole: Tensor, mesh: DeviceMesh, dims: Mapping[str, int]
) -> nn.Parameter:
    """`whole` as a DTensor that each axis of `mesh` cuts along the dimension given in `dims`."""
    axes = mesh.mesh_dim_names or ()
    for axis, ranks in zip(axes, mesh.shape):
        size = whole.shape[dims[axis]]
        if math.ceil(size / ranks) * (ranks - 1) >= size:
            raise ConfigError(
                f"{name} has only {size} along dimension {dims[axis]}, which leaves one of the "
                f"{ranks} {axis.upper()} ranks nothing. Use a lower degree."
            )
    placements = [Shard(dims[axis]) for axis in axes]
    cut = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)
    return nn.Parameter(cut, whole.requires_grad)
