"""Write a Hugging Face folder from stored weights, one output shard in memory at a time."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from minitrain.checkpoint.dcp_io import explained, pieces_of, read_tensors, write_pieces
from minitrain.checkpoint.state import State
from minitrain.checkpoint.store import files_in, set_aside
from minitrain.data import Tokenizer
from minitrain.errors import CheckpointError
from minitrain.hf.load import INDEX_FILE, SINGLE_FILE, hf_pieces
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
        shards: list[list[str]] = []
        room = 0
        for name, tensor in self.tensors.items():
            if tensor.nbytes > room:
                shards.append([])
                room = shard_bytes
            shards[-1].append(name)
            room -= tensor.nbytes
        self.files = {
            f"model-{number:05}-of-{len(shards):05}.safetensors"
            if shards[1:]
            else SINGLE_FILE: names
            for number, names in enumerate(shards, 1)
        }

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def write_weights(self, source: Path, out: Path, rank: int = 0, ranks: int = 1) -> None:
        """This rank's turn of the files, from the DCP folder `source`."""
        for file, names in list(self.files.items())[rank::ranks]:
            tensors = {name: torch.empty_like(self.tensors[name], device="cpu") for name in names}
            read_tensors(tensors, source)
            try:
                write_safetensors(self.outline.spec, tensors, out / file, self.outline.config)
            except SafetensorError as error:
                raise CheckpointError(f"Writing {out / file} failed: {error}") from error
            del tensors

    def write_the_rest(self, out: Path, tokenizer: Tokenizer | None) -> None:
        config = self.outline.hf_config | {"dtype": self.dtype, "torch_dtype": self.dtype}
        if tokenizer:
            config = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id} | config
            tokenizer.save(out)
            stops = {
                "bos_token_id": config["bos_token_id"],
                "eos_token_id": sorted(tokenizer.stop_ids) or None,
            }
            (out / "generation_config.json").write_text(json.dumps(stops, indent=2))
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
            index = {"metadata": {"total_size": self.size}, "weight_map": places}
            (out / INDEX_FILE).write_text(json.dumps(index, indent=2))

    def from_live(
        self, state: State, world: World, out: Path, tokenizer: Tokenizer | None, run_id: str
    ) -> None:
        """Replace `out`. The weights pass through DCP, so no rank ever gathers the model."""
        scratch = out.with_name(f".{out.name}.partial")
        weights, folder = scratch / "weights", scratch / "new"
        with world.storage.together(), explained("Writing", out):
            if world.rank == 0:
                shutil.rmtree(scratch, ignore_errors=True)
                folder.mkdir(parents=True)
        write_pieces(pieces_of(state.weights()), weights, world.storage.group)
        with world.storage.together(), explained("Writing", out):
            self.write_weights(weights, folder, world.rank, world.size)
        with world.storage.together(), explained("Writing", out):
            if world.rank == 0:
                self.write_the_rest(folder, tokenizer)
                (folder / ".run_id").write_text(run_id)
                if _is_older_version(out, folder):
                    out.rename(scratch / "old")
                elif out.exists():
                    set_aside(out, "earlier")
                folder.rename(out)
                shutil.rmtree(scratch)


def write_safetensors(
    spec: ModelSpec, tensors: Mapping[str, Tensor], path: Path, config: DecoderConfig
) -> None:
    pieces = (
        piece for name, tensor in tensors.items() for piece in hf_pieces(spec, name, tensor, config)
    )
    save_file(dict(pieces), path, metadata={"format": "pt"})


def _is_older_version(old: Path, new: Path) -> bool:
    """Whether the same run wrote `old`, and nothing has been added to it."""
    same_files = files_in(old) == files_in(new)
    return same_files and (old / ".run_id").read_text() == (new / ".run_id").read_text()
