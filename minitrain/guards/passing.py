"""Find blocks that get a tensor from an earlier part through an attribute or a global.

A recomputed block would read whatever was stored there last, and a pipeline stage nothing at all.
So a small copy of the model runs twice, and each block must then repeat its first result from its
first arguments.
"""

from typing import Any

import torch
from torch import Tensor, nn

from minitrain import rng
from minitrain.config import Config
from minitrain.errors import ConfigError
from minitrain.guards.probe import ALL, CPU, AnyKeys, Probe, is_close, tried
from minitrain.models import Decoder
from minitrain.nn import Context

Calls = dict[str, tuple[tuple, list[Tensor]]]
"""Each part's arguments and results, in the order of use."""


def check_passing(model: Decoder, config: Config) -> None:
    if (degree := config.parallelism.pipeline_parallel_degree) > 1:
        setting = f"parallelism.pipeline_parallel_degree = {degree}"
    elif (mode := config.activation_checkpoint.mode) != "none":
        setting = f'activation_checkpoint.mode = "{mode}"'
    else:
        return
    if part := tried(model, _behind_the_decoder, setting, every_block=True):
        raise ConfigError(
            f"{part} depends on something that an earlier part of the model left in an attribute "
            f"or a global. Under {setting} that would be missing or stale, and the gradients "
            "wrong. Declare it in one block's `passes` and in the other's `takes`, as "
            'docs/extending.md shows under "Passing tensors to later blocks".'
        )


@torch.no_grad()
def _behind_the_decoder(probe: Probe) -> str | None:
    first, again = _calls(probe), _calls(probe)
    if not all(_agree(first[name][1], again[name][1]) for name in first):
        return None  # it changes with each call, so a difference would show nothing
    # Other hidden states for the same batch, so that the two contexts may be swapped.
    for parameter in probe.model.model.embed_tokens.parameters():
        parameter.copy_(parameter.flatten().roll(1).view_as(parameter))
    if fault := _not_repeated(probe, first, _calls(probe)):
        return fault
    # And other ids, from which a block may have made what it stores.
    first, probe.ids = _calls(probe), probe.changed(ALL)
    _calls(probe)
    return _not_repeated(probe, first, first)


def _not_repeated(probe: Probe, calls: Calls, contexts: Calls) -> str | None:
    faults = []
    for name, (args, results) in reversed(calls.items()):  # as backward would recompute them
        args = tuple(y if isinstance(y, Context) else x for x, y in zip(args, contexts[name][0]))
        try:
            with rng.seeding_torch(CPU, name):
                is_repeated = _agree(_tensors(probe.model.get_submodule(name)(*args)), results)
        except Exception:  # such as a stack of skips that has been emptied
            is_repeated = False
        faults += [name] * (not is_repeated)
    return faults[-1] if faults else None


def _calls(probe: Probe) -> Calls:
    model, calls, hooks = probe.model, Calls(), []

    def watch(name: str, part: nn.Module) -> None:
        def enter(_part: nn.Module, args: tuple) -> None:
            rng.seed_torch(CPU, name)
            calls[name] = tuple(x.clone() if isinstance(x, Tensor) else x for x in args), []

        def leave(_part: nn.Module, _args: tuple, output: Any) -> None:
            calls[name][1].extend(x.clone() for x in _tensors(output))

        hooks.append(part.register_forward_pre_hook(enter, prepend=True))
        hooks.append(part.register_forward_hook(leave))

    for name in (*(f"model.layers.{number}" for number in probe.stage.layers), "model.norm"):
        watch(name, model.get_submodule(name))
    with rng.seeding_torch(CPU):
        model.model.norm(model(AnyKeys(probe.ids), probe.stage).hidden)
    for hook in hooks:
        hook.remove()
    return calls


def _tensors(output: Any) -> list[Tensor]:
    values = output if isinstance(output, tuple | list) else [output]
    return [value for value in values if isinstance(value, Tensor)]


def _agree(one: list[Tensor], other: list[Tensor]) -> bool:
    return all(map(is_close, one, other))
