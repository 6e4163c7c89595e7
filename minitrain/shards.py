"""Where a rank's shard of a tensor lies within the full tensor."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class ShardExtent:
    """A block of `size` elements at `offset` in a tensor of `shape`."""

    shape: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + n) for start, n in zip(self.offset, self.size))


def local(tensor: Tensor) -> Tensor:
    """This rank's values."""
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Local.apply(tensor)
    return tensor.to_local()


class _Local(torch.autograd.Function):
    """`to_local` gives an uneven shard's gradient a wrong stride; torch 2.11 then gathers it."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> Tensor:
        ctx.layout = tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride()
        return tensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        mesh, placements, shape, stride = ctx.layout
        return DTensor.from_local(grad.contiguous(), mesh, placements, shape=shape, stride=stride)


def as_rows(tensor: Tensor) -> Tensor:
    """A two-dimensional view that keeps the last dimension. Empty shards have one too."""
    return tensor.view(math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:]))


def bitwise_equal(a: Tensor, b: Tensor) -> bool:
    """Unlike `torch.equal`, it tells 0.0 from -0.0, and takes a NaN for itself."""
    if not a.numel():
        return True
    return torch.equal(*(x.flatten().contiguous().view(torch.uint8) for x in (a, b)))


def chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    """Along the first dimension, in pieces whose temporaries are small. On a CPU, cache-sized."""
    elements = 2**16 if tensor.is_cpu else 2**24
    return tensor.split(max(elements // max(math.prod(tensor.shape[1:]), 1), 1))


def sharded_dims(tensor: Tensor) -> dict[str, int]:
    """The tensor dimension that each mesh axis shards, innermost axis first."""
    if not isinstance(tensor, DTensor):
        return {}
    placed = reversed(list(zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements)))
    return {axis: placement.dim for axis, placement in placed if hasattr(placement, "dim")}


def empty_part(extent: ShardExtent, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A plain tensor that whatever fills a shard will fill with just that block."""
    part = torch.empty(extent.size, dtype=dtype, device=device)
    vars(part)["extent"] = extent
    return part


def shard_extent(tensor: Tensor) -> ShardExtent:
    if extent := vars(tensor).get("extent"):
        return extent
    offset, size = [0] * tensor.ndim, list(tensor.shape)
    # TP and EP shard first; FSDP then shards their piece again. Each splits as torch.chunk does.
    for axis, dim in sharded_dims(tensor).items():
        assert isinstance(tensor, DTensor)
        mesh = tensor.device_mesh
        piece = math.ceil(size[dim] / mesh.size((mesh.mesh_dim_names or ()).index(axis)))
        start = min(piece * mesh.get_local_rank(axis), size[dim])
        offset[dim] += start
        size[dim] = min(piece, size[dim] - start)
    return ShardExtent(tuple(tensor.shape), tuple(offset), tuple(size))


def placed_like(tensor: Tensor, values: Tensor, shape: tuple[int, ...], placements: list) -> Tensor:
    """`values` as this rank's piece of a tensor of `shape` on `tensor`'s mesh."""
    if not isinstance(tensor, DTensor):
        return values
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        values, tensor.device_mesh, placements, shape=torch.Size(shape), stride=stride
    )
