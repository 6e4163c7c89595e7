"""Read prompts: a record's `prompt` is a string or messages, and its other columns go along."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from minitrain.config import Config
from minitrain.data.corpus import Corpus
from minitrain.errors import DataError, listed
from minitrain.ingest import chat
from minitrain.ingest.cells import Cells, cells_of, filled
from minitrain.ingest.columns import MEDIA
from minitrain.ingest.documents import check_unicode
from minitrain.ingest.formats import Records
from minitrain.ingest.messages import adapt, has_media, is_silent
from minitrain.ingest.notes import Notes
from minitrain.ingest.record_format import RecordFormat, RecordSamples
from minitrain.ingest.records import ASKING, CHATS, SYSTEM, Conversation, conversation
from minitrain.ingest.sources import Source
from minitrain.ingest.tokenizer import Tokenizer

BESIDE_A_PROMPT = ("prompt", *SYSTEM, "tools", "chat_template_kwargs")
BLOCK = 256


class PromptSamples(RecordSamples):
    unit = "prompt"

    def __init__(self, config: Config, name: str, corpus: Corpus, begin: int, end: int) -> None:
        self.reserved = config.rollout.max_completion_length
        self.reserved_for = f" beside rollout.max_completion_length = {self.reserved}"
        super().__init__(name, corpus, begin, end, config.training.seq_len)

    def width(self, index: int) -> int:
        return int(self._lengths[index, 0])


class Prompts(RecordFormat):
    name = "prompts"

    def encode(
        self, records: Records, source: Source, tokenizer: Tokenizer, notes: Notes
    ) -> Iterator[Corpus]:
        encoded = filter(None, (self._encode(*record, tokenizer, notes) for record in records))
        while block := list(islice(encoded, BLOCK)):
            tokens, columns = zip(*block)
            yield Corpus.of(tokens, [np.zeros(len(ids), bool) for ids in tokens], columns)

    def samples(
        self, config: Config, name: str, corpus: Corpus, begin: int, end: int
    ) -> PromptSamples:
        return PromptSamples(config, name, corpus, begin, end)

    def reserved(self, config: Config) -> int:
        return config.rollout.max_completion_length

    def refusal(self, found: str) -> str:
        return f'objective.name = "{self.objective}" needs records with a "prompt", but {found}.'

    def _encode(
        self, place: str, record: dict[str, Any], tokenizer: Tokenizer, notes: Notes
    ) -> tuple[list[int], dict[str, Any]] | None:
        """The prompt's tokens and the record's columns, or None with a note."""
        cells = cells_of(record)
        if not cells.keys() & {*ASKING, *CHATS}:
            raise DataError(self.refusal(f"{place} has {listed(map(repr, record), limit=30)}"))
        asked = _asked(place, cells)
        if fault := _fault(asked, cells):
            notes.skip(fault, place)
            return None
        for name in () if "prompt" in cells else filled(cells, ("choices", "options")):
            what = f'prompts whose column "{name}" is not shown to the model'
            notes.add(what, place, 'Write all that it should read into a column "prompt".')
        prompt: Any = asked.prompt
        if _is_text(asked, cells, tokenizer):
            check_unicode(place, prompt := prompt[0]["content"])
            if tokenizer.has_template and not tokenizer.special_token_in(prompt):
                advice = 'To have it applied, write them as messages, or add a "system" column.'
                notes.add("prompts that are strings, and so get no chat template", place, advice)
            ids = tokenizer.encode_prompt(prompt)
        else:
            prompt = [{"role": "system", "content": asked.system}] * bool(asked.system) + prompt
            ids = _render(asked, prompt, tokenizer, notes)
        if not ids:
            notes.skip("prompts that give no tokens", place)
            return None
        # A CSV file has no other way to say that a value is missing.
        columns = {name: None if cell == "" else cell for name, cell in cells.items()}
        return ids, json.loads(json.dumps(columns | {"prompt": prompt}, default=str))


def _asked(place: str, cells: Cells) -> Conversation:
    """Beside a `prompt`, columns are for the rewards, so they must not reach the model."""
    if "prompt" in cells:
        cells = {name: cells[name] for name in BESIDE_A_PROMPT if name in cells}
    return conversation(place, {**cells, "completion": ""}, "completion")


def _fault(asked: Conversation, cells: Cells) -> str | None:
    if chat.is_too_long(asked.prompt):
        return chat.TOO_LONG
    if filled(cells, MEDIA) or any(map(has_media, asked.prompt)):
        return "prompts with parts that are not text, such as images"
    if all(map(is_silent, asked.prompt)):
        return "records whose prompt is empty"
    if asked.prompt[-1]["role"] == "assistant":
        return "prompts that end with the assistant's message"
    return None


def _is_text(asked: Conversation, cells: Cells, tokenizer: Tokenizer) -> bool:
    """As in TRL, a string in `prompt` is continued as it is. A question is a user's message."""
    if not asked.is_plain or chat.is_rendered(asked, tokenizer):
        return asked.is_plain
    # An empty system prompt counts, or one dataset would be trained in two forms.
    is_chat = "prompt" not in cells or any(name in cells for name in SYSTEM)
    has_more = asked.system or asked.tools or asked.variables
    return not (has_more or (is_chat and tokenizer.has_template))


def _render(asked: Conversation, messages: list, tokenizer: Tokenizer, notes: Notes) -> list[int]:
    try:
        template = tokenizer.template(with_tools=asked.tools is not None)
        messages = [adapt(message, template, notes, asked.place) for message in messages]
        text = template.run(messages, True, {"tools": asked.tools, **asked.variables}).text
    except DataError as error:
        raise DataError(f"{asked.place}: {error}") from None
    check_unicode(asked.place, text)
    return tokenizer.encode_rendered([text])[0].ids
