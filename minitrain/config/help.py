"""The keys for `--help` and docs/config.md, taken from the schema's own docstrings."""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple, get_args, get_origin

from minitrain.config.tables import Config
from minitrain.config.values import key_types


class Key(NamedTuple):
    name: str
    choices: tuple[str, ...]
    default: str
    meaning: str


def keys_by_table() -> dict[str, list[Key]]:
    return {table: list(_keys_of(cls)) for table, cls in key_types(Config).items()}


def describe_keys() -> str:
    lines = []
    for table, keys in keys_by_table().items():
        for name, choices, default, meaning in keys:
            lines.append(
                f"  --{table}.{name} {'|'.join(choices)}".rstrip() + f"  (default: {default})"
            )
            lines.append(textwrap.indent(textwrap.fill(meaning, 90), " " * 6))
        lines.append("")
    return "\n".join(lines)


def _keys_of(cls: type) -> Iterator[Key]:
    parts = cls.__bases__ if cls.__module__ == Config.__module__ else [cls]
    meanings = {name: text for part in parts for name, text in _docstrings(part).items()}
    for name, kind in key_types(cls).items():
        default = getattr(cls(), name)
        choices = get_args(kind) if get_origin(kind) is Literal else ()
        shown = "unset" if default is None else json.dumps(default)
        yield Key(name, choices, shown, " ".join(meanings[name].split()))


def _docstrings(cls: type) -> dict[str, str]:
    """Python drops the string that follows a field, so read it from the source."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): ast.literal_eval(text.value)
        for field, text in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
