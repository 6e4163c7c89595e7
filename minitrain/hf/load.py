"""Load the weights of a Hugging Face folder, each rank its own part."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minitrain.errors import ConfigError, listed
from minitrain.files import read_json
from minitrain.hf.hub import KEY, local_folder, read_config
from minitrain.models.decoder import Decoder
from minitrain.models.spec import ModelSpec
from minitrain.patterns import NAME_THE_NEW, matches
from minitrain.shards import local, shard_extent

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def hf_pieces(spec: ModelSpec, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Each Hugging Face tensor that this rank's piece of `tensor` has a part of, and that part."""
    hf_name = spec.hf_name(name)
    if "{}" not in hf_name:
        yield hf_name, local(tensor)
        return
    for number, piece in enumerate(local(tensor), start=shard_extent(tensor).offset[0]):
        yield hf_name.format(number), piece


class Pretrained:
    """The weights of a Hugging Face folder or hub model, checked against a whole, uncut model."""

    def __init__(self, name: str, model: Decoder, new: Sequence[str] = ()) -> None:
        """Tensors that match a pattern in `new` may be absent, or have another shape."""
        self.folder = local_folder(name, ["model*.safetensors", INDEX_FILE], KEY)
        if (self.folder / SINGLE_FILE).exists():
            files = [SINGLE_FILE]
        elif (self.folder / INDEX_FILE).exists():
            files = sorted(
                set(read_json(self.folder / INDEX_FILE, ConfigError)["weight_map"].values())
            )
        else:
            raise ConfigError(f'{KEY} = "{name}" holds neither {SINGLE_FILE} nor {INDEX_FILE}.')
        self.stored: dict[str, Any] = {}
        for file in files:
            try:
                handle = safe_open(self.folder / file, framework="pt")
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"{self.folder / file} cannot be read: {error}") from error
            names = handle.keys()
            self.stored |= {name: handle.get_slice(name) for name in names}
        self._fit_vocabulary(model, read_config(name))
        self.lacking = [
            name
            for name, tensor in model.tensors().items()
            if matches(name, new) and self._faults(model.spec, name, tensor)
        ]
        self._check(model)

    @torch.no_grad()
    def load_into(self, model: Decoder) -> None:
        """Read this rank's part of each tensor, and nothing else."""
        for name, tensor in model.tensors().items():
            if name in self.lacking:
                continue
            part = shard_extent(tensor).slices
            for hf_name, piece in hf_pieces(model.spec, name, tensor):
                if piece.numel():
                    piece.copy_(self.stored[hf_name][part[tensor.ndim - piece.ndim :]])

    def _fit_vocabulary(self, model: Decoder, table: dict[str, Any]) -> None:
        """A tied weight is stored under either name, and the model may have more ids."""
        is_tied = table.get("tie_word_embeddings", model.config.tie_word_embeddings)
        tied = self.stored.get(EMBEDDING, self.stored.get(HEAD)) if is_tied else None
        for name in (EMBEDDING, HEAD):
            if (stored := self.stored.get(name, tied)) is None:
                continue
            ids, wanted = stored.get_shape()[0], model.config.vocab_size
            grows = ids == table.get("vocab_size", ids) and ids < wanted
            self.stored[name] = _Grown(stored, wanted) if grows else stored

    def _check(self, model: Decoder) -> None:
        faults, wanted = [], set[str]()
        for name, tensor in model.tensors().items():
            wanted.update(hf_name for hf_name, _ in hf_pieces(model.spec, name, tensor))
            if name not in self.lacking:
                faults += self._faults(model.spec, name, tensor)
        advice = f" {NAME_THE_NEW}" if faults else ""
        extra = (name for name in self.stored if name not in wanted)
        faults += [f"{name} has no place" for name in extra if not self._is_spare(name, model)]
        if faults:
            raise ConfigError(f"{self.folder} does not fit the model: {listed(faults)}.{advice}")

    def _faults(self, spec: ModelSpec, name: str, tensor: Tensor) -> list[str]:
        faults = []
        for hf_name, piece in hf_pieces(spec, name, tensor):
            if (stored := self.stored.get(hf_name)) is None:
                faults.append(f"{hf_name} is missing")
            elif stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                raise ConfigError(
                    f"{hf_name} in {self.folder} is quantised to {stored.get_dtype()}."
                )
            elif stored.get_shape() != list(piece.shape):
                faults.append(f"{hf_name} has shape {stored.get_shape()}, not {list(piece.shape)}")
        return faults

    def _is_spare(self, name: str, model: Decoder) -> bool:
        if 0 in self.stored[name].get_shape():  # as the shared experts of a model that has none
            return True
        if name == HEAD and EMBEDDING in self.stored:  # some files repeat a tied weight
            head, embedding = self.stored[HEAD], self.stored[EMBEDDING]
            ids = head.get_shape()[0]
            starts = range(0, ids, max(ids // 16, 1))
            spans = [(slice(i, min(i + 8, ids)), slice(None)) for i in starts]
            return all(torch.equal(head[span], embedding[span]) for span in spans)
        if layer := re.match(r"model\.layers\.(\d+)\.", name):  # as DeepSeek's multi-token layer
            return int(layer[1]) >= model.config.num_hidden_layers or name.endswith(".inv_freq")
        return False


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
            chunks = (self._stored[i : min(i + 1024, old)] for i in range(0, old, 1024))
            mean = torch.stack([chunk.double().sum(0) for chunk in chunks]).sum(0) / old
            kept = torch.cat([kept.float(), mean.float().expand(new, -1)])
        return kept[(slice(None), *rest)]
