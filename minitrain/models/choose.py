"""From the `[model]` section to a model on the meta device."""

import importlib
import sys
from pathlib import Path

from minitrain.config.schema import Model
from minitrain.errors import ConfigError, listed
from minitrain.hf import hub
from minitrain.models import deepseek_v3, llama3
from minitrain.models.decoder import Decoder
from minitrain.models.spec import ModelSpec

BUILT_IN = {"llama3": llama3.SPEC, "deepseek_v3": deepseek_v3.SPEC}


def build_model(settings: Model) -> Decoder:
    spec = find_spec(settings.name)
    if settings.from_pretrained:
        table = hub.read_config(settings.from_pretrained)
        source = f"{settings.from_pretrained}/config.json"
        spec = spec_for_type(settings.name, table.get("model_type"), source)
        config = spec.config_class.from_hf(table, source)
    elif settings.flavor in spec.flavors:
        config = spec.flavors[settings.flavor]
    else:
        raise ConfigError(
            f'model.flavor = "{settings.flavor}" is not a flavor of {settings.name}. '
            f"Use {listed(spec.flavors, 'or')}."
        )
    config = config.overridden(settings.overrides)
    config.check()
    return Decoder(spec, config)


def spec_for_type(name: str, model_type: object, source: str) -> ModelSpec:
    """The spec for a config.json: the user's own if `name` gives one, else the built-in match."""
    candidates = list(BUILT_IN.values()) if name in BUILT_IN else [find_spec(name)]
    for spec in candidates:
        if spec.hf_model_type == model_type:
            return spec
    known = listed((spec.hf_model_type for spec in candidates), "or")
    raise ConfigError(
        f'{source} has model_type = "{model_type}", not {known}. '
        "Set model.name to the package.module:SPEC of such a model."
    )


def find_spec(name: str) -> ModelSpec:
    if name in BUILT_IN:
        return BUILT_IN[name]
    module_name, _, attribute = name.partition(":")
    if not (attribute and all(part.isidentifier() for part in module_name.split("."))):
        raise ConfigError(
            f'model.name = "{name}" is not known. Use {", ".join(BUILT_IN)} or package.module:SPEC.'
        )
    # `python -m minitrain` finds modules in the current folder; the installed command should too.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ConfigError(f'model.name = "{name}" cannot be imported: {error}.') from error
    if not isinstance(spec := getattr(module, attribute, None), ModelSpec):
        raise ConfigError(f'model.name = "{name}": {module_name} has no ModelSpec {attribute}.')
    return spec
