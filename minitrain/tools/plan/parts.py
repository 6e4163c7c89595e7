"""What each part of the model (the embedding, a block, the head) holds, sends and computes.

Each kind of block is traced once for a TP degree. The other degrees only scale the result, so that
thousands of layouts can be compared.
"""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from torch import nn

from minitrain.checkpoint.overlay import overlay_of
from minitrain.config import Config
from minitrain.config.schema import ActivationCheckpointConfig
from minitrain.guards.memory import optimizer_bytes
from minitrain.models import Decoder
from minitrain.models.decoder import (
    Stage,
    active_parameters,
    count_parameters,
    looked_up_parameters,
)
from minitrain.models.info import ModelInfo
from minitrain.nn import MoE
from minitrain.nn.layers import declared
from minitrain.nn.lm_head import CHUNK_TOKENS
from minitrain.optim.groups import assign_groups
from minitrain.parallel import ParallelDims, activation_checkpoint, fsdp
from minitrain.parallel.context import apply_context_parallel
from minitrain.parallel.fsdp import reshards
from minitrain.parallel.tensor import apply_tensor_parallel
from minitrain.shards import local, sharded_dims
from minitrain.tools.plan.trace import (
    Recompute,
    Trace,
    expert_parameters,
    fake_mesh,
    planned_dtype,
    trace_block,
)
from minitrain.training.batch import BatchPlan
from minitrain.training.build.cpu import add_cpu_kernels
from minitrain.training.build.model import full_model
from minitrain.training.build.seams import Seams
from minitrain.training.objective import build_objective, sequence_width

# Forward and backward make three matmuls of each weight. `op` redoes half of forward's.
WORK = {"none": 1, "op": 7 / 6, "full": 4 / 3}

Stages = tuple[Stage, ...]
# A block's kind and what it recomputes; or "embedding" and its stage; or "head".
Name = tuple[Any, Any]


class Layout(NamedTuple):
    config: Config
    dims: ParallelDims
    batch: BatchPlan
    stages: Stages

    @property
    def reshards(self) -> bool:
        return reshards(self.config.parallelism, self.keeps_gathered)

    @property
    def keeps_gathered(self) -> bool:
        return self.config.parallelism.keeps_gathered


class Weight(NamedTuple):
    """A TP rank's piece of a parameter, or all of an expert's."""

    shape: tuple[int, ...]
    itemsize: int
    trained: bool
    shard_dims: dict[str, int]
    of_experts: bool
    is_base: bool
    values: int
    """The numbers that it stands for, even if it is packed."""


class Unit(NamedTuple):
    """Weights that FSDP2 gathers as one, over the `ranks` of `axis`. In elements, with padding."""

    axis: str
    ranks: int
    elements: int
    """Of the compute dtype. Packed weights count by their bytes."""
    gathered: int
    """Those that need memory of their own while it is gathered."""
    trained: int
    copied: int
    """Those trained ones that every TP rank holds."""
    stored_bytes: int
    """Of one rank's shard."""
    senders: int
    """The ranks whose tokens it computes on. `training.exact` keeps their gradients apart."""


@dataclass(frozen=True, eq=False)
class Part:
    """On one rank, for one microbatch. Sizes are in bytes."""

    units: tuple[Unit, ...] = ()
    stays_gathered: bool = False
    """From forward to backward, whatever the policy."""
    kept: float = 0
    peak: float = 0
    """The most that its own passes hold: what it kept, passing tensors and unreduced gradients."""
    flops: float = 0
    sent: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    """By axis, the bytes of activations that it sends, and in how many collectives."""
    in_root: bool = False
    """An embedding that the last stage needs too."""


class ModelParts:
    """For one config's model, whatever its layout. Building a part may join a fake world."""

    def __init__(self, config: Config) -> None:
        self.config, self.dtype = config, planned_dtype(config)
        self.model = model = full_model(config, self.dtype)
        self.on_cpu, self.exact = config.job.device == "cpu", config.training.is_bitwise
        self.seams = Seams.of(config)
        self.info = ModelInfo.of(model, config.training.seq_len)
        self.width = sequence_width(config, self.info.shares_prompts and not model.is_custom)
        """The most tokens of a sequence that the model is given."""
        objective = build_objective(config)
        self.generates, self.beside = objective.generates, objective.memory(self.info, self.dtype)
        self.unsaved = self.info.base_names if config.model.from_pretrained else ()
        """LoRA's pretrained base, which checkpoints leave out."""
        groups = assign_groups(model, config.optimizer)
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        self.state_per_element = optimizer_bytes(model, groups, config.optimizer) / max(trained, 1)
        first_of: dict[tuple, int] = {}
        self.kinds: dict[int, int] = {}
        """For each layer, the first one like it."""
        for number, block in model.blocks():
            shapes = ((name, p.shape, p.requires_grad) for name, p in block.named_parameters())
            passing = tuple(model.passing.taken(number)), *model.passing.passes[number].values()
            kind = self._attention_cost(number), passing, *shapes
            self.kinds[number] = first_of.setdefault(kind, number)
        self._weights, self._traces = cache(self._weigh), cache(self._trace)
        self._shards, self._facts = cache(self._shard), cache(self._count_block)
        self._part, self._names = cache(self._build), cache(self._name_parts)
        self._counts, self._passed = cache(self._count_names), cache(self._count_passed)

    def of_rank(self, layout: Layout, rank: int) -> list[list[Part]]:
        """For each stage of that pipeline rank, its parts in the order of use."""
        config, dims, batch, stages = layout
        chunks = self._names(stages, config.activation_checkpoint)[rank :: dims.pp]
        parts = {
            name: self._part(name, dims, batch.microbatch_size) for name in set().union(*chunks)
        }
        return [[parts[name] for name in names] for names in chunks]

    def of_unlike_ranks(self, layout: Layout) -> dict[int, dict[Part, int]]:
        """How many of each part a pipeline rank has. Of ranks that are alike, one is listed."""
        config, dims, batch, stages = layout
        sequences = batch.microbatch_size
        return {
            rank: {self._part(name, dims, sequences): times for name, times in counts}
            for counts, rank in self._counts(stages, config.activation_checkpoint, dims.pp).items()
        }

    def of_one_sequence(self, dims: ParallelDims) -> dict[Part, int]:
        """The full model's parts under the TP, CP, EP and ETP of `dims`, with no recomputation."""
        inner = ParallelDims(1, 1, dims.ep * dims.etp, dims.cp, dims.tp, dims.ep, dims.etp)
        stage = Stage(range(self.model.config.num_hidden_layers))
        (counts,) = self._counts((stage,), ActivationCheckpointConfig(), 1)
        return {self._part(name, inner, 1): times for name, times in counts}

    def _name_parts(self, stages: Stages, settings: ActivationCheckpointConfig) -> list[list[Name]]:
        def block(number: int) -> Name:
            if activation_checkpoint.is_fully_checkpointed(settings, number):
                return self.kinds[number], "full"
            per_op = activation_checkpoint.is_per_op_checkpointing(settings)
            return self.kinds[number], "op" if per_op else "none"

        by_stage = []
        for stage in stages:
            names = [block(number) for number in stage.layers]
            if stage.first or (stage.last and self.model.ends_with_embedding):
                names.insert(0, ("embedding", stage._replace(layers=())))
            if stage.last:
                names += [*map(block, self.model.extra_blocks), ("head", None)]
            by_stage.append(names)
        return by_stage

    def _count_names(
        self, stages: Stages, settings: ActivationCheckpointConfig, degree: int
    ) -> dict[frozenset[tuple[Name, int]], int]:
        names = self._names(stages, settings)
        return {frozenset(Counter(chain(*names[n::degree])).items()): n for n in range(degree)}

    def _build(self, name: Name, dims: ParallelDims, sequences: int) -> Part:
        kind, detail = name
        if kind == "embedding":
            return self._embedding(detail, dims, sequences)
        if kind == "head":
            return self._head(dims, sequences)
        return self._block(kind, detail, dims, sequences)

    def thinned_model(self) -> Decoder:
        """A copy with one block of each kind."""
        left_out = {
            id(b): None for number, b in self.model.blocks() if self.kinds[number] != number
        }
        model = copy.deepcopy(self.model, left_out)
        for number in set(self.kinds) - set(self.kinds.values()):
            del model.model.layers[str(number)]
        return model

    def hidden_bytes(self, dims: ParallelDims, sequences: int) -> int:
        """Of the hidden states between two blocks."""
        tokens = sequences * self.width // (dims.cp * dims.tp)
        return tokens * self.model.config.hidden_size * self.dtype.itemsize

    def carried_bytes(self, dims: ParallelDims, sequences: int, layer: int | None = None) -> int:
        """Of those, and of what blocks have passed on, before that layer or where it is most."""
        passed = self._passed(dims.tp)
        tokens = sequences * self.width // (dims.cp * dims.tp)
        elements = tokens * (max(passed) if layer is None else passed[layer])
        return self.hidden_bytes(dims, sequences) + elements * self.dtype.itemsize

    def message_bytes(self, layout: Layout) -> list[int]:
        """What each pipeline stage gets from the one before, which for the first is nothing."""
        layers, sequences = self.model.config.num_hidden_layers, layout.batch.microbatch_size
        starts = (min(stage.layers, default=layers) for stage in layout.stages[1:])
        return [0, *(self.carried_bytes(layout.dims, sequences, start) for start in starts)]

    def _count_passed(self, tp: int) -> list[int]:
        """The elements before each layer, for each token of a TP rank's hidden states."""
        edges = map(self.model.passing.entering, range(len(self.kinds) + 1))
        return [sum(math.prod(x.shape((1, 1, 0), tp)) for x in edge.values()) for edge in edges]

    def shared_elements(self, dims: ParallelDims) -> int:
        """Of a rank's shard of the embedding, if both ends of a pipeline train it."""
        if dims.pp == 1 or not self.model.ends_with_embedding:
            return 0
        return sum(unit.trained // unit.ranks for unit in self._units("embedding", dims))

    def _embedding(self, stage: Stage, dims: ParallelDims, sequences: int) -> Part:
        """Where the last stage needs it too, it lies in FSDP2's root unit, with the head."""
        in_root, hidden = self.model.ends_with_embedding, self.hidden_bytes(dims, sequences)
        units = self._units("root" if in_root and stage.last else "embedding", dims)
        uses = stage.first + stage.last * self.model.extra_predictions
        gradient = sum(unit.trained for unit in units) * self.dtype.itemsize
        passes = uses * (2 if gradient else 1)
        sent = {"tp": (passes * (dims.tp - 1) * hidden, passes)}
        return Part(units, in_root, hidden, gradient + (1 + dims.tp) * hidden, 0, sent, in_root)

    def _head(self, dims: ParallelDims, sequences: int) -> Part:
        model, size = self.model, self.dtype.itemsize
        units = () if model.ends_with_embedding else self._units("head", dims)
        uses, hidden = 1 + model.extra_predictions, self.hidden_bytes(dims, sequences)
        tokens = sequences * self.width // dims.cp
        ids = math.ceil(model.config.vocab_size / dims.tp)
        elements = ids * model.config.hidden_size
        trained = elements * model.lm_head.weight.requires_grad
        chunk = min(tokens, CHUNK_TOKENS["cpu" if self.on_cpu else "cuda"])
        # The final norm's float32 results, and the two gradients that the loss makes at once.
        kept = uses * (hidden * 8 / size + dims.tp * hidden + 4 * trained)
        # Beside a chunk of logits: a float32 copy of them, or their share of the gradient.
        product = min(trained, 2048 * model.config.hidden_size) if self.on_cpu else trained
        beside = max(4 * chunk * ids * (size < 4), product * size)
        passing = max(chunk * ids * size + beside + dims.tp * hidden, trained * size * (size < 4))
        # Three float32 numbers for each token are all-reduced over TP, and two over CP.
        by_tp = (dims.tp - 1) * (2 * hidden + 2 * 3 * 4 * tokens / dims.tp)
        sent = {
            "tp": (uses * by_tp, uses * (3 + 2 * math.ceil(tokens / chunk))),
            "cp": (uses * (dims.cp - 1) * 2 * 2 * 4 * tokens, uses * 2),
        }
        return Part(units, True, kept, kept + passing, 6 * uses * tokens * elements, sent)

    def _block(self, kind: int, recompute: Recompute, dims: ParallelDims, sequences: int) -> Part:
        trace, units = self._traces(dims.tp, recompute)[kind], self._units(kind, dims)
        share, senders = sequences / dims.cp, dims.ep * dims.etp
        top_k, multiply_adds = self._facts(kind, dims.tp)
        # If routing is balanced, as many tokens reach a rank's experts as leave it.
        routed = top_k * self.hidden_bytes(dims, sequences)
        # Ulysses repeats key-value heads where there are too few. Its result is a second tensor.
        copied = sum(size * (dims.cp // math.gcd(dims.cp, n) - 1) for size, n in trace.mixed)
        traded = sum(size for size, _ in trace.mixed) + copied + trace.mixed_out
        extra = share * (copied + trace.mixed_out) * (dims.cp > 1) + (dims.etp - 1) * routed
        kept = share * trace.kept + extra * (recompute == "none")
        if self.exact:  # each sender's gradients of the experts' 3 weights, joined one at a time
            scales = [share, 1, 4 / 3]
        elif dims.pp > 1 and self.dtype.itemsize == 4:  # added straight onto those that it holds
            scales = [share, 0, 0]
        else:
            scales = [share, 1, 1 / senders]
        peak = float((trace.alive @ scales).max()) + extra
        if senders > 1:
            peak += dims.etp * routed  # an all-to-all's result, before it is sorted

        # Under `op`, attention's all-to-alls run again, and the experts' do not.
        cp_passes, ep_passes = 2 + (recompute != "none"), 2 + (recompute == "full")
        cp_calls, ep_calls = cp_passes * (len(trace.mixed) + 1), 3 * ep_passes * (top_k > 0)
        sent = {
            "tp": (share * trace.tp_sent, trace.tp_calls),
            "cp": (cp_passes * share * traded * (1 - 1 / dims.cp), cp_calls),
            "ep": (2 * ep_passes * dims.etp * routed * (1 - 1 / senders), ep_calls),
        }
        flops = 6 * multiply_adds * share * self.width * WORK[recompute]
        return Part(units, False, kept, peak, flops, sent)

    def _count_block(self, kind: int, tp: int) -> tuple[int, float]:
        """The experts that a token visits, and a TP rank's multiply-adds for each token."""
        block = self.model.model.layers[str(kind)]
        top_k = sum(moe.gate.top_k for moe in block.modules() if isinstance(moe, MoE))
        dense = count_parameters(block) - sum(p.numel() for p in expert_parameters(block))
        shared_out = active_parameters(block) - dense + self._attention_cost(kind)
        own = sum(w.values for w in self._weights(tp)[kind] if not w.of_experts)
        own -= looked_up_parameters(block)
        if (heads := self.model.kv_heads_in(kind)) % tp:  # it holds all, and computes only its own
            layers = (
                x for path, x in block.named_modules() if self.model.spec.is_kv_projection(path)
            )
            held = sum(map(count_parameters, layers))
            own -= held - held // math.gcd(heads, tp)
        return top_k, own + shared_out / tp

    def _attention_cost(self, number: int) -> int:
        config = self.model.config
        like = self.model.extra_blocks.get(number, number)
        return config.attention_cost(like, self.width)

    def _units(self, name: int | str, dims: ParallelDims) -> tuple[Unit, ...]:
        return self._shards(name, dims.fsdp, dims.tp, dims.ep, dims.etp)

    def _shard(self, name: int | str, ranks: int, tp: int, ep: int, etp: int) -> tuple[Unit, ...]:
        dims = ParallelDims(shard=ranks, tp=tp, ep=ep, etp=etp)
        by_axis: dict[str, list[Weight]] = {}
        for weight in self._weights(dims.tp)[name]:
            is_apart = weight.of_experts and fsdp.experts_have_own_mesh(dims)
            by_axis.setdefault("efsdp" if is_apart else "fsdp", []).append(weight)
        return tuple(
            _unit(axis, weights, dims, self.dtype.itemsize) for axis, weights in by_axis.items()
        )

    @contextmanager
    def _tp_model(self, tp: int) -> Iterator[Decoder]:
        model = self.thinned_model()
        with fake_mesh(ParallelDims(tp=tp), self.seams.reducer) as mesh:
            add_cpu_kernels(model, mesh.device)  # like a GPU's, they keep no S x S mask
            if tp > 1:
                apply_tensor_parallel(model, mesh)
                apply_context_parallel(model, mesh)
            if overlay := overlay_of(model):
                overlay.pack(model, mesh.dims)
            yield model

    def _trace(self, tp: int, recompute: Recompute) -> dict[int, Trace]:
        with self._tp_model(tp) as model:
            return {
                n: trace_block(model, n, self.config, self.width, recompute)
                for n, _ in model.blocks()
            }

    def _weigh(self, tp: int) -> dict[int | str, list[Weight]]:
        with self._tp_model(tp) as model:
            body = model.model
            modules: dict[int | str, nn.Module] = {
                "embedding": body.embed_tokens,
                "head": nn.ModuleList([body.norm, model.lm_head]),
                "root": nn.ModuleList(
                    [body.embed_tokens, body.norm, model.lm_head, *model.added_modules()]
                ),
                **dict(model.blocks()),  # type: ignore[dict-item]
            }
            names = {parameter: name for name, parameter in model.named_parameters()}
            return {name: _weights(module, names, self.info) for name, module in modules.items()}


def _weights(module: nn.Module, names: Mapping[Any, str], info: ModelInfo) -> list[Weight]:
    by_experts: dict[nn.Parameter, dict[str, int]] = {}
    for moe in (part for part in module.modules() if isinstance(part, MoE)):
        widths = declared(moe.experts, "etp_dims") or {}
        for name, parameter in moe.experts.named_parameters():
            dims = {"ep": 0 if len(parameter) == moe.gate.n_experts else None}
            dims["etp"] = widths.get(name)  # type: ignore[assignment]
            by_experts[parameter] = {k: dim for k, dim in dims.items() if isinstance(dim, int)}
    return [
        Weight(
            tuple(local(p.detach()).shape),
            p.itemsize,
            p.requires_grad,
            by_experts.get(p, sharded_dims(p)),
            p in by_experts,
            names[p] in info.base_names,
            local(p.detach()).numel() * info.parameters[names[p]].numel() // max(p.numel(), 1),
        )
        for p in module.parameters()
    ]


def _unit(axis: str, weights: list[Weight], dims: ParallelDims, itemsize: int) -> Unit:
    ranks, elements, in_place, trained, copied, stored = getattr(dims, axis), 0, 0, 0, 0, 0
    for weight in weights:
        shape = list(weight.shape)
        for sharded_by, dim in weight.shard_dims.items() if weight.of_experts else ():
            shape[dim] = math.ceil(shape[dim] / getattr(dims, sharded_by))
        if not (len(shape) == 3 and shape[1] % ranks == 0):  # else FSDP2 can shard there
            shape[0] += -shape[0] % ranks
        size = math.prod(shape)
        elements += (own := size * min(weight.itemsize, itemsize) // itemsize)
        in_place += own * (weight.is_base and ranks == 1)
        trained += size * weight.trained
        copied += size * (weight.trained and not weight.of_experts and not weight.shard_dims)
        stored += size // ranks * weight.itemsize
    senders = dims.ep * dims.etp if axis == "efsdp" else 1
    return Unit(axis, ranks, elements, elements - in_place, trained, copied, stored, senders)
