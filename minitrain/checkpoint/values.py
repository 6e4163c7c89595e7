"""State that nobody declared, such as a user's optimizer's: tensors for DCP, and JSON around them.

In the JSON, a number or a string is itself, and a tensor or a container is a tagged table.
"""

import ast
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from minitrain.errors import CheckpointError
from minitrain.shards import local, placed_like

Tensors = dict[str, Tensor]


@torch.no_grad()
def flatten(value: Any, key: str, tensors: Tensors, parameter: Tensor | None = None) -> Any:
    """The JSON for `value`, whose tensors are added to `tensors` under names that extend `key`."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        items = value.items()
        return {"dict": {repr(k): flatten(v, f"{key}.{k}", tensors, parameter) for k, v in items}}
    if isinstance(value, list | tuple):
        parts = [flatten(v, f"{key}.{i}", tensors, parameter) for i, v in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": parts}
    if not isinstance(value, Tensor):
        raise CheckpointError(
            f"{key} is a {type(value).__name__}, which a checkpoint cannot hold. Use tensors, "
            "numbers and strings, in dicts and lists."
        )
    layout = _layout(value, key, parameter)
    node = {"tensor": key, "layout": layout}
    if layout == "local":
        assert isinstance(parameter, DTensor)
        value = placed_like(parameter, value, tuple(parameter.shape), list(parameter.placements))
    elif layout != "sharded":
        # One rank's copy is saved, so a checksum lets the ranks find out if theirs differ.
        value = local(value)
        bits = value.cpu().reshape(-1).view(torch.uint8).numpy()
        node |= {"device": value.device.type, "xxh3_64": xxhash.xxh3_64_hexdigest(bits.tobytes())}
    tensors[key] = value.detach()
    return node


def _layout(value: Tensor, key: str, parameter: Tensor | None) -> str:
    if not isinstance(value, DTensor):
        is_shard = isinstance(parameter, DTensor) and value.shape == local(parameter).shape
        return "local" if is_shard else "whole"
    like: Any = value if parameter is None else parameter
    placed = [p for p, ranks in zip(value.placements, value.device_mesh.shape) if ranks > 1]
    if not any(placement.is_partial() for placement in placed):
        if (value.shape, value.placements) == (like.shape, like.placements):
            return "sharded"
        if all(placement.is_replicate() for placement in placed):
            return "replicated"
    raise CheckpointError(
        f"{key} is a DTensor placed as {list(value.placements)}, which another mesh could not "
        "load. Shard it as its parameter is, or keep its full_tensor()."
    )


def unflatten(node: Any, entries: Mapping[str, Any], tensors: Tensors, like: Any) -> Any:
    """The value, with empty tensors that are added to `tensors` to be filled.

    `like` says how tensors are sharded: a parameter, or a value of the same structure.
    """
    if not isinstance(node, dict):
        return node
    if "dict" in node:
        items = ((ast.literal_eval(key), item) for key, item in node["dict"].items())
        return {k: unflatten(item, entries, tensors, _within(like, k)) for k, item in items}
    if "tensor" not in node:
        ((kind, items),) = node.items()
        parts = [unflatten(v, entries, tensors, _within(like, i)) for i, v in enumerate(items)]
        return parts if kind == "list" else tuple(parts)

    key, layout = node["tensor"], node["layout"]
    dtype, shape = getattr(torch, entries[key]["dtype"]), tuple(entries[key]["shape"])
    if layout != "whole" and not isinstance(like, DTensor):
        raise CheckpointError(
            f"{key} is sharded, so the object's state_dict() must hold such a DTensor before it "
            "is loaded. Make it in the constructor."
        )
    if layout in ("sharded", "local"):
        if like.shape != shape:
            raise CheckpointError(f"{key} has the shape {list(shape)}, not {list(like.shape)}.")
        values = torch.empty_like(local(like), dtype=dtype)
        tensors[key] = placed_like(like, values, shape, list(like.placements))
        return values if layout == "local" else tensors[key]
    stays_on_host = not isinstance(like, Tensor) or (not shape and node["device"] == "cpu")
    tensors[key] = torch.empty(shape, dtype=dtype, device="cpu" if stays_on_host else like.device)
    if layout == "whole":
        return tensors[key]
    return placed_like(like, tensors[key], shape, [Replicate()] * like.device_mesh.ndim)


def _within(like: Any, key: Any) -> Any:
    if isinstance(like, Mapping):
        return like.get(key)
    if isinstance(like, list | tuple):
        return like[key] if isinstance(key, int) and key < len(like) else None
    return like
