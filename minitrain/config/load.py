"""Read a config from a TOML file and command-line overrides, and write it back."""

import dataclasses
import difflib
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from minitrain.config import torchtitan
from minitrain.config.checks import check_across_keys
from minitrain.config.conditions import TurnsOn, rules_of
from minitrain.config.methods import without_deleted
from minitrain.config.tables import FOUND, METHODS, Config
from minitrain.config.values import (
    MOST_NESTING,
    Code,
    Word,
    build,
    convert,
    key_types,
    nesting_limit,
    shallow,
)
from minitrain.errors import NEAR, ConfigError, listed

KEYS = {
    f"{section}.{key}": kind
    for section, cls in key_types(Config).items()
    for key, kind in key_types(cls).items()
}
# Tables that take any keys, and are merged key by key.
OPEN_TABLES = tuple(key for key, kind in KEYS.items() if kind == dict[str, Any])
SWITCHES = {rule.switch for *_, rule in rules_of(Config()) if isinstance(rule, TurnsOn)}
REPLACES = {key: others for method in METHODS for key, others in method.replaces.items()}


def load_config(
    source: Sequence[str] | str | os.PathLike | Mapping[str, Any] | None = None, **changes: Any
) -> Config:
    """From a TOML file, from tables in a dict, or from a list of command-line arguments.

    `changes` are tables, dotted keys, or names that only one key ends in: `training={"steps": 5}`,
    `**{"training.steps": 5}` and `lr=1e-4`. With neither, it reads `sys.argv`.
    """
    if isinstance(source, Mapping):
        settings, overrides = settings_in(dict(source)), dict[str, Any]()
    elif isinstance(source, str | os.PathLike):
        settings, overrides = settings_in(os.fspath(source)), {}
    else:
        overrides = dict(
            _overrides(sys.argv[1:] if source is None and not changes else source or ())
        )
        name = overrides.pop("config", os.environ.get("CONFIG_FILE"))
        settings = settings_in(str(name)) if name else {}
    settings.pop("job.config_file", None)
    overrides |= settings_in({_full_key(name): value for name, value in changes.items()})
    return from_settings(_without_replaced(settings, overrides) | overrides)


def _full_key(name: str) -> str:
    keys = [] if name in key_types(Config) else [key for key in KEYS if key.endswith(f".{name}")]
    if len(keys) > 1:
        section = keys[0].partition(".")[0]
        raise ConfigError(
            f'{name} may be {listed(keys, "or")}. Say which, as in {section}={{"{name}": ...}}.'
        )
    return keys[0] if keys else name


def from_settings(settings: Mapping[str, Any]) -> Config:
    """The config with these values, by dotted key, and defaults for the rest."""
    given, tables = without_deleted(dict(_flatten(settings)), FOUND), dict[str, Any]()
    for key, value in torchtitan.drop_lacking(given).items():
        if key not in KEYS and not key.startswith(tuple(f"{t}." for t in OPEN_TABLES)):
            raise ConfigError(f"{key} is not a known key. {_advice(key)}")
        *path, last = key.split(".")
        if len(path) > MOST_NESTING:
            raise ConfigError(f"{key[:60]}... has over {MOST_NESTING} parts, which is the limit.")
        table = tables
        for part in path:
            if not isinstance(table.get(part), dict):
                table[part] = {}
            table = table[part]
        table[last] = value
    config = build(Config, tables)
    for key, other in _replaced(given):
        if (
            other in given
            and (value := attrgetter(other)(config)) is not None
            and value is not False
        ):
            raise ConfigError(
                f"{key} = {given[key]} takes the place of {other} = {json.dumps(value)}, and both "
                f"are set. Remove {other}, or set {key} to none."
            )
    for key, is_set, rule in rules_of(config):
        if not isinstance(rule, TurnsOn) or attrgetter(rule.switch)(config) is not None:
            continue
        # A stored config lists every key, so there only a changed value shows a wish.
        is_written = key in given and rule.switch not in given and attrgetter(key)(config)
        if is_set or is_written:
            section, name = rule.switch.split(".")
            table = dataclasses.replace(getattr(config, section), **{name: True})
            config = dataclasses.replace(config, **{section: table})
    check_across_keys(config)
    return config


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """A copy of `config` with some values changed."""
    now = dict(_flatten(dataclasses.asdict(config)))
    return from_settings(_without_replaced(now, now | dict(settings)) | dict(settings))


def code_in(config: Config) -> list[tuple[str, Code]]:
    """Each value of the type `Code`, after its key."""
    values = ((key, attrgetter(key)(config)) for key in KEYS)
    items = ((key, x) for key, v in values for x in (v if isinstance(v, tuple) else [v]))
    return [(key, item) for key, item in items if isinstance(item, Code)]


def to_toml(config: Config) -> str:
    """The whole config, in a form that `load_config` reads back."""
    table = dataclasses.asdict(
        config, dict_factory=lambda items: {key: value for key, value in items if value is not None}
    )
    for _, other in _replaced(dict(_flatten(table))):
        section, name = other.split(".")
        table[section].pop(name, None)
    for section, name in (switch.split(".") for switch in SWITCHES):
        table[section].setdefault(name, None)
    return tomli_w.dumps(_spell_none(table))


def changed_keys(was: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Both values of each key that differs between two configs, given as nested tables.

    A key that the first lacks, being from an earlier version, counts as its default.
    """
    tables = dataclasses.asdict(Config()), was, now
    defaults, old, new = (dict(_flatten(json.loads(json.dumps(t, default=str)))) for t in tables)
    pairs = {key: (old.get(key, defaults.get(key)), new.get(key)) for key in {**old, **new}}
    return {
        key: (a, b)
        for key, (a, b) in pairs.items()
        if _set_keys(a) != _set_keys(b) and (key not in SWITCHES or True in (a, b))
    }


def _replaced(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each key of `REPLACES` that is set, with each key that it stands in place of."""
    used = [key for key in REPLACES if convert(settings.get(key), KEYS[key], key) is not None]
    return [(key, other) for key in used for other in REPLACES[key]]


def _without_replaced(settings: dict[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    replaced = {other for _, other in _replaced(by)}
    return {key: value for key, value in settings.items() if key not in replaced}


def _set_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _set_keys(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_set_keys, value))
    return None if value == "none" else value  # as `to_toml` spells it


def _spell_none(value: Any) -> Any:
    """TOML has no null, and leaving an override out would not unset it."""
    if isinstance(value, dict):
        return {key: _spell_none(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_none(item) for item in value]
    return "none" if value is None else value


def settings_in(source: str | list[str] | dict[str, Any]) -> dict[str, Any]:
    """What a config file, a command line or nested tables set, by dotted key."""
    if isinstance(source, list):
        return dict(_overrides(source))
    return dict(_flatten(_read_toml(_find(source)) if isinstance(source, str) else source))


def _advice(key: str) -> str:
    section, _, name = key.partition(".")
    sections = key_types(Config)
    # The right name in the wrong section is a likelier slip than a similar name.
    same_name = [known for known in KEYS if known.split(".")[-1] == key.split(".")[-1]]
    if len(same_name) == 1:
        return f"Did you mean {same_name[0]}?"
    for near in difflib.get_close_matches(section, sections, n=1, cutoff=NEAR):
        names = key_types(sections[near])
        for nearest in difflib.get_close_matches(name, names, n=1, cutoff=NEAR):
            return f"Did you mean {near}.{nearest}?"
        return f"[{near}] has {listed(names, limit=20)}."
    return "`minitrain train --help` lists the keys."


def _find(name: str) -> Path:
    package = Path(__file__).parents[1]
    # A wheel carries the shipped configs inside the package; a checkout keeps them beside it.
    folders = [package / "train_configs", package.parent / "train_configs"]
    shipped = {path.name: path for folder in folders for path in sorted(folder.glob("*.toml"))}
    path = Path(os.path.expanduser(name))
    if path.exists() and not path.is_dir():
        return path
    if path.parent in (Path(), Path("train_configs")):
        for candidate in (path.name, f"{path.name}.toml"):
            if candidate in shipped:
                return shipped[candidate]
    raise ConfigError(
        f"There is no config file {name}. Give a path, or one of {listed(shipped, 'or', 20)}."
    )


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        with nesting_limit(path):
            return shallow(tomli.loads(text))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except tomli.TOMLDecodeError as error:
        line = "".join(text.split("\n")[error.lineno - 1 : error.lineno]).strip()
        advice = "\nWrite a path with / or in 'single quotes'." if "\\" in line else ""
        raise ConfigError(f"{path} is not valid TOML: {error}\n  {line}{advice}") from None
    except ValueError as error:  # a number with thousands of digits
        raise ConfigError(f"{path} cannot be read: {error}") from None


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        key = prefix + name
        if isinstance(value, Mapping) and (key not in KEYS or key in OPEN_TABLES):
            yield from _flatten(value, f"{key}.")
        else:
            yield key, value


def _overrides(arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
    words = [str(argument) for argument in arguments]
    while words:
        flag, equals, text = words.pop(0).partition("=")
        if not flag.startswith("--"):
            raise ConfigError(f"Unexpected argument {flag}. An override is --section.key value.")
        key = flag[2:].replace("-", "_")
        key = "config" if key == "job.config_file" else key
        if not equals and words and not words[0].startswith("--"):
            equals, text = "=", words.pop(0)
        if not equals and (key == "config" or KEYS.get(key, bool) not in (bool, bool | None)):
            raise ConfigError(f"{flag} needs a value.")
        if not equals:
            yield key.replace(".no_", "."), ".no_" not in key
        elif key in OPEN_TABLES:
            yield from _flatten(convert(Word(text), KEYS[key], key), f"{key}.")
        else:
            yield key, Word(text)
