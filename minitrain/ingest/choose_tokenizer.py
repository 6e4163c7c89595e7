"""Choose a run's tokenizer and chat template: those that came with its newest starting weights."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from minitrain.config import Config
from minitrain.data.corpus import MANIFEST
from minitrain.errors import CheckpointError, DataError, MinitrainError
from minitrain.files import read_json
from minitrain.ingest.formats import reading
from minitrain.ingest.load import RunData
from minitrain.ingest.sources import training_sources
from minitrain.ingest.tokenizer import BYTES, FILES, GENERATION_CONFIG, Tokenizer, read_table
from minitrain.runtime import hub
from minitrain.runtime.remote import Folder, folder_at, on_disk

logger = logging.getLogger(__name__)

OLDER_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.model", "vocab.json")


def with_tokenizer(
    config: Config, load: Callable[[Tokenizer], RunData], resumed: Folder | None = None
) -> RunData:
    """`load(tokenizer)`. Data that is token ids already needs none, so then none need be found."""
    try:
        tokenizer = load_tokenizer(config)
    except MinitrainError as error:
        if own := resumed and _of_checkpoint(resumed):
            return load(own)
        if isinstance(error, CheckpointError):  # a store has failed, which may well have one
            raise
        try:
            data = load(Tokenizer.of_bytes())
        except MinitrainError as other:
            raise DataError(f"{error}\nWithout a tokenizer: {other}") from None
        if data.tokenizer:
            raise
        if config.model.hf_assets_path:  # it may lie only on the machine that tokenised
            logger.warning("%s Token ids need no tokenizer, but exports will have none.", error)
        return data
    # A run goes on with the tokenizer that it began with, unless the config names another.
    own = _of_checkpoint(resumed) if resumed and not config.model.hf_assets_path else None
    return load(own if own and own.identity(True) != tokenizer.identity(True) else tokenizer)


def load_tokenizer(config: Config) -> Tokenizer:
    """That of `model.hf_assets_path`, else that of the newest starting weights, else a
    prepared source's. A new model without one reads bytes."""
    with ExitStack() as downloads:
        return _load_tokenizer(config, downloads)


def _load_tokenizer(config: Config, downloads: ExitStack) -> Tokenizer:
    model = config.model
    base = hub.pinned(model.from_pretrained, model.revision)
    if model.hf_assets_path:
        return _of_assets(config, base)

    folders: dict[str, Path] = {}  # by name, newest first
    for section, table in vars(config).items():  # a method's weights, which go on top of the base
        if section != "model" and (weights := getattr(table, "from_pretrained", None)):
            name = hub.pinned(weights, table.revision)
            folders[name] = hub.local_folder(name, FILES, f"{section}.from_pretrained")
    if path := config.checkpoint.initial_load_path:
        folders[str(path)] = downloads.enter_context(on_disk(folder_at(str(path)) / "tokenizer"))
    if base:
        folders[base] = hub.local_folder(base, FILES, hub.KEY)
    for name, folder in folders.items():
        if (folder / "tokenizer.json").exists():
            return _named(Tokenizer.from_folders(list(folders.values()), name))
    for name, folder in folders.items():
        if any((folder / file).exists() for file in OLDER_TOKENIZER_FILES):
            raise DataError(
                f'"{name}" has a tokenizer, but not as tokenizer.json. Load and save it with '
                "transformers' AutoTokenizer, and give that folder as model.hf_assets_path."
            )
    tokenizer = Tokenizer.of_bytes()
    for source in training_sources(config):
        with reading(source):
            if (source.path / MANIFEST).is_file() and (source.path / "tokenizer.json").is_file():
                tokenizer = Tokenizer.from_folder(source.path)
                break
    size = _vocab_size(folder_at(str(path)) if path else None, base)
    if tokenizer.is_bytes and size not in (None, tokenizer.vocab_size):
        raise DataError(
            f'"{path or base}" has no tokenizer.json, and its {size} token ids are not bytes. '
            "Give the tokenizer that it was trained with as model.hf_assets_path."
        )
    return tokenizer


def _of_assets(config: Config, base: str) -> Tokenizer:
    model, key = config.model, "model.hf_assets_path"
    is_same = model.hf_assets_path == model.from_pretrained
    revision = model.tokenizer_revision or (model.revision if is_same else None)
    name = hub.pinned(model.hf_assets_path, revision)
    if not ((folder := hub.local_folder(name, FILES, key)) / "tokenizer.json").exists():
        raise DataError(f'{key} = "{name}" has no tokenizer.json.')
    tokenizer = Tokenizer.from_folder(folder, name)
    if base:
        stored = hub.local_folder(base, [GENERATION_CONFIG], hub.KEY) / GENERATION_CONFIG
        tokenizer.generation_config = read_table(stored) | tokenizer.generation_config
    return tokenizer


def _of_checkpoint(checkpoint: Folder) -> Tokenizer | None:
    with on_disk(place := checkpoint / "tokenizer") as folder:
        return _named(Tokenizer.from_folder(folder, str(place))) if folder.exists() else None


def _named(tokenizer: Tokenizer) -> Tokenizer:
    """A run on bytes has saved them as a tokenizer."""
    if tokenizer.is_bytes:
        tokenizer.name = BYTES
    return tokenizer


def _vocab_size(checkpoint: Folder | None, base: str) -> int | None:
    """That of the starting weights, if there are any."""
    table = hub.read_config(base) if base else {}
    if checkpoint and (manifest := checkpoint / "manifest.json").exists():
        table = read_json(manifest, DataError).get("model", table)
    return (table.get("text_config") or table).get("vocab_size", 0) if table else None
