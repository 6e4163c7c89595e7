"""What a checkpoint holds: the weights, the optimizer's state, and whatever a user has added."""

import copy
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from minitrain.checkpoint.overlay import Base, packed_tensors
from minitrain.checkpoint.values import flatten
from minitrain.errors import CheckpointError
from minitrain.models import Decoder
from minitrain.models.info import ModelInfo
from minitrain.optim import AdamW, MomentOptimizer
from minitrain.optim.groups import owners_of
from minitrain.optim.state import declare
from minitrain.runtime.world import Channel
from minitrain.shards import local

OPTIMIZER, ADDED, GROUPS = "optimizer.", "state.", "optimizer_groups"

Declared = dict[str, dict[str, Any]]


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Contents(NamedTuple):
    """As the manifest's fields of these names."""

    tensors: Declared
    values: dict[str, Any]
    optimizers: dict[str, str]


def declare_tensors(info: ModelInfo, state_dtype: str | None) -> Declared:
    """The full model's with AdamW, on any mesh. Without a `state_dtype`, the weights alone."""
    held = {**info.tensors, **packed_tensors(info)}
    forms = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in held.items()}
    for name, parameter in info.parameters.items():
        if state_dtype and parameter.requires_grad:
            forms |= optimizer_keys(name, declare(parameter, state_dtype, AdamW.moments))
    return {name: entry(*form) for name, form in forms.items()}


def optimizer_keys(name: str, state: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{OPTIMIZER}{name}.{key}": value for key, value in state.items()}


def kind_of(key: str) -> str:
    if key.startswith(OPTIMIZER):
        return "optimizer"
    return "added state" if key.startswith((ADDED, GROUPS)) else "weights"


def count_bytes(declared: Declared) -> int:
    return sum(
        math.prod(t["shape"]) * getattr(torch, t["dtype"]).itemsize for t in declared.values()
    )


@dataclass(frozen=True)
class LiveState:
    """This rank's live values."""

    info: ModelInfo
    model: Decoder
    optimizer: torch.optim.Optimizer
    added: dict[str, Stateful] = field(default_factory=dict)
    base: Base | None = None
    _first_groups: list[dict[str, Any]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._first_groups.extend(copy.deepcopy(_settings(g)) for g in self.optimizer.param_groups)

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in self.model.tensors().items()}

    def saved_weights(self) -> dict[str, Tensor]:
        """Without those that a pretrained base has."""
        return self._without_base(self.weights())

    def _without_base(self, table: dict[str, Any]) -> dict[str, Any]:
        left_out = self.info.base_names if self.base else ()
        return {name: value for name, value in table.items() if name not in left_out}

    def tensors(self) -> dict[str, Tensor]:
        return self._flattened()[0]

    def declared(self) -> Declared:
        """What is known of the full model's tensors without asking other ranks."""
        is_adamw = isinstance(self.optimizer, AdamW)
        state_dtype = self.optimizer.state_dtype if is_adamw else None  # type: ignore[attr-defined]
        return self._without_base(declare_tensors(self.info, state_dtype))

    def optimized(self) -> Iterator[tuple[str, Tensor, torch.optim.Optimizer]]:
        """Each parameter with its name and its optimizer."""
        owners = owners_of(self.optimizer)
        return ((name, p, owners[p]) for name, p in self.model.named_parameters() if p in owners)

    def contents(self, channel: Channel, stages: int) -> Contents:
        """Of the full model, over `stages` pipeline ranks. Every rank must call this."""
        with channel.sync_errors():
            self.check()
            tensors, values = self._flattened()
            classes = {
                name: type(owner).__name__
                for name, _, owner in self.optimized()
                if type(owner) is not AdamW
            }
            entries = {key: entry(t.dtype, t.shape) for key, t in tensors.items()}
            text = json.dumps([entries, values, classes])
        # Only the first rank of each stage sends its account, and one that disagrees with it.
        digests = channel.gather(xxhash.xxh3_64_intdigest(text.encode()))
        stage_size = len(digests) // stages
        firsts = range(0, len(digests), stage_size)
        odd = [r for r, digest in enumerate(digests) if digest != digests[r - r % stage_size]][:1]
        texts = channel.gather(text if channel.group.rank() in (*firsts, *odd) else None)
        full: list[dict] = [{}, {}, {}]
        for rank in odd:
            first = json.loads(texts[rank - rank % stage_size])
            for table, other in zip(first, json.loads(texts[rank])):
                _merge(table, other, rank, same_keys=True)
        for rank in firsts:
            for table, other in zip(full, json.loads(texts[rank])):
                _merge(table, other, rank)
        return Contents(*full)

    def _flattened(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, values = self.saved_weights(), {}
        for name, parameter, owner in self.optimized():
            state = dict(owner.state.get(parameter, {}))
            if state and isinstance(owner, MomentOptimizer):
                declared = owner.declare_state(parameter)
                tensors |= optimizer_keys(name, {key: state.pop(key) for key in declared})
            if state:
                values[OPTIMIZER + name] = flatten(state, OPTIMIZER + name, tensors, parameter)
        if changes := self._changed_group_settings():
            values[GROUPS] = flatten(changes, GROUPS, tensors)
        for name, stateful in self.added.items():
            if state := dict(stateful.state_dict()):
                values[ADDED + name] = flatten(state, ADDED + name, tensors)
        return tensors, values

    def _changed_group_settings(self) -> dict[int, dict[str, Any]]:
        """What a script or the optimizer itself has set. The rest follows from the config."""
        changes = {}
        for number, (first, group) in enumerate(
            zip(self._first_groups, self.optimizer.param_groups)
        ):
            now = _settings(group)
            changed = {k: v for k, v in now.items() if repr(v) != repr(first.get(k, ...))}
            if changed:
                changes[number] = changed
        return changes

    @torch.no_grad()
    def check(self) -> None:
        """DCP meets a mismatch with a bare assertion on saving, and a silent cast on loading."""
        held = {**self.info.tensors, **packed_tensors(self.info)}
        for name, tensor in self.weights().items():
            expected = held.get(name)
            _require(name, tensor, expected is not None and (expected.dtype, expected.shape))
        for owner in set(owners_of(self.optimizer).values()):
            if isinstance(owner, MomentOptimizer):
                owner.follow_freezing()
        for name, parameter, owner in self.optimized():
            if not (isinstance(owner, MomentOptimizer) and (state := owner.state.get(parameter))):
                continue
            for key, form in owner.declare_state(parameter).items():
                what = f"The optimizer state {key} of {name}"
                _require(what, state.get(key), form)
                if key in owner.moments and _sharding(state[key]) != _sharding(parameter):
                    raise _mismatch(what, _sharding(state[key]), _sharding(parameter))


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    skipped = ["params", "param_names", "scheduled_lr"]
    if group.get("peak_lr") is not None:
        skipped.append("lr")
    return {key: value for key, value in group.items() if key not in skipped}


def _merge(table: dict, other: dict, rank: int, same_keys: bool = False, path: str = "") -> None:
    for key in {**table, **other} if same_keys else other:
        ours, theirs = table.get(key, ...), other.get(key, ...)
        where = path if key == "dict" else f"{path}.{key.strip(chr(39))}".lstrip(".")
        if ours is ... and not same_keys:
            table[key] = theirs
        elif all(isinstance(x, dict) and "dict" in (key, *x) for x in (ours, theirs)):
            _merge(ours, theirs, rank, same_keys, where)
        elif repr(ours) != repr(theirs):
            raise CheckpointError(
                f"{where} differs between rank {rank} and an earlier one, so it depends on the "
                "layout and cannot be saved. State must be sharded as a parameter is, or else "
                "be the same on all ranks."
            )


def _require(what: str, tensor: Any, form: Any) -> None:
    is_tensor = isinstance(tensor, Tensor)
    found = show(entry(local(tensor).dtype, tensor.shape)) if is_tensor else repr(tensor)
    if found != (expected := show(entry(*form)) if form else "nothing"):
        raise _mismatch(what, found, expected)


def _mismatch(what: str, found: str, expected: str) -> CheckpointError:
    return CheckpointError(
        f"{what} on rank {dist.get_rank()} is {found}, expected {expected}. "
        "Something has replaced it since start-up; change such tensors in place."
    )


def _sharding(tensor: Tensor) -> str:
    return f"a piece {list(local(tensor).shape)} placed as {getattr(tensor, 'placements', None)}"


def entry(dtype: torch.dtype, shape: Any) -> dict[str, Any]:
    return {"dtype": str(dtype).removeprefix("torch."), "shape": list(shape)}


def show(entry: dict[str, Any] | None) -> str:
    return f"{entry['dtype']} {entry['shape']}" if entry else "absent"
