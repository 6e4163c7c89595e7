"""Context parallelism: each rank holds a slice of every row.

Only attention needs whole rows. An all-to-all trades tokens for heads before it, and another
trades them back. That is exact and balanced, takes any mask, and needs a head for each rank.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from minitrain.batch import Batch
from minitrain.models import Decoder
from minitrain.nn import CausalAttention
from minitrain.nn.attention import Mask
from minitrain.parallel.collectives import exchange
from minitrain.parallel.mesh import Mesh
from minitrain.parallel.wrap import wrap_forward


def apply_context_parallel(model: Decoder, mesh: Mesh) -> None:
    for module in model.modules():
        if isinstance(module, CausalAttention):
            wrap_forward(module, _attend_to_whole_rows, mesh.groups["cp"])


def own_tokens(microbatch: Batch, mesh: Mesh) -> dict[str, Tensor]:
    """This rank's slice of a microbatch, as the arguments of `Decoder.forward`."""

    def part(tensor: Tensor, axis: str) -> Tensor:
        return tensor.chunk(mesh.groups[axis].size(), dim=1)[mesh.rank(axis)].contiguous()

    ids = microbatch["input_ids"]
    inputs = {
        "x": part(ids, "cp"),
        "labels": part(microbatch["labels"], "cp"),
        "positions": part(microbatch.get("positions", torch.arange(ids.shape[1])[None]), "cp"),
        "is_token": part(microbatch["is_token"], "row"),  # used between layers, where TP cuts too
    }
    if "positions" in microbatch:
        inputs["documents"] = (microbatch["positions"] == 0).cumsum(1)
    return inputs


def _attend_to_whole_rows(
    group: ProcessGroup, attend: Callable, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None
) -> Tensor:
    # With too few key-value heads to go round, each is sent to all the ranks that need it.
    if (copies := group.size() // math.gcd(group.size(), k.shape[2])) > 1:
        k, v = (x[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (k, v))
    q, k, v = (_trade(x, group, give=2, take=1) for x in (q, k, v))
    return _trade(attend(q, k, v, mask), group, give=1, take=2)


def _trade(x: Tensor, group: ProcessGroup, give: int, take: int) -> Tensor:
    """Cut dimension `give` over the ranks, and make dimension `take` whole."""
    received = exchange(x.unflatten(give, (group.size(), -1)).movedim(give, 0), group)
    return received.movedim(0, take).flatten(take, take + 1)
