"""One rank's memory: what it holds for good, and the peak of a step on top of that."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from minitrain.config import Config
from minitrain.guards.memory import exact_bytes, local_bytes
from minitrain.optim.groups import assign_groups
from minitrain.parallel import ParallelDims
from minitrain.parallel.pipeline import plan_stages
from minitrain.parallel.schedule import Pass, program
from minitrain.tools.plan.parts import Layout, ModelParts, Part, Unit
from minitrain.tools.plan.sampling import cache_bytes, copy_bytes
from minitrain.tools.plan.trace import fake_mesh
from minitrain.training.build.model import full_model, shard

MOST_SHARDS = 2048  # FSDP2 makes every rank's shard of each parameter, in order to keep one
MOST_PIPELINE_RANKS = 128  # each one's schedule is walked through, and grows with their number


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    """The most that forward passes keep for backward."""
    working: int
    """What else there is at the peak: gathered weights, unreduced gradients, passing tensors."""
    total: int
    """The peak. Gradients may grow only as activations go, so it can be less than the sum."""
    save_copy: int = 0
    """What an async save keeps in host memory. It is part of `total` only on a CPU."""
    objective: Mapping[str, int] = field(default_factory=dict)
    """What the objective adds, such as a teacher. The sampler's is held only before the passes."""


def layout_of(parts: ModelParts, config: Config, world_size: int) -> Layout:
    dims = ParallelDims.of(config.parallelism, world_size)
    dims.check_model(parts.model)
    batch = parts.seams.reducer.batch_plan.of(config, dims.dp)
    return Layout(config, dims, batch, tuple(plan_stages(parts.model, config)))


def memory_of(config: Config, world_size: int, pipeline_rank: int = 0) -> Memory:
    parts = ModelParts(config)
    return exact_memory(parts, layout_of(parts, config, world_size), pipeline_rank)


def exact_memory(parts: ModelParts, layout: Layout, rank: int) -> Memory:
    """With the weights, gradients and optimizer state that the real sharding code gives.

    For the first rank of that pipeline rank, whose shards are never smaller than another's.
    Past `MOST_SHARDS`, that code only checks the degrees, and the bytes come from the shapes.
    """
    config, dims = layout.config, layout.dims
    if dims.fsdp > MOST_SHARDS:
        dims = replace(dims, shard=math.gcd(dims.shard, dims.ep * dims.etp))
    model = full_model(config, parts.dtype)
    groups = assign_groups(model, config.optimizer)
    with fake_mesh(dims, parts.seams.reducer, rank * dims.world_size // dims.pp) as mesh:
        shard(model, parts.info, mesh, config, parts.dtype)
        weights, gradients, optimizer = exact_bytes(model, groups, config.optimizer)
        saved = local_bytes(x for name, x in model.tensors().items() if name not in parts.unsaved)
    guess = estimate_memory(parts, layout, rank)
    if dims != layout.dims:
        saved = saved * guess.weights // weights
        weights, gradients, optimizer = guess.weights, guess.gradients, guess.optimizer
    is_async = config.checkpoint.enable and config.checkpoint.async_mode != "disabled"
    copy = saved + optimizer if is_async else 0
    total = guess.total - guess.weights - guess.optimizer + weights + optimizer
    total += copy * parts.on_cpu
    return Memory(
        weights,
        gradients,
        optimizer,
        guess.activations,
        guess.working,
        total,
        copy,
        guess.objective,
    )


def fullest_rank(parts: ModelParts, layout: Layout) -> tuple[int, Memory]:
    memories = (estimate_memory(parts, layout, rank) for rank in range(layout.dims.pp))
    return max(enumerate(memories), key=lambda pair: pair[1].total)


def estimate_memory(parts: ModelParts, layout: Layout, rank: int) -> Memory:
    chunks = parts.of_rank(layout, rank)
    units = [unit for chunk in chunks for part in chunk for unit in part.units]
    weights = sum(unit.stored_bytes for unit in units)
    trained = sum(unit.trained // unit.ranks for unit in units)
    optimizer = int(trained * parts.state_per_element)
    if layout.keeps_gathered and layout.batch.microbatches * layout.dims.pp > 1:
        activations, moments = _kept_gathered(parts, layout, rank, chunks)
    else:
        activations, moments = _in_backward(parts, layout, chunks[0])
    held, working = max((4 * trained, 0), *moments, key=sum)
    ranks = layout.dims.world_size // layout.dims.replicate
    beside = {name: sharded // ranks + each for name, (sharded, each) in parts.beside.items()}
    sampler = {}
    if parts.generates:
        sampler = {
            "sampler's copy": copy_bytes(parts, layout),
            "KV cache": cache_bytes(parts, layout),
        }
    peak = max(held + working, sum(sampler.values()))
    total = int(weights + optimizer + sum(beside.values()) + peak)
    return Memory(
        weights, 4 * trained, optimizer, int(activations), int(working), total, 0, beside | sampler
    )


# The bytes of activations and sharded gradients at some moment of a step, and of all else.
Moment = tuple[float, float]


def _in_backward(
    model: ModelParts, layout: Layout, parts: list[Part]
) -> tuple[float, list[Moment]]:
    """Walk back through the last microbatch, as FSDP2 gathers and reduces."""
    size, is_first = model.dtype.itemsize, layout.batch.microbatches == 1

    def stays(part: Part) -> bool:
        return part.stays_gathered or not layout.reshards

    def buffer(part: Part) -> int:
        """Weights arrive in one flat tensor, and are then copied out."""
        return size * sum(unit.elements for unit in part.units if unit.ranks > 1)

    activations = kept = sum(part.kept for part in parts)
    gathered = sum(_gathered(part, size) for part in parts if stays(part))
    shards = 0 if is_first else sum(_summed(model, layout, part) for part in parts)
    # FSDP2 frees a reduce-scatter's input only when the next one starts. The head has none before
    # it, but makes its gradients in forward, while the last all-gather's buffer is still there.
    pending = buffer(parts[-1])
    moments: list[Moment] = []
    for index, part in reversed(list(enumerate(parts))):
        kept -= part.kept
        if stays(part):
            gathered -= _gathered(part, size)
        others = gathered + model.carried_bytes(layout.dims, layout.batch.microbatch_size)
        if index and not stays(parts[index - 1]):
            others += buffer(parts[index - 1])  # the prefetch
        own = _gathered(part, size) + pending + part.peak - part.kept
        moments.append((shards + kept + part.kept, others + own))
        moments.append((shards + kept, others + _reducing(model, part)))
        if part.units:
            pending = _in_transit(model, layout, [u for u in part.units if u.axis == "fsdp"])
        else:  # a head in the root unit, whose gradient waits for the embedding's
            gathered += size * sum(unit.trained for unit in parts[0].units)
        if is_first:
            shards += _summed(model, layout, part)
    return activations, moments


def _kept_gathered(
    model: ModelParts, layout: Layout, rank: int, chunks: list[list[Part]]
) -> tuple[float, list[Moment]]:
    """Gathered weights stay until the last microbatch, in a pipeline or on a single stage."""
    degree, count, size = layout.dims.pp, layout.batch.microbatches, model.dtype.itemsize
    hidden = max(model.message_bytes(layout)) * (degree > 1)
    # A stage's input, and the copy of its output that is sent.
    kept = [sum(part.kept for part in chunk) + 2 * hidden for chunk in chunks]
    activations = max(
        sum(number * each for number, each in zip(numbers, kept))
        for numbers in _in_flight(degree, len(chunks), rank, min(count, 3 * degree))
    )
    parts = [part for chunk in chunks for part in chunk]
    unsharded = sum(_gathered(part, size) for part in parts)
    unsharded += (degree + 2) * hidden  # in transit
    passing = max(part.peak - part.kept for part in parts)
    units = [unit for part in parts for unit in part.units]
    if model.exact:  # it reduces after every backward pass
        passing += _in_transit(model, layout, [unit for unit in units if unit.axis == "fsdp"])
        passing = max(passing, *(_reducing(model, p) - _gathered(p, size) for p in parts))
        shards = sum(_summed(model, layout, part) for part in parts)
        return activations, [(activations + shards, unsharded + passing)]
    # So do unsharded float32 gradients, each of which goes as it is copied to be reduced.
    unsharded += 4 * sum(unit.trained for unit in units)
    reducing = _in_transit(model, layout, units)
    return activations, [(activations, unsharded + passing), (max(kept), unsharded + reducing)]


@cache
def _in_flight(degree: int, chunks: int, rank: int, microbatches: int) -> set[tuple[int, ...]]:
    """How many microbatches wait for backward in each of a rank's stages, at the peaks."""
    waiting, seen = [0] * chunks, set()
    for action in program(degree, chunks, rank, microbatches):
        if isinstance(action, Pass):
            waiting[action.stage // degree] += -1 if action.backward else 1
            seen.add(tuple(waiting))
    most = max(map(sum, seen))
    return {numbers for numbers in seen if sum(numbers) == most}


def _gathered(part: Part, itemsize: int) -> int:
    return itemsize * sum(unit.gathered for unit in part.units)


def _summed(model: ModelParts, layout: Layout, part: Part) -> int:
    """A rank's shard of the gradient. In an exact run, replicas share it until the step's end."""
    shard = 4 * sum(unit.trained // unit.ranks for unit in part.units)
    return shard // layout.dims.replicate if model.exact else shard


def _in_transit(model: ModelParts, layout: Layout, units: Iterable[Unit]) -> int:
    """The buffers of the largest of their reductions, while it runs."""
    sizes = [0]
    for unit in units:
        if model.exact:  # the two sides of an all-to-all
            sides = 1 + (unit.ranks * layout.dims.replicate > 1)
            sizes.append(sides * unit.senders * unit.trained * model.dtype.itemsize)
        else:
            sizes.append(4 * unit.trained)
    return max(sizes)


def _reducing(model: ModelParts, part: Part) -> float:
    """A float32 copy of a unit's gradient: first beside that gradient, and then beside the sum."""
    size, most = model.dtype.itemsize, 0.0
    if model.exact:  # a copy in the compute dtype, made before the weights go
        return _gathered(part, size) + 2 * size * sum(u.senders * u.trained for u in part.units)
    for unit in part.units:
        received = 4 * (model.on_cpu and unit.ranks > 1)  # gloo's reduce-scatter is an all-to-all
        most = max(most, unit.trained * (4 + max(size, received + 4 / unit.ranks)))
    return most
