"""Refuse a model that this mesh would make compute something else."""

from minitrain.config import Config
from minitrain.guards.mixing import check_batch_split, check_sequence_sharding
from minitrain.guards.passing import check_passing
from minitrain.guards.sharding import check_expert_sharding, check_tensor_sharding
from minitrain.guards.tp_plan import check_tp_plan
from minitrain.models import Decoder
from minitrain.parallel import ParallelDims, fsdp
from minitrain.parallel.expert import check_experts


def check_layout(model: Decoder, dims: ParallelDims, config: Config) -> None:
    """On the full model, so that all ranks reach the same verdict."""
    dims.check_model(model)
    fsdp.check_sharing(model, dims)
    if model.is_custom:
        check_passing(model, config)
    if dims.tp > 1:
        check_tp_plan(model, dims.tp)
    if dims.tp * dims.cp > 1:
        check_sequence_sharding(model, dims.cp, dims.tp)
    if dims.tp > 1:
        check_tensor_sharding(model, dims.tp)
    if dims.ep * dims.etp > 1:
        check_experts(model)
        check_expert_sharding(model, dims.ep, dims.etp)
    training = config.training
    is_split = dims.dp * dims.pp > 1 or training.local_batch_size < training.global_batch_size
    if is_split and model.is_custom:
        check_batch_split(model)
