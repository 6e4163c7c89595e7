"""Give a model memory and starting values. Each rank computes only its own shard.

A module states its own values as in any PyTorch model, in its constructor. The meta device loses
them, so each part is built once more, on a CPU, where constants and normal draws are only noted.
"""

import inspect
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minitrain import rng
from minitrain.errors import ConfigError
from minitrain.models.decoder import Decoder
from minitrain.nn import Router
from minitrain.shards import as_rows, local, shard_extent
from minitrain.torch_private import TorchDispatchMode

aten = torch.ops.aten

# Elements drawn at a time: within a CPU's cache, or enough to keep a GPU busy.
_CHUNK = {"cpu": 2**18, "cuda": 2**25}


class Normal(NamedTuple):
    """With a `std` of 0, a constant."""

    mean: float
    std: float


@torch.no_grad()
def allocate(model: Decoder, device: torch.device, seed: int = 0) -> None:
    """Move from the meta device. Buffers get their values; parameters are left unset."""
    model.to_empty(device=device)
    model.tie_weights()
    for name, module in model.named_modules():
        tries = []
        for value in (0, 1):  # what still differs afterwards has not been set
            for buffer in module.buffers(recurse=False):
                buffer.fill_(value)
            if reset := getattr(module, "reset_buffers", None):
                with rng.seeding_torch(device, seed, name):
                    reset()
            tries.append({k: b.clone() for k, b in module.named_buffers(name, recurse=False)})
        if unset := [key for key in tries[0] if not torch.equal(tries[0][key], tries[1][key])]:
            raise ConfigError(
                f"The buffer {unset[0]} would start with arbitrary values. "
                f"Give {type(module).__name__} a method reset_buffers() that fills it."
            )


@torch.no_grad()
def initialize(model: Decoder, seed: int, only: Collection[str] | None = None) -> None:
    """Where a module sets no values of its own, matrices are normal with deviation
    `initializer_range`, biases 0, and other vectors 1. If `only` is a dict, its tensors are filled
    in place of the model's."""
    std = model.config.initializer_range
    wanted: dict[str, Tensor] = dict(model.named_parameters())
    for path, module in model.named_modules():  # its own reset_buffers knows only zeros
        if getattr(type(module), "reset_buffers", None) is Router.reset_buffers:
            wanted |= dict(module.named_buffers(path, recurse=False))
    wanted = {name: tensor for name, tensor in wanted.items() if only is None or name in only}
    if isinstance(only, Mapping):
        wanted = {name: only[name] for name in wanted}
    for part, build in model.part_builders().items():
        if not (names := [name for name in wanted if name.startswith(f"{part}.")]):
            continue
        with rng.seeding_torch(torch.device("cpu"), seed, part):
            own, blank = _constructor_values(build, part, std)
        for name in names:
            if name in blank and name in model.added and not model.added[name].takes_defaults:
                raise ConfigError(
                    f"A converter adds {name} with no initial values. Give it some where it is "
                    "made, as torch.zeros or nn.init.normal_ do."
                )
            parameter, values = wanted[name], own[name]
            if isinstance(values, Tensor):
                local(parameter).copy_(values[shard_extent(parameter).slices])
            else:
                _fill(parameter, values or _default(name, parameter, std), seed, name)


def _default(name: str, tensor: Tensor, std: float) -> Normal:
    return Normal(0, std) if tensor.ndim > 1 else Normal(float(not name.endswith("bias")), 0)


def _fill(parameter: Tensor, normal: Normal, seed: int, name: str) -> None:
    if not normal.std:
        local(parameter).fill_(normal.mean)
        return
    values = as_rows(local(parameter))
    counters = rng.Counters.of(shard_extent(parameter), seed, name, values.device)
    step = max(_CHUNK[values.device.type] // parameter.shape[-1], 1)
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        torch.mul(counters.of_rows(rows).normal(), normal.std, out=values[rows])
    if normal.mean:
        values.add_(normal.mean)


def _constructor_values(
    build: Callable[[], nn.Module], prefix: str, std: float
) -> tuple[dict[str, Tensor | Normal | None], set[str]]:
    """What the constructors leave in each parameter. None: nothing of their own. Also the names
    of those that nothing has filled."""
    with torch.device("cpu"), _DeferredInit(std) as deferred:
        part = build()

        def reset(module: Any) -> None:  # as FSDP's users expect of a model built on meta
            method = getattr(type(module), "reset_parameters", None)
            is_due = method and not method.__module__.startswith("torch.")
            is_due = is_due and id(module) not in deferred.was_reset
            if is_due or (method and any(map(deferred.is_blank, module.parameters(False)))):
                module.reset_parameters()

        part.apply(reset)
    tensors = (*part.named_parameters(prefix), *part.named_buffers(prefix))
    blank = {name for name, tensor in tensors if deferred.is_blank(tensor)}
    return {name: deferred.values_of(tensor) for name, tensor in tensors}, blank


class _DeferredInit(TorchDispatchMode):
    """Leaves a `torch.empty` tensor untouched, and so without memory, for as long as one `Normal`
    describes it. Any other operation on it fills it in first, and then runs as usual."""

    def __init__(self, std: float) -> None:
        super().__init__()
        self._std = std
        self._empty: dict[int, Tensor] = {}  # by address
        self._noted: dict[int, Normal | None] = {}  # None: torch.nn's default, which is not used
        self.was_reset: set[int] = set()
        """The ids of the modules whose `reset_parameters` has run."""

    def is_blank(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._empty and _address(tensor) not in self._noted

    def values_of(self, tensor: Tensor) -> Tensor | Normal | None:
        return self._noted.get(_address(tensor)) if _address(tensor) in self._empty else tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, op.overloadpacket
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code.co_name == "reset_parameters":
                self.was_reset.add(id(frame.f_locals.get("self")))
        if kind in (aten.empty, aten.empty_like, aten.new_empty):
            tensor = op(*args, **kwargs)
            if tensor.is_floating_point():
                self._empty[_address(tensor)] = tensor
            return tensor
        if op.is_view or kind.__name__.endswith("_like") or kind.__name__.startswith("new_"):
            return op(*args, **kwargs)  # these read no values
        if args and self._covers_an_empty(args[0]) and self._note(op, *args):
            return args[0]
        for value in (*args, *kwargs.values()):
            for tensor in value if isinstance(value, list | tuple) else [value]:
                if isinstance(tensor, Tensor):
                    self._fill_in(_address(tensor))
        return op(*args, **kwargs)

    def _covers_an_empty(self, tensor: Any) -> bool:
        full = self._empty.get(_address(tensor)) if isinstance(tensor, Tensor) else None
        return full is not None and full.numel() == tensor.numel()

    def _note(self, op: Any, tensor: Tensor, *numbers: Any) -> bool:
        """Whether the operation could be noted instead of run."""
        if op in (aten.normal_.default, aten.uniform_.default) and _within_torch_layer():
            self._noted[_address(tensor)] = None
        elif op is aten.normal_.default:
            self._noted[_address(tensor)] = Normal(*numbers, *(0, 1)[len(numbers) :])
        elif op in (aten.zero_.default, aten.fill_.Scalar):
            self._noted[_address(tensor)] = Normal(numbers[0] if numbers else 0, 0)
        else:
            return False
        return True

    def _fill_in(self, address: int) -> None:
        if (tensor := self._empty.pop(address, None)) is not None:
            # A vector that torch.nn would draw at random is a bias.
            name = "bias" if address in self._noted else ""
            normal = self._noted.pop(address, None) or _default(name, tensor, self._std)
            tensor.detach().normal_(*normal)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _within_torch_layer() -> bool:
    """Whether the nearest caller outside PyTorch's plumbing is a layer such as `nn.Linear`."""
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.nn.modules."):
            return True
        if module != __name__ and not module.startswith("torch."):
            break
        frame = frame.f_back
    return False
