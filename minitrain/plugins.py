"""A user's own model, objective or optimizer, named in the config as `package.module:NAME`."""

import importlib
import inspect
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from minitrain.errors import ConfigError, did_you_mean, listed


def import_named(key: str, name: str, built_in: Iterable[str], kind: str = "NAME") -> Any:
    if (given := getattr(name, "given", None)) is not None:
        return given
    module_name, _, attribute = name.partition(":")
    if not (attribute and all(part.isidentifier() for part in module_name.split("."))):
        choices = listed([*built_in, f"package.module:{kind}"], "or", limit=64)
        raise ConfigError(f'{key} = "{name}" is not known. Use {choices}.')
    # The current folder may be a download, so it is searched only if the named module lies there.
    package, here = module_name.partition(".")[0], str(Path.cwd())
    if (
        package not in sys.modules
        and here not in sys.path
        and PathFinder.find_spec(package, [here])
    ):
        sys.path.insert(0, here)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ConfigError(f'{key} = "{name}" cannot be imported: {error}.') from error
    if not hasattr(module, attribute):
        raise ConfigError(f'{key} = "{name}": {module_name} has no {attribute}.')
    return getattr(module, attribute)


def refuse_stored(folder: object, key: str, name: object, flag: str, other_way: str = "") -> None:
    """Importing a module runs it, so a folder's word is not enough: `flag` must name it too."""
    if isinstance(name, str) and ":" in name and not name.startswith("torch.optim:"):
        raise ConfigError(
            f"{folder} has {key} = {name!r}, and code that only a folder names is not imported. "
            f"If you trust it, add {flag} {shlex.quote(name)}{other_way}"
        )


def import_folder(folder: str, module: str, key: str) -> Any:
    """A module of one of our own plug-in folders, which the user may have deleted."""
    if not (Path(__file__).parent / folder / f"{module}.py").exists():
        raise ConfigError(f"{key} needs minitrain/{folder}/, which is gone.")
    return importlib.import_module(f"minitrain.{folder.replace('/', '.')}.{module}")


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
