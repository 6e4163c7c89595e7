"""The reductions that FSDP2 does not make: the sum over copies, and the whole model's norm."""

from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from minitrain import torch_private
from minitrain.parallel.mesh import Mesh
from minitrain.shards import as_rows, local


def copied_over(tensor: Tensor, mesh: Mesh) -> list[str]:
    """The axes along which ranks hold the same values of a parameter or buffer."""
    if not isinstance(tensor, DTensor):
        axes = ["replicate", "fsdp", "tp"]
    else:
        own = tensor.device_mesh.mesh_dim_names or ()
        others = ("ep", "etp") if "efsdp" in own else ("tp",)
        axes = ["replicate", *(axis for axis in others if axis not in own)]
    return [axis for axis in axes if mesh.groups[axis].size() > 1]


@torch.no_grad()
def sum_over_copies(parameters: Iterable[Tensor], mesh: Mesh) -> None:
    """A TP, EP or ETP rank sees only its own part of the work, so a weight that they all hold
    gets the sum of their gradients."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for axis in ("tp", "ep", "etp"):
        if mesh.groups[axis].size() == 1:
            continue
        grads = []
        for parameter in trained:
            if axis in copied_over(parameter, mesh):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                grads.append(local(parameter.grad).view(-1))
        if grads:
            flat = torch.cat(grads)
            dist.all_reduce(flat, group=mesh.groups[axis])
            for grad, total in zip(grads, flat.split([len(grad) for grad in grads])):
                grad.copy_(total)


@torch.no_grad()
def squared_norms(parameters: Mapping[str, Tensor], names: list[str], mesh: Mesh) -> Tensor:
    """This rank's share of each gradient's squared norm, in the order of `names`."""
    nothing = torch.zeros(1, device=mesh.device)
    grads, is_first_copy = [], []
    for parameter in map(parameters.get, names):
        grad = nothing if parameter is None or parameter.grad is None else local(parameter.grad)
        grads.append(grad if grad.numel() else nothing)
        axes = [] if parameter is None else copied_over(parameter, mesh)
        is_first_copy.append(not any(mesh.rank(axis) for axis in axes))
    if mesh.device.type == "cuda":
        norms = torch_private.norms(grads)
    else:
        # On a CPU, one long float32 sum loses enough digits to tell two layouts apart.
        norms = [as_rows(grad).norm(dim=1).double().norm() for grad in grads]
    # Multiplying by zero, rather than leaving a copy out, lets a NaN in any copy through.
    counted = torch.tensor(is_first_copy).to(mesh.device, non_blocking=True)
    return torch.stack(norms).double().square() * counted


@torch.no_grad()
def clip(parameters: Iterable[Tensor], norm: float, max_norm: float) -> None:
    """`norm` is that of the whole model's gradient."""
    if (factor := max_norm / (norm + 1e-6)) >= 1:
        return
    for parameter in parameters:
        if parameter.grad is not None:
            local(parameter.grad).mul_(factor)
