"""Which keys a query sees, in forms whose size does not grow with the square of the length."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from minitrain import torch_private
from minitrain.errors import ConfigError
from minitrain.nn import gpu


class DocumentMask:
    """`context.mask` where there is no flex_attention. Like a `BlockMask`, it is not a tensor."""

    def __init__(self, documents: Tensor) -> None:
        self.documents = documents

    @classmethod
    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "A block uses context.mask as a tensor, but it is only for minitrain.nn."
            "CausalAttention. For attention of your own, subclass minitrain.nn.TokenMixer and "
            "build a mask from context.documents, which has each token's document number."
        )

    __torch_function__ = __getitem__ = __eq__ = _refuse  # `mask == 0` would just be False
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(Tensor, name) and not name.startswith("_"):
            self._refuse()
        raise AttributeError(name)


class SharedPromptMask(DocumentMask):
    """A query sees the keys up to itself whose `last_query` it has not passed."""

    def __init__(self, last_query: Tensor, positions: Tensor) -> None:
        self.spans = torch.stack([last_query, positions])  # [2, B, S]
        self.blocks: BlockMask | None = None
        if gpu.holds(last_query):
            self.blocks = _block_mask(
                lambda row, _head, query, key: (key <= query) & (query <= last_query[row, key]),
                last_query,
            )

    def blocks_within(self, window: int | None) -> BlockMask:
        """A window counts positions, so a prompt is as near to its last answer as to its first."""
        assert self.blocks is not None
        if window is None:
            return self.blocks
        tokens = self.spans.shape[2]
        return within_window(self.blocks, tokens, window, self.spans.device, self.spans[1])


def visible_to(queries: slice, spans: Tensor, window: int | None) -> Tensor:
    """[B, queries, keys up to the last query], from a `SharedPromptMask`'s `spans`."""
    last, positions = spans[:, :, : queries.stop]
    keys = torch.arange(last.shape[1], device=last.device)
    visible = (keys <= keys[queries, None]) & (keys[queries, None] <= last[:, None])
    if window is None:
        return visible
    return visible & (positions[:, queries, None] - positions[:, None] < window)


Mask = Tensor | BlockMask | DocumentMask


def document_mask(documents: Tensor) -> Mask:
    """Lets a token see the earlier tokens that have its number in `documents` [B, S]."""
    return block_sparse_mask(documents) if gpu.holds(documents) else DocumentMask(documents)


def block_sparse_mask(documents: Tensor) -> BlockMask:
    def visible(sequence: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (documents[sequence, query] == documents[sequence, key])

    return _block_mask(visible, documents)


def _block_mask(visible: Callable, like: Tensor) -> BlockMask:
    (sequences, tokens), create = like.shape, compiled(create_block_mask, like.device)
    return create(visible, sequences, None, tokens, tokens, like.device)


def within_window(
    mask: BlockMask | None,
    tokens: int,
    window: int,
    device: torch.device,
    positions: Tensor | None = None,
) -> BlockMask:
    """`mask`, or a causal one, in which a query sees only the last `window` keys.

    It looks at blocks and not at tokens, and so is cheap enough for every layer to repeat.
    """

    def visible(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        gap = query - key
        if positions is not None:
            gap = positions[sequence, query] - positions[sequence, key]
        is_near = (key <= query) & (gap < window)
        return is_near if mask is None else is_near & mask.mask_mod(sequence, head, query, key)

    size = 128 if mask is None else mask.BLOCK_SIZE[0]
    starts = torch.arange(math.ceil(tokens / size), device=device) * size
    distance = (starts[:, None] - starts)[None, None]  # [1, 1, query blocks, key blocks]
    nearest = distance - (size - 1)
    if positions is not None:
        by_block = torch.cat([positions, positions[:, -1:].expand(-1, -tokens % size)], 1)
        lowest, highest = by_block.unflatten(1, (-1, size)).aminmax(dim=-1)
        nearest = lowest[:, None, :, None] - highest[:, None, None, :]
    kept = (distance >= 0) & (nearest < window)
    if mask is not None:
        kept = kept & mask.to_dense().bool()
    # Not from_kv_blocks, which sorts. The queries' side is for the backward pass.
    (kv_count, kv_indices), (q_count, q_indices) = _kept_first(kept), _kept_first(kept.mT)
    return BlockMask(
        seq_lengths=(tokens, tokens),
        kv_num_blocks=kv_count,
        kv_indices=kv_indices,
        full_kv_num_blocks=None,
        full_kv_indices=None,
        q_num_blocks=q_count,
        q_indices=q_indices,
        full_q_num_blocks=None,
        full_q_indices=None,
        BLOCK_SIZE=(size, size),
        mask_mod=visible,
    )


def _kept_first(kept: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of `kept`: how many columns it keeps, and all columns, with those first.

    This is a stable argsort, but Triton can take minutes to compile a sort (pytorch #182060).
    """
    kept = kept.contiguous()
    columns = torch.arange(kept.shape[-1], dtype=torch.int32, device=kept.device).expand_as(kept)
    so_far, count = kept.cumsum(-1), kept.sum(-1, keepdim=True)
    places = torch.where(kept, so_far - 1, count + columns - so_far)
    return count[..., 0].int(), columns.new_zeros(kept.shape).scatter(-1, places, columns)


@cache
def compiled(function: Callable, device: torch.device) -> Callable:
    """Compiled on first use, so that a run without masks never loads the compiler."""
    gpu.require_triton(device, "attention with a mask, a window or sinks", "run on the CPU")
    torch_private.allow_compiled_variants(256)  # one for each shape and kind of mask
    # Even while a NaN is traced with compiling switched off: eager, these hold every score.
    return torch.compiler.set_stance("default")(torch.compile(function, dynamic=False))
