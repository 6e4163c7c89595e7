"""Find copies of a replicated tensor that have drifted apart."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from minitrain import torch_private
from minitrain.errors import ReductionError, listed
from minitrain.parallel.grads import copied_over
from minitrain.parallel.mesh import Mesh
from minitrain.shards import local


@torch.no_grad()
def find_drift(tensors: Mapping[str, Tensor], mesh: Mesh, step: int) -> ReductionError | None:
    """Every rank must call this. Only the ranks that share the drifted tensor get the error."""
    error = None
    for axis in ("replicate", "fsdp", "tp", "ep", "etp"):
        names = [name for name, tensor in tensors.items() if axis in copied_over(tensor, mesh)]
        if not names:
            continue
        mine = torch.stack([_fingerprint(local(tensors[name])) for name in names])
        everyone = torch_private.all_gather(mine[None], mesh.groups[axis]).cpu()
        ranks = torch.tensor(dist.get_process_group_ranks(mesh.groups[axis]))
        for name, differs in zip(names, (everyone != everyone[0]).T):
            if error is None and differs.any():
                error = ReductionError(
                    f"The copies of {name} have drifted apart along the {axis} axis by step "
                    f"{step}: rank {listed(ranks[differs].tolist())} differs from rank {ranks[0]}. "
                    "Something changed it on some ranks only, or a sum of its gradient is missing.",
                    name,
                )
    return error


def _fingerprint(values: Tensor) -> Tensor:
    """A sum of the values' bits, each with an odd weight for its place. One change always shows."""
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for bits in values.float().reshape(-1).view(torch.int32).split(2**22):
        total = (
            31 * total + (bits * torch.arange(1, 2 * len(bits) + 1, 2, device=bits.device)).sum()
        )
    return total
