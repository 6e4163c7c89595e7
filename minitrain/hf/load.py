"""Load the weights of a Hugging Face folder, each rank its own part."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from minitrain.checkpoint.overlay import through_overlay
from minitrain.errors import ConfigError, listed
from minitrain.hf import extra_layers
from minitrain.hf.quantized import dequantized
from minitrain.hf.stored import (
    EMBEDDING,
    HEAD,
    INDEX_FILE,
    TOWER,
    open_tensors,
    unfused,
    unwrapped,
)
from minitrain.models.decoder import Decoder
from minitrain.models.info import ModelInfo, hf_config
from minitrain.patterns import NAME_THE_NEW, matches
from minitrain.runtime.config_json import extra_layers_in, text_config
from minitrain.runtime.hub import KEY, local_folder, read_config
from minitrain.shards import local, shard_extent

logger = logging.getLogger(__name__)

_READ_AT_ONCE = 2**21  # values. What is read is resident beside its copy.
_PAST_THE_END = "the layers past num_hidden_layers"


def hf_name_of(model: Decoder | ModelInfo, name: str) -> str:
    for converter in model.converters:
        name = converter.hf_name(name)
    return model.spec.hf_name(name)


def hf_pieces(
    model: Decoder | ModelInfo, name: str, tensor: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """The Hugging Face tensors that make up the full `tensor`, as the files hold them."""
    if layout := model.spec.hf_layout(name, model.config):
        tensor = layout.to_hf(tensor).contiguous()
    return _named_pieces(hf_name_of(model, name), tensor)


def _named_pieces(hf_name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Each Hugging Face tensor that this rank's piece of `tensor` has a part of, and that part."""
    if "{}" not in hf_name:
        yield hf_name, local(tensor)
        return
    for number, piece in enumerate(local(tensor), start=shard_extent(tensor).offset[0]):
        yield hf_name.format(number), piece


class Pretrained:
    """The weights of a Hugging Face folder or hub model, checked against an unsharded model."""

    def __init__(self, name: str, model: Decoder, new: Sequence[str] = ()) -> None:
        """Tensors that match a pattern in `new` may be absent, or have another shape."""
        self.folder = local_folder(name, ["model*.safetensors", INDEX_FILE], KEY)
        table = text_config(read_config(name), model.spec.hf_wrapper_type, name)
        wanted = {
            hf_name
            for ours, tensor in model.tensors().items()
            for hf_name, _ in _named_pieces(hf_name_of(model, ours), tensor)
        }
        self._model, self._wanted = model, wanted
        stored = open_tensors(self.folder, name)
        if model.spec.hf_wrapper_type:
            stored = unwrapped(stored)
        copies = extra_layers.copies(own := hf_config(model), extra_layers_in(own))
        stored = {name: handle for name, handle in stored.items() if name not in copies}
        # In a truncated model, an added block has the number of an ordinary stored one.
        is_shorter = model.config.num_hidden_layers < table.get("num_hidden_layers", 0)
        stored = self._without_other_parts(stored, set() if is_shorter else wanted, table, model)
        stored = dequantized(stored, table.get("quantization_config"))
        self.stored = unfused(stored, wanted, model.spec.hf_name)
        self.has_grown = False
        self._fit_vocabulary(model, table)
        # An overlay may have shrunk the vocabulary, and then holds these itself.
        held = {EMBEDDING, HEAD} - model.base_names if model.base_names else set()
        self._may_shrink = {name for name in held if not matches(name, new)}
        # What a converter has added to a part is new if the folder has no trace of it.
        found = {
            model.added[name]
            for name in model.added.keys() & model.tensors().keys()
            if hf_name_of(model, name).format(0) in self.stored
        }
        absent = {name for name, addition in model.added.items() if addition not in found}
        self.lacking = [
            name
            for name, tensor in model.tensors().items()
            if name in absent or (matches(name, new) and self._faults(model, name, tensor))
        ]
        self._check(model, wanted)

    def load_into(self, model: Decoder) -> None:
        self.read({name: t for name, t in model.tensors().items() if name not in self.lacking})

    def read(self, tensors: Mapping[str, Tensor]) -> None:
        """Read this rank's part of each tensor, and nothing else."""
        through_overlay(self._model, self._read_values)(tensors)

    @torch.no_grad()
    def _read_values(self, tensors: Mapping[str, Tensor]) -> None:
        model = self._model
        for name, tensor in tensors.items():
            part, layout = shard_extent(tensor).slices, model.spec.hf_layout(name, model.config)
            for hf_name, piece in _named_pieces(hf_name_of(model, name), tensor):
                if not piece.numel():
                    continue
                stored, own = self.stored[hf_name], part[tensor.ndim - piece.ndim :]
                if layout or piece.numel() <= _READ_AT_ONCE:
                    piece.copy_(layout.read(stored, own) if layout else stored[own])
                    continue
                step = max(_READ_AT_ONCE // piece[0].numel(), 1)
                for start, rows in zip(count(own[0].start, step), piece.split(step)):
                    rows.copy_(stored[(slice(start, start + len(rows)), *own[1:])])

    def digest(self, rank: int = 0, ranks: int = 1) -> int:
        """This rank's share of a sum that only the names and the values decide."""
        total = 0
        for name in sorted(self._wanted & self.stored.keys())[rank::ranks]:
            stored, digest = self.stored[name], xxhash.xxh3_128(name.encode())
            length, *others = stored.get_shape()
            step = max(_READ_AT_ONCE // math.prod(others), 1)
            for start in range(0, length, step):
                part = slice(start, min(start + step, length)), *(slice(0, n) for n in others)
                digest.update(stored[part].float().contiguous().numpy())
            total += digest.intdigest()
        return total

    def _without_other_parts(
        self, stored: dict[str, Any], wanted: set[str], table: dict[str, Any], model: Decoder
    ) -> dict[str, Any]:
        """Leave out what the folder holds beside the model, and say so."""
        kept, left_out = {}, dict[str, set[str]]()
        for name, handle in stored.items():
            if name not in wanted and (other := _other_part(name, table, model)):
                left_out.setdefault(other[0], set()).add(f"{other[1]}.*")
            else:
                kept[name] = handle
        for part, prefixes in left_out.items():
            what = self.folder, part, listed(sorted(prefixes), limit=3)
            if part == _PAST_THE_END:
                logger.warning("Left out of %s, and so of any export: %s (%s).", *what)
            else:
                logger.info("Not trained, and copied from %s into an export: %s (%s).", *what)
        return kept

    def _fit_vocabulary(self, model: Decoder, table: dict[str, Any]) -> None:
        """A tied weight is stored under either name, and the model may have more ids."""
        is_tied = table.get("tie_word_embeddings", model.config.tie_word_embeddings)
        tied = self.stored.get(EMBEDDING, self.stored.get(HEAD)) if is_tied else None
        tables = {
            hf_name_of(model, f"{path}.weight"): None
            for path, module in model.named_modules()
            if isinstance(module, nn.Embedding) and module.num_embeddings == model.config.vocab_size
        }
        for name, default in (tables | dict.fromkeys((EMBEDDING, HEAD), tied)).items():
            if (stored := self.stored.get(name, default)) is None:
                continue
            ids, wanted = stored.get_shape()[0], model.config.vocab_size
            grows = ids == table.get("vocab_size", ids) and ids < wanted
            self.has_grown |= grows
            self.stored[name] = _Grown(stored, wanted) if grows else stored

    def _check(self, model: Decoder, wanted: set[str]) -> None:
        faults = []
        for name, tensor in model.tensors().items():
            if name not in self.lacking:
                faults += self._faults(model, name, tensor)
        advice = f" {NAME_THE_NEW}" if faults else ""
        extra = [name for name in self.stored if name not in wanted and not self._is_spare(name)]
        faults += [f"{name} has no place" for name in extra]
        if HEAD in extra:
            advice += " To keep that head, set model.overrides.tie_word_embeddings = false."
        if faults:
            raise ConfigError(f"{self.folder} does not fit the model: {listed(faults)}.{advice}")

    def _faults(self, model: Decoder, name: str, tensor: Tensor) -> list[str]:
        faults = []
        for hf_name, piece in hf_pieces(model, name, tensor):
            if (stored := self.stored.get(hf_name)) is None:
                faults.append(f"{hf_name} is missing")
            elif stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                raise ConfigError(
                    f"{hf_name} in {self.folder} is quantised to {stored.get_dtype()}, which no "
                    "quantization_config explains."
                )
            elif name in self._may_shrink and stored.get_shape()[0] > len(piece):
                continue
            elif stored.get_shape() != list(piece.shape):
                faults.append(f"{hf_name} has shape {stored.get_shape()}, not {list(piece.shape)}")
        return faults

    def _is_spare(self, name: str) -> bool:
        if 0 in self.stored[name].get_shape():  # as the shared experts of a model that has none
            return True
        if self._model.spec.hf_unused(self._model.config, name):
            return True
        if name == HEAD and EMBEDDING in self.stored:  # some files repeat a tied weight
            head, embedding = self.stored[HEAD], self.stored[EMBEDDING]
            is_alike = head.get_shape() == embedding.get_shape()
            chunks_agree = map(torch.equal, _in_chunks(head), _in_chunks(embedding))
            return head is embedding or (is_alike and all(chunks_agree))
        return name.startswith("model.layers.") and name.endswith(".inv_freq")


def _other_part(name: str, table: dict[str, Any], model: Decoder) -> tuple[str, str] | None:
    """If the tensor belongs to a part that is not trained: what that is, and its prefix."""
    if model.spec.hf_wrapper_type and (tower := TOWER.match(name)):
        return f"the {'audio' if 'audio' in tower[0] else 'vision'} tower", tower[0]
    layer = re.match(r"model\.layers\.(\d+)(?=\.)", name)
    if layer and int(layer[1]) < model.config.num_hidden_layers:
        return None
    if extra_layers.depth_of(name, table):
        return f"the {extra_layers.TITLE}", layer[0] if layer else extra_layers.PREFIX
    return (_PAST_THE_END, layer[0]) if layer else None


def _in_chunks(stored: Any) -> Iterator[Tensor]:
    """A stored [V, D], a few ids at a time."""
    ids = stored.get_shape()[0]
    return (stored[i : min(i + 1024, ids), :] for i in range(0, ids, 1024))


class _Grown:
    """A stored [V, D] with more ids. Each new one starts as the mean of the old, so that its logit
    is never the largest: random weights would take much of a pretrained model's probability."""

    def __init__(self, stored: Any, ids: int) -> None:
        self._stored, self._ids, self.get_dtype = stored, ids, stored.get_dtype

    def get_shape(self) -> list[int]:
        return [self._ids, *self._stored.get_shape()[1:]]

    def __getitem__(self, part: tuple[slice, ...]) -> Tensor:
        (ids, *rest), old = part, self._stored.get_shape()[0]
        kept = self._stored[min(ids.start, old - 1) : min(ids.stop, old)][: max(old - ids.start, 0)]
        if new := ids.stop - ids.start - len(kept):
            kept = torch.cat([kept.float(), self._mean.expand(new, -1)])
        return kept[(slice(None), *rest)]

    @cached_property
    def _mean(self) -> Tensor:
        sums = [chunk.double().sum(0) for chunk in _in_chunks(self._stored)]
        return (torch.stack(sums).sum(0) / self._stored.get_shape()[0]).float()
