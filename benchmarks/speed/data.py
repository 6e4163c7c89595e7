"""Each workload's data, drawn from a fixed seed, and the work that a step does on it."""

import json
from typing import Any, NamedTuple

import numpy as np

from benchmarks.speed.workloads import (
    CHOICE_TOKENS,
    CHOICES,
    COMPLETION_TOKENS,
    ON_POLICY,
    PROMPT_TOKENS,
    QUESTION_TOKENS,
    SMOLLM2,
    TUNING,
    Case,
)

BATCHES = 64  # in a file for pretraining, after which it repeats
TEMPLATE_TOKENS = 26  # those around a prompt, less those after its two answers
WORDS = ("the", "river", "runs", "past", "an", "old", "mill", "and", "we", "follow", "it", "home")


class Work(NamedTuple):
    tokens: int
    """In a step. Of conversations and pairs, only the answers' count."""
    flops: int | None
    """In a step, over all ranks."""


def write_data(case: Case) -> Work:
    random, tokens = np.random.default_rng(0), case.rows * case.seq_len

    def lengths(mean: int, count: int, most: int) -> list[int]:
        return random.lognormal(np.log(mean) - 0.18, 0.6, count).astype(int).clip(2, most).tolist()

    def turns(role: str, mean: int, most: int) -> list[list[dict[str, str]]]:
        texts = (" ".join(random.choice(WORDS, n)) for n in lengths(mean, case.rows, most))
        return [[{"role": role, "content": text}] for text in texts]

    if case.workload in TUNING:
        prompts, answers = turns("user", 100, 280), turns("assistant", 60, 180)
        if case.workload == "lora":
            records = [{"prompt": p, "completion": a} for p, a in zip(prompts, answers)]
        else:
            records = [_pair(*both) for both in zip(answers, turns("assistant", 60, 180))]
        _write_records(case, records)
        return _tuning_work(records)
    if case.workload == "choices":  # each word is one token
        sizes = lengths(QUESTION_TOKENS, case.rows, 280)
        choices = [lengths(CHOICE_TOKENS, CHOICES, 180) for _ in sizes]
        words = [
            [" ".join(random.choice(WORDS, n)) for n in (q, *c)] for q, c in zip(sizes, choices)
        ]
        _write_records(case, [{"question": q, "choices": c, "answer": 0} for q, *c in words])
        np.save(case.folder / "unused.npy", np.zeros(case.rows * case.seq_len + 1, np.int64))
        answers = sum(map(sum, choices))
        print(f"{sum(sizes)} tokens of questions, and {answers} of choices")
        return Work(answers, 2 * _multiply_adds(sum(sizes) + answers, answers))
    if case.workload in ON_POLICY:  # each word is one token
        texts = (
            "".join(f" {x}" for x in random.choice(WORDS, PROMPT_TOKENS))
            for _ in range(BATCHES * case.rows)
        )
        _write_records(case, [{"prompt": text} for text in texts])
        return Work(case.rows * ON_POLICY[case.workload] * COMPLETION_TOKENS, None)
    if case.workload == "masks":  # one token for each byte
        sizes = lengths(256, BATCHES * tokens // 256, case.seq_len)
        _write_records(case, [{"text": " ".join(random.choice(WORDS, n))[:n]} for n in sizes])
    else:
        np.save(case.data, random.integers(case.sizes["vocab_size"], size=BATCHES * tokens + 1))
    return Work(tokens, tokens * case.flops_per_token() if case.is_counted else None)


def _pair(chosen: list, rejected: list) -> dict[str, list]:
    """With its template, the prompt has twice the tokens of the mean answer."""
    words = f"{chosen[0]['content']} {rejected[0]['content']}".split()[::-1]
    prompt = [{"role": "user", "content": " ".join(words[:-TEMPLATE_TOKENS] or words[:1])}]
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def distinct_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """GRPO's reward."""
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def _write_records(case: Case, records: list[Any]) -> None:
    case.data.write_text("".join(json.dumps(record) + "\n" for record in records))


def _tuning_work(records: list[dict[str, Any]]) -> Work:
    """The FLOPs are the least that frozen weights need: no padding, a record's prompt once, and
    logits only for answers."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)

    def count(messages: list, **options: bool) -> int:
        return len(tokenizer.apply_chat_template(messages, **options)["input_ids"])

    prompts = labels = 0
    for record in records:
        prompts += (prompt := count(record["prompt"], add_generation_prompt=True))
        answers = (record[key] for key in record.keys() - {"prompt"})
        labels += sum(count(record["prompt"] + answer) - prompt for answer in answers)
    print(f"{prompts} tokens of prompts, and {labels} of answers")
    return Work(labels, 4 * _multiply_adds(prompts + labels, labels))


def _multiply_adds(tokens: int, labels: int) -> int:
    """Of SMOLLM2's linear layers, in a forward pass."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(SMOLLM2)
    heads = config.num_attention_heads + config.num_key_value_heads
    layer = config.hidden_size * (2 * heads * config.head_dim + 3 * config.intermediate_size)
    head = config.hidden_size * config.vocab_size
    return tokens * config.num_hidden_layers * layer + labels * head
