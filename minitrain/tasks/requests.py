"""From `evaluation.tasks` to the tokens of each choice, as lm-evaluation-harness makes them."""

import contextlib
import logging
from collections.abc import Generator
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from minitrain.config import Config
from minitrain.data.batch import NO_LABEL, Batch
from minitrain.errors import ConfigError, DataError
from minitrain.ingest.notes import Notes
from minitrain.ingest.readers import read_records
from minitrain.ingest.sources import Source, locate
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.tasks.questions import Question, read_questions

logger = logging.getLogger(__name__)

LONGEST_TOKEN = 256
"""In characters. Text that is too long for a sequence even by this is never tokenised."""


class Request(NamedTuple):
    tokens: tuple[int, ...]
    scored: int
    """How many of them, at the end, are the continuation."""


class Task(NamedTuple):
    questions: list[Question]
    requests: list[list[Request]]
    """For each question and choice."""


def load_tasks(config: Config, tokenizer: Tokenizer | None, vocab_size: int) -> dict[str, Task]:
    tasks, seq_len = dict[str, Task](), config.training.seq_len
    for number, entry in enumerate(config.evaluation.tasks):
        key = f"evaluation.tasks[{number}]"
        source = Source(f"{key}.dataset", entry.dataset, entry.subset, entry.split)
        source = locate(replace(source, revision=entry.revision))
        name = entry.name or (source.name if source.kind == "hub" else source.name.split(".")[0])
        if name in tasks:
            raise ConfigError(f'Two tasks have the name "{name}". Set {key}.name.')
        _check_parts(source, key)
        if tokenizer is None:
            raise ConfigError(f"{source} needs the model's tokenizer. Set model.hf_assets_path.")
        notes, max_dropped = Notes(), config.data.max_dropped_fraction
        with contextlib.closing(_records(source)) as records:
            questions = read_questions(records, entry, key, notes, max_dropped)
        for line in notes.lines():
            logger.warning(f"{name}: {line}")
        if not questions:
            raise DataError(f"{source} has no questions.")
        logger.info(f"{name}: {len(questions):,} questions, such as {_shown(questions[0])}")
        full = [_encode(question, tokenizer, vocab_size, seq_len) for question in questions]
        if long := [
            n for choices in full if (n := max(len(r.tokens) for r in choices) - 1) > seq_len
        ]:
            logger.warning(
                f"{name}: {len(long):,} of {len(full):,} questions lose their beginning to "
                f"training.seq_len = {seq_len}. The longest needs at least {max(long)}."
            )
        truncated = [
            [Request(r.tokens[-seq_len - 1 :], r.scored) for r in choices] for choices in full
        ]
        tasks[name] = Task(questions, truncated)
    return tasks


def request_batch(questions: list[list[Request]], multiple: int) -> Batch:
    """A sequence for each question, with a document for each of its choices."""
    longest = max(sum(len(tokens) - 1 for tokens, _ in choices) for choices in questions)
    ids = torch.zeros(len(questions), longest + -longest % multiple, dtype=torch.int64)
    labels, positions = torch.full_like(ids, NO_LABEL), torch.zeros_like(ids)
    is_token = torch.zeros_like(ids, dtype=torch.bool)
    for row, choices in enumerate(questions):
        end = 0
        for tokens, scored in choices:
            begin, end = end, end + len(tokens) - 1
            ids[row, begin:end], is_token[row, begin:end] = torch.tensor(tokens[:-1]), True
            positions[row, begin:end] = torch.arange(end - begin)
            labels[row, end - scored : end] = torch.tensor(tokens[-scored:])
    return Batch(input_ids=ids, labels=labels, positions=positions, is_token=is_token)


def _check_parts(source: Source, key: str) -> None:
    has_subsets = source.kind == "hub" or (source.kind == "files" and source.path.is_dir())
    has_splits = has_subsets or (source.path / "dataset_dict.json").is_file()
    for field, has_parts in (("subset", has_subsets), ("split", has_splits)):
        if getattr(source, field) and not has_parts:
            raise ConfigError(f"{source} has no {field}s to choose from. Remove {key}.{field}.")


def _records(source: Source) -> Generator[tuple[str, Any], None, None]:
    yield from read_records(
        source,
        wanted=None,
        progress=lambda _: None,
        refusal=lambda path: f"{source}: {path} is not .jsonl, .json, .csv, .tsv or .parquet.",
    )


def _shown(question: Question) -> str:
    context, continuation = question.pairs[question.answer]
    return f"{'...' * (len(context) > 200)}{context[-200:]!r} with the answer {continuation!r:.60}"


def _encode(question: Question, tokenizer: Tokenizer, vocab_size: int, most: int) -> list[Request]:
    opening = [id_ for id_ in (tokenizer.bos_id, tokenizer.eos_id) if id_ is not None][:1]
    room = (most + 1) * LONGEST_TOKEN
    pairs = [(context[-room:], continuation[:room]) for context, continuation in question.pairs]
    # A space belongs to the word after it. And tokenised alone, a continuation could differ.
    full_ids = [text.ids for text in tokenizer.encode_rendered([*map("".join, pairs)])]
    shared = {c: tokenizer.encode_rendered([c.rstrip()])[0].ids for c in dict(pairs)}
    # A token may span the join. All choices are then scored from before it, so that they compare.
    for (context, _), full in zip(pairs, full_ids):
        alike = takewhile(lambda ids: ids[0] == ids[1], zip(shared[context], full))
        shared[context] = [id_ for id_, _ in alike]
    requests = []
    for (context, continuation), full in zip(pairs, full_ids):
        before, after = shared[context], full[len(shared[context]) :]
        if not before:
            before = opening
        elif before[:1] != tokenizer.document_start[:1]:
            before = tokenizer.document_start + before
        if not before:
            raise DataError(f"{question.place} has no prompt, and the tokenizer no begin token.")
        if not 0 < len(after) <= most:
            count = f"at least {len(after)}" if len(continuation) == room else len(after)
            raise DataError(
                f"{question.place}: the choice {continuation!r:.60} adds {count} tokens. "
                f"It must add from 1 to training.seq_len = {most}."
            )
        if (id_ := max(before + after)) >= vocab_size:
            raise DataError(f"{question.place} has the id {id_}, but the model {vocab_size} ids.")
        requests.append(Request((*before, *after), len(after)))
    return requests
