"""Open a checkpoint from one process, outside any run."""

from pathlib import Path

from minitrain.checkpoint.manifest import DamagedCheckpoint, Manifest
from minitrain.checkpoint.save import TOKENIZER_FOLDER
from minitrain.checkpoint.store import Store, is_checkpoint
from minitrain.data import Tokenizer
from minitrain.errors import CheckpointError, listed
from minitrain.hf.config import mtp_layers_in
from minitrain.models import Decoder
from minitrain.models.choose import BUILT_IN, spec_for_type


def find_checkpoint(path: Path) -> Path | None:
    """`path` itself, or the newest checkpoint of a checkpoint folder or a dump folder."""
    if is_checkpoint(path):
        return path
    stores = map(Store, [path, path / "checkpoint", *sorted(path.glob("*"))])
    return next((store.path(step) for store in stores for step in store.steps()), None)


class Reader:
    def __init__(self, path: Path) -> None:
        if (folder := find_checkpoint(path)) is None:
            raise CheckpointError(f"There is no checkpoint at {path}. Give a step-N folder.")
        self.folder, self.manifest = folder, Manifest.read(folder)

    def verify(self) -> None:
        if faults := self.manifest.damage(self.folder, self.manifest.files):
            raise DamagedCheckpoint(f"{listed(faults, limit=32)}.")

    def meta_model(self, name: str | None = None) -> Decoder:
        """`name` replaces the run's `model.name`, whose module may have moved."""
        name = name or self.manifest.config["model"]["name"]
        table, source = self.manifest.model, str(self.folder)
        spec = spec_for_type(name, table["model_type"], source)
        model = Decoder(spec, spec.config_class.from_hf(table, source), mtp_layers_in(table))
        model.custom_name = None if name in BUILT_IN else name
        return model

    def tokenizer(self) -> Tokenizer | None:
        folder = self.folder / TOKENIZER_FOLDER
        return Tokenizer.from_folder(folder) if folder.exists() else None
