"""NF4 (QLoRA, arXiv 2305.14314): each 64 consecutive values of a matrix are divided by their
largest magnitude, and rounded to the nearest of 16 levels. The codes are bitsandbytes'.

Unlike there, codes and scales are one uint8 tensor that keeps the matrix's rows, so that it is
sharded as the matrix would be. A row is a run of groups: two codes to a byte, and then their
float32 scale. A group is a block, unless rows or shards end within blocks. Then it is a part of
one, and repeats that block's scale.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from minitrain.nn import gpu

BLOCK = 64
LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)  # fmt: skip
_GROUPS_IN_CACHE = 4096


def packed_width(width: int, group: int) -> int:
    """The bytes of a row of `width` values."""
    return width // group * ((group + 1) // 2 + 4)


def group_size(packed: Tensor, width: int) -> int:
    sizes = (size for size in (64, 32, 16, 8, 4, 2, 1) if width % size == 0)
    return next(size for size in sizes if packed_width(width, size) == packed.shape[-1])


def quantize(matrices: Tensor, group: int) -> Tensor:
    """Float32 [..., rows, width], whose first row begins a block, to uint8 [..., rows, bytes]."""
    flat, levels = matrices.flatten(-2), _levels(matrices.device)
    blocks = F.pad(flat, (0, -flat.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True)
    scaled = blocks * scales.clamp(min=1e-38).reciprocal()  # a division would round otherwise
    codes = torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True).byte()
    codes = F.pad(codes.flatten(-2).unflatten(-1, (-1, group)), (0, group % 2))
    scales = scales.repeat_interleave(BLOCK // group, -2).view(torch.uint8)
    groups = torch.cat([codes[..., ::2] << 4 | codes[..., 1::2], scales], -1)
    return groups[..., : flat.shape[-1] // group, :].reshape(*matrices.shape[:-1], -1)


@torch.library.custom_op("minitrain::dequantize", mutates_args=())
def dequantize(packed: Tensor, width: int, like: Tensor, ends: Tensor | None = None) -> Tensor:
    """[..., rows, width] in the dtype of `like`. Given the `ends` of a grouped matmul, an expert
    with no tokens may be left unset.

    Backward passes its gradient as `like`, so the compiler cannot keep forward's result for it.
    """
    group = group_size(packed, width)
    groups = packed.reshape(-1, packed_width(group, group))
    if gpu.holds(packed):
        decode = _decode if gpu.triton_lacks(packed.device) else _fused_decode()
        values = decode(groups[:, :-4], _scales(groups), _levels(packed.device), group, like.dtype)
        return values.view(*packed.shape[:-1], width)

    out, pairs = _like_values(packed, width, like), _pairs()
    counts = [1] if ends is None else ends.diff(prepend=ends.new_zeros(1)).tolist()
    matrices = zip(groups.chunk(len(counts)), out.view(-1, group).chunk(len(counts)))
    for source, target in (pair for pair, count in zip(matrices, counts) if count):
        for part, place in zip(source.split(_GROUPS_IN_CACHE), target.split(_GROUPS_IN_CACHE)):
            levels = pairs.index_select(0, part[:, :-4].int().flatten()).view(torch.float32)
            torch.mul(levels.view(len(part), -1)[:, :group], _scales(part), out=place)
    return out


@dequantize.register_fake
def _like_values(packed: Tensor, width: int, like: Tensor, ends: Tensor | None = None) -> Tensor:
    return packed.new_empty(*packed.shape[:-1], width, dtype=like.dtype)


def _decode(
    pairs: Tensor, scales: Tensor, levels: Tensor, group: int, dtype: torch.dtype
) -> Tensor:
    codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten(1)[:, :group]
    return (levels[codes.int()] * scales).to(dtype)


@cache
def _fused_decode() -> Callable:
    """One kernel. Eagerly, its temporaries would be several times the matrix."""
    return torch.compile(_decode)


def _scales(groups: Tensor) -> Tensor:
    return groups[:, -4:].clone(memory_format=torch.contiguous_format).view(torch.float32)


@cache
def _levels(device: torch.device) -> Tensor:
    return torch.tensor(LEVELS, dtype=torch.float32, device=device)


@cache
def _pairs() -> Tensor:
    """For each byte, its two levels as one element: a CPU looks those up five times as fast."""
    levels = _levels(torch.device("cpu"))
    return torch.cartesian_prod(levels, levels).contiguous().view(torch.int64).flatten()
