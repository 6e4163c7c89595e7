"""LoRA as a converter: it freezes the model, adds the factors, and merges them in an export."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minitrain.checkpoint import ResumePoint
from minitrain.checkpoint.average import read_mean
from minitrain.checkpoint.overlay import Overlay
from minitrain.config.schema import ModelConfig
from minitrain.errors import ConfigError, differences, listed
from minitrain.guards.probe import AnyKeys, Probe, distinct_blocks, randomize, tried
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.methods.lora.adapter import Adapter, from_settings
from minitrain.methods.lora.layers import adapt
from minitrain.methods.lora.peft.config import adapter_base
from minitrain.methods.lora.peft.read import PeftFolder
from minitrain.methods.lora.peft.write import write_adapter
from minitrain.methods.lora.plugin import LoRA
from minitrain.models import Decoder
from minitrain.models.converter import Read
from minitrain.models.decoder import Stage
from minitrain.models.info import ModelInfo
from minitrain.patterns import matches
from minitrain.runtime import hub


class LowRank(Overlay):
    """Of an adapter that is already known, such as a checkpoint's."""

    title, lr_factor, modules_key = "LoRA", 10, "lora.modules_to_save"

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter

    def convert(self, model: Decoder) -> None:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(self.adapter.full.get(name, False))
            if name not in self.adapter.full:
                model.base_names.add(name)

    def convert_part(self, name: str, part: nn.Module) -> None:
        for target, (rank, alpha) in self.adapter.targets.items():
            if target.startswith(f"{name}."):
                path, _, weight = target.removeprefix(f"{name}.").rpartition(".")
                adapt(part.get_submodule(path), weight, rank, alpha / rank)

    def describe(self) -> dict[str, Any]:
        return {"targets": self.adapter.targets, "whole": self.adapter.full}

    def changes_since(self, described: dict[str, Any]) -> str:
        before, after = (
            x.get("targets", {}) | x.get("whole", {}) for x in (described, self.describe())
        )
        changes = differences(before, after, lambda x: json.dumps(x or "not adapted"))
        return f"other [lora] settings: as [rank, alpha], {listed(changes, limit=3)}"

    def merged(self, reads: Sequence[Read], info: ModelInfo) -> Read:
        merged = [self.adapter.merging(read, info.tensors) for read in reads]
        return self.adapter.rounding(partial(read_mean, merged))

    def write(
        self, info: ModelInfo, read: Read, out: Path, base: str | None, tokenizer: Tokenizer | None
    ) -> None:
        write_adapter(self.adapter, info, read, out, base, tokenizer)


class ConfiguredLowRank(LowRank):
    """Of the adapter that the `[lora]` table describes, or names in `from_pretrained`."""

    def __init__(self, settings: LoRA) -> None:
        self._settings, self._stored = (
            settings,
            hub.pinned(settings.from_pretrained, settings.revision),
        )
        self._peft: PeftFolder | None = None
        self._is_chosen = False

    def prepare(self, settings: ModelConfig, start: ResumePoint | None) -> ModelConfig:
        """The base is at the revision that a starting adapter names, unless the user gave one."""
        if self._stored and not settings.revision:
            name, revision = adapter_base(self._stored)
            if name and name == settings.from_pretrained and not Path(name).expanduser().exists():
                settings = dataclasses.replace(settings, revision=revision)
        self._base, self._begun = settings, start.manifest.adapter if start else None
        return settings

    def convert(self, model: Decoder) -> None:
        if not self._is_chosen:  # a copy of the model gets the same, without reading any folder
            self.adapter, self._is_chosen = self._choose(model), True
            self._check(model)
        super().convert(model)

    def _choose(self, model: Decoder) -> Adapter:
        self._peft = PeftFolder(self._stored, model, self._base) if self._stored else None
        chosen = self._peft.adapter if self._peft else from_settings(self._settings, model)
        tensors = model.tensors()
        # The base has no values for these.
        full = chosen.full | {k: t.requires_grad for k, t in tensors.items() if k in model.added}
        full |= {name: True for name in tensors if matches(name, self._base.new_parameters)}
        if self._peft and self._begun and self._begun["whole"].keys() == full.keys():
            full = self._begun["whole"]  # a run trains what it began with
        targets = {name: x for name, x in chosen.targets.items() if name not in model.added}
        return Adapter(targets, full)

    def _check(self, model: Decoder) -> None:
        """Refuse an adapter that PEFT could not hold, or that a custom layer would pass over."""
        for name in self.adapter.full:
            if "{}" in model.spec.hf_name(name):
                raise ConfigError(f"An adapter cannot hold all of {name}. Name it in lora.targets.")
        if model.is_custom and (unused := tried(model, partial(self._find_unused, model), "LoRA")):
            raise ConfigError(
                f"{unused} would have no effect. LoRA needs a linear layer to be called, and "
                "experts to multiply through project(). Change the block, or leave it out of "
                "lora.targets."
            )

    def _find_unused(self, model: Decoder, probe: Probe) -> str | None:
        small = model.plain_copy(probe.model.config)
        small.convert(LowRank(self.adapter))
        kept = small.passing.with_givers(distinct_blocks(small).keys() - small.extra_blocks.keys())
        for number in {number for number, _ in small.blocks()} - set(kept):
            del small.model.layers[str(number)]
        ids = randomize(small, tokens=4)
        with torch.enable_grad():
            small(AnyKeys(ids), Stage(kept, last=False)).hidden.sum().backward()
        factors = (x for x in small.named_parameters() if x[0].endswith("lora_B"))
        return next((name for name, factor in factors if factor.grad is None), None)

    def check_start(self, info: ModelInfo, start: ResumePoint | None) -> None:
        if not (peft := self._peft):
            return
        if not (info.source or start) and (name := peft.config.base_model_name_or_path):
            raise ConfigError(
                f"{peft.folder} is an adapter, and would be put on random weights. "
                f'Set model.from_pretrained = "{name}".'
            )
        if start and not start.manifest.adapter and peft.adapter.full:
            raise ConfigError(
                f"{start.folder} would overwrite {listed(peft.adapter.full, limit=2)} of "
                f"{peft.folder}. Run `minitrain export` on that checkpoint, and give the result as "
                "model.from_pretrained in place of checkpoint.initial_load_path."
            )
        if start and start.weights_only and start.manifest.adapter:
            raise ConfigError(
                f"{start.folder} holds an adapter, which would overwrite {peft.folder}. Keep one "
                "of checkpoint.initial_load_path and lora.from_pretrained."
            )
        peft.warn_of_training()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        if self._peft:
            self._peft.read(tensors)
