"""Read a source as documents: texts or conversations."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from minitrain.data.formats import (
    FORMATS,
    RECORD_READERS,
    TABLES,
    TEXT_BLOCK,
    Progress,
    Records,
    format_of,
    reading,
    text_blocks,
)
from minitrain.data.sources import Source
from minitrain.data.tables import dataset_records, table_records
from minitrain.data.template import Message
from minitrain.errors import DataError, listed

MESSAGES_IN_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content)"')


class Text(NamedTuple):
    place: str
    blocks: Iterable[str]


class Conversation(NamedTuple):
    place: str
    prompt: list[Message]
    """Messages that are never trained, whoever says them."""
    rest: list[Message]
    tools: Any = None
    is_pair: bool = False
    """Two strings, which make sense without a template too."""


Document = Text | Conversation


def read_documents(source: Source, skipped: Counter[str], progress: Progress) -> Iterator[Document]:
    """The documents of a source. What is passed over is counted in `skipped`, by reason."""
    if source.kind == "builtin":
        from pydoc_data.topics import topics

        yield from (Text("builtin", [text]) for text in sorted(set(topics.values())))
    elif source.kind != "files":
        yield from _from_records(_dataset(source), source.text_column, skipped)
    else:
        for path in source.files:
            yield from _from_file(path, source, skipped, progress)


def _from_file(
    path: Path, source: Source, skipped: Counter[str], progress: Progress
) -> Iterator[Document]:
    if format_of(path) in TABLES:
        yield from _from_records(table_records(path, _columns(source)), source.text_column, skipped)
        progress(path.stat().st_size)
    elif read := RECORD_READERS.get(format_of(path)):
        yield from _from_records(read(path, progress), source.text_column, skipped)
    elif not (first := next(blocks := text_blocks(path, progress), "")):
        skipped["empty files"] += 1
    elif first.startswith('{"') and format_of(path) not in FORMATS:
        raise DataError(f"{path} may be JSON Lines or plain text. Name it .jsonl or .txt.")
    else:
        yield Text(str(path), chain([first], blocks))


def _columns(source: Source) -> set[str]:
    """Those that may be needed, in lower case."""
    return {(source.text_column or "text").lower(), "messages", "prompt", "completion", "tools"}


def _dataset(source: Source) -> Records:
    import datasets

    if source.kind == "hub":
        what = f"{source} is no file or folder here, and as a hub dataset it"
    else:
        what = str(source)
    with reading(what):
        if source.kind == "hub":
            dataset = datasets.load_dataset(source.dataset, source.subset, streaming=True)
        else:
            dataset = datasets.load_from_disk(str(source.path))
        if isinstance(dataset, dict):
            dataset = dataset[source.choose_split([str(split) for split in dataset])]
        yield from dataset_records(dataset, source.dataset, _columns(source))


def _from_records(
    records: Records, column: str | None, skipped: Counter[str]
) -> Iterator[Document]:
    for place, record in records:
        if document := _document(place, record, column):
            yield document
        else:
            skipped["empty records"] += 1


def _document(place: str, record: Any, column: str | None) -> Document | None:
    if isinstance(record, str) or not record:
        return _text(place, record or "")
    if not isinstance(record, dict):
        raise DataError(f"{place} is {record!r:.60}, where an object with a text should be.")
    # A spreadsheet's header may say Text or TEXT.
    cells = {name.lower(): cell for name, cell in record.items()} | record
    if column is None and cells.get("text") is None:
        if _is_empty(cells.get("messages")) and "prompt" in cells and "completion" in cells:
            return _pair(place, cells)
        if "messages" in cells:
            return _conversation(place, cells, "messages")
    name = column or "text"
    if name not in cells and name.lower() in cells:
        name = name.lower()
    if name not in cells:
        if all(map(_is_empty, record.values())):
            return None
        raise DataError(
            f'{place} has no column "{name}". It has {listed(map(repr, record), limit=30)}. '
            "Choose one with data.text_column or validation.text_column. "
            "A chat has messages, or prompt and completion."
        )
    if name == "messages" or isinstance(cells[name], list):
        return _conversation(place, cells, name)
    if not isinstance(cells[name], str | None):
        raise DataError(f'{place}: "{name}" is {cells[name]!r:.60}, which is not a string.')
    return _text(place, cells[name] or "")


def _text(place: str, text: str) -> Text | None:
    if _is_empty(text):
        return None
    check_unicode(place, text)
    text = text.replace("\r\n", "\n")
    return Text(place, [text[at : at + TEXT_BLOCK] for at in range(0, len(text), TEXT_BLOCK)])


def _conversation(place: str, record: dict[str, Any], column: str) -> Conversation | None:
    if _is_empty(record[column]):
        return None
    return Conversation(place, [], _messages(place, record, column), _tools(place, record))


def _pair(place: str, record: dict[str, Any]) -> Conversation | None:
    if _is_empty(record["completion"]):
        return None
    columns = {"prompt": "user", "completion": "assistant"}
    in_json = all(MESSAGES_IN_JSON.match(str(record[column])) for column in columns)
    is_text = {column: isinstance(record[column], str | None) and not in_json for column in columns}
    prompt, completion = (
        [{"role": role, "content": record[column] or ""}]
        if is_text[column]
        else _messages(place, record, column)
        for column, role in columns.items()
    )
    return Conversation(place, prompt, completion, _tools(place, record), all(is_text.values()))


def _messages(place: str, record: dict[str, Any], column: str) -> list[Message]:
    messages = _nested(place, record, column)
    for message in messages if isinstance(messages, list) else [None]:
        if not (
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))
        ):
            raise DataError(
                f'{place}: "{column}" must be a list of objects with "role" and "content", '
                f"but it holds {message or messages!r:.80}."
            )
    # A file that was once a table gives every message the keys of all the others, set to null.
    return [
        {key: value for key, value in message.items() if value is not None or key == "content"}
        for message in messages
    ]


def _tools(place: str, record: dict[str, Any]) -> Any:
    return None if _is_empty(record.get("tools")) else _nested(place, record, "tools")


def _nested(place: str, record: dict[str, Any], column: str) -> Any:
    """A cell that holds a list, which CSV can store only as JSON."""
    try:
        return json.loads(record[column]) if isinstance(record[column], str) else record[column]
    except json.JSONDecodeError as error:
        raise DataError(f'{place}: "{column}" is neither a list nor JSON: {error.msg}.') from None


def _is_empty(value: Any) -> bool:
    return value in (None, "", []) or (isinstance(value, str) and value.isspace())


def check_unicode(place: str, text: str) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"{place} holds {text[error.start]!r}, which is half a character."
        ) from None
