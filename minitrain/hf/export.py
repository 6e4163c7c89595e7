"""Write a Hugging Face folder from stored weights, one output shard in memory at a time."""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from minitrain.checkpoint.average import read_mean
from minitrain.checkpoint.dcp_io import explained, pieces_of, read_tensors, write_pieces
from minitrain.checkpoint.state import State
from minitrain.checkpoint.store import files_in, set_aside
from minitrain.data import Tokenizer
from minitrain.errors import CheckpointError
from minitrain.files import partial_path, staged
from minitrain.hf.generation import with_token_ids
from minitrain.hf.load import INDEX_FILE, hf_pieces
from minitrain.hf.peft import write_adapter
from minitrain.models import DecoderConfig, ModelSpec
from minitrain.models.adapter import FACTORS, Read
from minitrain.models.info import ModelInfo
from minitrain.patterns import matches
from minitrain.runtime.world import World

SHARD_BYTES = 2 * 2**30


class Export:
    def __init__(self, outline: ModelInfo, dtype: str, shard_bytes: int = SHARD_BYTES) -> None:
        self.outline, self.dtype = outline, dtype
        # Buffers keep their dtype: an expert bias in 16 bits would route differently.
        self.tensors = {
            name: tensor.detach().to(getattr(torch, dtype))
            if name in outline.parameters
            else tensor
            for name, tensor in outline.tensors.items()
            if not (outline.adapter and matches(name, [FACTORS]))
        }
        self.copies = outline.spec.hf_copies(outline.config, outline.mtp_layers)
        self.files = split_state_dict_into_shards_factory(
            self.tensors,
            get_storage_size=lambda tensor: tensor.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=shard_bytes,
        ).filename_to_tensors

    @property
    def size(self) -> int:
        return sum(self.tensors[name].nbytes for name in (*self.tensors, *self.copies.values()))

    def write_weights(
        self, reads: Sequence[Read], out: Path, rank: int = 0, ranks: int = 1
    ) -> None:
        """This rank's turn of the files, from the mean of the stored models, adapters merged."""
        if adapter := self.outline.adapter:
            reads = [adapter.merging(read, self.outline.tensors) for read in reads]
        for file, names in list(self.files.items())[rank::ranks]:
            tensors = {name: torch.empty_like(self.tensors[name], device="cpu") for name in names}
            read_mean(reads, tensors)
            try:
                write_safetensors(
                    self.outline.spec, tensors, out / file, self.outline.config, self.copies
                )
            except SafetensorError as error:
                raise CheckpointError(f"Writing {out / file} failed: {error}") from error
            del tensors

    def write_the_rest(self, out: Path, tokenizer: Tokenizer | None) -> None:
        config = self.outline.hf_config | {"dtype": self.dtype, "torch_dtype": self.dtype}
        if tokenizer:
            tokenizer.save(out)
        config, generation = with_token_ids(config, tokenizer, self.outline.source)
        if generation:
            (out / "generation_config.json").write_text(json.dumps(generation, indent=2))
        (out / "config.json").write_text(json.dumps(config, indent=2))
        if len(self.files) > 1:
            places = {
                hf_name: file
                for file, names in self.files.items()
                for name in names
                for hf_name, _ in hf_pieces(
                    self.outline.spec, name, self.tensors[name], self.outline.config
                )
            }
            places |= {copy: places[name] for copy, name in self.copies.items()}
            index = {"metadata": {"total_size": self.size}, "weight_map": places}
            (out / INDEX_FILE).write_text(json.dumps(index, indent=2))

    def from_live(
        self, state: State, world: World, out: Path, tokenizer: Tokenizer | None, run_id: str
    ) -> None:
        """Replace `out`, and under LoRA `adapter` beside it. The weights pass through DCP, so no
        rank ever gathers the model."""
        folder = partial_path(out)
        weights = folder / "weights"
        read = partial(read_tensors, folder=weights)
        with ExitStack() as staging:
            with world.storage.together(), explained("Writing", out):
                if world.rank == 0:
                    staging.enter_context(staged(out)).mkdir(parents=True)
            write_pieces(pieces_of(state.weights()), weights, world.storage.group)
            with world.storage.together(), explained("Writing", out):
                self.write_weights([read], folder, world.rank, world.size)
            with world.storage.together(), explained("Writing", out):
                if world.rank == 0:
                    if self.outline.adapter:
                        self._replace_adapter(
                            read, out.with_name("adapter"), state, tokenizer, run_id
                        )
                    shutil.rmtree(weights)
                    self.write_the_rest(folder, tokenizer)
                    _commit(staging, out, run_id)  # here, so that all ranks hear if it fails

    def _replace_adapter(
        self, read: Read, out: Path, state: State, tokenizer: Tokenizer | None, run_id: str
    ) -> None:
        with ExitStack() as staging:
            (folder := staging.enter_context(staged(out))).mkdir()
            write_adapter(self.outline, read, folder, state.base and state.base["name"], tokenizer)
            _commit(staging, out, run_id)


def _commit(staging: ExitStack, out: Path, run_id: str) -> None:
    """Put the staged folder at `out`. What is there is kept, unless it is its own older version."""
    folder, old = partial_path(out), out.with_name(f".{out.name}.old")
    (folder / ".run_id").write_text(run_id)
    shutil.rmtree(old, ignore_errors=True)
    if _is_older_version(out, folder):
        out.rename(old)
    elif out.exists():
        set_aside(out, "earlier")
    staging.close()
    shutil.rmtree(old, ignore_errors=True)


def write_safetensors(
    spec: ModelSpec,
    tensors: Mapping[str, Tensor],
    path: Path,
    config: DecoderConfig,
    copies: Mapping[str, str] | None = None,
) -> None:
    pieces = (
        piece for name, tensor in tensors.items() for piece in hf_pieces(spec, name, tensor, config)
    )
    repeated = {
        copy: tensors[name].clone() for copy, name in (copies or {}).items() if name in tensors
    }
    save_file(dict(pieces) | repeated, path, metadata={"format": "pt"})


def _is_older_version(old: Path, new: Path) -> bool:
    """Whether the same run wrote `old`, and nothing has been added to it."""
    same_files = files_in(old) == files_in(new)
    return same_files and (old / ".run_id").read_text() == (new / ".run_id").read_text()
