"""Open a checkpoint from one process, outside any run."""

from collections.abc import Collection

from minitrain.checkpoint.manifest import DamagedCheckpoint, Manifest
from minitrain.checkpoint.save import TOKENIZER_FOLDER
from minitrain.checkpoint.state import kind_of
from minitrain.config.load import settings_in
from minitrain.config.methods import without_deleted
from minitrain.config.tables import FOUND
from minitrain.errors import CheckpointError, listed
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.models import Decoder, choose
from minitrain.runtime.remote import Folder, on_disk


class Reader:
    def __init__(self, folder: Folder, base: str | None = None) -> None:
        """`folder` is a step-N folder. `base` is where its frozen base is now, if it has moved."""
        self.folder, self.manifest, self.moved_base = folder, Manifest.read(folder), base

    def verify(self) -> None:
        if faults := self.manifest.damage(self.folder, self.manifest.files):
            raise DamagedCheckpoint(f"{listed(faults, limit=32)}.")

    def meta_model(self, name: str = "llama3", plugins: Collection[str] = ()) -> Decoder:
        """`name` is the user's own spec, and `plugins` are the converters that they have named.
        Any built-in name stands for the stored `model_type`."""
        manifest, source = self.manifest, str(self.folder)
        own = choose.stored_converters(manifest.model, source, plugins)
        spec = choose.spec_for_type(name, manifest.model["model_type"], source)
        model = Decoder(spec, spec.config_class.from_hf(manifest.model, source))
        model.custom_name = None if name in choose.built_in() else name
        converters = [x for method in FOUND.values() for x in method.restore(manifest)]
        choose.apply_converters(model, [*converters, *map(choose.make_converter, own)])
        if any(
            kind_of(key) == "weights" for key in manifest.tensors.keys() - model.tensors().keys()
        ):
            without_deleted(settings_in(manifest.config), FOUND)  # names the folder that is gone
            raise CheckpointError(f"{source} holds weights that the model {name} has no place for.")
        return model

    def tokenizer(self) -> Tokenizer | None:
        version = self.manifest.data.get("token_format", 1)
        with on_disk(place := self.folder / TOKENIZER_FOLDER) as folder:
            if not folder.exists():
                return None
            return Tokenizer.from_folder(folder, str(place)).of_version(version)
