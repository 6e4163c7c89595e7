"""From a conversation to its text and the parts of it to train, with a note of what went astray."""

from typing import NamedTuple

from minitrain.data.answers import Turns
from minitrain.data.documents import Conversation
from minitrain.data.messages import adapt, is_trained
from minitrain.data.notes import Notes
from minitrain.data.template import ChatTemplate, Span
from minitrain.data.tokenizer import Tokenizer

LONGEST = 1 << 23
"""Characters. About two million tokens, which is more than any sequence holds."""
SPELLED = "texts that spell a special token"
NO_STOP = "conversations with an answer that ends in no stop token"


class Chat(NamedTuple):
    text: str
    answers: list[Span]


def label(conversation: Conversation, tokenizer: Tokenizer, notes: Notes) -> Chat | None:
    """None, with a note, if there is nothing to train."""
    place = conversation.place
    if conversation.is_pair and not tokenizer.has_template:
        return _plain_pair(conversation, tokenizer, notes)

    variables = {"tools": conversation.tools} | conversation.variables
    template = tokenizer.template(with_tools=variables["tools"] is not None)
    stored = conversation.prompt + conversation.rest
    messages = [adapt(message, template, notes, place) for message in stored]
    if conversation.system:
        messages.insert(0, {"role": "system", "content": conversation.system})
    answers = {turn for turn, message in enumerate(messages) if message["role"] == "assistant"}
    first = len(messages) - len(conversation.rest)
    trained = {turn for turn in answers if turn >= first and is_trained(messages[turn])}
    if not trained:
        notes.add('skipped conversations with no "assistant" message to train', place)
        return None

    whole = template.run(messages, False, variables)
    if len(whole.text) > LONGEST:
        notes.add(f"skipped conversations of more than {LONGEST:,} characters", place)
        return None
    turns = Turns(template, messages, variables, whole)
    if whole.blocks:
        spans = _blocks_outside(whole.blocks, list(turns.spans(answers - trained).values()))
    else:
        found = turns.spans(trained)
        spans = [(begin, end) for begin, end in found.values() if begin < end]
        if any(not found[t][0] <= at <= found[t][1] for t in found for at in turns.places_of(t)):
            notes.add("conversations with part of an answer outside its turn, untrained", place)

    unread = [name for name, value in variables.items() if value is not None]
    unread = [f'"{name}"' for name in unread if name not in template.reads]
    for kind in [*sorted(turns.lost()), *unread]:
        notes.add(f"conversations from which the chat template drops {kind}", place)
    _note_stops(whole.text, spans, template, notes, place)
    if spelled := tokenizer.special_token_in(str([messages, variables])):
        advice = f"One is {spelled}. In a chat, it becomes that token."
        notes.add("conversations whose messages spell a special token", place, advice)
    return Chat(whole.text, spans)


def _plain_pair(pair: Conversation, tokenizer: Tokenizer, notes: Notes) -> Chat | None:
    prompt, completion = pair.prompt[0]["content"], pair.rest[0]["content"]
    if len(text := prompt + completion) > LONGEST:
        notes.add(f"skipped conversations of more than {LONGEST:,} characters", pair.place)
        return None
    if pair.system or pair.tools:
        notes.add('records whose "system" or "tools" need a chat template', pair.place)
    if not tokenizer.document_end:
        notes.add(NO_STOP, pair.place, "Use a tokenizer with an eos_token.")
    if spelled := tokenizer.special_token_in(text):
        notes.add(SPELLED, pair.place, f"One is {spelled}. It is read as plain text.")
    return Chat(text, [(len(prompt), len(text))])


def _blocks_outside(blocks: list[Span], untrained: list[Span]) -> list[Span]:
    """The blocks that touch no untrained turn, with neighbours joined."""
    kept: list[Span] = []
    untrained = sorted(untrained, reverse=True)
    for begin, end in sorted(blocks):
        while untrained and untrained[-1][1] <= begin:
            untrained.pop()
        if begin == end or (untrained and untrained[-1][0] < end):
            continue
        if kept and kept[-1][1] >= begin:
            begin, end = kept[-1][0], max(end, kept.pop()[1])
        kept.append((begin, end))
    return kept


def _note_stops(
    text: str, spans: list[Span], template: ChatTemplate, notes: Notes, place: str
) -> None:
    ends = [text[begin:end].rstrip() for begin, end in spans]
    if not all(end.endswith(template.closers) for end in ends):
        advice = (
            "The model will not learn to stop there. End the assistant's turns with "
            "{{ eos_token }} in the chat template, or with another special token of the tokenizer."
        )
        notes.add(NO_STOP, place, advice)
