"""The two moves that every kind of parallelism makes on a module. Neither changes a name.

It wraps a `forward`, and never replaces one. And it turns parameters into DTensors, of which the
layer's own code sees this rank's part, as a plain tensor. `print(model)` shows both.
"""

import logging
import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.utils import parametrize

from minitrain import torch_private
from minitrain.errors import ConfigError
from minitrain.nn.layers import Dims, declared
from minitrain.shards import local

logger = logging.getLogger(__name__)

View = Callable[[Tensor], Tensor]


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *bound: Any) -> None:
    """Make `module(...)` run `wrapper(*bound, forward, ...)`. Hooks stay on the outside."""
    module.forward = partial(wrapper, *bound, module.forward)
    label = ", ".join(filter(None, [module.extra_repr(), f"in {wrapper.__name__.strip('_')}"]))
    module.extra_repr = partial(str, label)  # type: ignore[method-assign]


def declared_dims(module: nn.Module, attribute: str, method: str = "forward") -> Dims | None:
    """How the module may be sharded. None: it has not said, and must be replicated."""
    dims = declared(module, attribute, method)
    # A parametrisation, such as weight norm, computes the tensor from others.
    if dims is None or any(map(parametrize.is_parametrized, module.modules())):
        cause = f"a {method}() of its own" if dims is None else "a parametrisation"
        advice = f" To shard it, give the class {attribute}." * (dims is None)
        _say_once(
            f"{type(module).__name__} has {cause}, so it is replicated and not sharded. That is "
            f"right, but slower.{advice}"
        )
        return None
    for (owner, name), path in zip(_owners(module, dims), dims):
        if not hasattr(owner, name):
            raise ConfigError(
                f'{type(module).__name__}.{attribute} names "{path}", which it lacks.'
            )
    return dims


@cache
def _say_once(message: str) -> None:
    logger.info("%s", message)


def shard_module(
    module: nn.Module, prefix: str, kind: type, mesh: DeviceMesh, dims: Mapping[str, Dims]
) -> None:
    """Shard its parameters as `dims[axis]` says, and show the class `kind` among its bases."""
    views: dict[str, View] = {}
    for path, full in list(module.named_parameters(remove_duplicate=False)):
        wanted = {axis: dims[axis][path] for axis in dims if path in dims[axis]}
        sharded = {axis: dim for axis, dim in wanted.items() if isinstance(dim, int)}
        if sharded:
            ((owner, name),) = _owners(module, [path])
            setattr(owner, name, _sharded(f"{prefix}.{path}", full, mesh[tuple(sharded)], sharded))
        if once := [axis for axis in wanted if axis not in sharded]:
            views[path] = partial(_scaled, float(mesh.get_local_rank(once[0]) == 0))
        elif sharded:
            views[path] = local
    set_views(module, kind, views)


def _sharded(name: str, full: Any, mesh: DeviceMesh, dims: dict[str, int]) -> nn.Parameter:
    if hasattr(full, "sharded_as"):  # a shared parameter stays shared
        if full.sharded_as[0] != dims:
            raise ConfigError(f"{name} is shared by layers that shard it in different ways.")
        return full.sharded_as[1]
    for (axis, dim), ranks in zip(dims.items(), mesh.shape):
        size = full.shape[dim]
        if math.ceil(size / ranks) * (ranks - 1) >= size:
            raise ConfigError(
                f"{name} has only {size} along dimension {dim}, which leaves one of the "
                f"{ranks} {axis.upper()} ranks nothing. Use a lower degree."
            )
    placements = [Shard(dim) for dim in dims.values()]
    shard = distribute_tensor(full.detach(), mesh, placements, src_data_rank=None)
    full.sharded_as = dims, nn.Parameter(shard, full.requires_grad)
    return full.sharded_as[1]


def _scaled(factor: float, tensor: Tensor) -> Tensor:
    return local(tensor) * factor


class LocalView:
    """While a layer computes, `layer.weight` is the part of it that this rank works with.

    At other times it is FSDP2's shard of the parameter, for the optimizer and for users.
    """

    _views: dict[str, View]

    def _viewed(self: Any, name: str) -> Tensor | None:
        tensor = torch_private.stored_tensor(self, name)
        axes = tensor.device_mesh.mesh_dim_names or () if isinstance(tensor, DTensor) else ()
        if tensor is None or name not in self._views or "fsdp" in axes or "efsdp" in axes:
            return tensor
        return self._views[name](tensor)

    def _reset_full_buffers(self: Any) -> None:
        views, self._views = self._views, {}
        super().reset_buffers()  # type: ignore[misc]
        self._views = views


def set_views(module: nn.Module, kind: type, views: Mapping[str, View]) -> None:
    by_owner: dict[Any, dict[str, View]] = {module: {}}
    for (owner, name), view in zip(_owners(module, views), views.values()):
        by_owner.setdefault(owner, {})[name] = view
    for owner, own in by_owner.items():
        owner._views = getattr(owner, "_views", {}) | own
        owner.__class__ = _with_views(kind, type(owner), tuple(own))  # type: ignore[arg-type]


@cache  # so that alike layers have one class, and share a compiled program
def _with_views(kind: type, cls: type, names: tuple[str, ...]) -> type:
    def getter(name: str) -> property:
        return property(lambda self: self._viewed(name))

    members: dict[str, Any] = {name: getter(name) for name in names}
    if issubclass(cls, kind):
        return type(cls.__name__, (cls,), members)
    if hasattr(cls, "reset_buffers"):
        members["reset_buffers"] = LocalView._reset_full_buffers
    return type(kind.__name__ + cls.__name__, (kind, cls), members)


def _owners(module: nn.Module, paths: Any) -> list[tuple[nn.Module, str]]:
    split = (path.rpartition(".") for path in paths)
    return [(module.get_submodule(parent), name) for parent, _, name in split]
