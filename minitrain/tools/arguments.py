"""Types of command-line arguments."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path

from minitrain.config.schema import Location
from minitrain.config.values import convert, is_url, without_credentials
from minitrain.errors import ConfigError

WEIGHTS = "a step-N or dump folder, a model or a PEFT adapter: as a path, a URL or a hub id"


def place(text: str) -> str:
    """A path or a hub id."""
    if is_url(text):
        text = without_credentials(text)
        raise ConfigError(f"{text} is a URL. Give a local path, or a hub id as owner/name.")
    if not text:  # an unset shell variable, which would stand for the current folder
        raise argparse.ArgumentTypeError("it is empty")
    if (expanded := os.path.expanduser(text)).startswith("~"):
        raise ConfigError(f"{text} begins with the home folder of no user. Write the full path.")
    return expanded


def location(text: str) -> str:
    """A path, a hub id, or a URL in an object store."""
    return convert(text, Location, "URL") if is_url(text) else place(text)


def path(text: str) -> Path:
    return Path(place(text))


def add_weights_options(parser: argparse.ArgumentParser, with_model: bool = True) -> None:
    """Those of `minitrain.load`."""
    add = parser.add_argument
    if with_model:
        add("--model", help="package.module:SPEC of your own model")
    add("--plugin", action="append", default=[], help="package.module:CLASS of your own converter")
    add("--base", type=place, help="where the pretrained base is, if it has moved")


def require_replaceable(flag: str, file: Path, is_own: Callable[[bytes], bool]) -> None:
    """An output may replace only an empty file, or one that the same command has written."""
    if not file.resolve().parent.is_dir() or (file.exists() and not file.is_file()):
        raise ConfigError(f"{flag} {file} cannot be written. Name a file in a folder that exists.")
    if file.exists() and file.stat().st_size:
        with file.open("rb") as stream:
            if not is_own(stream.read(4096)):
                raise ConfigError(
                    f"{flag} {file} exists, and this command did not write it. "
                    "Remove it, or name another file."
                )


def count(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= 10**15:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 to 1e15")
    return int(text)


def size_in_bytes(text: str) -> int:
    """`80GiB`, `80 GB` or `500M`. A bare number is in GiB."""
    match = re.fullmatch(
        r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])(iB|B|i)?|(B))?", text.strip(), re.IGNORECASE
    )
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GiB or 500MB")
    base = 1000 if (match[3] or "").upper() == "B" else 1024
    return int(float(match[1]) * base ** "BKMGT".index((match[2] or match[4] or "G").upper()))
