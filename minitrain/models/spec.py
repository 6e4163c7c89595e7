"""`ModelSpec`: all that the trainer needs to know about a kind of model."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from minitrain.models.config import DecoderConfig
from minitrain.models.layouts import Layout
from minitrain.nn import CausalAttention, OutputHead
from minitrain.nn.layers import declared


class Role(enum.Enum):
    """What tensor parallelism does with a submodule of a block."""

    COLUMN = enum.auto()
    """A linear layer whose outputs are sharded over the ranks."""
    ROW = enum.auto()
    """A linear layer whose inputs are sharded. Its parent gets full sequences, and is summed."""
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
    """A role for each submodule of a block that has parameters, experts and mixers aside."""
    hf_model_type: str
    hf_architecture: str
    hf_names: Mapping[str, str] = field(default_factory=dict)
    """Endings of our tensor names that differ in Hugging Face files. `{}` numbers a stack."""
    hf_layouts: Callable[[Any], Mapping[str, Layout]] | None = None
    """From the config: endings of our names whose tensors the files hold in another order."""
    hf_unused: Callable[[Any, str], bool] = field(default=lambda _config, _name: False)
    """From the config and a stored tensor's name: whether files hold it though nothing reads it."""
    hf_wrapper_type: str | None = None
    """The `model_type` of folders that hold this model as `text_config`, beside a vision tower."""
    embedding: Callable[[Any], nn.Module] | None = None
    """Builds the embedding from the config. Its `forward` takes ids and, if it has an argument
    of that name, `positions`."""
    norm: Callable[[Any], nn.Module] | None = None
    """Builds the final norm."""
    head: Callable[[Any], OutputHead] | None = None
    """Builds the output head."""
    check_kernels: Callable[..., None] | None = None
    """Before training, all ranks call it with the model, mesh, dtype and control channel."""
    kv_projections: tuple[str, ...] = ("k_proj", "v_proj")
    """The names of the COLUMN layers whose outputs are the key-value heads."""

    @property
    def config_class(self) -> type[DecoderConfig]:
        return type(next(iter(self.flavors.values())))

    def build_norm(self, config: DecoderConfig) -> nn.Module:
        if self.norm:
            return self.norm(config)
        return nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def tp_regions(self, block: nn.Module) -> dict[str, nn.Module]:
        """The modules of a block that work on full sequences: the parents of its ROW layers."""
        modules = dict(block.named_modules())
        rows = (path for path in modules if self.tp_roles.get(path) is Role.ROW)
        return {path: modules[path] for path in (row.rpartition(".")[0] for row in rows)}

    def is_kv_projection(self, path: str) -> bool:
        return self.tp_roles.get(path) is Role.COLUMN and path.split(".")[-1] in self.kv_projections

    def can_copy_kv_heads(self, block: nn.Module) -> bool:
        """Whether several TP ranks may each compute the same key-value head."""
        for path, module in block.named_modules():
            if isinstance(module, CausalAttention):
                parent, _, _ = path.rpartition(".")
                paths = (f"{parent}.{name}" for name in self.kv_projections)
                heads_meet = declared(module, "head_dims") is None
                if heads_meet or not all(map(self.is_kv_projection, paths)):
                    return False
        return True

    def hf_name(self, name: str) -> str:
        for ours, theirs in self.hf_names.items():
            if f".{name}".endswith(f".{ours}"):
                return name.removesuffix(ours) + theirs
        return name

    def hf_layout(self, name: str, config: DecoderConfig) -> Layout | None:
        layouts = self.hf_layouts(config) if self.hf_layouts else {}
        return next((layouts[ours] for ours in layouts if f".{name}".endswith(f".{ours}")), None)
