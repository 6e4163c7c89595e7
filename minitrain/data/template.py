"""Render a conversation with a chat template, and find the assistant's part of the text."""

import json
import re
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2.sandbox

from minitrain.errors import DataError

Message = dict[str, Any]
Span = tuple[int, int]

# Unicode sets these aside for a program's own use, so no text should hold them.
OPEN, CLOSE, MARK = "\ufdd0", "\ufdd1", "\ufdd2"
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    """A template with the environment that `transformers` gives it."""

    def __init__(self, source: str, variables: dict[str, str], added_tokens: list[str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters |= {"tojson": _to_json, "generation": lambda text: OPEN + text + CLOSE}
        environment.globals |= {
            "raise_exception": _raise,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        # {% generation %} blocks become filter blocks that mark their output.
        source = GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endfilter" if tag[2] else "filter generation") + tag[3], source
        )
        try:
            self._template = environment.from_string(source, globals=variables)
        except jinja2.TemplateSyntaxError as error:
            raise DataError(
                f"The chat template is broken in line {error.lineno}: {error}"
            ) from None
        self._added_tokens = added_tokens

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        """The conversation's text. `prompt` adds the opening of the assistant's next turn."""
        return self._marked(messages, tools, prompt).replace(OPEN, "").replace(CLOSE, "")

    def render_with_answers(self, messages: list[Message], tools: Any) -> tuple[str, list[Span]]:
        """The text, and the span of each assistant's turn in it, end of turn included."""
        marked = self._marked(messages, tools)
        if OPEN not in marked:
            turns = [turn for turn, said in enumerate(messages) if said["role"] == "assistant"]
            return marked, [self._answer(marked, messages, tools, turn) for turn in turns]
        text, spans = "", []
        for number, part in enumerate(re.split(f"[{OPEN}{CLOSE}]", marked)):
            if number % 2:
                spans.append((len(text), len(text) + len(part)))
            text += part
        return text, spans

    @cached_property
    def turn_ends(self) -> tuple[str, str]:
        """What closes an answer within a conversation, and what closes the last one."""
        question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}
        try:
            self.render(opening := [question])
        except DataError:  # some templates insist on a system message
            opening = [{"role": "system", "content": "!"}, question]
        last = self.render([*opening, answer]).partition(MARK)[2]
        inner = self.render([*opening, answer, question]).partition(MARK)[2]
        shared = _shared_start(inner, last)
        return self._through_first_token(shared), self._through_first_token(last)

    def _through_first_token(self, text: str) -> str:
        # What follows the end-of-turn token, such as a line break, is never the model's to say.
        ends = [text.index(token) + len(token) for token in self._added_tokens if token in text]
        return text[: min(ends, default=len(text))]

    def _answer(self, text: str, messages: list[Message], tools: Any, turn: int) -> Span:
        prompt = self.render(messages[:turn], tools, prompt=True) if turn else ""
        start = said_until = len(prompt) if prompt and text.startswith(prompt) else -1
        # Swapping the content for a mark shows where it stands. A search for it could find a
        # quotation, or nothing where the template trims it.
        if isinstance(messages[turn].get("content"), str):
            swapped = [*messages[:turn], messages[turn] | {"content": MARK}, *messages[turn + 1 :]]
            before, mark, after = self.render(swapped, tools).partition(MARK)
            if mark and start < 0:
                start = said_until = len(_shared_start(before, text))
            if mark and text.endswith(after):
                said_until = max(start, len(text) - len(after))
        if start < 0:
            raise DataError(f"the chat template does not show where message {turn + 1} begins.")
        closing = self.turn_ends[turn == len(messages) - 1]
        found = text.find(closing, said_until)
        return start, found + len(closing) if found >= 0 else said_until

    def _marked(self, messages: list[Message], tools: Any, prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise DataError(f"the chat template refused the conversation: {error}") from None


def _shared_start(one: str, other: str) -> str:
    differences = (place for place, (a, b) in enumerate(zip(one, other)) if a != b)
    return one[: next(differences, len(other))]


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
