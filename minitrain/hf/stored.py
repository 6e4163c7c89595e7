"""The tensors of a Hugging Face folder, in one form whichever way they were published.

Each is a safetensors slice handle or stands in for one, so nothing is read before it is indexed.
"""

import os
import re
import weakref
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from minitrain.errors import ConfigError
from minitrain.files import read_json
from minitrain.runtime.hub import KEY

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_MOST_RESIDENT = 2**25  # bytes

TOWERS = "visual|vision_tower|multi_modal_projector|embed_vision|audio_tower|embed_audio"
TOWER = re.compile(rf"(model\.)?({TOWERS})(?=\.)")
_TEXT_MODEL = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}


def open_tensors(folder: Path, name: str) -> dict[str, Any]:
    """`name` is what the user called the folder."""
    if (folder / SINGLE_FILE).exists():
        files = [SINGLE_FILE]
    elif (folder / INDEX_FILE).exists():
        files = _indexed_files(folder / INDEX_FILE)
    else:
        raise ConfigError(f'{KEY} = "{name}" holds neither {SINGLE_FILE} nor {INDEX_FILE}.')
    stored, mapped = dict[str, Any](), _MappedFiles()
    for file in files:
        try:
            handle = mapped.handle(descriptor := mapped.open(folder / file))
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"{folder / file} cannot be read: {error}") from error
        names = handle.keys()
        stored |= {name: _Mapped(mapped, descriptor, name) for name in names}
    return stored


class _MappedFiles:
    """What has been read from a mapped file stays resident, which would be a second copy of the
    model. So the files are mapped anew now and then: by descriptor, since one may be replaced."""

    def __init__(self) -> None:
        self._handles: dict[int, Any] = {}
        self._resident = 0

    def open(self, path: Path) -> int:
        weakref.finalize(self, os.close, descriptor := os.open(path, os.O_RDONLY))
        return descriptor

    def handle(self, descriptor: int) -> Any:
        if descriptor not in self._handles:
            self._handles[descriptor] = safe_open(f"/dev/fd/{descriptor}", framework="pt")
        return self._handles[descriptor]

    def read(self, descriptor: int, name: str, index: Any) -> Tensor:
        values = self.handle(descriptor).get_slice(name)[index]
        self._resident += values.nbytes
        if self._resident > _MOST_RESIDENT:
            self._handles, self._resident = {}, 0
        return values


class _Mapped:
    def __init__(self, files: _MappedFiles, descriptor: int, name: str) -> None:
        stored = files.handle(descriptor).get_slice(name)
        self._read = partial(files.read, descriptor, name)
        self.get_shape, self.get_dtype = stored.get_shape().copy, partial(str, stored.get_dtype())

    def __getitem__(self, index: Any) -> Tensor:
        return self._read(index)


def _indexed_files(index: Path) -> list[str]:
    places = read_json(index, ConfigError).get("weight_map")
    if not isinstance(places, dict):
        raise ConfigError(f"{index} has no weight_map from tensors' names to files.")
    for file in places.values():
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise ConfigError(f"{index} names {file!r}, which is no file within its folder.")
    return sorted(set(places.values()))


def unwrapped(stored: dict[str, Any]) -> dict[str, Any]:
    """With the names that the text model has when it is not beside a vision tower."""
    renamed = {}
    for name, handle in stored.items():
        prefix = next((prefix for prefix in _TEXT_MODEL if name.startswith(prefix)), "")
        plain = _TEXT_MODEL.get(prefix, "") + name.removeprefix(prefix)
        if plain in renamed:
            raise ConfigError(f"The folder holds {plain} under two names, one of them {name}.")
        renamed[plain] = handle
    return renamed


def spellings(name: str) -> list[str]:
    """The text model's `name`, and those that it may have beside a vision tower."""
    fitting = ((new, old) for new, old in _TEXT_MODEL.items() if f"{name}.".startswith(old))
    return [name, *((new + f"{name}.".removeprefix(old))[:-1] for new, old in fitting)]


def unfused(
    stored: dict[str, Any], wanted: Collection[str], hf_name: Callable[[str], str]
) -> dict[str, Any]:
    """Where `wanted` has a tensor for each expert, those in place of `gate_up_proj` [E, 2 width, D]
    and `down_proj` [E, D, width]. The router beside those is then named as it is here."""
    kinds = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    handles = dict(stored)
    for name, handle in stored.items():
        experts, _, last = name.rpartition(".")
        if last not in kinds or len(shape := handle.get_shape()) != 3:
            continue
        first = hf_name(f"{experts}.{kinds[last][0]}").format(0)
        size, odd = divmod(shape[1], len(kinds[last]))
        if first in wanted and first not in stored and not odd:
            del handles[name]
            for place, kind in enumerate(kinds[last]):
                for expert in range(shape[0]):
                    matrix = _OneExpert(handle, expert, place * size, size)
                    handles[hf_name(f"{experts}.{kind}").format(expert)] = matrix
            if (router := f"{experts.removesuffix('experts')}gate.weight") in handles:
                handles[hf_name(router)] = handles.pop(router)
    return handles


class _OneExpert:
    """`stack[expert, start : start + size]`."""

    def __init__(self, stack: Any, expert: int, start: int, size: int) -> None:
        self._stack, self._expert, self._start, self._size = stack, expert, start, size
        self.get_dtype = stack.get_dtype

    def get_shape(self) -> list[int]:
        return [self._size, self._stack.get_shape()[2]]

    def __getitem__(self, part: tuple[slice, slice]) -> Tensor:
        outputs, inputs = part
        outputs = slice(self._start + outputs.start, self._start + outputs.stop)
        return self._stack[self._expert : self._expert + 1, outputs, inputs][0]
