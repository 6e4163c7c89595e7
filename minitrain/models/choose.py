"""From the `[model]` section to a model on the meta device."""

import difflib
import importlib
import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from minitrain.config.schema import ModelConfig
from minitrain.config.values import key_types
from minitrain.errors import ConfigError, differences, listed
from minitrain.models.config import DecoderConfig
from minitrain.models.converter import Converter
from minitrain.models.decoder import Decoder
from minitrain.models.spec import ModelSpec
from minitrain.nn import OutputHead, Router
from minitrain.plugins import construct, import_named, refuse_stored
from minitrain.runtime import hub
from minitrain.runtime.config_json import CUSTOM_CONVERTERS, CUSTOM_NAME, text_config

logger = logging.getLogger(__name__)


def built_in() -> dict[str, str]:
    """The module of each model by its name: the two here, and a file each in families/."""
    files = sorted(Path(__file__).parents[1].glob("families/[!_]*.py"))
    ours = {name: f"minitrain.models.{name}" for name in ("llama3", "deepseek_v3")}
    return ours | {file.stem: f"minitrain.families.{file.stem}" for file in files}


def build_model(settings: ModelConfig) -> Decoder:
    pretrained = hub.pinned(settings.from_pretrained, settings.revision)
    spec, table = find_spec(settings.name), {}
    if pretrained:
        table = hub.read_config(pretrained)
        source = f"{settings.from_pretrained}/config.json"
        spec = spec_for_type(settings.name, table.get("model_type"), source, table)
        table = text_config(table, spec.hf_wrapper_type, source)
        if (kind := table.get("model_type", spec.hf_model_type)) != spec.hf_model_type:
            raise ConfigError(
                f'{source} has text_config.model_type = "{kind}", not {spec.hf_model_type}.'
            )
        config = spec.config_class.from_hf(table, source)
    elif settings.flavor in spec.flavors:
        config = spec.flavors[settings.flavor]
    else:
        raise ConfigError(
            f'model.flavor = "{settings.flavor}" is not a flavor of {settings.name}. '
            f"Use {listed(spec.flavors, 'or')}."
        )
    stored, config = config, config.overridden(settings.overrides)
    if settings.from_pretrained:
        _name_changes(stored, config, settings.from_pretrained)
    config.check()
    model = Decoder(spec, config)
    model.source, model.source_config = pretrained or None, table
    model.custom_name = None if settings.name in built_in() else settings.name
    if not model.custom_name and (trained_as := table.get(CUSTOM_NAME)):
        raise ConfigError(
            f'{settings.from_pretrained} was trained with model.name = "{trained_as}", whose '
            f"blocks may differ from the built-in {spec.hf_model_type}'s. Give that name again or, "
            f"if they are the same, remove {CUSTOM_NAME} from its config.json."
        )
    check_parts(model)
    return model


def apply_converters(model: Decoder, converters: Iterable[Converter]) -> Decoder:
    for converter in sorted(converters, key=lambda converter: converter.order):
        model.convert(converter)
    if any(converter.plugin for converter in model.converters):
        check_parts(model)
    return model


def stored_converters(
    table: Mapping[str, Any], folder: object, named: Collection[str], flag: str = "--plugin"
) -> list[dict[str, Any]]:
    """The entries of `training.plugins` that a config.json notes, if the user has `named` each."""
    entries = table.get(CUSTOM_CONVERTERS, [])
    try:
        entries = [{"name": str(x["name"]), "options": dict(x["options"])} for x in entries]
    except (TypeError, KeyError, ValueError):
        raise ConfigError(f"{folder} has a damaged {CUSTOM_CONVERTERS}: {entries!r}.") from None
    for entry in entries:
        if entry["name"] not in named:
            refuse_stored(folder, "the converter", entry["name"], flag)
            raise ConfigError(f"{folder} names {entry['name']!r}, which is no converter.")
    return entries


def make_converter(entry: dict[str, Any]) -> Converter:
    cls = import_named("training.plugins", entry["name"], ())
    converter = construct("training.plugins", cls, (), entry["options"])
    converter.plugin = entry
    return converter


def _name_changes(stored: DecoderConfig, config: DecoderConfig, source: str) -> None:
    if changes := differences(stored.to_hf(), config.to_hf()):
        logger.warning("model.overrides changes the model of %s: %s.", source, listed(changes))


def check_parts(model: Decoder) -> None:
    """Refuse what the trainer would otherwise pass over."""
    head = type(model.lm_head)
    if not issubclass(head, OutputHead) or head.forward is not OutputHead.forward:
        raise ConfigError(
            f"The spec's head is a {head.__name__} with a forward of its own, but the loss takes "
            "logits a chunk at a time. Subclass minitrain.nn.OutputHead, and override logits()."
        )
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise ConfigError(
                f"{name} has get_extra_state(), which checkpoints do not hold. Keep that state in "
                "a buffer, or give it to Trainer.add_state()."
            )
        for key, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta and not value.requires_grad:
                logger.warning(
                    f"{name}.{key} is a plain tensor, which has no values since the model is built "
                    "on the meta device. Register it as a buffer, and fill it in reset_buffers()."
                )
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise ConfigError(f"{name} has no dimension for FSDP2 to shard. Give it the shape [1].")
    for number, block in model.blocks():
        if sum(isinstance(module, Router) for module in block.modules()) > 1:
            raise ConfigError(
                f"model.layers.{number} has several routers, but a block reports the loads of "
                "one. Give each MoE a block of its own."
            )


def spec_for_type(
    name: str, model_type: object, source: str, table: Mapping[str, Any] | None = None
) -> ModelSpec:
    """The spec for a config.json: the user's own if `name` gives one, else the built-in match."""
    kinds, specs = list[str](), {}
    for family in built_in() if name in built_in() else [name]:
        spec = specs[family] = find_spec(family)
        kinds += filter(None, (spec.hf_wrapper_type, spec.hf_model_type))
        if model_type in kinds:
            return spec
    wanted, advice = str(model_type).removesuffix("_text"), "."
    if name in built_in():
        nearest = max(specs, key=lambda family: _likeness(specs[family], wanted, table or {}))
        advice = (
            f", or provide minitrain/families/{wanted}.py. The nearest family is {nearest}, and "
            'docs/extending.md shows how, under "Adding a family".'
        )
    raise ConfigError(
        f'{source} has model_type = "{model_type}", not {listed(kinds, "or", limit=len(kinds))}. '
        f"Set model.name to the package.module:SPEC of such a model{advice}"
    )


def _likeness(spec: ModelSpec, model_type: str, table: Mapping[str, Any]) -> float:
    """By the name, if that is close, and by the keys that the two configs share."""
    name = difflib.SequenceMatcher(None, model_type, spec.hf_model_type.removesuffix("_text"))
    text = table.get("text_config")
    ours, theirs = set(key_types(spec.config_class)), set(text if isinstance(text, dict) else table)
    return name.ratio() * (name.ratio() > 0.6) + len(ours & theirs) / len(ours | theirs)


def find_spec(name: str) -> ModelSpec:
    if module := built_in().get(name):
        return importlib.import_module(module).SPEC
    if name.isidentifier():
        choices = listed([*built_in(), "package.module:SPEC"], "or", limit=64)
        raise ConfigError(
            f'model.name = "{name}" is not known: there is no minitrain/families/{name}.py. '
            f"Use {choices}."
        )
    spec = import_named("model.name", name, built_in(), "SPEC")
    if not isinstance(spec, ModelSpec):
        raise ConfigError(f'model.name = "{name}" is a {type(spec).__name__}, not a ModelSpec.')
    return spec
