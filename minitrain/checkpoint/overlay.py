"""Parameter-efficient training: a few tensors over a frozen base, which checkpoints leave out and
know by a fingerprint."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from minitrain.config.schema import ModelConfig
from minitrain.errors import CheckpointError
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.models import Decoder
from minitrain.models.converter import Converter, Read
from minitrain.models.info import ModelInfo
from minitrain.parallel import ParallelDims
from minitrain.runtime import hub
from minitrain.runtime.remote import Folder

if TYPE_CHECKING:
    from minitrain.checkpoint.resume import ResumePoint

Base = dict[str, str]
"""Its `name`, a folder or a hub id, its `fingerprint` and, from the hub, its `commit`."""


class Overlay(Converter, ABC):
    """Its `convert` sets `model.base_names`. An export merges the tensors that it adds into the
    base, and a run also writes them by themselves to `FOLDER`."""

    FOLDER = "adapter"
    order = 1  # it freezes what the others have made
    title: ClassVar[str]
    lr_factor: ClassVar[float]
    """On the default learning rate for pretrained weights."""
    modules_key: ClassVar[str]
    """The config key that names the modules to train in full."""
    packed: Mapping[str, Tensor] = {}
    """On the meta device, the base's tensors that it holds in a form of its own, such as 4 bits."""

    def prepare(self, settings: ModelConfig, start: "ResumePoint | None") -> ModelConfig:
        """Before the model is built. Returns the settings of its base."""
        return settings

    def check_start(self, info: ModelInfo, start: "ResumePoint | None") -> None:
        """Refuse starting weights that it cannot be trained on."""

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Fill this rank's shard of those for which it has starting values of its own."""

    def pack(self, model: Decoder, dims: ParallelDims | None = None) -> None:
        """Give them that form. Its `shard` does so itself."""

    def reading(self, read: Read, stored: Mapping[str, Any]) -> Read:
        """Fills them in either form, from a `read` that has values or what `stored` declares."""
        return read

    def check_rounding(self, model: Decoder, compiled: bool) -> None:
        """For `verify`: refuse a layer in which 16 bits would lose a small update."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """For the manifest, from which its method makes it again."""

    @abstractmethod
    def changes_since(self, described: dict[str, Any], weights_only: bool) -> str:
        """What to tell a user whose checkpoint has another description, if that matters."""

    @abstractmethod
    def merged(self, reads: Sequence[Read], info: ModelInfo) -> Read:
        """Reads the mean of these stored models, each merged into its base."""

    @abstractmethod
    def write(
        self, info: ModelInfo, read: Read, out: Path, base: str | None, tokenizer: Tokenizer | None
    ) -> None:
        """Write it by itself. `read` has the tensors that are not in `info.base_names`."""


def overlay_of(model: Decoder | ModelInfo) -> Overlay | None:
    return next((x for x in model.converters if isinstance(x, Overlay)), None)


def packed_tensors(model: Decoder | ModelInfo) -> Mapping[str, Tensor]:
    return overlay.packed if (overlay := overlay_of(model)) else {}


def through_overlay(
    model: Decoder | ModelInfo, read: Read, stored: Mapping[str, Any] | None = None
) -> Read:
    """`read`, for a model whose base may be packed. `stored` is as `Manifest.tensors`."""
    return overlay.reading(read, stored or {}) if (overlay := overlay_of(model)) else read


def is_merged(info: ModelInfo, name: str) -> bool:
    """Whether an overlay has added that tensor."""
    return name in info.added and isinstance(info.converters[info.added[name].converter], Overlay)


def describe_base(name: str, digests: Iterable[int]) -> Base:
    """`digests` are from `Pretrained.digest`, and together cover all its tensors."""
    folder = Path(name).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else name
    base = {"name": name, "fingerprint": f"{sum(digests) % 2**128:032x}"}
    return base | {"commit": hub.commits[name]} if name in hub.commits else base


def as_trained(base: Base) -> str:
    """Its name, pinned to its commit if it has one, since a branch may have moved."""
    if "commit" not in base:
        return base["name"]
    return hub.pinned(hub.split_revision(base["name"])[0], base["commit"])


def require_base(checkpoint: Folder, stored: Base, found: Base) -> None:
    if found["fingerprint"] != stored["fingerprint"]:
        pin = f': model.revision = "{stored["commit"]}"' if "commit" in stored else ""
        raise CheckpointError(
            f"{checkpoint} holds an adapter for the base that was {stored['name']}, but "
            f"{found['name']} has other weights (fingerprint {found['fingerprint'][:12]}, not "
            f"{stored['fingerprint'][:12]}). Give the base that it was trained on{pin}."
        )
