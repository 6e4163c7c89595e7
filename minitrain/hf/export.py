"""Write a Hugging Face folder from stored weights, one output shard in memory at a time."""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from minitrain.checkpoint.average import read_mean
from minitrain.checkpoint.dcp_io import explained, pieces_of, write_pieces
from minitrain.checkpoint.state import State
from minitrain.checkpoint.store import files_in, set_aside
from minitrain.data import Tokenizer
from minitrain.errors import CheckpointError
from minitrain.files import partial_path, staged
from minitrain.hf.generation import with_token_ids
from minitrain.hf.load import INDEX_FILE, hf_pieces
from minitrain.models import DecoderConfig, ModelSpec
from minitrain.models.info import ModelInfo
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
        self, sources: Sequence[Path], out: Path, rank: int = 0, ranks: int = 1
    ) -> None:
        """This rank's turn of the files, from the mean of the DCP folders `sources`."""
        for file, names in list(self.files.items())[rank::ranks]:
            tensors = {name: torch.empty_like(self.tensors[name], device="cpu") for name in names}
            read_mean(tensors, sources)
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
        """Replace `out`. The weights pass through DCP, so no rank ever gathers the model."""
        folder = partial_path(out)
        weights = folder / "weights"
        with ExitStack() as staging:
            with world.storage.together(), explained("Writing", out):
                if world.rank == 0:
                    staging.enter_context(staged(out)).mkdir(parents=True)
            write_pieces(pieces_of(state.weights()), weights, world.storage.group)
            with world.storage.together(), explained("Writing", out):
                self.write_weights([weights], folder, world.rank, world.size)
            with world.storage.together(), explained("Writing", out):
                if world.rank == 0:
                    shutil.rmtree(weights)
                    self.write_the_rest(folder, tokenizer)
                    (folder / ".run_id").write_text(run_id)
                    old = out.with_name(f".{out.name}.old")
                    shutil.rmtree(old, ignore_errors=True)
                    if _is_older_version(out, folder):
                        out.rename(old)
                    elif out.exists():
                        set_aside(out, "earlier")
                    staging.close()  # here, so that all ranks hear if the rename fails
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
