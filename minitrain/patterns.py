"""Choose parameters by `fnmatch` patterns of their names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from minitrain.errors import ConfigError, listed

NAME_THE_NEW = "To start some parameters afresh, name them in model.new_parameters."


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def require_matches(key: str, patterns: Iterable[str], names: Iterable[str]) -> None:
    """A pattern that matches nothing is a slip, and the run would go on without its effect."""
    names = list(names)
    for pattern in patterns:
        if any(fnmatchcase(name, pattern) for name in names):
            continue
        if any(fnmatchcase(name, f"*{pattern}*") for name in names):
            advice = f'It must match a whole name, as "*{pattern.strip("*")}*" does.'
        else:
            advice = f"The names are {listed(names, limit=12)}."
        raise ConfigError(f'"{pattern}" in {key} matches no parameter. {advice}')
