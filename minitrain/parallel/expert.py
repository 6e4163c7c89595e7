"""Expert parallelism: rows travel to the ranks that hold their expert, and the replies come back.

EP gives each rank some of the experts, and ETP a part of each one's width. Under ETP a row goes
to every part of its expert, and the replies are summed. Rows are always of full width.
"""

from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from minitrain.models import Decoder
from minitrain.nn import Experts, MoE
from minitrain.nn.moe import run_experts, sorting, take_rows
from minitrain.parallel.anchors import tied
from minitrain.parallel.collectives import exchange
from minitrain.parallel.mesh import Mesh
from minitrain.parallel.wrap import shard_parameter
from minitrain.shards import local

WIDTH_DIM = {"gate_proj": 1, "up_proj": 1, "down_proj": 2}


def apply_expert_parallel(model: Decoder, mesh: Mesh) -> None:
    axes = tuple(axis for axis in ("ep", "etp") if getattr(mesh.dims, axis) > 1)
    for path, moe in model.named_modules():
        if not isinstance(moe, MoE):
            continue
        for name, dim in WIDTH_DIM.items():
            whole, dims = getattr(moe.experts, name), {"ep": 0, "etp": dim}
            cut = shard_parameter(f"{path}.experts.{name}", whole, mesh.experts[axes], dims)
            setattr(moe.experts, name, cut)
        moe.experts.forward = partial(_run_own_experts, moe.experts)  # type: ignore[method-assign]
        moe.dispatch = partial(_dispatch, mesh.groups["dispatch"], mesh.dims.etp)


def _run_own_experts(experts: Experts, rows: Tensor, counts: Tensor) -> Tensor:
    return run_experts(rows, counts, *(local(getattr(experts, name)) for name in WIDTH_DIM))


def _dispatch(
    group: ProcessGroup, etp: int, rows: Tensor, counts: Tensor, experts: Experts
) -> Tensor:
    outgoing = counts.view(group.size() // etp, -1).repeat_interleave(etp, 0)  # [rank, its experts]
    incoming = exchange(outgoing, group)  # [rank, my experts]
    # The layer's one wait for the device: the host must know the sizes.
    send, receive = torch.stack([outgoing.sum(1), incoming.sum(1)]).tolist()
    if etp > 1:
        rows = torch.cat([part for part in rows.split(send[::etp]) for _ in range(etp)])
    rows = exchange(rows, group, send, receive)

    # Rows arrive sorted by sender, and the experts want them sorted by expert.
    runs = torch.repeat_interleave(incoming.flatten(), output_size=len(rows))
    order, inverse = sorting(runs % incoming.shape[1])
    replies = experts(take_rows(rows, order, inverse), incoming.sum(0))
    replies = exchange(take_rows(tied(replies, rows), inverse, order), group, receive, send)

    if etp > 1:
        parts = replies.split([etp * size for size in send[::etp]])
        sums = [part.unflatten(0, (etp, len(part) // etp)).sum(0) for part in parts]
        replies = torch.cat(sums)
    return replies
