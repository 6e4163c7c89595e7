"""Types of command-line arguments."""

import argparse
import re


def count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def size_in_bytes(text: str) -> int:
    """`80GiB`, `80 GB` or `500M`. A bare number is in GiB."""
    match = re.fullmatch(
        r"(\d+(?:\.\d+)?) *(?:([KMGT])(iB|B|i)?|(B))?", text.strip(), re.IGNORECASE
    )
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GiB or 500MB")
    base = 1000 if (match[3] or "").upper() == "B" else 1024
    return int(float(match[1]) * base ** "BKMGT".index((match[2] or match[4] or "G").upper()))
