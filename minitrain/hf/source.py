"""What an export copies from its pretrained source: its towers, with the wrapper's config
and tensor names, and the extra prediction layers that were not trained."""

import logging
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minitrain.errors import ConfigError, MinitrainError, listed
from minitrain.files import read_json
from minitrain.hf import extra_layers
from minitrain.hf.config import wrapped_config
from minitrain.hf.quantized import dequantized
from minitrain.hf.stored import INDEX_FILE, SINGLE_FILE, unwrapped
from minitrain.ingest.tokenizer import GENERATION_CONFIG, SENTENCEPIECE, Tokenizer, read_table
from minitrain.models.info import ModelInfo
from minitrain.runtime import hub
from minitrain.runtime.config_json import extra_layers_in, text_config

logger = logging.getLogger(__name__)

Table = dict[str, Any]

PROCESSOR_FILES = [
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
]  # fmt: skip
_SIZE = re.compile(r"(?!vocab_size)\w+_(size|dim|rank|heads|experts)|num_hidden_layers")
_TEXT_MODEL = re.compile(r"model\.(layers|embed_tokens|norm)\.|lm_head\.")


@dataclass
class Source:
    """With its defaults, it adds nothing to the text model. It can be sent to other ranks."""

    folder: Path | None = None
    wrapper: Table | None = None
    """The source's config.json, if that has the text model as `text_config`."""
    prefix: str = "model."
    """What the source has for the "model." in the text model's tensor names."""
    layers: int = 0
    """How many extra layers the export has with the copied ones, if there are any."""
    quantization: Table | None = None
    files: dict[str, str] = field(default_factory=dict)
    """The file of each tensor to copy, and of their quantisation scales."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Those to copy, on the meta device."""

    @classmethod
    def of(cls, info: ModelInfo, dtype: torch.dtype) -> "Source":
        """`dtype` is for tensors that have to be dequantised. The others keep theirs."""
        try:
            return cls._open(info.source, info, dtype) if info.source else cls()
        except (MinitrainError, OSError, SafetensorError) as error:  # the weights matter more
            logger.warning(
                f"The export has only the text model, without any vision tower or untrained extra "
                f"layers of {info.source}, which cannot be read: {error}\n"
                "If it has moved, give it to `minitrain export` with --base."
            )
            return cls()

    @classmethod
    def _open(cls, name: str, info: ModelInfo, dtype: torch.dtype) -> "Source":
        small_files = ["config.json", INDEX_FILE, GENERATION_CONFIG, *PROCESSOR_FILES]
        folder = hub.local_folder(name, [*small_files, "tokenizer.json", SENTENCEPIECE], hub.KEY)
        table = read_json(folder / "config.json", ConfigError)
        text = text_config(table, info.spec.hf_wrapper_type, name)
        source = cls(folder, quantization=text.get("quantization_config"))
        is_wrapped = table.get("model_type", "") == info.spec.hf_wrapper_type
        trained = extra_layers_in(info.hf_config)
        if not (is_wrapped or extra_layers_in(text) > trained):
            return source

        places = _places(name, folder)
        names = unwrapped({name: name for name in places})  # plain: as stored
        extra = {names[x]: n for x in names if (n := extra_layers.depth_of(x, text)) > trained}
        in_model = tuple(map(info.spec.hf_name, info.tensors))
        others = (x for x in names if not (x.startswith(in_model) or _TEXT_MODEL.match(x)))
        tower = [names[x] for x in others if not extra_layers.depth_of(x, text)]
        tower = tower if is_wrapped else []
        ours = info.hf_config
        unlike = [k for k in filter(_SIZE.fullmatch, ours) if text.get(k) not in (None, ours[k])]
        if tower and "hidden_size" in unlike:
            raise ConfigError("its hidden_size is not that of the trained model.")
        if extra and unlike:
            logger.warning(
                f"The {extra_layers.TITLE} of {name} are left out: {listed(unlike)} changed."
            )
            extra = {}
        # Nothing computes with these, but a reader may insist on them.
        unused = [names[x] for x in names if info.spec.hf_unused(info.config, x) and not unlike]
        if is_wrapped:
            source.wrapper = table
            source.prefix = names.get("model.norm.weight", "model.").removesuffix("norm.weight")
        source.layers = max(extra.values(), default=0)
        source.files = {name: places[name] for name in (*tower, *extra, *unused)}
        if source.files:  # of a model on the hub, only these files are fetched
            hub.local_folder(name, sorted({*source.files.values()}), hub.KEY)
        stored = source._stored()
        for key, handle in dequantized(stored, source.quantization).items():
            shape, is_quantized = handle.get_shape(), handle is not stored.get(key)
            own = dtype if is_quantized else handle[(slice(0, 0),) * len(shape)].dtype
            source.tensors[key] = torch.empty(shape, dtype=own, device="meta")
        return source

    def _stored(self) -> dict[str, Any]:
        files = {file: safe_open(f"{self.folder}/{file}", "pt") for file in {*self.files.values()}}
        return {name: files[file].get_slice(name) for name, file in self.files.items()}

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        handles = dequantized(self._stored(), self.quantization) if names else {}
        return {name: handles[name][()].to(self.tensors[name].dtype).contiguous() for name in names}

    def stored_name(self, name: str) -> str:
        """The export's name for a tensor of the text model."""
        if name.startswith("lm_head.") and self.prefix.endswith(".model."):
            return self.prefix.removesuffix("model.") + name
        return self.prefix + name.removeprefix("model.") if name.startswith("model.") else name

    def config(self, text: Table) -> Table:
        """The export's config.json, from the text model's."""
        text = text | extra_layers.config_keys(text, self.layers or extra_layers_in(text))
        return wrapped_config(self.wrapper, text) if self.wrapper else text

    def copy_files(self, out: Path, tokenizer: Tokenizer | None) -> None:
        """By name, so that no code comes along."""
        if not (folder := self.folder):
            return
        files = [*PROCESSOR_FILES] if self.wrapper else []
        if self.wrapper and tokenizer:
            tokenizer.save_templates(out)  # a processor does not look in tokenizer_config.json
        # A tokenizer from a checkpoint or a prepared folder may have come without this file.
        if tokenizer and not tokenizer.sentencepiece and (folder / SENTENCEPIECE).is_file():
            theirs = read_table(folder / "tokenizer.json").get("model", {}).get("vocab")
            files += [SENTENCEPIECE] * (theirs == tokenizer.described()[0]["model"]["vocab"])
        for file in files:
            if (folder / file).is_file():
                shutil.copyfile(folder / file, out / file)


def stored_names(name: str) -> Collection[str] | None:
    """Of a pretrained model's tensors, as the text model has them. None if it has no weights."""
    try:
        return unwrapped(_places(name, hub.local_folder(name, [INDEX_FILE], hub.KEY))).keys()
    except (OSError, SafetensorError):
        return None


def _places(name: str, folder: Path) -> dict[str, str]:
    """The file of each stored tensor."""
    if (folder / INDEX_FILE).exists() and not (folder / SINGLE_FILE).exists():
        return read_json(folder / INDEX_FILE, ConfigError).get("weight_map", {})
    file = hub.local_folder(name, [SINGLE_FILE], hub.KEY) / SINGLE_FILE
    return dict.fromkeys(safe_open(file, "pt").keys(), SINGLE_FILE)
