"""Read and write moments of any format, a few rows at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from minitrain.optim import formats
from minitrain.optim.formats import GROUP
from minitrain.optim.state import DTYPES, MOMENTS, row_axis
from minitrain.rng import Counters
from minitrain.shards import as_rows, box_of, local


class Stored(NamedTuple):
    """Some rows of one moment, as views of the optimizer's state."""

    values: Tensor
    scale: Tensor | None
    power: Tensor | None
    lead: int
    """The columns of the first group that another rank holds."""

    def read(self) -> Tensor:
        values = self.values.float()
        if self.scale is None or self.power is None:
            return values
        groups = formats.from_float8(formats.grouped(values, self.lead), self.scale, self.power)
        return formats.ungrouped(groups, self.lead, values.shape[-1])

    def write(self, values: Tensor, noise: Tensor, agreed: Tensor | None) -> None:
        """`agreed` holds the groups' extremes if other ranks had a say in them."""
        if self.scale is not None and self.power is not None:
            groups = formats.grouped(values, self.lead)
            extremes = formats.extremes(groups) if agreed is None else agreed
            scale, power = formats.scale_and_power(extremes)
            codes = formats.to_float8(groups, scale, power, formats.grouped(noise, self.lead))
            values = formats.ungrouped(codes, self.lead, values.shape[-1])
            self.scale.copy_(scale)
            self.power.copy_(power)
        elif self.values.dtype == torch.bfloat16:
            values = formats.to_bfloat16(values, noise)
        self.values.copy_(values)


def write_moments(
    stored: Sequence[Stored],
    moments: Sequence[Tensor],
    counters: Counters,
    draw: Tensor,
    extremes: Tensor | None,
) -> None:
    bits = counters.bits(draw)
    for i, noise in enumerate((bits & 0xFFFF, (bits >> 16) & 0xFFFF)):
        stored[i].write(moments[i], noise, None if extremes is None else extremes[i])


class Shard:
    """This rank's part of one parameter's moments."""

    def __init__(self, parameter: Tensor, counters: Counters, chunk_elements: int) -> None:
        self.parameter, self.counters = parameter, counters
        self.rows, self.columns = len(counters.rows), len(counters.columns)
        self.chunk_rows = max(chunk_elements // max(self.columns, 1), 1)
        start = box_of(parameter).offset[-1]
        self.lead = start % GROUP
        self.groups = slice(start // GROUP, -(-(start + self.columns) // GROUP))

    def chunks(self) -> Iterator[slice]:
        starts = range(0, self.rows if self.columns else 0, self.chunk_rows)
        return (slice(start, start + self.chunk_rows) for start in starts)

    def stored(self, state: Mapping[str, Tensor], rows: slice) -> list[Stored]:
        def view(key: str, columns: slice) -> Tensor | None:
            return as_rows(local(state[key]))[rows, columns] if key in state else None

        return [
            Stored(
                as_rows(local(state[moment]))[rows],
                view(f"{moment}_scale", self.groups),
                view(f"{moment}_power", self.groups),
                self.lead,
            )
            for moment in MOMENTS
        ]


def rewrite(
    states: Mapping[Shard, Mapping[str, Tensor]],
    preview: Callable[[Shard, slice], Sequence[Tensor]],
    write: Callable[[Shard, slice, Tensor | None], None],
) -> None:
    """Call `write` for every chunk of rows, with the extremes that its new scales must cover.

    Where ranks share a row they must agree on its scales, and keeping float32 moments until they
    have would undo the saving. So those moments are computed twice: `preview` gives them first.
    """
    agreed = _agree_on_extremes(states, preview)
    for shard, state in states.items():
        extremes = agreed.get(shard)
        for rows in shard.chunks():
            write(shard, rows, None if extremes is None else extremes[:, :, rows, shard.groups])
        for moment, both in zip(MOMENTS, () if extremes is None else extremes):
            for key, values in zip(("scale", "power"), formats.scale_and_power(both)):
                as_rows(local(state[f"{moment}_{key}"])).copy_(values)


def _agree_on_extremes(
    states: Mapping[Shard, Mapping[str, Tensor]],
    preview: Callable[[Shard, slice], Sequence[Tensor]],
) -> dict[Shard, Tensor]:
    """[moment, largest or smallest, row, group] for each shard, by one all-reduce per axis."""
    sharing = defaultdict(list)
    for shard, state in states.items():
        if state["exp_avg"].dtype == DTYPES["float8"] and (axis := row_axis(shard.parameter)):
            sharing[axis].append(shard)

    agreed = {}
    for axis, shards in sorted(sharing.items()):
        scales = [as_rows(local(states[shard]["exp_avg_scale"])) for shard in shards]
        sizes = [4 * scale.numel() for scale in scales]
        flat = scales[0].new_full((sum(sizes),), -torch.inf)
        for shard, scale, part in zip(shards, scales, flat.split(sizes)):
            agreed[shard] = part.view(2, 2, *scale.shape)
            for rows in shard.chunks():
                for i, moment in enumerate(preview(shard, rows)):
                    found = formats.extremes(formats.grouped(moment, shard.lead))
                    agreed[shard][i, :, rows, shard.groups] = found
        assert isinstance(parameter := shards[0].parameter, DTensor)
        dist.all_reduce(flat, dist.ReduceOp.MAX, parameter.device_mesh.get_group(axis))
    return agreed
