"""Find copies of a replicated tensor that have drifted apart."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from minitrain import torch_private
from minitrain.errors import ReductionError, listed
from minitrain.parallel.grads import copied_over
from minitrain.parallel.mesh import Mesh
from minitrain.shards import as_rows, local


@torch.no_grad()
def find_drift(tensors: Mapping[str, Tensor], mesh: Mesh, step: int) -> ReductionError | None:
    """Every rank must call this. Only the ranks that share the drifted tensor get the error."""
    error = None
    for axis in ("replicate", "fsdp", "tp"):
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
    """A sum over the bits, which any one changed value alters, weighted by row."""
    rows = as_rows(values.float()).view(torch.int32).sum(1, dtype=torch.int32)
    return (rows * torch.arange(1, 2 * len(rows) + 1, 2, device=values.device)).sum()
