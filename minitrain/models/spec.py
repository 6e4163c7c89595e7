"""`ModelSpec`: all that the trainer needs to know about a kind of model."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from minitrain.models.config import DecoderConfig


class Role(enum.Enum):
    """What tensor parallelism does with a submodule of a block."""

    COLUMN = enum.auto()
    """A linear layer whose outputs are cut over the ranks."""
    ROW = enum.auto()
    """A linear layer whose inputs are cut. Its parent gets whole rows, and its output is summed."""
    REPLICATED = enum.auto()
    """Every rank holds all of it, and the ranks' gradients are summed."""


def feed_forward_roles(name: str) -> dict[str, Role]:
    """The roles within the `FeedForward` called `name`."""
    return {
        f"{name}.gate_proj": Role.COLUMN,
        f"{name}.up_proj": Role.COLUMN,
        f"{name}.down_proj": Role.ROW,
    }


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    block: Callable[[Any, int], nn.Module]
    """Builds a layer from the config and the layer's number. It is called as `nn.Block` is."""
    flavors: Mapping[str, DecoderConfig]
    """Named sizes, all of one config class."""
    tp_roles: Mapping[str, Role]
    """A role for each submodule of a block that has parameters, routed experts aside."""
    hf_model_type: str
    hf_architecture: str
    hf_names: Mapping[str, str] = field(default_factory=dict)
    """Endings of our tensor names that differ in Hugging Face files. `{}` numbers a stack."""

    @property
    def config_class(self) -> type[DecoderConfig]:
        return type(next(iter(self.flavors.values())))

    def hf_name(self, name: str) -> str:
        for ours, theirs in self.hf_names.items():
            if f".{name}".endswith(f".{ours}"):
                return name.removesuffix(ours) + theirs
        return name
