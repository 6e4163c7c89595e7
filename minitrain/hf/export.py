"""Write a Hugging Face folder from stored weights, one output shard in memory at a time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from minitrain.checkpoint.average import read_mean
from minitrain.checkpoint.dcp_io import explained
from minitrain.checkpoint.overlay import as_trained, is_merged, overlay_of, through_overlay
from minitrain.checkpoint.state import LiveState, declare_tensors
from minitrain.errors import CheckpointError
from minitrain.hf import extra_layers
from minitrain.hf.base import over_base
from minitrain.hf.config import with_rope_defaults
from minitrain.hf.generation import with_token_ids
from minitrain.hf.load import hf_pieces
from minitrain.hf.origin import Origin
from minitrain.hf.replace import Staging
from minitrain.hf.source import Source
from minitrain.hf.stored import INDEX_FILE
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.models.converter import Read
from minitrain.models.info import ModelInfo
from minitrain.runtime.config_json import extra_layers_in
from minitrain.runtime.world import Channel

SHARD_BYTES = 2 * 2**30
# The format of our config.json. Given none, or an older one, `transformers` may take the
# tokenizer for a faulty one of Mistral's, and advise a change to it.
TRANSFORMERS_VERSION = "5.0.0"


class Export:
    def __init__(self, info: ModelInfo, dtype: str, shard_bytes: int = SHARD_BYTES) -> None:
        self.info, self.dtype, self._shard_bytes = info, dtype, shard_bytes
        self._overlay = overlay_of(info)
        # Buffers keep their dtype: an expert bias in 16 bits would route differently.
        self.tensors = {
            name: tensor.detach().to(getattr(torch, dtype)) if name in info.parameters else tensor
            for name, tensor in info.tensors.items()
            if not is_merged(info, name)
        }

    @cached_property
    def source(self) -> Source:
        return Source.of(self.info, getattr(torch, self.dtype))

    @property
    def copies(self) -> dict[str, str]:
        """The extra layers' copies of the embedding and the head, each with our name for that."""
        table, source = self.info.hf_config, self.source
        copies = extra_layers.copies(table, extra_layers_in(table))
        # Untrained layers keep their own, unless the vocabulary has grown.
        for copy, name in extra_layers.copies(table, source.layers).items():
            if source.tensors.get(copy, self.tensors[name]).shape != self.tensors[name].shape:
                copies[copy] = name
        return {source.stored_name(copy): name for copy, name in copies.items()}

    @property
    def untrained(self) -> dict[str, Tensor]:
        copies = self.copies
        return {name: tensor for name, tensor in self.source.tensors.items() if name not in copies}

    @property
    def files(self) -> dict[str, list[str]]:
        return split_state_dict_into_shards_factory(
            self.tensors | self.untrained,
            get_storage_size=lambda tensor: tensor.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=self._shard_bytes,
        ).filename_to_tensors

    @property
    def size(self) -> int:
        own = (self.tensors[name] for name in (*self.tensors, *self.copies.values()))
        return sum(tensor.nbytes for tensor in (*own, *self.untrained.values()))

    def _as_stored(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors.items():
            for hf_name, piece in hf_pieces(self.info, name, tensor):
                yield self.source.stored_name(hf_name), piece
        yield from ((copy, tensors[x].clone()) for copy, x in self.copies.items() if x in tensors)

    def write_weights(
        self, reads: Sequence[Read], out: Path, rank: int = 0, ranks: int = 1
    ) -> None:
        """This rank's turn of the files, from the mean of the stored models."""
        if self._overlay:
            reads = [self._overlay.merged(reads, self.info)]
        for turn, (file, names) in enumerate(self.files.items()):
            untrained = self.untrained.keys() & names
            if rank != (0 if untrained else turn % ranks):  # other hosts may lack the source
                continue
            own = (name for name in names if name not in untrained)
            tensors = {name: torch.empty_like(self.tensors[name], device="cpu") for name in own}
            if tensors:
                read_mean(reads, tensors)
            try:
                tensors = dict(self._as_stored(tensors)) | self.source.read(untrained)
                save_file(tensors, out / file, metadata={"format": "pt"})
            except SafetensorError as error:
                raise CheckpointError(f"Writing {out / file} failed: {error}") from error
            del tensors

    def write_the_rest(self, out: Path, tokenizer: Tokenizer | None) -> None:
        config = self.info.hf_config | {"dtype": self.dtype, "torch_dtype": self.dtype}
        config["transformers_version"] = TRANSFORMERS_VERSION
        if tokenizer:
            tokenizer.save(out)
        self.source.copy_files(out, tokenizer)
        config, generation = with_token_ids(config, tokenizer, self.source.folder)
        if generation:
            (out / "generation_config.json").write_text(json.dumps(generation, indent=2))
        config = self.source.config(with_rope_defaults(config))
        (out / "config.json").write_text(json.dumps(config, indent=2))
        if len(files := self.files) > 1:
            places: dict[str, str] = {}
            for file, names in files.items():
                own = {name: self.tensors[name] for name in names if name in self.tensors}
                stored = [*dict(self._as_stored(own)), *(x for x in names if x not in own)]
                places |= dict.fromkeys(stored, file)
            index = {"metadata": {"total_size": self.size}, "weight_map": places}
            (out / INDEX_FILE).write_text(json.dumps(index, indent=2))

    def from_live(
        self,
        state: LiveState,
        staging: Staging,
        out: Path,
        tokenizer: Tokenizer | None,
        run_id: str,
        step: int | None = None,
        overlay_only: bool = False,
    ) -> None:
        """Replace `out`, and write any overlay beside it, or only that. The weights pass
        through DCP, so no rank ever gathers the model."""
        channel, origin = staging.channel, Origin(run_id, step)
        rank, ranks = channel.group.rank(), channel.group.size()
        if overlay := self._overlay:
            beside, base = out.with_name(overlay.FOLDER), state.base and as_trained(state.base)
            own = {k: t for k, t in state.weights().items() if k not in self.info.base_names}
            with (
                staging.folder(beside, origin) as folder,
                staging.stored(own, folder) as read,
                _writing(beside, channel),
            ):
                if rank == 0:
                    overlay.write(self.info, read, folder, base or None, tokenizer)
        if overlay_only:
            return
        with channel.sync_errors():  # opened again, since it may have gone since start-up
            source = None if rank else Source.of(self.info, getattr(torch, self.dtype))
        self.source = channel.broadcast(source)
        with (
            staging.folder(out, origin) as folder,
            staging.stored(state.weights(), folder) as read,
            _writing(out, channel),
        ):
            read = through_overlay(self.info, read, declare_tensors(self.info, None))
            read = over_base(read, self.info, state.base) if state.base else read
            self.write_weights([read], folder, rank, ranks)
            if rank == 0:
                self.write_the_rest(folder, tokenizer)


@contextmanager
def _writing(out: Path, channel: Channel) -> Iterator[None]:
    with channel.sync_errors(), explained("Writing", out):
        yield
