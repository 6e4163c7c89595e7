"""Turn a full model on the meta device into this rank's part of it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from minitrain.config import Config
from minitrain.config.schema import ActivationCheckpointConfig
from minitrain.models import Decoder
from minitrain.models.decoder import Stage
from minitrain.models.info import ModelInfo
from minitrain.parallel import activation_checkpoint, fsdp, pipeline
from minitrain.parallel.compile import compile_block, compile_loss, separate_cached_programs
from minitrain.parallel.context import apply_context_parallel
from minitrain.parallel.expert import apply_expert_parallel
from minitrain.parallel.mesh import Mesh
from minitrain.parallel.tensor import apply_tensor_parallel


@dataclass(frozen=True)
class ShardedModel:
    model: Decoder
    """This rank's part."""
    info: ModelInfo
    """What was noted of the full model."""
    mesh: Mesh
    stages: list[Stage]
    """Of all pipeline ranks."""
    dtype: torch.dtype
    compiled: Collection[str]
    keeps_gathered: bool
    """Whether weights and gradients stay unsharded from one microbatch to the next."""


@dataclass
class BlockOptions:
    compiled: set[str]
    """Some of `compile.components`."""
    recomputation: ActivationCheckpointConfig
    keeps_gathered: bool
    fsdp_collectives: tuple[Any, Any] | None = None
    """An all-gather and a reduce-scatter for FSDP2, in place of the backend's."""


def parallelize(
    model: Decoder,
    info: ModelInfo,
    mesh: Mesh,
    config: Config,
    dtype: torch.dtype,
    compiled: Collection[str] = (),
) -> ShardedModel:
    """Changes `model` in place."""
    dims, stages = mesh.dims, pipeline.plan_stages(model, config)
    if dims.tp > 1:  # on the full model, so that both ends of a pipeline shard a tied weight alike
        apply_tensor_parallel(model, mesh)
    pipeline.keep_only(model, stages[mesh.rank("pp") :: dims.pp])
    if dims.tp * dims.cp > 1:
        apply_context_parallel(model, mesh)
    if dims.ep * dims.etp > 1:
        apply_expert_parallel(model, mesh)

    settings = config.parallelism
    options = BlockOptions(set(compiled), config.activation_checkpoint, settings.keeps_gathered)
    for converter in list(model.converters):  # one may add another
        converter.shard(model, mesh, options)
    _wrap_blocks(model, mesh, options)

    keeps = options.keeps_gathered
    reshard = fsdp.reshards(settings, keeps)
    fsdp.apply_fsdp(model, mesh, dtype, reshard, options.fsdp_collectives)
    return ShardedModel(model, info, mesh, stages, dtype, sorted(options.compiled), keeps)


def _wrap_blocks(model: Decoder, mesh: Mesh, options: BlockOptions) -> None:
    """Activation checkpointing and torch.compile."""
    if options.compiled and mesh.dims.tp * mesh.dims.etp > 1:
        separate_cached_programs(mesh)
    for number, block in model.blocks():
        if activation_checkpoint.is_per_op_checkpointing(options.recomputation):
            activation_checkpoint.checkpoint_per_op(block)
        if "model" in options.compiled:
            compile_block(block, mesh)
        # Outside the compiled block: a checkpoint around EP's graph break would run it all eagerly.
        if activation_checkpoint.is_fully_checkpointed(options.recomputation, number):
            activation_checkpoint.checkpoint_block(block)
    if "loss" in options.compiled and model.lm_head is not None:
        compile_loss(model)
