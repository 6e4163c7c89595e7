"""The columns beside a record's text or messages: each one takes effect, or is reported."""

import contextlib
from collections.abc import Iterator
from typing import Any

from minitrain.data.documents import MASKS, Conversation, Document, Ids, _is_empty, _nested
from minitrain.data.messages import REASONING, is_false
from minitrain.data.notes import Notes
from minitrain.errors import DataError

SYSTEM = ("system", "system_prompt")
# Datasets mean different things by these, so a guess could train the wrong text.
UNREAD = ("instruction", "input", "context", "history", *REASONING)


def with_columns(documents: Iterator[Document], notes: Notes) -> Iterator[Document]:
    for document in documents:
        place, record = document.place, document.record
        if is_false(record.get("label")):
            notes.add('skipped records with "label": false', place)
            continue
        if (weight := record.get("weight")) in (0, "0", "0.0"):
            notes.add('skipped records with "weight": 0', place)
            continue
        if not (_is_empty(weight) or weight in (1, "1", "1.0")):
            notes.add('records whose "weight" is taken as 1', place, "Only 0 has an effect.")
        for mask in () if isinstance(document, Ids) else MASKS[2:]:
            if not _is_empty(record.get(mask)):
                notes.add(f'records whose "{mask}" is not read', place, 'It needs "input_ids".')
        yield _completed(document, notes) if isinstance(document, Conversation) else document


def _completed(chat: Conversation, notes: Notes) -> Conversation:
    place, record, tools = chat.place, chat.record, chat.tools
    if record.get("label") in (0, "0"):
        advice = "If they are bad answers, write false."
        notes.add('records with "label": 0, which are trained', place, advice)
    if functions := _nested(place, record, "functions"):  # OpenAI's older form
        older = [{"type": "function", "function": one} for one in _as_list(functions)]
        tools = tools or older
    system = next((record[key] for key in SYSTEM if not _is_empty(record.get(key))), None)
    if system and any(said["role"].lower() == "system" for said in chat.prompt + chat.rest):
        system = None
    system = "".join(_texts(system, ("text", "content"))) or None
    tools = tools and _as_list(tools)
    filled = [key for key in (*SYSTEM, *UNREAD, "functions") if not _is_empty(record.get(key))]
    held = "\n".join(_texts([system, tools, chat.prompt, chat.rest])) if filled else ""
    for column in filled:
        cell = record[column]
        with contextlib.suppress(DataError):
            cell = _nested(place, record, column) if column in ("history", "functions") else cell
        if not all(text.strip() in held for text in _texts(cell)):
            advice = "If it belongs to the conversation, put it into a message."
            notes.add(f'conversations whose column "{column}" is not read', place, advice)
    return chat._replace(system=system, tools=tools)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _texts(value: Any, keys: tuple[str, ...] = ()) -> Iterator[str]:
    """All that is written in a cell, or only what its objects hold under these keys."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key in keys or not (keys or key == "type")]
    if isinstance(value, list):
        yield from (text for item in value for text in _texts(item, keys))
    elif value is not None:
        yield str(value)
