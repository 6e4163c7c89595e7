"""The reducer deals microbatches to ranks, and owns the sums of the gradients and of their norm.

This one lets FSDP2 sum over data-parallel ranks during backward, in the backend's own order.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from minitrain.models.decoder import Stage
from minitrain.optim.groups import full_scalars
from minitrain.parallel import Mesh, ShardedModel, fsdp, grads
from minitrain.training.batch import BatchPlan


class Reducer:
    batch_plan = BatchPlan
    fsdp_reduces = True
    """False if it takes the gradients before FSDP2's reduce-scatter would."""

    @staticmethod
    def extend_mesh(mesh: Mesh) -> None:
        """May add process groups. Meshes are shared between runs with the same such function."""

    def attach(self, sharded: ShardedModel) -> None:
        self.mesh, self.stages = sharded.mesh, sharded.stages
        self.keeps_gathered = sharded.keeps_gathered
        self.parameters = dict(sharded.model.named_parameters())
        self.units = fsdp.units_of(sharded.model)
        self.replicas = grads.find_replicas(sharded.model, sharded.mesh)
        self.sizes = {name: tensor.numel() for name, tensor in sharded.info.parameters.items()}

    def forward_pass(self, *key: int) -> AbstractContextManager:
        """Around a training forward pass. `key` names its microbatch, on any mesh."""
        return nullcontext()

    def before_backward(self, stage: Stage, is_last: bool) -> None:
        fsdp.set_gradient_sync(self.units, is_last, self.keeps_gathered)

    def after_backward(self) -> None:
        """After a batch's last backward pass."""

    def reduce(self) -> None:
        """Sum whatever backward has not, once in a step."""
        grads.sum_over_replicas(self.parameters, self.replicas, self.mesh)

    def squared_norms(self) -> Tensor:
        """This rank's term of each gradient's squared norm, for all the model's parameters."""
        return grads.squared_norms(*self._local_gradients())

    def stepping(self, optimizer: torch.optim.Optimizer) -> AbstractContextManager:
        """Around the optimizer's step, which may take sums of its own."""
        return full_scalars(optimizer)

    def reset(self) -> None:
        """Forget a step that has failed."""

    def _local_gradients(self) -> tuple[list[Tensor], list[bool]]:
        return grads.local_gradients(self.parameters, self.sizes, self.replicas, self.mesh)
