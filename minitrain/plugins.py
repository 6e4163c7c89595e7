"""A user's own model, objective or optimizer, named in the config as `package.module:NAME`."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from minitrain.errors import ConfigError, did_you_mean


def import_named(key: str, name: str, built_in: Iterable[str], kind: str = "NAME") -> Any:
    module_name, _, attribute = name.partition(":")
    if not (attribute and all(part.isidentifier() for part in module_name.split("."))):
        raise ConfigError(
            f'{key} = "{name}" is not known. Use {", ".join(built_in)} or package.module:{kind}.'
        )
    # `python -m minitrain` finds modules in the current folder; the installed command should too.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ConfigError(f'{key} = "{name}" cannot be imported: {error}.') from error
    if not hasattr(module, attribute):
        raise ConfigError(f'{key} = "{name}": {module_name} has no {attribute}.')
    return getattr(module, attribute)


def argument_names(cls: type) -> set[str]:
    """Those of its constructor, and of the base classes that it hands `**kwargs` on to."""
    names: set[str] = set()
    for base in cls.__mro__[:-1]:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            names |= {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return names


def construct(section: str, cls: Callable, arguments: tuple, options: Mapping[str, Any]) -> Any:
    """`cls(*arguments, **options)`, where the options come from the table `section.options`."""
    signature = inspect.signature(cls)
    options = {key: None if value == "none" else value for key, value in options.items()}
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        unknown = [key for key in options if key not in signature.parameters]
        advice = did_you_mean(unknown[0], signature.parameters) if unknown else ""
        raise ConfigError(
            f"{section}.options does not fit {cls.__name__}: {error}. {advice}".strip()
        ) from None
    try:
        return cls(*arguments, **options)
    except ValueError as error:  # how constructors refuse a setting
        raise ConfigError(f"{cls.__name__} refuses the [{section}] settings: {error}") from error
