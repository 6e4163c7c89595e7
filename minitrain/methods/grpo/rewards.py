"""Reward functions that `grpo.reward_funcs` knows by name. They are written as for TRL.

Each keyword has a value for each completion, from the record's column or `grpo.reward_kwargs`.
"""

import re
from fractions import Fraction
from typing import Any

_DIGITS = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"((?:(?<![\w)])-)?(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}\b)?)(?:/([1-9]\d*))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*\{(-?\d+)\}\{(\d+)\}")
_LONGEST_NUMBER = 1000  # Python refuses to read many more digits


def exact_answer(completions: list, answer: list, **_: Any) -> list[float | None]:
    """1 if the completion is the answer, or one in a list of them, apart from outer white space."""
    return [
        float(_text(completion).strip() in wanted) if wanted else None
        for completion, wanted in zip(completions, map(_answers, answer))
    ]


def numeric_answer(completions: list, answer: list, **_: Any) -> list[float | None]:
    """1 if the last numbers in the completion and in the answer are equal."""
    numbers = ({*map(_last_number, _answers(x))} - {None} for x in answer)
    return [
        float(_last_number(_text(completion)) in wanted) if wanted else None
        for completion, wanted in zip(completions, numbers)
    ]


def regex(completions: list, pattern: list, **_: Any) -> list[float | None]:
    """1 if the pattern is found in the completion. A dot matches a newline too."""
    return [
        None if wanted is None else float(bool(re.search(wanted, _text(completion), re.DOTALL)))
        for completion, wanted in zip(completions, pattern)
    ]


def length(completion_ids: list, target_length: list, **_: Any) -> list[float | None]:
    """1 at the target, in tokens with the end token, and 1/2 at twice or half of it."""
    return [
        None if target is None else min(len(ids), float(target)) / max(len(ids), float(target))
        for ids, target in zip(completion_ids, target_length)
    ]


def _text(completion: str | list[dict[str, str]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _answers(cell: Any) -> list[str]:
    """A column of integers becomes one of floats as soon as a table has a gap in it."""
    values = [x for x in (cell if isinstance(cell, list) else [cell]) if x is not None]
    return [str(int(x) if isinstance(x, float) and x.is_integer() else x).strip() for x in values]


def _last_number(text: str) -> Fraction | None:
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace("\N{MINUS SIGN}", "-").replace("{,}", ","))
    numbers = _NUMBER.findall(text)
    if not numbers or len("".join(numbers[-1])) > _LONGEST_NUMBER:
        return None
    number, divisor = numbers[-1]
    return Fraction(number.replace(",", "")) / int(divisor or 1)


BUILT_IN: dict[str, Any] = {f.__name__: f for f in (exact_answer, numeric_answer, regex, length)}
