"""A small stand-in for a model, with real values, on which to try what its blocks do."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from minitrain import rng
from minitrain.errors import ConfigError
from minitrain.models import Decoder
from minitrain.models.decoder import Stage, count_parameters
from minitrain.models.init import allocate

logger = logging.getLogger(__name__)

CPU, ALL = torch.device("cpu"), slice(None)
MOST_PARAMETERS = 5_000_000


class AnyKeys(dict):
    """A batch that has a 1 for each token under whichever key a block asks for."""

    def __init__(self, ids: Tensor, **others: Tensor) -> None:
        super().__init__(input_ids=ids, **others)

    def __missing__(self, key: str) -> Tensor:
        return torch.ones_like(self["input_ids"])


def distinct_blocks(model: Decoder) -> dict[int, nn.Module]:
    """The first block of each kind, by layer number."""
    kinds: dict[tuple, tuple[int, nn.Module]] = {}
    for number, block in model.blocks():
        kind = tuple(
            (path, type(module), *(item for item in vars(module).items() if _is_setting(item[1])))
            for path, module in block.named_modules()
        )
        passed = tuple(model.passing.taken(number)), tuple(model.passing.passes[number].values())
        kinds.setdefault((kind, passed), (number, block))
    return dict(kinds.values())


def _is_setting(value: Any) -> bool:
    return isinstance(value, bool | int | float | str)


@torch.no_grad()
def randomize(model: Decoder, tokens: int) -> Tensor:
    """Give a meta model random weights on a CPU. Returns two sequences of random ids."""
    allocate(model, CPU)
    with rng.seeding_torch(CPU, "probe"):
        for parameter in model.parameters():
            parameter.normal_(float(parameter.ndim == 1), parameter.shape[-1] ** -0.5)
        return torch.randint(model.config.vocab_size, (2, tokens))


class Probe:
    """Has one block of each kind, and those that pass them tensors. Its weights are random, so
    that a gate at zero hides nothing."""

    def __init__(self, model: Decoder, every_block: bool = False) -> None:
        def chosen(full: Decoder) -> list[int]:
            return full.passing.with_givers(range(layers) if every_block else distinct_blocks(full))

        config, layers = model.config, model.config.num_hidden_layers
        full = model.plain_copy(config)  # `model` may have been sharded
        parts = full.model.embed_tokens, *(full.model.layers[str(n)] for n in chosen(full))
        if sum(map(count_parameters, parts)) > MOST_PARAMETERS:
            full = model.plain_copy(dataclasses.replace(config.shrunk(), num_hidden_layers=layers))
        kept = chosen(full)
        for number in set(range(layers)) - set(kept):
            del full.model.layers[str(number)]
        self.model, self.stage = full.eval(), Stage(kept, last=False)
        self.ids = randomize(full, tokens=12)

    def changed(self, tokens: slice) -> Tensor:
        """The ids, with others at those places."""
        ids = self.ids.clone()
        ids[:, tokens] = (ids[:, tokens] + 1) % self.model.config.vocab_size
        return ids

    @torch.no_grad()
    def outputs(self, ids: Tensor, seed: int = 0, **inputs: Any) -> dict[str, Tensor]:
        """What the embedding, each block and the final norm give, by their names."""
        found: dict[str, Tensor] = {}
        names = ["model.embed_tokens", *(f"model.layers.{number}" for number in self.stage.layers)]

        def note(name: str, output: Any) -> None:
            found[name] = output[0] if isinstance(output, tuple) else output

        hooks = [
            self.model.get_submodule(name).register_forward_hook(
                lambda *io, name=name: note(name, io[-1])
            )
            for name in names
        ]
        with rng.seeding_torch(CPU, seed):
            hidden = self.model(AnyKeys(ids, **inputs), self.stage).hidden
            found["model.norm"] = self.model.model.norm(hidden)
        for hook in hooks:
            hook.remove()
        return found


def tried(
    model: Decoder, find: Callable[[Probe], str | None], feature: str, every_block: bool = False
) -> str | None:
    """The name that `find` gives, "" if it finds nothing, and None if it could not look."""
    try:
        return find(Probe(model, every_block)) or ""
    except ConfigError:
        raise
    except Exception as error:  # a block is a program, and can raise anything
        logger.warning(
            "A small copy of the model failed (%r), so it is not known whether %s suits it. "
            "Run minitrain verify.",
            error,
            feature,
        )
        return None


def first_difference(one: dict[str, Tensor], other: dict[str, Tensor], tokens: slice) -> str | None:
    """The first part whose outputs for those tokens differ by more than rounding."""
    for name, output in one.items():
        if not is_close(output[:, tokens], other[name][:, tokens]):
            return name
    return None


def is_close(found: Tensor, expected: Tensor) -> bool:
    return not (found - expected).norm() > 1e-4 * expected.norm()
