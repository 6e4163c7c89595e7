"""The layouts that fit a device, the fastest first."""

import heapq
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from operator import attrgetter
from typing import Any

from minitrain.config import with_settings
from minitrain.config.schema import ActivationCheckpointConfig, ParallelismConfig
from minitrain.errors import ConfigError
from minitrain.parallel import ParallelDims
from minitrain.parallel.dims import KEYS, divisors
from minitrain.parallel.pipeline import plan_stages
from minitrain.tools.plan.memory import MOST_PIPELINE_RANKS, estimate_memory
from minitrain.tools.plan.parts import Layout, ModelParts, Stages
from minitrain.tools.plan.speed import Hardware, least_seconds, step_seconds
from minitrain.tools.plan.trace import fake_mesh
from minitrain.training.batch import BatchPlan
from minitrain.training.build.model import shard

USABLE_MEMORY = 0.9
"""The rest is left for the CUDA context, NCCL's buffers, fragmentation and uneven routing."""
CHUNKS = (1, 2, 4, 8)
# The first is the fastest, and the last the smallest.
RECOMPUTATION = (("none", None), ("selective", "op"), ("selective", "2"), ("full", None))
EXACT_NUMERICS = (
    "training.local_batch_size",
    *(f"parallelism.{KEYS[axis]}" for axis in ("tp", "cp", "etp")),
)
SEARCHED = (
    *(f"parallelism.{key}" for key in asdict(ParallelismConfig())),
    "training.global_batch_size",
    "training.local_batch_size",
    "activation_checkpoint.mode",
    "activation_checkpoint.selective_ac_option",
)


class Search:
    """The config's values of the `pinned` keys stay, and so does its global batch."""

    def __init__(
        self, parts: ModelParts, world_size: int, hardware: Hardware, pinned: Collection[str]
    ) -> None:
        self.parts, self.world_size, self.hardware, self.pinned = (
            parts,
            world_size,
            hardware,
            pinned,
        )
        self.config = config = parts.config
        if parts.exact:
            self.pinned = {*pinned, *EXACT_NUMERICS}
        given = {axis: self._degrees(axis, [1])[0] for axis in ("tp", "cp", "ep", "etp")}
        ParallelDims(**given).check_model(parts.model)  # or it would seem that nothing fits
        self.sequences = config.training.global_batch_size
        if self.sequences < 0:  # then it follows from the config's own mesh
            self.sequences = BatchPlan.of(
                config, ParallelDims.of(config.parallelism, world_size).dp
            ).global_batch_size
        self.room = USABLE_MEMORY * hardware.memory
        self.refusal: ConfigError | None = None
        """The trainer's last word on a layout that fitted."""
        self._schedules, self._accepts = cache(self._list_schedules), cache(self._try_degrees)
        self._suits = cache(self._suits_model)

    def best(self, count: int) -> list[Layout]:
        """TP crosses hosts only if nothing else fits."""
        degrees = self._degrees("tp", divisors(self.world_size))
        within = [tp for tp in degrees if tp == 1 or self.hardware.ranks_per_host % tp == 0]
        for some in (within, [tp for tp in degrees if tp not in within]):
            if found := list(itertools.islice(self._ranked(some), count)):
                return found
        return []

    def changes(self, layout: Layout) -> dict[str, Any]:
        """The settings that turn the config into that layout's."""
        values = {key: attrgetter(key)(layout.config) for key in SEARCHED}
        return {key: x for key, x in values.items() if x != attrgetter(key)(self.config)}

    def _ranked(self, tp_degrees: list[int]) -> Iterator[Layout]:
        """One layout for each set of TP, CP, PP, EP and ETP degrees.

        A best-first search. A mesh waits in the queue under a lower bound of its time, and is
        then replaced by its layouts. One that does not fit returns with recomputation.
        """
        ladder, order, seen = self._ladder(), itertools.count(), set()
        queue: list[tuple[float, int, ParallelDims, Layout | None, int]] = []

        def enqueue(layout: Layout, rung: int) -> None:
            layout = _recomputing(layout, ladder[rung])
            seconds = step_seconds(self.parts, layout, self.hardware)
            heapq.heappush(queue, (seconds, next(order), layout.dims, layout, rung))

        bounds: dict[tuple[int, ...], float] = {}
        for dims in self._meshes(tp_degrees):
            with suppress(ConfigError):  # TP cannot shard one of the blocks
                if (inner := (dims.tp, dims.cp, dims.ep, dims.etp)) not in bounds:
                    bounds[inner] = least_seconds(self.parts, dims, self.sequences, self.hardware)
                heapq.heappush(queue, (bounds[inner], next(order), dims, None, 0))
        while queue:
            _, _, dims, layout, rung = heapq.heappop(queue)
            if (degrees := replace(dims, replicate=1, shard=1)) in seen:
                continue
            if layout is None:
                for layout in self._layouts(dims, ladder[-1]):
                    enqueue(layout, 0)
            elif self._fits(layout):
                seen.add(degrees)
                if self._accepts(replace(degrees, pp=1)):
                    yield layout
            elif rung == 0:
                for rung in range(1, len(ladder)):
                    enqueue(layout, rung)

    def _fits(self, layout: Layout) -> bool:
        memories = (estimate_memory(self.parts, layout, rank) for rank in range(layout.dims.pp))
        return all(memory.total <= self.room for memory in memories)

    def _meshes(self, tp_degrees: list[int]) -> Iterator[ParallelDims]:
        world, has_experts = self.world_size, bool(self.parts.model.routers())
        fixed_shards = max(self._degrees("shard", [-1]).pop(), 0)
        cps, pps, replicas = (self._degrees(a, divisors(world)) for a in ("cp", "pp", "replicate"))
        # The model rules out most degrees, and a world may have hundreds of divisors.
        pairs = [pair for pair in itertools.product(tp_degrees, cps) if self._suits(*pair, 1, 1)]
        pps = [pp for pp in pps if pp <= MOST_PIPELINE_RANKS and self._schedules(pp)]
        for (tp, cp), pp, replicate in itertools.product(pairs, pps, replicas):
            # A pipeline gathers and reduces only once a step, which leaves HSDP little to save.
            if pp > 1 and [replicate] != self._degrees("replicate", [1]) and not fixed_shards:
                continue
            shard, left = divmod(world, tp * cp * pp * replicate)
            if left or replicate * shard > self.sequences:
                continue
            if fixed_shards not in (0, shard):
                continue
            ranks = shard * cp * tp
            for ep, etp in itertools.product(
                self._degrees("ep", divisors(ranks) if has_experts else [1]),
                self._degrees("etp", sorted({1, tp}) if has_experts else [1]),
            ):
                if ranks % (ep * etp) == 0 and self._suits(1, 1, ep, etp):
                    yield ParallelDims(pp, replicate, shard, cp, tp, ep, etp)

    def _layouts(
        self, dims: ParallelDims, smallest: ActivationCheckpointConfig
    ) -> Iterator[Layout]:
        """Each schedule, resharding policy and microbatch size that could fit."""
        degrees = {key: getattr(dims, axis) for axis, key in KEYS.items() if axis != "shard"}
        if self.config.parallelism.data_parallel_shard_degree > 0:
            degrees[KEYS["shard"]] = dims.shard
        share = math.ceil(self.sequences / dims.dp)
        powers = (2**n for n in range(share.bit_length()))
        sizes = self._choices("training.local_batch_size", sorted({*powers, share}))
        policies = self._policies(dims)
        for (schedule, stages), policy in itertools.product(self._schedules(dims.pp), policies):
            settings = degrees | schedule | policy
            parallelism, counts = replace(self.config.parallelism, **settings), set()
            for size in sizes:
                training = replace(
                    self.config.training, global_batch_size=self.sequences, local_batch_size=size
                )
                config = replace(self.config, parallelism=parallelism, training=training)
                layout = Layout(
                    config, dims, self.parts.seams.reducer.batch_plan.of(config, dims.dp), stages
                )
                if layout.batch.microbatches in counts:
                    continue
                counts.add(layout.batch.microbatches)
                least = estimate_memory(self.parts, _recomputing(layout, smallest), 0)
                if least.total > self.room:
                    break  # nor will a larger microbatch
                yield layout

    def _policies(self, dims: ParallelDims) -> list[dict[str, Any]]:
        """How long gathered weights stay. Of two that are equally fast, the first is taken."""
        reshard, once = "fsdp_reshard_after_forward", "fsdp_once_per_step"
        count = 2 if dims.pp == 1 and dims.world_size > 1 else 1
        pairs = itertools.product(
            self._choices(f"parallelism.{once}", [False, True][:count]),
            self._choices(f"parallelism.{reshard}", ["default", "never"][:count]),
        )
        return [{once: x, reshard: y} for x, y in pairs if not (x and y == "always")]

    def _list_schedules(self, degree: int) -> list[tuple[dict[str, Any], Stages]]:
        """The settings of each schedule that the model has the layers for, and its stages."""

        def stages_of(degree: int, settings: dict[str, Any]) -> Stages:
            changed = replace(self.config.parallelism, pipeline_parallel_degree=degree, **settings)
            return tuple(plan_stages(self.parts.model, replace(self.config, parallelism=changed)))

        def settings_of(chunks: int) -> dict[str, Any]:
            settings: dict[str, Any] = {layers: ()}
            settings[schedule] = "Interleaved1F1B" if chunks > 1 else "1F1B"
            if chunks > 2:  # the trainer balances one or two by itself
                stages = stages_of(degree * chunks, settings_of(1))
                settings[layers] = tuple(len(stage.layers) for stage in stages)
            return settings

        schedule, layers = "pipeline_parallel_schedule", "pipeline_parallel_stage_layers"
        if degree == 1:
            return [] if f"parallelism.{layers}" in self.pinned else [({}, stages_of(1, {}))]
        found = []
        for chunks in CHUNKS:
            with suppress(ConfigError):
                settings = {
                    key: self._choices(f"parallelism.{key}", [value])[0]
                    for key, value in settings_of(chunks).items()
                }
                found.append((settings, stages_of(degree, settings)))
        return found

    def _ladder(self) -> list[ActivationCheckpointConfig]:
        own, ladder = self.config.activation_checkpoint, []
        for mode, option in RECOMPUTATION:
            if option == "op" and self.parts.exact:  # compiled, it would recompute whole blocks
                continue
            (mode,) = self._choices("activation_checkpoint.mode", [mode])
            (option,) = self._choices("activation_checkpoint.selective_ac_option", [option])
            is_used = mode == "selective" and option
            ladder.append(
                ActivationCheckpointConfig(mode, option if is_used else own.selective_ac_option)
            )
        return list(dict.fromkeys(ladder))

    def _suits_model(self, tp: int, cp: int, ep: int, etp: int) -> bool:
        with suppress(ConfigError):
            ParallelDims(tp=tp, cp=cp, ep=ep, etp=etp).check_model(self.parts.model)
            return self.config.training.seq_len % (tp * cp) == 0
        return False

    def _try_degrees(self, dims: ParallelDims) -> bool:
        """Ask the trainer's own code, with one block of each kind, on the fewest ranks."""
        degrees = {f"parallelism.{key}": getattr(dims, axis) for axis, key in KEYS.items()}
        try:
            config = with_settings(self.config, degrees | {f"parallelism.{KEYS['shard']}": -1})
            with fake_mesh(
                ParallelDims.smallest(config.parallelism), self.parts.seams.reducer
            ) as mesh:
                parts = self.parts
                shard(parts.thinned_model(), parts.info, mesh, config, parts.dtype)
        except ConfigError as error:
            self.refusal = error
            return False
        return True

    def _degrees(self, axis: str, values: Iterable[int]) -> list[int]:
        chosen = self._choices(f"parallelism.{KEYS[axis]}", values := list(values))
        return values if chosen == [-1] else chosen  # which leaves it free

    def _choices(self, key: str, values: Iterable[Any]) -> list[Any]:
        return [attrgetter(key)(self.config)] if key in self.pinned else list(values)


def _recomputing(layout: Layout, settings: ActivationCheckpointConfig) -> Layout:
    return layout._replace(config=replace(layout.config, activation_checkpoint=settings))
