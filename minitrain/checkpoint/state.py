"""The tensors of a checkpoint: their names, and the dtype and shape that each must have."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minitrain.errors import CheckpointError
from minitrain.models import Decoder
from minitrain.models.info import ModelInfo
from minitrain.optim import AdamW
from minitrain.optim.state import MOMENTS, declare
from minitrain.shards import local

OPTIMIZER = "optimizer."

Declared = dict[str, dict[str, Any]]


def declare_tensors(outline: ModelInfo, state_dtype: str | None) -> Declared:
    """The whole model's, on any mesh. Without a `state_dtype`, the weights alone."""
    forms = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in outline.tensors.items()}
    for name, parameter in outline.parameters.items() if state_dtype else ():
        forms |= optimizer_keys(name, declare(parameter, str(state_dtype)))
    return {name: _entry(*form) for name, form in forms.items()}


def optimizer_keys(name: str, state: dict[str, Any]) -> dict[str, Any]:
    return {f"{OPTIMIZER}{name}.{key}": value for key, value in state.items()}


def count_bytes(declared: Declared) -> int:
    return sum(
        math.prod(t["shape"]) * getattr(torch, t["dtype"]).itemsize for t in declared.values()
    )


@dataclass(frozen=True)
class State:
    """This rank's live tensors."""

    outline: ModelInfo
    model: Decoder
    optimizer: AdamW

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in self.model.tensors().items()}

    def tensors(self) -> dict[str, Tensor]:
        tensors = self.weights()
        for parameter, name in self.optimizer.names.items():
            tensors |= optimizer_keys(name, self.optimizer.state[parameter])
        return tensors

    def declared(self) -> Declared:
        return declare_tensors(self.outline, self.optimizer.state_dtype)

    @torch.no_grad()
    def check(self) -> None:
        """DCP meets a mismatch with a bare assertion on saving, and a silent cast on loading."""
        for name, tensor in self.weights().items():
            expected = self.outline.tensors.get(name)
            _require(name, tensor, expected is not None and (expected.dtype, expected.shape))
        for parameter, name in self.optimizer.names.items():
            state = self.optimizer.state[parameter]
            declared = declare(self.outline.parameters[name], self.optimizer.state_dtype)
            for key in {**declared, **state}:
                what = f"The optimizer state {key} of {name}"
                _require(what, state.get(key), declared.get(key))
                if key in MOMENTS and _cut(state[key]) != _cut(parameter):
                    raise _mismatch(what, _cut(state[key]), _cut(parameter))


def _require(what: str, tensor: Any, form: Any) -> None:
    is_tensor = isinstance(tensor, Tensor)
    found = show(_entry(local(tensor).dtype, tensor.shape)) if is_tensor else repr(tensor)
    if found != (expected := show(_entry(*form)) if form else "nothing"):
        raise _mismatch(what, found, expected)


def _mismatch(what: str, found: str, expected: str) -> CheckpointError:
    return CheckpointError(
        f"{what} on rank {dist.get_rank()} is {found}, expected {expected}. "
        "Something has replaced it since start-up; change such tensors in place."
    )


def _cut(tensor: Tensor) -> str:
    return f"a piece {list(local(tensor).shape)} placed as {getattr(tensor, 'placements', None)}"


def _entry(dtype: torch.dtype, shape: Any) -> dict[str, Any]:
    return {"dtype": str(dtype).removeprefix("torch."), "shape": list(shape)}


def show(entry: dict[str, Any] | None) -> str:
    return f"{entry['dtype']} {entry['shape']}" if entry else "absent"
