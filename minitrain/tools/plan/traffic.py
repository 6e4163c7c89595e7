"""The bytes that a rank sends in one step, by mesh axis, with collectives counted as on a ring."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from minitrain.parallel import ParallelDims
from minitrain.tools.plan.parts import Layout, ModelParts, Part, Unit

# The owners are the ranks, of all replicas, to which `training.exact` sends a gradient's parts.
AXES = ("tp", "cp", "ep", "fsdp", "efsdp", "owners", "expert owners", "replicate", "pp")


class Flow(NamedTuple):
    axis: str
    sent: float
    calls: float
    overlaps: int = 0
    """The microbatches beside whose computation it can run."""


def traffic_of(parts: ModelParts, layout: Layout, rank: int) -> dict[str, int]:
    """For the first rank of that pipeline rank."""
    sent = dict.fromkeys(AXES, 0.0)
    own = Counter(part for chunk in parts.of_rank(layout, rank) for part in chunk)
    for flow in flows(parts, layout, rank, own):
        sent[flow.axis] += flow.sent
    return {axis: round(size) for axis, size in sent.items() if size}


def most_traffic(parts: ModelParts, layout: Layout) -> dict[str, int]:
    """On each axis, that of the pipeline rank which sends the most."""
    ranks = [traffic_of(parts, layout, rank) for rank in parts.of_unlike_ranks(layout)]
    most = {axis: max(sent.get(axis, 0) for sent in ranks) for axis in AXES}
    return {axis: size for axis, size in most.items() if size}


def full_microbatches(layout: Layout) -> float:
    """The first rank's work, in microbatches of the largest size."""
    batch = layout.batch
    if layout.dims.pp > 1 or batch.has_one_shape:  # all are filled up
        return batch.microbatches
    return math.ceil(batch.global_batch_size / batch.ranks) / batch.microbatch_size


def flows(model: ModelParts, layout: Layout, rank: int, own: dict[Part, int]) -> Iterator[Flow]:
    dims, count, full = layout.dims, layout.batch.microbatches, full_microbatches(layout)
    for part, times in own.items():
        for axis, (sent, calls) in part.sent.items():
            if sent:
                yield Flow(axis, times * full * sent, times * count * calls)
        for unit in part.units:
            for flow in _of_weights(model, layout, part, unit):
                if flow.sent:
                    yield Flow(flow.axis, times * flow.sent, times * flow.calls, flow.overlaps)
    if dims.pp > 1:
        ends = (rank == 0) + (rank == dims.pp - 1)
        messages = count * (2 * len(layout.stages) // dims.pp - ends)
        # A stage sends its input's gradient back, and its output on.
        sizes = model.message_bytes(layout)
        size = count * (sum(sizes[rank :: dims.pp]) + sum(sizes[rank + 1 :: dims.pp]))
        yield Flow("pp", size + ends * 4 * model.shared_elements(dims), messages)


def _of_weights(model: ModelParts, layout: Layout, part: Part, unit: Unit) -> Iterator[Flow]:
    dims, count, size = layout.dims, layout.batch.microbatches, model.dtype.itemsize
    regathers, shard = layout.reshards and not part.stays_gathered, 4 * unit.trained // unit.ranks
    # An exact run treats the two ends of a tied embedding as two stages, even on one rank.
    ends = 1 + (model.exact and dims.pp == 1 and part.in_root)
    if not layout.keeps_gathered:
        gathers, reductions = count * (ends + regathers), count * ends
    else:  # weights stay after backward, and gradients wait for the last microbatch
        gathers, reductions = 1 + count * regathers, count * ends if model.exact else 1
    others, beside = 1 - 1 / unit.ranks, min(reductions, count)
    yield Flow(unit.axis, gathers * size * unit.elements * others, gathers, beside)
    yield Flow("tp", _all_reduce(4 * unit.copied // unit.ranks, dims.tp), 0)
    if model.exact:
        sent = size * unit.senders * unit.trained * (1 - 1 / (unit.ranks * dims.replicate))
        axis = "owners" if unit.axis == "fsdp" else "expert owners"
        yield Flow(axis, reductions * sent, reductions, beside)
        yield Flow("replicate", ends * shard * (1 - 1 / dims.replicate), ends)
    else:
        yield Flow(unit.axis, reductions * 4 * unit.trained * others, reductions, beside)
        yield Flow("replicate", _all_reduce(shard, dims.replicate), 2, 1)


def _all_reduce(size: int, ranks: int) -> float:
    return 2 * size * (1 - 1 / ranks)


class AxisGroup(NamedTuple):
    """The `ranks` of one axis, which lie `stride` apart."""

    ranks: int
    stride: int

    @classmethod
    def of(cls, axis: str, dims: ParallelDims) -> "AxisGroup":
        senders, sharded = dims.ep * dims.etp, dims.fsdp * dims.tp
        groups = {
            "tp": (dims.tp, 1),
            "cp": (dims.cp, dims.tp),
            "ep": (senders, 1),
            "fsdp": (dims.fsdp, dims.tp),
            "efsdp": (dims.efsdp, senders),
            "owners": (dims.replicate * dims.fsdp, dims.tp),
            "expert owners": (dims.replicate * dims.efsdp, senders),
            "replicate": (dims.replicate, sharded),
            "pp": (dims.pp, dims.replicate * sharded),
        }
        return cls(*groups[axis])

    def on_one_host(self, world_size: int, ranks_per_host: int) -> int:
        """How many of them share a host. Where groups straddle hosts unevenly, at most half."""
        if world_size <= ranks_per_host or ranks_per_host % (self.ranks * self.stride) == 0:
            return self.ranks
        return max(min(ranks_per_host // self.stride, self.ranks // 2), 1)
