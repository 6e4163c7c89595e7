"""QLoRA's base: the blocks' frozen matrices in NF4, routed experts included.

Up to TP and EP the model has its usual shapes, so names, checks and exports know nothing of this.
Then each matrix gives way to its packed bytes, which are what FSDP2 shards and gathers.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minitrain.errors import ConfigError
from minitrain.guards.probe import ALL, Probe, first_difference, tried
from minitrain.methods.lora import nf4
from minitrain.methods.lora.layers import HALVES, is_plain_matmul, under
from minitrain.methods.lora.low_rank import quantized_linear
from minitrain.models import Decoder, Role
from minitrain.models.converter import Converter, Read
from minitrain.nn import Experts, Linear
from minitrain.nn.layers import declared
from minitrain.parallel import ParallelDims
from minitrain.shards import ShardExtent, empty_part, local, placed_like, shard_extent

_READ_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}  # values
_STACKS = ("gate_up_proj", *HALVES, "down_proj")


class NF4Linear(Linear):
    column_dims, row_dims = Linear.column_dims, Linear.row_dims

    def forward(self, x: Tensor) -> Tensor:
        out = quantized_linear(x.reshape(-1, x.shape[-1]), self.weight, linear_fn=self.linear_fn)
        out = out.view(*x.shape[:-1], out.shape[1])
        return out if self.bias is None else out + self.bias


class NF4Experts(Experts):
    def project(self, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        if (weight := getattr(self, name)).is_floating_point():
            return super().project(name, rows, counts)
        ends = counts.cumsum(0, dtype=torch.int32)
        return quantized_linear(rows, weight.flatten(1, -2), ends=ends)


class Matrix(NamedTuple):
    shape: torch.Size
    split_by: str | None
    """The mesh axis that shards its inputs, along which the blocks lie."""


def frozen_matrices(model: Decoder) -> dict[str, Matrix]:
    """`model` is unsharded."""
    found = {}
    for number, block in model.blocks():
        for path, module in block.named_modules():
            for key, weight in _matrices_of(module).items():
                if (name := f"model.layers.{number}.{path}.{key}") not in model.base_names:
                    continue
                if not model.spec.hf_name(name).startswith("model.layers."):
                    continue  # a block only holds it for the model
                if not is_plain_matmul(module):
                    raise ConfigError(
                        f"lora.quantize cannot store {name} in 4 bits: {type(module).__name__} "
                        "has a forward() or project() of its own, which would get the packed "
                        "bytes. Move that code into the module around it, or remove the key."
                    )
                if isinstance(module, Experts):
                    dim = (declared(module, "etp_dims") or {}).get(key)
                    axis = "etp" if dim in (-1, weight.ndim - 1) else None
                else:
                    axis = "tp" if model.spec.tp_roles.get(path) is Role.ROW else None
                found[name] = Matrix(weight.shape, axis)
    return found


def _matrices_of(module: nn.Module) -> dict[str, nn.Parameter]:
    keys = _STACKS if isinstance(module, Experts) else ("weight",) * isinstance(module, nn.Linear)
    return {key: p for key, p in module.named_parameters(recurse=False) if key in keys}


def check_use(model: Decoder) -> None:
    """Refuse a block of a user's own that reads a matrix itself, and so would get its bytes."""
    if name := tried(model, _read_directly, "lora.quantize"):
        raise ConfigError(
            f"lora.quantize holds {name} as packed bytes, but the model's own code reads it. Call "
            "the linear layer, or the experts' project(). Or remove the key."
        )


@torch.no_grad()
def _read_directly(probe: Probe) -> str | None:
    """With products that use copies of the matrices, the matrices themselves must not matter."""
    weights: dict[str, Tensor] = {}
    for path, module in probe.model.model.layers.named_modules(prefix="model.layers"):
        if not (matrices := _matrices_of(module)) or not is_plain_matmul(module):
            continue
        method = "project" if isinstance(module, Experts) else "forward"
        setattr(module, method, getattr(copy.deepcopy(module), method))
        weights |= {f"{path}.{key}": weight for key, weight in matrices.items()}
    before = probe.outputs(probe.ids)
    for name, weight in weights.items():
        weight.mul_(3).sin_()
        if first_difference(before, probe.outputs(probe.ids), ALL):
            return name
    return None


class NF4(Converter):
    """For a model that may have been sharded by TP and EP, with these degrees."""

    def __init__(self, matrices: Mapping[str, Matrix], dims: ParallelDims | None = None) -> None:
        self.matrices, self.packed = matrices, dict[str, Tensor]()
        for name, (shape, axis) in matrices.items():
            *rows, width = shape
            if width % (ranks := getattr(dims, axis) if dims and axis else 1):
                assert dims and axis
                raise ConfigError(
                    f"lora.quantize needs equal shards, but {dims.setting(axis)} does not divide "
                    f"the {width} inputs of {name}. Use a degree that does."
                )
            size = nf4.packed_width(width, math.gcd(width // ranks, nf4.BLOCK))
            self.packed[name] = torch.empty(*rows, size, dtype=torch.uint8, device="meta")

    def convert_part(self, name: str, part: nn.Module) -> None:
        done: dict[Tensor, nn.Parameter] = {}  # a shared parameter stays shared
        for path, module in part.named_modules(prefix=name):
            for key, weight in _matrices_of(module).items():
                # A fresh copy, which is not on the meta device, is there to give initial values.
                if weight.is_meta and (form := self.packed.get(f"{path}.{key}")) is not None:
                    done.setdefault(weight, _packed_like(weight, form.shape))
                if weight in done:
                    setattr(module, key, done[weight])
                    kind = NF4Experts if isinstance(module, Experts) else NF4Linear
                    module.__class__ = under(kind, module.__class__)  # type: ignore[arg-type]

    def reading(self, read: Read, stored: Mapping[str, Any]) -> Read:
        """Fills packed tensors with codes, and others with the values that those stand for.
        `read` gives values, except where `stored` declares a tensor as packed."""

        @torch.no_grad()
        def read_quantized(tensors: Mapping[str, Tensor]) -> None:
            as_stored = {}
            for name, tensor in tensors.items():
                entry = stored.get(name, {})
                size = entry["shape"][-1] if entry.get("dtype") == "uint8" else None
                is_alike = not tensor.is_floating_point() and tensor.shape[-1:] == (size,)
                if is_alike or name not in self.matrices:
                    as_stored[name] = tensor
                else:
                    self._fill(name, tensor, read, size)
            if as_stored:
                read(as_stored)

        return read_quantized

    def _fill(self, name: str, tensor: Tensor, read: Read, stored_width: int | None) -> None:
        """A few rows or experts at a time, so that no more than those are ever held as values."""
        if not (out := local(tensor)).numel():
            return
        shape, (first, *others) = self.matrices[name].shape, shard_extent(tensor).offset
        width, is_packed = shape[-1], not tensor.is_floating_point()
        group = nf4.group_size(tensor, width) if is_packed else math.gcd(width, nf4.BLOCK)
        count = max(_READ_AT_ONCE[out.device.type] // (math.prod(out.shape[1:-1]) * width), 1)
        for number, part in enumerate(out.split(count)):
            offset = first + number * count, *others
            around = _full_blocks(ShardExtent(tuple(shape), offset, tuple(part.shape)))
            result = nf4.quantize(_values(name, around, read, stored_width, out.device), group)
            result = result if is_packed else nf4.dequantize(result, width, part)
            rows = result.narrow(-2, offset[-2] - around.offset[-2], part.shape[-2])
            part.copy_(rows.narrow(-1, offset[-1], part.shape[-1]))


def _full_blocks(extent: ShardExtent) -> ShardExtent:
    """The full rows around it that begin and end with a block."""
    *_, rows, width = extent.shape
    step, span = nf4.BLOCK // math.gcd(width, nf4.BLOCK), extent.slices[-2]
    start, stop = span.start - span.start % step, min(span.stop + -span.stop % step, rows)
    offset, size = (*extent.offset[:-2], start, 0), (*extent.size[:-2], stop - start, width)
    return ShardExtent(extent.shape, offset, size)


def _values(
    name: str, rows: ShardExtent, read: Read, stored_width: int | None, device: torch.device
) -> Tensor:
    if stored_width is None:
        read({name: (values := empty_part(rows, torch.float32, device))})
        return values
    shape, size = ((*sizes[:-1], stored_width) for sizes in (rows.shape, rows.size))
    read({name: (packed := empty_part(replace(rows, shape=shape, size=size), torch.uint8, device))})
    return nf4.dequantize(packed, rows.shape[-1], torch.empty(0, device=device))


def _packed_like(weight: Any, shape: torch.Size) -> nn.Parameter:
    *rows, width = local(weight).shape
    shard = torch.empty(*rows, shape[-1] * width // weight.shape[-1], dtype=torch.uint8)
    placed = placed_like(weight, shard, shape, getattr(weight, "placements", []))
    return nn.Parameter(placed, requires_grad=False)
