"""Read records as multiple-choice questions, worded as lm-evaluation-harness words them."""

import ast
import functools
import re
import string
from collections.abc import Callable
from typing import Any, NamedTuple

import jinja2.sandbox

from minitrain.config.schema import Task
from minitrain.data.documents import check_unicode
from minitrain.data.formats import Records, loads
from minitrain.errors import DataError, listed

ASKED = ("question", "goal")
"""These stand between `Question:` and `Answer:`."""
PROMPTS = ("query", "prompt", *ASKED, "question_stem", "context", "ctx")
CHOICES = ("choices", "options", "endings")
CHOICE_COLUMN = re.compile(r"(?:option|choice|answer|ending|sol)_?([a-z]|\d+)|([a-j])")
NUMBERINGS = string.ascii_lowercase, [*map(str, range(100))], [*map(str, range(1, 100))]
ANSWERS = ("gold", "answerkey", "answer", "label", "target")

JINJA = jinja2.sandbox.SandboxedEnvironment(
    undefined=jinja2.StrictUndefined, keep_trailing_newline=True
)
JINJA.filters["int"] = int  # Jinja's own would turn a missing answer into 0


class Question(NamedTuple):
    place: str
    pairs: list[tuple[str, str]]
    """For each choice: the context, and the continuation that is scored."""
    lengths: list[int]
    """For each choice: the characters by which `acc_norm` divides."""
    answer: int = -1


def read_questions(records: Records, task: Task, key: str) -> list[Question]:
    """An answer such as "2" can mean several things, so one reading must fit all the records."""
    questions, readings, kinds = [], [], {"index", "label", "letter", "text"}
    for place, record in records:
        if not isinstance(record, dict):
            raise DataError(f"{place} is {record!r:.60}, where an object should be.")
        # An empty cell is undefined, rather than the word None in a prompt.
        cells = {re.sub(r"\W+", "_", name.lower()): cell for name, cell in record.items()} | record
        cells = {name: cell for name, cell in cells.items() if cell is not None}
        if not any(str(cell).strip() for cell in cells.values()):
            continue
        try:
            pairs, choices, labels, answer = _parts(cells, task)
        except (AttributeError, LookupError, TypeError, ValueError, jinja2.TemplateError) as error:
            raise DataError(
                f"{place}: {str(error).rstrip('.')}. It has {listed(map(repr, record), limit=30)}. "
                f"{key}.prompt, .choices and .answer can say how to read it."
            ) from None
        check_unicode(place, "".join(map("".join, pairs)))
        questions.append(Question(place, pairs, [*map(len, choices)]))
        readings.append(_readings(answer, choices, labels, is_explicit=bool(task.answer)))
        if not kinds & readings[-1].keys():
            raise DataError(
                f"{place}: the answer {answer!r:.60} is not the {listed(sorted(kinds), 'or')} of "
                f"one of its {len(choices)} choices. An index starts at 0; for one that starts at "
                f'1, set {key}.answer = "COLUMN | int - 1". A test split may have no answers.'
            )
        kinds &= readings[-1].keys()
        if len(questions) == task.max_records:
            break
    for question, reading in zip(questions, readings):
        if len({reading[kind] for kind in kinds}) > 1:
            raise DataError(
                f"{question.place}: the answer could be a choice's {listed(sorted(kinds), 'or')}. "
                f'Give its index, as in {key}.answer = "COLUMN | int" or "choices.index(COLUMN)".'
            )
    return [q._replace(answer=reading[min(kinds)]) for q, reading in zip(questions, readings)]


def _parts(cells: dict[str, Any], task: Task) -> tuple[list, list[str], list[str], Any]:
    """The pairs, the choices, the labels that the record gives them, and the answer."""
    if isinstance(nested := cells.get("question"), dict):  # ARC's own files
        cells = cells | nested | {"question": nested["stem"]}
    cells = cells | {name: _unpacked(cells[name]) for name in CHOICES if name in cells}
    if {"activity_label", "ctx_a", "ctx_b", "endings"} <= cells.keys():
        cells = _hellaswag(cells) | cells
    choices, labels = _choices(cells, task)
    answer = _expression(task.answer)(cells) if task.answer else cells[_one_of(ANSWERS, cells)]
    str(answer)  # an undefined one raises only when it is used

    if task.prompt is not None:
        prompt = _template(task.prompt).render(cells)
    elif {"sentence", "option1", "option2"} <= cells.keys():
        # WinoGrande: each choice fills the gap, and what follows it is scored.
        before, after = cells["sentence"].split("_", 1)
        contexts = [before + choice for choice in choices]
        pairs = [(context, task.delimiter + after.strip()) for context in contexts]
        return pairs, contexts, labels, answer
    else:
        name = _one_of(PROMPTS, cells)
        if unread := {"article", "context", "passage"} & {n for n in cells if cells[n]} - {name}:
            raise ValueError(f'"{name}" alone would leave out "{min(unread)}"')
        if name in ASKED and not _text(cells[name]).strip():
            raise ValueError(f'"{name}" is empty')
        prompt = f"Question: {_text(cells[name])}\nAnswer:" if name in ASKED else _text(cells[name])
    return [(prompt, task.delimiter + choice) for choice in choices], choices, labels, answer


def _choices(cells: dict[str, Any], task: Task) -> tuple[list[str], list[str]]:
    columns = {m[1] or m[2]: cells[n] for n in cells if (m := CHOICE_COLUMN.fullmatch(n))}
    if task.choices:
        found = _unpacked(_expression(task.choices)(cells))
    elif columns and not cells.keys() & CHOICES:
        # A record may have fewer than others, but a gap would shift the choices after it.
        filled = {label: cell for label, cell in columns.items() if str(cell).strip()}
        runs = ([*names][: len(filled)] for names in NUMBERINGS)
        if (labels := next((run for run in runs if {*run} == filled.keys()), None)) is None:
            raise ValueError(f"the choices {listed(sorted(filled))} have a gap")
        found = {label: filled[label] for label in labels}
    else:
        found = cells[_one_of(CHOICES, cells)]
    if isinstance(found, list) and found and all(isinstance(item, dict) for item in found):
        found = {item["label"]: item["text"] for item in found}
    elif isinstance(found, dict) and "text" in found:
        found = dict(zip(found["label"], found["text"], strict=True))
    if not isinstance(found, list | tuple | dict) or len(found) < 2:
        raise ValueError(f"the choices are {found!s:.60}, not a list of two or more")
    choices = [*map(_text, found.values() if isinstance(found, dict) else found)]
    if "" in choices:
        raise ValueError(f"choice {choices.index('') + 1} of {len(choices)} is empty")
    return choices, [str(label).upper() for label in found] if isinstance(found, dict) else []


def _readings(answer: Any, choices: list[str], labels: list[str], is_explicit: bool) -> dict:
    """Each way in which `answer` names a choice."""
    word = re.sub(r"^(\d+)\.0$", r"\1", str(answer).strip()).upper()  # pandas writes 1.0
    numbers = range(len(choices))
    names = {"index": [*map(str, numbers)], "letter": [chr(ord("A") + n) for n in numbers]}
    if word in labels and not (is_explicit and isinstance(answer, int)):
        names["label"] = labels
    found = {kind: known.index(word) for kind, known in names.items() if word in known}
    if isinstance(answer, str) and answer in choices:
        found["text"] = choices.index(answer)
    return found


def _hellaswag(cells: dict[str, Any]) -> dict[str, Any]:
    def tidied(text: str) -> str:  # of WikiHow's marks, such as [step]
        return re.sub(r"\[.*?]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    query = f"{cells['activity_label']}: {cells['ctx_a']} {cells['ctx_b'].capitalize()}"
    return {"query": tidied(query), "choices": [*map(tidied, cells["endings"])]}


def _one_of(names: tuple[str, ...], cells: dict[str, Any]) -> str:
    """The first that is filled, or else the first that is there."""
    if not (present := [name for name in names if name in cells]):
        raise ValueError(f"it has no value under {listed(names, 'or')}")
    return min(present, key=lambda name: cells[name] == "")


def _text(cell: Any) -> str:
    if cell is None or isinstance(cell, list | dict):
        raise ValueError(f"{cell!r:.60} is not a text")
    return str(cell)


def _unpacked(cell: Any) -> Any:
    """CSV holds a list as JSON or, from pandas, as Python spells it."""
    if isinstance(cell, str):
        for parse in (lambda text: loads(text, "a cell"), ast.literal_eval):
            try:
                return parse(cell)
            except (ValueError, SyntaxError):
                continue
    return cell


_template = functools.cache(JINJA.from_string)


@functools.cache
def _expression(source: str) -> Callable[..., Any]:
    """It may stand in {{ }}, as in the harness's task files."""
    return JINJA.compile_expression(re.sub(r"^{{(.*)}}$", r"\1", source.strip()), False)
