"""A converter changes a model on the meta device, before it is sharded or has any values."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from minitrain.models.spec import Role

if TYPE_CHECKING:
    from minitrain.models.decoder import Decoder
    from minitrain.parallel import Mesh
    from minitrain.parallel.apply import BlockOptions

Read = Callable[[Mapping[str, Tensor]], None]
"""Fills tensors, given by name, with stored values."""


class Converter:
    """The tensors that it adds are sharded, trained, saved and exported like the model's own. They
    are loaded from pretrained weights that have them, and otherwise get their initial values."""

    order: ClassVar[int] = 0
    """Converters with a higher one are applied later."""
    tp_roles: ClassVar[Mapping[str, Role]] = {}
    """As `ModelSpec.tp_roles`, for the submodules that it adds to blocks."""
    changes_outputs: ClassVar[bool] = True
    """False if the weights mean the same without it, as when it only freezes some."""
    plugin: dict[str, Any] | None = None
    """Of a user's own: its entry in `training.plugins`, which start-up sets."""

    def convert(self, model: "Decoder") -> None:
        """Look at the full model, freeze parameters, or call `add_part`. It is called again on
        each copy that is made to generate or to check, so it must be repeatable."""

    def convert_part(self, name: str, part: nn.Module) -> None:
        """Change the embedding, a block, the final norm, the head or an added part, in place.
        It is called again on a fresh copy of each part, from which the initial values come."""

    def check(self, model: "Decoder", mesh: "Mesh") -> None:
        """Refuse a layout that does not suit it. All ranks still have the full model."""

    def shard(self, model: "Decoder", mesh: "Mesh", options: "BlockOptions") -> None:
        """After TP, PP, CP and EP, and before the blocks are wrapped as `options` says."""

    def hf_name(self, name: str) -> str:
        """What Hugging Face files call a tensor, before `ModelSpec.hf_names` is applied."""
        return name

    def hf_config(self) -> dict[str, Any]:
        """The keys that it adds to config.json."""
        return {}
