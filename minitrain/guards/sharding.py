"""Find blocks that compute something else once TP, EP or ETP has sharded their layers.

A small model plays each rank in turn, and their results must add up to the unsharded one.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from minitrain import rng
from minitrain.errors import ConfigError
from minitrain.guards.probe import ALL, CPU, Probe, first_difference, is_close, tried
from minitrain.models import Decoder, Role
from minitrain.nn import Context, Experts, MoE, TokenMixer
from minitrain.nn.context import SequenceShard
from minitrain.nn.layers import declared
from minitrain.nn.mixer import mixers_of


def check_tensor_sharding(model: Decoder, tp: int) -> None:
    if region := tried(model, partial(_not_a_sum_over_ranks, tp), "tensor parallelism"):
        raise ConfigError(
            f"{region} gives another result under parallelism.tensor_parallel_degree = {tp}, "
            "where the ranks' outputs are summed. Code between its COLUMN and ROW layers must not "
            "mix or index heads or hidden units: give the parts of a fused projection a layer "
            "each, and put what spans or numbers the heads in a TokenMixer. "
            "A norm or a residual after the ROW layer belongs in the module around it. "
            "Any further result must be [B, S, H, D], with this rank's heads."
        )


def check_expert_sharding(model: Decoder, ep: int, etp: int) -> None:
    if ep * etp > 1 and model.is_custom and (moe := tried(model, _around_dispatch, "EP or ETP")):
        raise ConfigError(
            f"Under EP and ETP a rank has only a part of {moe}.experts, but they are used "
            "directly. Reach them only through self.dispatch(tokens, counts, self.experts)."
        )
    if ep > 1:
        check_experts_apart(model, f"parallelism.expert_parallel_degree = {ep}")
    if etp > 1 and (experts := tried(model, _not_a_sum_over_widths, "ETP")):
        raise ConfigError(
            f"parallelism.expert_tensor_parallel_degree = {etp} shards the width of {experts}, "
            "but the shards' outputs do not add up to the unsharded one. Its activation must be "
            "elementwise. Correct its etp_dims, or set them to None to replicate it."
        )


def check_experts_apart(model: Decoder, setting: str) -> None:
    if experts := tried(model, _not_by_expert, setting):
        raise ConfigError(
            f"{setting} gives {experts} only some experts, numbered from 0, but it has something "
            "for each expert that would not be sharded. Make that a parameter or buffer of its "
            "own, stacked as [experts, ...]."
        )


def _not_a_sum_over_ranks(tp: int, probe: Probe) -> str | None:
    model, faults = probe.model, list[str]()
    if first_difference(probe.outputs(probe.ids), probe.outputs(probe.ids, seed=1), ALL):
        return None  # its random numbers would differ with the shapes
    degree = math.gcd(tp, model.config.num_attention_heads)  # the probe may have fewer heads
    playing = _Rank()

    def each_rank(name: str, takes: bool, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        def play(rank: int, ranks: int) -> Any:
            playing.rank, playing.ranks = rank, ranks
            own = {key: playing.argument(x, takes) for key, x in kwargs.items()}
            return forward(*playing.argument(args, takes), **own)

        output, terms = play(0, 1), []
        full, *passed = _results(output)
        for rank in range(degree):
            term, *own = _results(play(rank, degree))
            terms.append(term)
            if not all(map(playing.has_its_heads, own, passed)):
                faults.append(name)
        if not is_close(torch.stack(terms).sum(0), full):
            faults.append(name)
        return output

    for number, block in model.blocks():
        for path, layer in block.named_modules():
            if model.spec.tp_roles.get(path) is Role.COLUMN:
                kv_heads = model.kv_heads_in(number) if model.spec.is_kv_projection(path) else None
                layer.forward = partial(playing.column, kv_heads, layer.forward)
            elif model.spec.tp_roles.get(path) is Role.ROW:
                layer.forward = partial(playing.row, layer.weight)
        for mixer in mixers_of(block).values():
            mixer.forward = partial(playing.mixer, mixer, mixer.forward)  # type: ignore[method-assign]
        for path, region in model.spec.tp_regions(block).items():
            name, takes = f"model.layers.{number}.{path}", bool(model.passing.takes[number])
            region.forward = partial(each_rank, name, takes, region.forward)
    probe.outputs(probe.ids)
    return next(iter(faults), None)


def _results(output: Any) -> tuple:
    return output if isinstance(output, tuple) else (output,)


class _HeadsApart(SequenceShard):
    def mean_over_heads(self, x: Tensor) -> Tensor:
        return x


class _Rank:
    """What a TP rank's layers give. Those that TP keeps right by itself have simple stand-ins."""

    def __init__(self) -> None:
        self.rank, self.ranks = 0, 1
        self._full: dict[nn.Module, tuple[int, torch.Size]] = {}

    @property
    def shard(self) -> SequenceShard:
        return _HeadsApart(tp_rank=self.rank, tp=self.ranks)

    def argument(self, x: Any, takes: bool) -> Any:
        """In a block that `takes` tensors, those of [B, S, H, D] come with this rank's heads."""
        if type(x) in (tuple, list):
            return type(x)(self.argument(item, takes) for item in x)
        if isinstance(x, Context):
            return dataclasses.replace(x, shard=self.shard)
        return self.shard.by_head(x) if takes and isinstance(x, Tensor) and x.ndim == 4 else x

    def has_its_heads(self, own: Any, full: Any) -> bool:
        if not isinstance(full, Tensor) or full.ndim != 4:
            return full is None
        expected = self.shard.by_head(full)
        return own.shape == expected.shape and is_close(own, expected)

    def column(self, kv_heads: int | None, forward: Callable, x: Tensor) -> Tensor:
        if kv_heads is None:
            return forward(x).chunk(self.ranks, -1)[self.rank]
        return self.shard.by_head(forward(x).unflatten(-1, (kv_heads, -1)), -2).flatten(-2)

    def row(self, weight: Tensor, x: Tensor) -> Tensor:
        return x @ weight.chunk(self.ranks, 1)[self.rank].T

    def mixer(self, mixer: TokenMixer, forward: Callable, *args: Any, **kwargs: Any) -> Tensor:
        inputs, _, _ = mixer.split_arguments(args, kwargs)  # each [B, S, H or fewer, ...]
        if self.ranks == 1:
            self._full[mixer] = inputs[0].shape[2], forward(*args, **kwargs).shape
        given, (_, _, heads, *size) = self._full[mixer]
        heads = heads * inputs[0].shape[2] // given
        by_head = [x.reshape(*x.shape[:3], -1).sum(-1).tanh() for x in inputs]
        blend = torch.stack([x.repeat_interleave(heads // x.shape[2], 2) for x in by_head]).sum(0)
        return (blend[..., None] * torch.arange(math.prod(size)).cos()).view(*blend.shape, *size)


@torch.no_grad()
def _around_dispatch(probe: Probe) -> str | None:
    """With a dispatch that calls no expert, their weights must not matter."""
    moes = {path: moe for path, moe in probe.model.named_modules() if isinstance(moe, MoE)}
    for moe in moes.values():
        moe.dispatch = lambda tokens, _counts, _experts: tokens.sin()
    before = probe.outputs(probe.ids)
    for path, moe in moes.items():
        for parameter in moe.experts.parameters():
            parameter.mul_(2)
        if first_difference(before, probe.outputs(probe.ids), ALL):
            return path
    return None


def _not_by_expert(probe: Probe) -> str | None:
    for name, experts, counts, run in _stacks(probe):
        own = [*experts.named_parameters(recurse=False), *experts.named_buffers(recurse=False)]
        last = {key: tensor[-1:] for key, tensor in own if tensor.shape[:1] == counts.shape}
        if not is_close(run(last, counts[-1:]), run({}, counts)):
            return name
    return None


def _not_a_sum_over_widths(probe: Probe) -> str | None:
    for name, experts, counts, run in _stacks(probe):
        if dims := declared(experts, "etp_dims"):
            own = {key: p for key, p in experts.named_parameters() if key in dims}
            halves = (
                {k: p * i if dims[k] == "once" else p.chunk(2, dims[k])[i] for k, p in own.items()}
                for i in (0, 1)
            )
            if not is_close(run(next(halves), counts) + run(next(halves), counts), run({}, counts)):
                return name
    return None


def _stacks(probe: Probe) -> Iterator[tuple[str, nn.Module, Tensor, Callable]]:
    """Each MoE's experts, counts that give the last one some tokens, and a way to run it."""

    @torch.no_grad()
    def run(experts: nn.Module, tensors: dict[str, Tensor], counts: Tensor) -> Tensor:
        with rng.seeding_torch(CPU, "experts"):
            tokens = torch.randn(int(counts.sum()), probe.model.config.hidden_size)
            return functional_call(experts, tensors, (tokens, counts))

    for path, moe in probe.model.named_modules():
        if isinstance(moe, MoE) and isinstance(moe.experts, Experts):
            counts = torch.tensor([0] * (moe.gate.n_experts - 1) + [4])
            yield f"{path}.experts", moe.experts, counts, partial(run, moe.experts)
