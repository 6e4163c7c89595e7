"""Run blocks forward and backward as one TP rank, on tensors that take up no memory."""

import itertools
import sys
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from minitrain import torch_private
from minitrain.config import Config
from minitrain.guards.probe import AnyKeys
from minitrain.models import Decoder
from minitrain.nn import Experts, TokenMixer
from minitrain.nn.mixer import mixers_of
from minitrain.parallel import Mesh, ParallelDims, activation_checkpoint
from minitrain.shards import local
from minitrain.training import Reducer

Recompute = Literal["none", "op", "full"]


@dataclass
class Trace:
    """Of one sequence in one block, which neither CP nor EP has sharded. Sizes are in bytes."""

    kept: int = 0
    """What forward leaves for backward, its results included."""
    alive: np.ndarray = field(default_factory=lambda: np.zeros((1, 3)))
    """[moments, 3]: the activations, the dense gradients and the experts', where they may peak."""
    tp_sent: float = 0
    tp_calls: int = 0
    mixed: list[tuple[int, int]] = field(default_factory=list)
    """The size and the heads of each input of a token mixer."""
    mixed_out: int = 0


def planned_dtype(config: Config) -> torch.dtype:
    """`auto` is taken to mean a GPU's bfloat16, unless the job is pinned to a CPU."""
    choice = config.training.mixed_precision_param
    on_cpu = config.job.device == "cpu"
    return getattr(torch, choice.replace("auto", "float32" if on_cpu else "bfloat16"))


@contextmanager
def fake_mesh(dims: ParallelDims, reducer: Reducer, rank: int = 0) -> Iterator[Mesh]:
    excepthook = sys.excepthook  # each world would add its "[rank0]:" to a traceback's lines
    torch_private.join_fake_world(rank, dims.world_size)
    try:
        reducer.extend_mesh(mesh := Mesh(dims, torch.device("cpu"), timedelta(minutes=1)))
        yield mesh
    finally:
        torch_private.leave_fake_world()
        sys.excepthook = excepthook


def expert_parameters(module: nn.Module) -> set[Tensor]:
    return {p for part in module.modules() if isinstance(part, Experts) for p in part.parameters()}


def trace_block(
    model: Decoder, number: int, config: Config, tokens: int, recompute: Recompute
) -> Trace:
    """`model` is sharded by TP, in a fake world. The block is of no use afterwards."""
    block = model.model.layers[str(number)]
    trace, dtype, tp = Trace(), planned_dtype(config), model.sequence_shard.tp
    serials: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()
    counter, history, mixers = itertools.count(), list[dict[int, int]](), {}

    def after_operator(name: str, x: Any, made: set) -> None:
        # On a ring, a rank sends this many times its input.
        shares = dict.fromkeys(["reduce_scatter", "all_to_all"], 1 - 1 / tp)
        shares |= {"all_gather": tp - 1, "all_reduce": 2 - 2 / tp}
        for collective, share in shares.items():
            if collective in name:
                trace.tp_sent += share * x.nbytes
                trace.tp_calls += 1
        if made:
            serials.update({storage: next(counter) for storage in made if storage not in serials})
            history.append({serial: storage.nbytes() for storage, serial in serials.items()})

    def after_mixer(mixer: TokenMixer, args: tuple, kwargs: dict, output: Tensor) -> None:
        inputs, _, _ = mixer.split_arguments(args, kwargs)
        mixers[mixer] = [(x.nbytes, x.shape[2]) for x in inputs], output.nbytes

    for mixer in mixers_of(block).values():
        mixer.register_forward_hook(after_mixer, with_kwargs=True)
    if recompute == "op":
        activation_checkpoint.checkpoint_per_op(block)
    elif recompute == "full":
        activation_checkpoint.checkpoint_block(block)

    width, tokens = model.config.hidden_size, tokens + -tokens % tp  # padded, as in training
    _give_fake_tensors(block, shapes_only := torch_private.shapes_only(), dtype)
    with shapes_only:
        trained = [parameter for parameter in block.parameters() if parameter.requires_grad]
        x = torch.empty(1, tokens // tp, width, dtype=dtype, requires_grad=True)
        shapes = (kind.shape(x.shape, tp) for kind in model.passing.taken(number))
        taken = [x.new_empty(shape, requires_grad=True) for shape in shapes]
        ids = torch.empty(1, tokens, dtype=torch.int64)
        context = model.context(ids, AnyKeys(ids))
        with torch_private.OperatorHook(after_operator):
            output, _routing, *passed = block(x, context, *taken)
            trace.kept = sum(storage.nbytes() for storage in serials)
            results = [output, *(tensor for tensor in passed if tensor.requires_grad)]
            grads = torch.autograd.grad(
                results, [*trained, x, *taken], [*map(torch.empty_like, results)], allow_unused=True
            )

    of_experts = expert_parameters(block)
    columns = {
        serials.get(grad.untyped_storage()): 2 if parameter in of_experts else 1
        for parameter, grad in zip(trained, grads)
        if grad is not None
    }
    trace.alive = np.zeros((len(history), 3))
    for row, sizes in zip(trace.alive, history):
        for serial, size in sizes.items():
            row[columns.get(serial, 0)] += size
    trace.alive = trace.alive[~_is_below_another(trace.alive)]
    trace.mixed = [x for inputs, _ in mixers.values() for x in inputs]
    trace.mixed_out = sum(size for _, size in mixers.values())
    return trace


def _is_below_another(rows: np.ndarray) -> np.ndarray:
    """Gradients only grow, so a row can be the peak only if no later one has more activations."""
    return rows[:, 0] < np.maximum.accumulate(rows[::-1, 0])[::-1]


def _give_fake_tensors(block: nn.Module, mode: AbstractContextManager, dtype: torch.dtype) -> None:
    """As FSDP2 would give them: gathered, and in the compute dtype."""

    @cache  # a shared parameter stays shared
    def fake(tensor: Tensor) -> Tensor:
        shape = local(tensor.detach()).shape
        with mode:
            if isinstance(tensor, nn.Parameter):
                own = dtype if tensor.is_floating_point() else tensor.dtype
                return nn.Parameter(torch.empty(shape, dtype=own), tensor.requires_grad)
            return torch.empty(shape, dtype=tensor.dtype)

    for module in block.modules():
        if isinstance(module, nn.Embedding):  # a GPU's plain lookup: a CPU's needs the ids' values
            module.scale_grad_by_freq = True
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in own:
            setattr(module, name, fake(tensor))
