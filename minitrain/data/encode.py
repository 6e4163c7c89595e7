"""Tokenise documents in batches, on all cores and in bounded memory."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from minitrain.data.corpus import Corpus
from minitrain.data.documents import Conversation, Document, Text, check_unicode
from minitrain.data.template import Span
from minitrain.data.tokenizer import Tokenizer
from minitrain.errors import DataError

# Sizes in characters.
BATCH = 1 << 20
LONG = 1 << 14
PIECE = 1536  # `tokenizers` is about a third slower on pieces five times as long
CONTEXT = 24
WORD_END = re.compile(r"(?<=\w)\W")


class Piece(NamedTuple):
    """Part of a text. Its first `overlap` tokens repeat the end of the piece before it."""

    text: str
    overlap: int
    is_first: bool
    is_last: bool


class Chat(NamedTuple):
    text: str
    answers: list[Span]


def encode(
    documents: Iterator[Document], tokenizer: Tokenizer, limit: int | None, skipped: Counter[str]
) -> Iterator[Corpus]:
    """The tokens of the documents, a block at a time. `limit` keeps the reading ahead short."""
    if (first := next(documents, None)) is None:
        return
    alike = _all_like(first, documents)
    work: Callable[[list[Any], Tokenizer], Corpus] = _encode_pieces
    items: Iterator[Piece | Chat]
    if isinstance(first, Text):
        items = (part for text in alike for part in _pieces(text, tokenizer))
    else:
        work = _encode_chats if tokenizer.has_template else _encode_pairs
        items = _chats(alike, tokenizer, skipped)
    # With two batches under way, the cores have work while Python reads and unpacks.
    size, ahead = (limit, 0) if limit and limit < BATCH else (BATCH, 2)
    with ThreadPoolExecutor(2) as threads:
        running: deque[Future[Corpus]] = deque()
        for batch in _batches(items, size):
            running.append(threads.submit(partial(work, batch, tokenizer)))
            if len(running) > ahead:
                yield running.popleft().result()
        yield from (block.result() for block in running)


def _all_like(first: Document, rest: Iterator[Document]) -> Iterator[Any]:
    for document in chain([first], rest):
        if type(document) is not type(first):
            raise DataError(
                f"Of {first.place} and {document.place}, one is text and the other a chat. "
                "Keep them in separate files, and mix those with data.sources."
            )
        yield document


def _batches(items: Iterable[Piece | Chat], size: int) -> Iterator[list[Any]]:
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        characters += len(item.text)
        if characters >= size:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _pieces(document: Text, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Cut a long text so that its pieces give the tokens of the whole.

    Each piece begins with the end of the one before, so that a tokenizer which treats the start
    of a text specially, by adding a space for instance, does that to tokens which are dropped.
    """
    text, overlap, is_first = "", 0, True
    for block in document.blocks:
        cuts = _safe_cuts(text + block, len(text), tokenizer) if len(block) > LONG else []
        text, begin = text + block, 0
        for cut, next_overlap in cuts:
            yield Piece(text[begin:cut], overlap, is_first, False)
            begin, overlap, is_first = cut - CONTEXT, next_overlap, False
        text = text[begin:]
    yield Piece(text, overlap, is_first, True)


def _safe_cuts(text: str, start: int, tokenizer: Tokenizer) -> list[tuple[int, int]]:
    """Places after `start` that no token spans, each with the token count of its left context."""
    places = [
        match.start() if (match := WORD_END.search(text, at, at + PIECE // 2)) else at
        for at in range(start + CONTEXT, len(text) - PIECE, PIECE)
    ]
    ids = tokenizer.encode_texts(
        [text[cut - CONTEXT : end] for cut in places for end in (cut, cut + CONTEXT)]
    )
    return [
        (cut, len(before))
        for cut, before, around in zip(places, ids[::2], ids[1::2])
        if around[: len(before)].tobytes() == before.tobytes()
    ]


def _encode_pieces(pieces: list[Piece], tokenizer: Tokenizer) -> Corpus:
    before = np.array(tokenizer.document_start, np.uint32)
    after = np.array(tokenizer.document_end, np.uint32)
    parts, starts, length = [], [], 0
    for piece, ids in zip(pieces, tokenizer.encode_texts([piece.text for piece in pieces])):
        if piece.is_first:
            starts.append(length)
        for part in [before] * piece.is_first + [ids[piece.overlap :]] + [after] * piece.is_last:
            parts.append(part)
            length += len(part)
    return Corpus(np.concatenate(parts), np.array(starts, np.int64))


def _chats(
    conversations: Iterable[Conversation], tokenizer: Tokenizer, skipped: Counter[str]
) -> Iterator[Chat]:
    for place, prompt, rest, tools, is_pair in conversations:
        if not any(message["role"] == "assistant" for message in rest):
            skipped['conversations with no "assistant" message'] += 1
            continue
        if is_pair and not tokenizer.has_template:
            text = prompt[0]["content"] + rest[0]["content"]
            answers = [(len(prompt[0]["content"]), len(text))]
        else:
            try:
                template = tokenizer.template(with_tools=tools is not None)
                text, answers = template.render_with_answers(prompt + rest, tools)
            except DataError as error:
                raise DataError(f"{place}: {error}") from None
            del answers[: sum(message["role"] == "assistant" for message in prompt)]
        check_unicode(place, text)
        if any(begin < end for begin, end in answers):
            yield Chat(text, answers)
        else:
            skipped["conversations in which the template shows no answer"] += 1


def _encode_chats(chats: list[Chat], tokenizer: Tokenizer) -> Corpus:
    tokens, trained = [], []
    for chat, encoding in zip(chats, tokenizer.encode_rendered([chat.text for chat in chats])):
        begins, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        in_answer = np.zeros(len(begins), bool)
        for begin, end in chat.answers:
            in_answer |= (ends > begin) & (begins < end)
        tokens.append(np.array(encoding.ids, np.uint32))
        trained.append(in_answer)
    return _joined(tokens, trained)


def _encode_pairs(pairs: list[Chat], tokenizer: Tokenizer) -> Corpus:
    # Apart, so that the prompt has the tokens that it will have when the model is asked.
    prompts = tokenizer.encode_texts([text[: spans[0][0]] for text, spans in pairs])
    completions = tokenizer.encode_texts([text[spans[0][0] :] for text, spans in pairs])
    before, after = tokenizer.document_start, tokenizer.document_end
    tokens, trained = [], []
    for prompt, completion in zip(prompts, completions):
        tokens.append(np.array([*before, *prompt, *completion, *after], np.uint32))
        trained.append(np.arange(len(tokens[-1])) >= len(before) + len(prompt))
    return _joined(tokens, trained)


def _joined(tokens: list[np.ndarray], trained: list[np.ndarray]) -> Corpus:
    starts = np.cumsum([0, *map(len, tokens[:-1])])
    return Corpus(np.concatenate(tokens), starts, np.concatenate(trained))
