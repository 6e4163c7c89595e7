"""From the `[lora]` table and the run's starting point to its adapter."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from minitrain.checkpoint import ResumePoint
from minitrain.config.schema import ModelConfig
from minitrain.errors import ConfigError, listed
from minitrain.guards.probe import AnyKeys, Probe, distinct_blocks, randomize, tried
from minitrain.hf.load import hf_name_of
from minitrain.hf.source import stored_names
from minitrain.methods.lora.adapter import (
    Adapter,
    extra_parts,
    from_settings,
    override,
    vocabulary_targets,
)
from minitrain.methods.lora.converter import LowRank
from minitrain.methods.lora.dropout import dropout_fault
from minitrain.methods.lora.peft.config import adapter_base
from minitrain.methods.lora.peft.read import PeftFolder
from minitrain.methods.lora.plugin import LoRA
from minitrain.methods.lora.quantized import check_use
from minitrain.models import Decoder
from minitrain.models.decoder import Stage
from minitrain.models.info import ModelInfo
from minitrain.patterns import matches
from minitrain.runtime import hub
from minitrain.runtime.config_json import extra_layers_in


class ConfiguredLowRank(LowRank):
    """Of the adapter that the `[lora]` table describes, or names in `from_pretrained`."""

    def __init__(self, settings: LoRA) -> None:
        self._settings, self._stored = (
            settings,
            hub.pinned(settings.from_pretrained, settings.revision),
        )
        self._peft: PeftFolder | None = None
        self._is_chosen = False
        self._without_dropout: str | None = None

    def prepare(self, settings: ModelConfig, start: ResumePoint | None) -> ModelConfig:
        """The base is at the revision that a starting adapter names, unless the user gave one."""
        if self._stored and not settings.revision:
            name, revision = adapter_base(self._stored)
            if name and name == settings.from_pretrained and not Path(name).expanduser().exists():
                settings = dataclasses.replace(settings, revision=revision)
        self._base, self._start = settings, start
        self._begun = Adapter.of(begun) if (begun := start and start.manifest.adapter) else None
        return settings

    def convert(self, model: Decoder) -> None:
        if not self._is_chosen:  # a copy of the model gets the same, without reading any folder
            self.adapter, self._is_chosen = self._choose(model), True
            self._check(model)
        super().convert(model)

    def _choose(self, model: Decoder) -> Adapter:
        settings, begun = self._settings, self._begun
        # A run that began with no factors on the embedding and the head goes on so.
        keeps_vocabulary = bool(begun and not begun.adapts_vocabulary)
        if self._stored:
            self._peft = PeftFolder(self._stored, model, self._base, folds=keeps_vocabulary)
            chosen = self._peft.adapter
        else:
            if vocabulary_targets(settings, model, not keeps_vocabulary):  # merged, they differ
                override(model, self._base, "tie_word_embeddings", False, "lora.targets")
            chosen = from_settings(settings, model, not keeps_vocabulary)
        tensors, new = model.tensors(), model.added.keys() - self._pretrained_extras(model)
        # The base has no values for these.
        full = chosen.full | {k: t.requires_grad for k, t in tensors.items() if k in new}
        full |= {name: True for name in tensors if matches(name, self._base.new_parameters)}
        if self._peft and begun and begun.full.keys() == full.keys():
            full = begun.full  # a run trains what it began with
        targets = {
            name: sizes
            for name, sizes in chosen.targets.items()
            if name.replace("gate_up_proj", "down_proj") not in new
        }
        dropout = (begun if begun and self._peft else chosen).dropout
        dropout = dropout if settings.dropout is None else settings.dropout
        quantize = settings.quantize or (begun or chosen).quantize
        return Adapter(targets, full, dropout, None if quantize == "off" else quantize)

    def _pretrained_extras(self, model: Decoder) -> set[str]:
        """The tensors of multi-token prediction that the base has, and so stay frozen."""
        parts = extra_parts(model)
        extras = {name: added.part for name, added in model.added.items() if added.part in parts}
        table = model.source_config
        if self._begun:
            found = extras.keys() - self._begun.full.keys()
        elif self._start:
            found = extras.keys() & self._start.manifest.tensors.keys()
        elif not (extras and model.source):
            found = set()
        elif model.config.num_hidden_layers != table.get("num_hidden_layers"):
            found = set()  # a stored layer of that number is an ordinary one
        elif (stored := stored_names(model.source)) is None:  # `plan` needs no weights
            found = set(extras) if extra_layers_in(table) else set()
        else:  # a config may count layers that its files lack
            found = {name for name in extras if hf_name_of(model, name).format(0) in stored}
        return {name for name, part in extras.items() if part in {extras[x] for x in found}}

    def _check(self, model: Decoder) -> None:
        """Refuse an adapter that PEFT could not hold, or that a custom layer would pass over."""
        for name in self.adapter.split(extra_parts(model))[0].full:
            if "{}" in model.spec.hf_name(name):
                raise ConfigError(
                    f"An adapter cannot hold all of {name}, which are routed experts. Remove it "
                    "from lora.modules_to_save or model.new_parameters, and put it in lora.targets."
                )
        if not model.is_custom:
            return
        if unused := tried(model, partial(self._find_unused, model), "LoRA"):
            raise ConfigError(
                f"{unused} would have no effect. LoRA needs a linear layer to be called, and "
                "experts to multiply through project(). Change the block, or leave it out of "
                "lora.targets."
            )
        if self.adapter.quantize:
            check_use(model)
        adapted = {target.rpartition(".")[0] for target in self.adapter.targets}
        self._without_dropout = dropout_fault(model, adapted) if self.adapter.dropout else None

    def _find_unused(self, model: Decoder, probe: Probe) -> str | None:
        small = model.plain_copy(probe.model.config)
        small.convert(LowRank(dataclasses.replace(self.adapter, quantize=None)))
        kept = small.passing.with_givers(distinct_blocks(small).keys() - small.extra_blocks.keys())
        for number in {number for number, _ in small.blocks()} - set(kept):
            del small.model.layers[str(number)]
        ids = randomize(small, tokens=4)
        with torch.enable_grad():
            small(AnyKeys(ids), Stage(kept)).value.sum().backward()
        factors = (x for x in small.named_parameters() if x[0].endswith("lora_B"))
        return next((name for name, factor in factors if factor.grad is None), None)

    def check_start(self, info: ModelInfo, start: ResumePoint | None) -> None:
        if self._without_dropout:
            raise ConfigError(
                f"lora.dropout cannot follow each token into {self._without_dropout}, through a "
                "forward() or logits() of your own. Leave it out of lora.targets, or set "
                "lora.dropout = 0."
            )
        if start and self.adapter.adapts_vocabulary and start.manifest.model["tie_word_embeddings"]:
            raise ConfigError(
                f"Factors on the embedding or the head untie them, and {start.folder} has them "
                "tied. Run `minitrain export` on it, and give the result as model.from_pretrained."
            )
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
