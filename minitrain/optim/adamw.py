"""AdamW on each rank's own shards, with moments in float32, bfloat16 or float8."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from minitrain import rng, torch_private
from minitrain.config.schema import Optimizer
from minitrain.optim.low_precision import Shard, Stored, Target, rewrite
from minitrain.optim.state import MOMENTS, moment_dtype, new_state
from minitrain.shards import local

# Elements unpacked at a time: eager on a CPU they should stay in its cache.
_CACHE_SIZED, _LARGE = 2**17, 2**25


class AdamW(torch.optim.Optimizer):
    """Has the state of every parameter from the start, so that a save never meets a surprise."""

    def __init__(
        self,
        named_parameters: Iterable[tuple[str, Tensor]],
        settings: Optimizer,
        seed: int = 0,
        compiled: bool = False,
    ) -> None:
        self.names = {parameter: name for name, parameter in named_parameters}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.names if p.ndim > 1]},
            {"params": [p for p in self.names if p.ndim <= 1], "weight_decay": 0.0},
        ]
        defaults = {
            "lr": settings.lr,
            "betas": (settings.beta1, settings.beta2),
            "eps": settings.eps,
            "weight_decay": settings.weight_decay,
        }
        super().__init__(groups, defaults)
        self.state_dtype, self.seed, self._compiled = settings.state_dtype, seed, compiled
        self._update = _compiled_update() if compiled else _update
        self._shards: dict[Tensor, Shard] = {}
        for parameter in self.names:
            self.state[parameter] = new_state(parameter, self.state_dtype)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        low_bit = {}
        for group in self.param_groups:
            plain = []
            for parameter in (p for p in group["params"] if p.grad is not None):
                self.state[parameter]["step"] += 1
                if moment_dtype(parameter, self.state_dtype) != torch.float32:
                    low_bit[parameter] = group
                elif local(parameter).numel():
                    plain.append(parameter)
            if plain:
                self._step_float32(plain, group)
        if low_bit:
            self._step_low_bit(low_bit)
        return loss

    def _step_float32(self, parameters: list[Tensor], group: Mapping[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        steps_before = torch.stack([state["step"] for state in states]).float() - 1
        adamw(
            [local(parameter) for parameter in parameters],
            [local(parameter.grad) for parameter in parameters],  # type: ignore[arg-type]
            [local(state["exp_avg"]) for state in states],
            [local(state["exp_avg_sq"]) for state in states],
            [],
            list(steps_before.to(parameters[0].device, non_blocking=True)),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "weight_decay", "eps")},
        )

    def _step_low_bit(self, groups: Mapping[Tensor, Mapping[str, Any]]) -> None:
        states = {self._shard(parameter): self.state[parameter] for parameter in groups}
        steps = [int(state["step"]) for state in states.values()]
        # As tensors, so that a new rate or step does not compile anew.
        device = next(iter(groups)).device
        factors = torch.tensor([_factors(*pair) for pair in zip(groups.values(), steps)])
        draws = torch.tensor([rng.key("step", step) for step in steps], dtype=torch.int32)
        factors_of = dict(zip(states, factors.to(device, non_blocking=True)))
        draw_of = dict(zip(states, draws.to(device, non_blocking=True)))

        def grad(shard: Shard, rows: slice) -> Tensor:
            return shard.grouped(shard.parameter.grad, rows)  # type: ignore[arg-type]

        def preview(shard: Shard, rows: slice) -> list[Tensor]:
            stored = shard.stored(states[shard], rows)
            return _new_moments(stored, grad(shard, rows), factors_of[shard])

        def write(shard: Shard, rows: slice, target: Target) -> None:
            with shard.editing(shard.parameter, rows) as weights:
                self._update(weights, grad(shard, rows), target, factors_of[shard], draw_of[shard])

        rewrite(states, preview, write)

    @torch.no_grad()
    def adopt(self, others: Mapping[Tensor, Mapping[str, Tensor]]) -> None:
        """Take over state that is in another format, by parameter."""

        def read(shard: Shard, rows: slice) -> list[Tensor]:
            return [moment.read() for moment in shard.stored(others[shard.parameter], rows)]

        def write(shard: Shard, rows: slice, target: Target) -> None:
            target.write(read(shard, rows), draw=torch.tensor(0, dtype=torch.int32))

        rewrite(
            {self._shard(parameter): self.state[parameter] for parameter in others}, read, write
        )
        for parameter, other in others.items():
            self.state[parameter]["step"].copy_(other["step"])

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As the base class, which would however cast low-bit moments to float32."""
        super().load_state_dict({**state_dict, "state": {}})
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for number, parameter in enumerate(parameters):
            given = state_dict["state"][number]
            expected = moment_dtype(parameter, self.state_dtype)
            if wrong := [key for key in MOMENTS if given[key].dtype != expected]:
                name, found = self.names[parameter], given[wrong[0]].dtype
                raise ValueError(f"{wrong[0]} of {name} is {found}, expected {expected}.")
            self.state[parameter] = {key: value.clone() for key, value in given.items()}

    def _shard(self, parameter: Tensor) -> Shard:
        if parameter not in self._shards:
            chunk = _LARGE if self._compiled or parameter.is_cuda else _CACHE_SIZED
            self._shards[parameter] = Shard(parameter, self.names[parameter], self.seed, chunk)
        return self._shards[parameter]


def _factors(group: Mapping[str, Any], step: int) -> list[float]:
    (beta1, beta2), lr = group["betas"], group["lr"]
    shrink = 1 - lr * group["weight_decay"]
    corrections = [lr / (1 - beta1**step), (1 - beta2**step) ** -0.5]
    return [1 - beta1, 1 - beta2, shrink, *corrections, group["eps"]]


def _new_moments(stored: Sequence[Stored], grad: Tensor, factors: Tensor) -> list[Tensor]:
    return [stored[0].read().lerp(grad, factors[0]), stored[1].read().lerp(grad * grad, factors[1])]


def _update(weights: Tensor, grad: Tensor, target: Target, factors: Tensor, draw: Tensor) -> None:
    """One AdamW step on some rows. It uses the new moments before they are rounded."""
    mean, square = _new_moments(target.stored, grad, factors)
    shrink, step_size, correction, eps = factors[2:].unbind()
    weights.mul_(shrink).sub_(step_size * mean / (square.sqrt() * correction + eps))
    target.write((mean, square), draw)


def _compiled_update() -> Callable[..., None]:
    """`_update` for any number of rows and groups; with all sizes free it compiles for minutes."""
    torch_private.allow_compiled_variants(64)
    compiled = torch.compile(_update)

    def update(weights: Tensor, grad: Tensor, target: Target, *scalars: Tensor) -> None:
        stored = [tensor for moment in target.stored for tensor in moment if tensor is not None]
        for tensor in (weights, grad, *stored):
            torch_private.let_sizes_vary(tensor, 0, 1)
        for tensor in target.counters:
            torch_private.let_sizes_vary(tensor, 0)
        if target.agreed is not None:
            torch_private.let_sizes_vary(target.agreed, 2, 3)
        compiled(weights, grad, target, *scalars)

    return update
