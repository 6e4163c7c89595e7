"""Which weights of a model have LoRA factors, and which are trained in full beside them."""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from minitrain import rng
from minitrain.checkpoint.overlay import Overlay
from minitrain.config.schema import ModelConfig
from minitrain.errors import ConfigError, listed
from minitrain.hf.stored import EMBEDDING, HEAD
from minitrain.methods.lora.layers import HALVES
from minitrain.methods.lora.plugin import LoRA
from minitrain.models.converter import Read
from minitrain.models.spec import ModelSpec
from minitrain.nn import Experts, Router

logger = logging.getLogger(__name__)

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class Adapter:
    targets: dict[str, list]
    """The rank and alpha for each adapted weight. Experts' gate and up are one `gate_up_proj`."""
    full: dict[str, bool]
    """The tensors that the adapter holds in full, and whether each is trained."""
    dropout: float = 0.0
    quantize: str | None = None
    """The format of the base that it was trained on."""

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> "Adapter":
        dropout, quantize = described.get("dropout", 0.0), described.get("quantize")
        return cls(described.get("targets", {}), described.get("whole", {}), dropout, quantize)

    def describe(self) -> dict[str, Any]:
        """As manifests have it, which leave out an option that is off."""
        options = {"dropout": self.dropout, "quantize": self.quantize}
        return {"targets": self.targets, "whole": self.full} | {
            key: value for key, value in options.items() if value
        }

    @property
    def names(self) -> set[str]:
        """Of its tensors."""
        return {*self.full, *(name for target in self.targets for name in factors_of(target))}

    def split(self, parts: Iterable[str]) -> tuple["Adapter", "Adapter"]:
        """What lies outside those parts of the model, and what lies within."""
        prefixes = tuple(f"{part}." for part in parts)

        def side(within: bool) -> Adapter:
            targets = {k: x for k, x in self.targets.items() if k.startswith(prefixes) == within}
            full = {k: x for k, x in self.full.items() if k.startswith(prefixes) == within}
            return replace(self, targets=targets, full=full)

        return side(False), side(True)

    @property
    def adapts_vocabulary(self) -> bool:
        return EMBEDDING in self.targets or HEAD in self.targets

    def merging(self, read: Read, forms: Mapping[str, Tensor]) -> Read:
        """Reads W + scale B A in place of each full W. `forms` gives the factors' shapes."""

        def read_merged(tensors: Mapping[str, Tensor]) -> None:
            adapted = {name: found for name in tensors if (found := self._target_of(name))}
            needed = [*adapted, *(x for target, _ in adapted.values() for x in factors_of(target))]
            exact = {name: torch.empty(forms[name].shape) for name in needed}
            read({**tensors, **exact})
            for name, (target, half) in adapted.items():
                (a, b), (rank, alpha) = map(exact.get, factors_of(target)), self.targets[target]
                assert a is not None and b is not None
                b = b if half is None else b[:, half]
                change = b.flatten(min(1, b.ndim - 2), -2) @ a
                tensors[name].copy_(
                    exact[name].add_(change.view_as(exact[name]), alpha=alpha / rank)
                )

        return read_merged

    def rounding(self, read: Read) -> Read:
        """Rounds merged weights to 16 bits stochastically. A small update moves few of them by
        half a last digit, so rounding to the nearest would give the base back."""

        def read_rounded(tensors: Mapping[str, Tensor]) -> None:
            narrow = {k: t for k, t in tensors.items() if t.itemsize == 2 and self._target_of(k)}
            exact = {name: torch.empty(tensor.shape) for name, tensor in narrow.items()}
            read({**tensors, **exact})
            for name, tensor in narrow.items():
                tensor.copy_(_round_stochastically(exact.pop(name), tensor.dtype, rng.key(name)))

        return read_rounded

    def _target_of(self, name: str) -> tuple[str, int | None] | None:
        path, _, weight = name.rpartition(".")
        weight, half = HALVES.get(weight, (weight, None))
        return (f"{path}.{weight}", half) if f"{path}.{weight}" in self.targets else None


def _round_stochastically(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """To one of the two neighbours in `dtype`, so that the mean is `exact`, which is used up."""
    near = exact.to(dtype)
    error = exact.sub_(near)
    far = near.nextafter(torch.full_like(near, torch.inf).copysign_(error))
    draws = torch.rand(exact.shape, generator=torch.Generator().manual_seed(seed))
    return far.where(draws < error.div_(far - near), near)


def factors_of(target: str) -> tuple[str, str]:
    prefix = target.removesuffix("weight") if target.endswith(".weight") else f"{target}_"
    return f"{prefix}lora_A", f"{prefix}lora_B"


def override(model: Any, settings: ModelConfig, key: str, value: Any, cause: str) -> None:
    """Build `model`, which `settings` gave, anew with what the adapter needs of its config."""
    if (now := getattr(model.config, key)) == value:
        return
    if key in settings.overrides:
        raise ConfigError(
            f"The embedding and the head in {cause} need {key} = {str(value).lower()}, "
            f"but model.overrides.{key} is {str(now).lower()}. Remove that key."
        )
    logger.info("%s sets %s = %s.", cause, key, str(value).lower())
    model.build(model.config.overridden({key: value}))


def extra_parts(model: Any) -> set[str]:
    """Those that another method has added to a model, or its info. PEFT's model lacks them."""
    adders = ((x.part, model.converters[x.converter]) for x in model.added.values())
    return {part for part, adder in adders if not (adder.plugin or isinstance(adder, Overlay))}


def possible_targets(model: Any) -> dict[str, nn.Module]:
    """Each weight in a block that can be adapted, with its module."""
    found: dict[str, nn.Module] = {}
    for path, module in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, nn.Linear | Router):
            found[f"{path}.weight"] = module
        elif isinstance(module, Experts):
            if hasattr(module, "gate_up_proj") or module.gate_proj is not None:
                found[f"{path}.gate_up_proj"] = module
            found[f"{path}.down_proj"] = module
    return found


def vocabulary_targets(settings: LoRA, model: Any, by_regex: bool = True) -> dict[str, nn.Module]:
    """The embedding and the head, where the settings name them."""
    wanted = settings.targets if by_regex else [x for x in settings.targets if _is_plain(x)]
    ends = {EMBEDDING: model.model.embed_tokens, HEAD: model.lm_head}
    return {
        target: module
        for target, module in ends.items()
        if isinstance(module, nn.Embedding | nn.Linear)
        and _naming(wanted, _names(model.spec, target))
    }


def _is_plain(word: str) -> bool:
    return word.replace(".", "").isidentifier()


def from_settings(settings: LoRA, model: Any, by_regex: bool = True) -> Adapter:
    """`model` is unsharded, and has no adapter yet. `by_regex` is as for `vocabulary_targets`."""
    spec = model.spec
    possible = possible_targets(model) | vocabulary_targets(settings, model, by_regex)
    rank, alpha = settings.rank, 8.0 if settings.alpha is None else settings.alpha
    full = _full_tensors(settings.modules_to_save, model)
    wanted, used, targets = settings.targets or (ALL_LINEAR,), set[str](), {}
    for target, module in possible.items():
        hits = _naming(wanted, _names(spec, target))
        if ALL_LINEAR in wanted and not (isinstance(module, Router) or target in (EMBEDDING, HEAD)):
            hits.add(ALL_LINEAR)
        factor = 1
        if target.endswith(".gate_up_proj") and not hits:
            gate, up = (_naming(wanted, [target.replace("gate_up_proj", x)]) for x in HALVES)
            if bool(gate) != bool(up):
                raise ConfigError(
                    f"lora.targets has {min(gate | up)}, but routed experts' gate_proj and up_proj "
                    "are adapted together, as in PEFT. Name both, or give longer names."
                )
            hits, factor = gate | up, 2  # so that each half can have the full rank
        used |= hits
        if hits and target not in full:
            targets[target] = [factor * rank, factor * alpha]
    if unused := [name for name in wanted if name not in used]:
        known = {_names(spec, target)[-1].split(".")[-1] for target in (*possible, EMBEDDING, HEAD)}
        raise ConfigError(
            f'"{unused[0]}" in lora.targets matches no layer that can be adapted. Use all-linear, '
            f"or {listed(sorted(known), 'or', 24)}."
        )
    return Adapter(targets, dict.fromkeys(full, True))


def _full_tensors(modules: Iterable[str], model: Any) -> list[str]:
    named = dict(model.named_parameters(remove_duplicate=False)) | model.tensors()
    found = []
    for module in modules:
        inside = [
            tensor
            for name, tensor in named.items()
            if any(f".{module}." in f".{x}" for x in (name, model.spec.hf_name(name)))
        ]
        if not inside:
            raise ConfigError(
                f'"{module}" in lora.modules_to_save is no module with parameters. '
                "Use names such as embed_tokens, lm_head or norm."
            )
        found += [name for name, t in model.tensors().items() if t in set(inside)]
    return found


def _names(spec: ModelSpec, target: str) -> list[str]:
    """Its module's, here and in Hugging Face's files."""
    names = [target, spec.hf_name(target)] if target.endswith(".weight") else [target]
    return [name.removesuffix(".weight") for name in names]


def _naming(wanted: Iterable[str], names: list[str]) -> set[str]:
    """As PEFT matches: by the end of a name, or by a regular expression for all of it."""
    found = {word for word in wanted if any(f".{name}".endswith(f".{word}") for name in names)}
    for word in wanted:
        with suppress(re.error):
            found |= {word for name in names if re.fullmatch(word, name)}
    return found
