"""Dequantise block-scaled FP8 (DeepSeek-V3), MXFP4 (gpt-oss) and bitsandbytes' 4-bit weights, a
slice at a time."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from minitrain.errors import ConfigError
from minitrain.runtime.config_json import check_scheme, unsupported_scheme

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # what the three low bits of an FP4 value mean
_MX_BLOCK = 32
_TABLES = "absmax", "quant_map"


def dequantized(stored: Mapping[str, Any], config: Mapping[str, Any] | None) -> dict[str, Any]:
    """`stored` with one reader in place of each quantised weight and its scales.

    `stored` maps names to safetensors slice handles, and `config` is a `quantization_config`.
    """
    handles = dict(stored)
    if config is None:
        return handles
    check_scheme(config)
    if config["quant_method"] == "fp8":
        height, width = config["weight_block_size"]
        for name, weight in stored.items():
            if weight.get_dtype() == "F8_E4M3":
                scales = _take(handles, f"{name}_scale_inv", name)
                handles[name] = BlockFP8(name, weight, scales, (height, width))
    elif config["quant_method"] == "bitsandbytes":
        for name in stored:
            plain, is_state, _ = name.partition(".quant_state.bitsandbytes__")
            if is_state:
                handles[plain] = Bits4(plain, handles.pop(name), handles)
    else:
        for name in stored:
            if name.endswith("_blocks"):
                plain = name.removesuffix("_blocks")
                scales = _take(handles, f"{plain}_scales", name)
                handles[plain] = MXFP4(plain, handles.pop(name), scales)
    return handles


def _take(handles: dict[str, Any], scales: str, weight: str) -> Any:
    if scales not in handles:
        raise ConfigError(f"{weight} is quantised, but {scales} is missing.")
    return handles.pop(scales)


def _require(name: str, handle: Any, dtypes: tuple[str, ...], shape: list[int]) -> None:
    if handle.get_dtype() not in dtypes or handle.get_shape() != shape:
        raise ConfigError(
            f"{name} are {handle.get_dtype()} {handle.get_shape()}, not {dtypes[0]} {shape}."
        )


class _Reader(ABC):
    """Stands in for the safetensors slice handle of a float32 tensor."""

    shape: list[int]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor:
        slices = index if isinstance(index, tuple) else (index,)
        slices += (slice(None),) * (len(self.shape) - len(slices))
        ranges = [range(*part.indices(size)) for part, size in zip(slices, self.shape, strict=True)]
        if not all(ranges):
            return torch.empty([len(r) for r in ranges], dtype=torch.float32)
        values = self._read(*(slice(r[0], r[-1] + 1) for r in ranges))
        return values[tuple(slice(None, None, r.step) for r in ranges)]

    @abstractmethod
    def _read(self, *box: slice) -> Tensor:
        """One slice for each dimension, in bounds, not empty and without a step."""


class BlockFP8(_Reader):
    """An E4M3 matrix with one scale for each block. The last blocks may be smaller."""

    def __init__(self, name: str, weight: Any, scales: Any, block: tuple[int, int]) -> None:
        self.weight, self.scales, self.block = weight, scales, block
        self.shape = weight.get_shape()
        if len(self.shape) != 2:
            raise unsupported_scheme(f'"fp8" for {name}, of shape {self.shape} and so not a matrix')
        grid = [math.ceil(size / step) for size, step in zip(self.shape, block)]
        _require(f"The scales of {name}", scales, ("F32", "BF16", "F16"), grid)

    def _read(self, *box: slice) -> Tensor:
        # The block of each output, and of each input.
        outputs, inputs = (torch.arange(s.start, s.stop) // n for s, n in zip(box, self.block))
        scales = self.scales[tuple(slice(int(b[0]), int(b[-1]) + 1) for b in (outputs, inputs))]
        # Despite its name, weight_scale_inv is a factor.
        return self.weight[box].float().mul_(scales[outputs - outputs[0]][:, inputs - inputs[0]])


class MXFP4(_Reader):
    """Experts [E, in, out], stored transposed: `blocks` [E, out, in / 32, 16] has two FP4 values
    in each byte, and `scales` [E, out, in / 32] a power of two for each block.
    """

    def __init__(self, name: str, blocks: Any, scales: Any) -> None:
        self.blocks, self.scales = blocks, scales
        grid = blocks.get_shape()[:3]
        _require(f"The blocks of {name}", blocks, ("U8",), [*grid, _MX_BLOCK // 2])
        _require(f"The scales of {name}", scales, ("U8",), grid)
        self.shape = [grid[0], grid[2] * _MX_BLOCK, grid[1]]

    def _read(self, *box: slice) -> Tensor:
        experts, inputs, outputs = box
        first, skipped = divmod(inputs.start, _MX_BLOCK)
        stored = experts, outputs, slice(first, math.ceil(inputs.stop / _MX_BLOCK))
        packed = self.blocks[stored]
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)  # low nibble first
        values = torch.tensor([*_E2M1, *(-x for x in _E2M1)], dtype=torch.float32)[codes.int()]
        values *= self.scales[stored].view(torch.float8_e8m0fnu).float()[..., None]
        return values.flatten(-2).narrow(-1, skipped, inputs.stop - inputs.start).mT


class Bits4(_Reader):
    """bitsandbytes' NF4 or FP4: the flattened tensor has two codes in each byte, and a scale for
    each block. With double quantisation, those scales are codes of 8 bits in blocks of their own.
    """

    def __init__(self, name: str, state: Any, handles: dict[str, Any]) -> None:
        """Takes its tensors out of `handles`."""
        self.packed = _take(handles, name, name)
        self.scales, self.levels = (_take(handles, f"{name}.{x}", name) for x in _TABLES)
        self.nested: list[Any] = []
        try:
            table = json.loads(bytes(state[:].tolist()))
            self.shape, self.block = [int(n) for n in table["shape"]], int(table["blocksize"])
            blocks = math.ceil(math.prod(self.shape) / self.block)
            if "nested_blocksize" in table:
                self.nested = [_take(handles, f"{name}.nested_{x}", name) for x in _TABLES]
                self.outer, self.offset = int(table["nested_blocksize"]), table["nested_offset"] + 0
                outer_blocks = math.ceil(blocks / self.outer)
        except (ValueError, TypeError, KeyError, ZeroDivisionError) as error:
            raise ConfigError(f"The quant_state of {name} is damaged: {error!r}") from None
        _require(f"The scales of {name}", self.scales, ("U8" if self.nested else "F32",), [blocks])
        _require(f"The levels of {name}", self.levels, ("F32",), [16])
        if self.nested:
            _require(f"The nested scales of {name}", self.nested[0], ("F32",), [outer_blocks])
            _require(f"The nested levels of {name}", self.nested[1], ("F32",), [256])
        stored = math.prod(self.packed.get_shape()) * self.packed[:0].itemsize
        if self.block < 1 or not 0 <= 2 * stored - math.prod(self.shape) < 8:
            raise ConfigError(f"{name} has {stored:,} bytes, which are no {self.shape} in 4 bits.")

    def _read(self, *box: slice) -> Tensor:
        first, *others = box
        start, stop = (n * math.prod(self.shape[1:]) for n in (first.start, first.stop))
        blocks = torch.arange(start // self.block, math.ceil(stop / self.block))
        scales = self.scales[:][blocks]
        if self.nested:
            outer_scales, levels = (x[:] for x in self.nested)
            scales = levels[scales.int()] * outer_scales[blocks // self.outer] + self.offset
        # They may be stored as another dtype, for FSDP.
        packed = self.packed[:].flatten().view(torch.uint8)[start // 2 : math.ceil(stop / 2)]
        codes = torch.stack([packed >> 4, packed & 15], dim=-1).flatten()[start % 2 :]
        scales = scales.repeat_interleave(self.block)[start % self.block :]
        values = self.levels[:][codes[: stop - start].int()] * scales[: stop - start]
        return values.view(-1, *self.shape[1:])[(slice(None), *others)]
