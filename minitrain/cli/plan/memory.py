"""One rank's memory, from the real model and sharding code run on tensors that take up none."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from datetime import timedelta

import torch
from torch import nn

from minitrain import torch_private
from minitrain.batch import BatchPlan, widest
from minitrain.checks.probe import AnyKeys
from minitrain.config import Config
from minitrain.models import Decoder
from minitrain.models.decoder import Stage
from minitrain.nn import MoE
from minitrain.nn.context import SequenceCut
from minitrain.nn.lm_head import CHUNK_TOKENS
from minitrain.optim.groups import assign_groups
from minitrain.parallel import Mesh, ParallelDims, activation_checkpoint, fsdp, parallelize
from minitrain.shards import cuts
from minitrain.training.memory import exact_bytes
from minitrain.training.setup import whole_model


@dataclass(frozen=True)
class Memory:
    """In bytes. The first three are exact; the last two are estimates."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    """What forward keeps for backward."""
    working: int
    """Gathered weights, unreduced gradients, a chunk of logits and the layer being recomputed."""

    @property
    def total(self) -> int:
        return sum(astuple(self))


def memory_of(config: Config, world_size: int, pipeline_rank: int = 0) -> Memory:
    """For the first rank of that pipeline rank, whose shards are never smaller than another's."""
    dims = ParallelDims.of(config.parallelism, world_size)
    plan, dtype = BatchPlan.of(config, dims.dp), planned_dtype(config)
    model, _ = whole_model(config, dtype)
    groups = assign_groups(model, config.optimizer)
    with _as_rank(pipeline_rank * world_size // dims.pp, world_size):
        mesh = Mesh(dims, torch.device("cpu"), timedelta(minutes=1))
        stages = parallelize(model, mesh, config, dtype)
        kept, recomputed = _kept_by_layers(model, config, dims, plan, dtype)
        by_loss, logits = _kept_by_loss(model, config, dims, plan, dtype)
        return Memory(
            *exact_bytes(model, groups, config.optimizer),
            activations=int(kept * _microbatches_alive(plan, stages, pipeline_rank)) + by_loss,
            working=max(recomputed, logits) + _gathered(model, config, dims, dtype),
        )


def planned_dtype(config: Config) -> torch.dtype:
    """`auto` is taken to mean a GPU's bfloat16, unless the job is pinned to a CPU."""
    choice = config.training.mixed_precision_param
    on_cpu = config.job.device == "cpu"
    return getattr(torch, choice.replace("auto", "float32" if on_cpu else "bfloat16"))


@contextmanager
def _as_rank(rank: int, world_size: int) -> Iterator[None]:
    torch_private.join_fake_world(rank, world_size)
    try:
        yield
    finally:
        torch_private.leave_fake_world()


def _microbatches_alive(plan: BatchPlan, stages: list[Stage], pipeline_rank: int) -> float:
    """How many microbatches wait for their backward pass at once."""
    degree = plan.pipeline_degree
    if not plan.interleaved:
        return min(plan.microbatches, degree - pipeline_rank)
    chunks = len(stages) // degree
    return min(
        plan.microbatches, (2 * (degree - pipeline_rank) - 1 + (chunks - 1) * degree) / chunks
    )


def _kept_by_layers(
    model: Decoder, config: Config, dims: ParallelDims, plan: BatchPlan, dtype: torch.dtype
) -> tuple[int, int]:
    """Bytes kept for one microbatch, and those of the largest layer that is recomputed."""
    tokens = plan.most_rows * widest(config) // dims.cp
    hidden = tokens * model.config.hidden_size * dtype.itemsize
    kept, passing = hidden // dims.tp, 0
    by_kind: dict[tuple, int] = {}
    for number, block in model.blocks():
        kind = tuple((name, p.shape) for name, p in block.named_parameters())
        if kind not in by_kind:
            whole = _kept_by_block(model, number, config, plan.most_rows, dtype)
            by_kind[kind] = whole // (dims.cp * dims.tp)
            # TP cuts everything but the gathered input of attention and feed-forward modules.
            by_kind[kind] += len(model.spec.tp_regions(block)) * (hidden - hidden // dims.tp)
            for moe in (module for module in block.modules() if isinstance(module, MoE)):
                # If routing is balanced, as many tokens arrive as leave, times the parts of ETP.
                by_kind[kind] += (dims.etp - 1) * moe.gate.top_k * hidden // dims.tp
        if activation_checkpoint.is_fully_checkpointed(config.activation_checkpoint, number):
            kept, passing = kept + hidden // dims.tp, max(passing, by_kind[kind])
        else:
            kept += by_kind[kind]
    return kept, passing


def _kept_by_loss(
    model: Decoder, config: Config, dims: ParallelDims, plan: BatchPlan, dtype: torch.dtype
) -> tuple[int, int]:
    """The loss's two gradients and the final norm's result; then one chunk of logits."""
    if model.lm_head is None:
        return 0, 0
    tokens = plan.most_rows * widest(config) // dims.cp
    hidden = tokens * model.config.hidden_size * dtype.itemsize
    ids = math.ceil(model.config.vocab_size / dims.tp)
    chunk = min(tokens, CHUNK_TOKENS["cpu" if config.job.device == "cpu" else "cuda"])
    return (
        (1 + model.mtp_layers) * (hidden + hidden // dims.tp + 4 * ids * model.config.hidden_size),
        chunk * ids * dtype.itemsize,
    )


def _kept_by_block(
    model: Decoder, number: int, config: Config, sequences: int, dtype: torch.dtype
) -> int:
    """Run an uncut, uncompiled block, and count what is still alive after it."""
    shape, settings = (sequences, widest(config)), config.activation_checkpoint
    with torch_private.shapes_only():
        with torch.device("meta"):
            block = model.part_builders()[f"model.layers.{number}"]()
        tensors = {
            **{
                k: torch.empty(p.shape, dtype=dtype, requires_grad=p.requires_grad)
                for k, p in block.named_parameters()
            },
            **{k: torch.empty(b.shape, dtype=b.dtype) for k, b in block.named_buffers()},
        }
        if activation_checkpoint.is_per_op_checkpointing(settings):
            activation_checkpoint.checkpoint_per_op(block)
        x = torch.empty(*shape, model.config.hidden_size, dtype=dtype, requires_grad=True)
        ids = torch.empty(shape, dtype=torch.int64)
        model.sequence_cut = SequenceCut()
        context = model.context(ids[:1], None, ids.bool(), AnyKeys(ids), dtype)
        with torch_private.AllocationLog() as log:
            _output = torch.func.functional_call(block, tensors, (x, context))
        return log.bytes_alive()


def _gathered(model: Decoder, config: Config, dims: ParallelDims, dtype: torch.dtype) -> int:
    def elements(module: nn.Module) -> int:
        """With FSDP's cut undone, but not TP's or EP's."""
        sharded = ("fsdp", "efsdp")
        return sum(
            p.numel() // math.prod(getattr(dims, axis) for axis in cuts(p) if axis not in sharded)
            for p in module.parameters()
        )

    blocks = fsdp.plan_units(model, ParallelDims())  # each block with its experts
    largest = max(map(elements, blocks))
    at_root = elements(model) - sum(map(elements, blocks))
    # One unit's gradient, and the float32 buffer that it is reduced from.
    reducing = max(largest, at_root) * (dtype.itemsize + 4)
    if dims.pp > 1:  # a pipeline keeps whole float32 gradients until its last microbatch
        return elements(model) * (dtype.itemsize + 4) + reducing
    if config.parallelism.fsdp_reshard_after_forward == "never":
        return elements(model) * dtype.itemsize + reducing
    return (at_root + 2 * largest) * dtype.itemsize + reducing
