"""Reward functions that `grpo.reward_funcs` knows by name. They are written as for TRL.

Each keyword has a value for each completion, from the record's column or `grpo.reward_kwargs`.
"""

import re
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
)


def exact_answer(completions: list, answer: list, **_: Any) -> list[float | None]:
    """1 if the completion is the answer, apart from white space around either."""
    return [
        None if wanted is None else float(_text(completion).strip() == str(wanted).strip())
        for completion, wanted in zip(completions, answer)
    ]


def numeric_answer(completions: list, answer: list, **_: Any) -> list[float | None]:
    """1 if the last numbers in the completion and in the answer are equal."""
    wanted = (Decimal(str(x)) if type(x) in (int, float) else _last_number(str(x)) for x in answer)
    return [
        None if number is None else float(_last_number(_text(completion)) == number)
        for completion, number in zip(completions, wanted)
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


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


BUILT_IN: dict[str, Any] = {f.__name__: f for f in (exact_answer, numeric_answer, regex, length)}
