"""From the `[optimizer]` section to an optimizer: what is frozen, and who is in which group."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from minitrain.config.schema import Group, Optimizer
from minitrain.errors import ConfigError, listed
from minitrain.optim.adamw import AdamW
from minitrain.optim.moments import MomentOptimizer, decay_groups
from minitrain.patterns import matches, require_matches
from minitrain.plugins import argument_names, construct, import_named

BUILT_IN = {"AdamW": AdamW}


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """A tied weight is frozen under either of its names."""
    named = dict(model.named_parameters(remove_duplicate=False))
    require_matches("training.freeze", patterns, named)
    for name, parameter in named.items():
        if matches(name, patterns):
            parameter.requires_grad_(False)
    if patterns and not any(parameter.requires_grad for parameter in named.values()):
        raise ConfigError(f"training.freeze = {list(patterns)} leaves no parameter to train.")


def assign_groups(model: nn.Module, groups: Sequence[Group]) -> dict[str, int | None]:
    """Each parameter's place in `groups`, if it has one. `model` is the whole model."""
    aliases: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    patterns = [group.match for group in groups]
    require_matches("optimizer.groups", patterns, (n for names in aliases.values() for n in names))
    places = {}
    for names in aliases.values():
        matching = (i for i, p in enumerate(patterns) if any(matches(n, [p]) for n in names))
        places[names[0]] = next(matching, None)
    if hidden := set(range(len(groups))) - set(places.values()):
        raise ConfigError(
            f'"{patterns[min(hidden)]}" in optimizer.groups gets no parameter, because the first '
            "match wins. Put it before the wider pattern."
        )
    return places


def build_optimizer(
    named: Mapping[str, Tensor],
    places: Mapping[str, int | None],
    settings: Optimizer,
    seed: int = 0,
    compiled: bool = False,
) -> torch.optim.Optimizer:
    """Every rank has the same groups in the same order, though a pipeline leaves some empty."""
    by_optimizer: dict[str, list[dict[str, Any]]] = {}
    for place, group in [(None, Group("*")), *enumerate(settings.groups)]:
        if place not in places.values():
            continue
        own = {key: getattr(group, key) for key in ("lr", "weight_decay")}
        own = {key: value for key, value in own.items() if value is not None} | group.options
        name = group.name or settings.name
        if unknown := sorted(own.keys() - _setting_names(find_optimizer(name), settings)):
            raise ConfigError(f'The group "{group.match}" sets {unknown[0]}, which {name} lacks.')
        parameters = [parameter for key, parameter in named.items() if places[key] == place]
        by_optimizer.setdefault(name, []).extend(decay_groups(parameters, **own))

    classes = {name: find_optimizer(name) for name in by_optimizer}
    _refuse_unused_keys(settings, classes)
    parts: list[torch.optim.Optimizer] = []
    for name, groups in by_optimizer.items():
        cls, options = classes[name], settings.options if name == settings.name else {}
        if issubclass(cls, MomentOptimizer):
            members = {parameter for group in groups for parameter in group["params"]}
            pairs = [pair for pair in named.items() if pair[1] in members]
            own_settings = dataclasses.replace(settings, options=options)
            parts.append(cls(pairs, own_settings, seed, compiled, groups))
        else:
            parts.append(_build_plain(cls, groups, settings, options))
    return parts[0] if len(parts) == 1 else Combined(parts)


def find_optimizer(name: str) -> type[torch.optim.Optimizer]:
    cls = BUILT_IN.get(name) or import_named("optimizer.name", name, BUILT_IN)
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise ConfigError(f'optimizer.name = "{name}" is not a torch.optim.Optimizer class.')
    return cls


def _setting_names(cls: type, settings: Optimizer) -> set[str]:
    if not issubclass(cls, MomentOptimizer):
        return argument_names(cls)
    shared = {"lr", "betas", "eps", "weight_decay"}
    return shared if cls in BUILT_IN.values() else shared | set(settings.options)


def _refuse_unused_keys(settings: Optimizer, classes: Mapping[str, type]) -> None:
    taken = set().union(*(_setting_names(cls, settings) for cls in classes.values()))
    if any(issubclass(cls, MomentOptimizer) for cls in classes.values()):
        taken.add("state_dtype")
    for key in ("lr", "beta1", "beta2", "eps", "weight_decay", "state_dtype"):
        argument = "betas" if key.startswith("beta") else key
        if argument not in taken and getattr(settings, key) != getattr(Optimizer, key):
            raise ConfigError(
                f"optimizer.{key} does nothing for {listed(classes)}, which takes no {argument}. "
                "Remove the key. The class's own arguments go in optimizer.options."
            )
    if settings.options and (settings.name in BUILT_IN or settings.name not in classes):
        raise ConfigError(
            f"optimizer.options sets {listed(settings.options)}, but no optimizer here takes it."
        )


def _build_plain(
    cls: type, groups: list[dict[str, Any]], settings: Optimizer, options: Mapping[str, Any]
) -> torch.optim.Optimizer:
    """Any `torch.optim` class. It computes on DTensors, so its state is sharded as they are."""
    shared = {
        "lr": settings.lr,
        "betas": (settings.beta1, settings.beta2),
        "eps": settings.eps,
        "weight_decay": settings.weight_decay,
        "foreach": False,  # one call cannot take tensors on different meshes
    }
    shared = {key: value for key, value in shared.items() if key in argument_names(cls)}
    if issubclass(cls, torch.optim.Adafactor):  # whose eps is a pair, and means something else
        shared.pop("eps", None)
    optimizer = construct("optimizer", cls, (groups,), shared | dict(options))
    for parameter in list(optimizer.state):
        if not parameter.requires_grad:
            del optimizer.state[parameter]
    return optimizer


class Combined(torch.optim.Optimizer):
    """Several optimizers, each with its own parameters, used as one."""

    def __init__(self, parts: Sequence[torch.optim.Optimizer]) -> None:
        self.parts, self.defaults = parts, {}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self.parts for group in part.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        return {p: state for part in self.parts for p, state in part.state.items()}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for part in self.parts:
            part.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, own in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict(own)


def owners_of(optimizer: torch.optim.Optimizer) -> dict[Tensor, torch.optim.Optimizer]:
    """The optimizer that really steps each parameter."""
    parts = optimizer.parts if isinstance(optimizer, Combined) else [optimizer]
    return {p: part for part in parts for group in part.param_groups for p in group["params"]}
