"""LoRA as a converter: it freezes the model, adds the factors, and merges them in an export."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from minitrain.checkpoint.average import read_mean
from minitrain.checkpoint.overlay import Overlay
from minitrain.errors import ConfigError, differences, listed
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.methods.lora import rounding
from minitrain.methods.lora.adapter import Adapter
from minitrain.methods.lora.dropout import apply_dropout
from minitrain.methods.lora.layers import adapt
from minitrain.methods.lora.peft.write import write_adapter
from minitrain.methods.lora.quantized import NF4, frozen_matrices
from minitrain.models import Decoder
from minitrain.models.converter import Read
from minitrain.models.info import ModelInfo
from minitrain.parallel import Mesh, ParallelDims
from minitrain.parallel.apply import BlockOptions


class LowRank(Overlay):
    """Of an adapter that is already known, such as a checkpoint's."""

    title, lr_factor, modules_key = "LoRA", 10, "lora.modules_to_save"
    _nf4: NF4 | None = None

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter

    def convert(self, model: Decoder) -> None:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(self.adapter.full.get(name, False))
            if name not in self.adapter.full:
                model.base_names.add(name)
        if self.adapter.quantize and not self._nf4:  # a copy of the model is packed as this one is
            self._nf4 = NF4(frozen_matrices(model))
            self.packed = self._nf4.packed

    def convert_part(self, name: str, part: nn.Module) -> None:
        for target, (rank, alpha) in self.adapter.targets.items():
            if target.startswith(f"{name}."):
                path, _, weight = target.removeprefix(f"{name}.").rpartition(".")
                adapt(part.get_submodule(path), weight, rank, alpha / rank)

    def shard(self, model: Decoder, mesh: Mesh, options: BlockOptions) -> None:
        if self._nf4 and torch.__version__ < (2, 13):  # type: ignore[operator]
            raise ConfigError(
                f"lora.quantize needs an FSDP2 that gathers bytes, as that of torch 2.13 does. "
                f"This is torch {torch.__version__}: upgrade it."
            )
        self.pack(model, mesh.dims)
        if self.adapter.dropout:
            apply_dropout(model, self.adapter.dropout, mesh, "model" in options.compiled)

    def pack(self, model: Decoder, dims: ParallelDims | None = None) -> None:
        if self._nf4:
            model.convert(converter := NF4(self._nf4.matrices, dims))
            self.packed = converter.packed

    def reading(self, read: Read, stored: Mapping[str, Any]) -> Read:
        return self._nf4.reading(read, stored) if self._nf4 else read

    def check_rounding(self, model: Decoder, compiled: bool) -> None:
        rounding.check_rounding(model, compiled)

    def describe(self) -> dict[str, Any]:
        return self.adapter.describe()

    def changes_since(self, described: dict[str, Any], weights_only: bool) -> str:
        was, now = Adapter.of(described), self.adapter
        before, after = (x.targets | x.full for x in (was, now))
        if changes := differences(before, after, lambda x: json.dumps(x or "not adapted")):
            return f"other [lora] settings: as [rank, alpha], {listed(changes, limit=3)}"
        if was.quantize != now.quantize:
            return f'lora.quantize = "{was.quantize or "off"}"'
        return "" if weights_only or was.dropout == now.dropout else f"lora.dropout = {was.dropout}"

    def merged(self, reads: Sequence[Read], info: ModelInfo) -> Read:
        merged = [self.adapter.merging(read, info.tensors) for read in reads]
        return self.adapter.rounding(partial(read_mean, merged))

    def write(
        self, info: ModelInfo, read: Read, out: Path, base: str | None, tokenizer: Tokenizer | None
    ) -> None:
        write_adapter(self.adapter, info, read, out, base, tokenizer)
