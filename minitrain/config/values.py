"""Turn TOML, JSON and command-line values into typed dataclasses, naming the key that is wrong."""

import dataclasses
import json
import os
import re
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import tomli

from minitrain.errors import ConfigError, did_you_mean, listed

T = TypeVar("T")

MOST_NESTING = 32
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


@dataclasses.dataclass(frozen=True)
class Bound:
    """A limit on a value, for use in `Annotated`."""

    text: str
    holds: Callable[[Any], bool]


def is_url(text: str) -> bool:
    return bool(re.match(r"\s*[a-zA-Z][\w+.:-]*://", text))


def without_credentials(text: str) -> str:
    """With the user, password and query of each URL in it masked."""
    text = re.sub(r"://(?:[^/\s]*:\S*|[^/\s]*)@", "://***@", text)
    return re.sub(r"(://[^\s?]*\?)[^\s\"]*", r"\1***", text)


class Word(str):
    """A value from the command line. The key's type decides how it is read."""


class Code(str):
    """The type of a key that names code: `package.module:NAME`, or a built-in name. From Python,
    the key may be given a callable, which the name then stands for in this process."""

    given: Any = None

    @classmethod
    def of(cls, value: Any) -> "Code":
        named = getattr(value, "func", value)  # of a partial
        named = named if hasattr(named, "__name__") else type(named)
        code = cls(f"{named.__module__}:{named.__name__}")
        code.given = value
        return code

    def __deepcopy__(self, memo: dict) -> "Code":
        return self


def key_types(cls: type) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def build(cls: type[T], table: Mapping[str, Any], prefix: str = "") -> T:
    """An instance of the dataclass `cls` from a table of its keys."""
    known = key_types(cls)
    for key in table:
        if key not in known:
            # Without the prefix, which would make any two names look alike.
            advice = did_you_mean(key, known, prefix) or f"The keys are {listed(known, limit=40)}."
            raise ConfigError(f"{prefix}{key} is not a known key. {advice}")
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in table:
            raise ConfigError(f"{prefix}{field.name} is missing.")
    return cls(**{key: convert(value, known[key], prefix + key) for key, value in table.items()})


def convert(value: Any, kind: Any, key: str) -> Any:
    """`value` as the type `kind`."""
    origin, arguments = get_origin(kind), get_args(kind)

    def wrong(expected: str) -> ConfigError:
        shown = without_credentials(json.dumps(value, default=str, ensure_ascii=False))
        return ConfigError(f"{key} = {shown} must be {expected}.")

    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if origin in (Union, types.UnionType):  # always `X | None`, and TOML has no null
        unset = value is None or (isinstance(value, str) and value.lower() in ("", "none"))
        return None if unset else convert(value, arguments[0], key)
    if origin is Annotated:
        value = convert(value, arguments[0], key)
        for bound in arguments[1:]:
            if not bound.holds(value):
                raise wrong(bound.text)
        return value
    if origin is Literal:
        if value not in arguments:
            raise wrong(listed(map(json.dumps, arguments), "or"))
        return str(value)
    if kind is Code and not isinstance(value, Code):
        return Code.of(value) if callable(value) else Code(convert(value, str, key))
    if isinstance(value, Word):
        with nesting_limit(key):
            value = shallow(_read_word(value, origin or kind))
    if origin in (tuple, list):
        if (type(value) is str or callable(value)) and arguments[0] in (str, Code):
            value = [value]  # just one name
        if not isinstance(value, list | tuple):
            raise wrong("a list")
        return origin(convert(item, arguments[0], f"{key}[{i}]") for i, item in enumerate(value))
    if origin is dict or dataclasses.is_dataclass(kind):
        if not isinstance(value, Mapping):
            raise wrong("a table")
        if origin is dict:
            return {name: convert(item, Any, f"{key}.{name}") for name, item in value.items()}
        return build(kind, value, f"{key}.")
    if kind is Any:
        return convert(value, dict[str, Any], key) if isinstance(value, Mapping) else value
    if type(value) is int and abs(value) > 10**300:
        raise ConfigError(f"{key} is larger than 1e300, which is the limit.")
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():  # as in `steps = 1e4`
        return int(value)
    if type(value) is not kind:
        raise wrong(_KINDS[kind])
    return value


@contextmanager
def nesting_limit(source: object) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ConfigError(
            f"{source} nests tables or lists more than {MOST_NESTING} deep, which is the limit."
        ) from None


def shallow(value: T) -> T:
    """`value`, unless it nests too deep."""
    level: list = [value]
    for _ in range(MOST_NESTING + 1):
        tables = (
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        )
        if not (level := [item for table in tables for item in table]):
            return value
    raise RecursionError


def _read_word(word: Word, kind: Any) -> Any:
    """The value that `word` spells, or else the word itself for `convert` to judge."""
    if kind is str:
        return str(word)
    if kind in (tuple, list) and not word.startswith("["):
        return [Word(item.strip()) for item in word.split(",") if item]
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    for read in (int, float, lambda text: tomli.loads(f"value = {text}")["value"], json.loads):
        with suppress(ValueError):
            return read(word)
    return str(word)
