"""Prompts, rewards and settings for the tests of objectives that sample."""

import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers

from tests import reference
from tests.harness import from_folder

LETTERS, END = "abcdefghijklmno", 0  # so few that some completions end, and some are truncated
GENERATIONS, LONGEST, TEMPERATURE, PROMPTS = 3, 8, 0.7, 5
IDS = {"vocab_size": 16, "eos_token_id": END, "bos_token_id": None, "pad_token_id": None}
MODEL = reference.LLAMA | IDS | {"num_hidden_layers": 2}
TEMPLATE = "{% for m in messages %}{{ m.role[0] | replace('u', 'o') | replace('s', 'n') }}{{ m.content }}{% endfor %}{% if add_generation_prompt %}a{% endif %}"  # noqa: E501


def save_model(folder, table=MODEL, letters=LETTERS, template=None):
    net = reference.save_random_model(folder, table)
    vocabulary = {"<end>": END} | {letter: n for n, letter in enumerate(letters, 1)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.decoder = tokenizers.decoders.Fuse()
    tokens = {"eos_token": "<end>", "pad_token": "<end>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **tokens).save_pretrained(folder)
    return net


def records(seed=0, count=20):
    draw = random.Random(seed)
    word = lambda most: "".join(draw.choices(LETTERS, k=draw.randint(2, most)))  # noqa: E731
    return [{"prompt": word(12), "target": word(5)} for _ in range(count)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def shares_letters(completions, target, **_):
    return [len(set(text) & set(letters)) / 4 for text, letters in zip(completions, target)]


def is_short(prompts, completion_ids, **_):
    return [
        None if "a" in prompt else -len(ids) / 10 for prompt, ids in zip(prompts, completion_ids)
    ]


def sampling(folder, run="run"):
    if not (folder / "prompts.jsonl").exists():
        write(folder / "prompts.jsonl", records())
    return from_folder(folder, run) | {
        "training.dataset": str(folder / "prompts.jsonl"),
        "training.seq_len": 24,
        "training.global_batch_size": PROMPTS,
        "training.local_batch_size": 2,
        "rollout.num_generations": GENERATIONS,
        "rollout.max_completion_length": LONGEST,
        "rollout.temperature": TEMPERATURE,
    }


def grpo(folder, run="run", **keys):
    own = {
        "reward_funcs": [f"{__name__}:shares_letters", f"{__name__}:is_short"],
        "reward_weights": [1.0, 0.5],
    }
    table = {f"grpo.{key}": value for key, value in (own | keys).items()}
    return sampling(folder, run) | {"objective.name": "grpo"} | table


def logged(settings, step, kind="step"):
    path = Path(settings["job.dump_folder"], "rollouts", f"{kind}-{step}.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def distributions(net, rollout, temperature=TEMPERATURE):
    """[completion, V]: the log-probabilities from which each token was drawn."""
    ids = torch.tensor([rollout["prompt_ids"] + rollout["completion_ids"]])
    logits = net(ids[:, :-1], use_cache=False).logits[0, len(rollout["prompt_ids"]) - 1 :]
    return (logits / temperature).log_softmax(-1)


def drawn(net, rollout):
    ids = torch.tensor(rollout["completion_ids"])
    return distributions(net, rollout).gather(1, ids[:, None])[:, 0]


def gradients(trainer, batch=None):
    """Of one step in one process, which is then finished and logged."""
    trainer.forward_backward(batch or trainer.next_batch())
    trainer.reduce_gradients()
    found = {name: p.grad.full_tensor().clone() for name, p in trainer.model.named_parameters()}
    result = trainer.update()
    trainer.log()
    return found, result


def assert_gradients_of(net, found):
    for name, parameter in net.named_parameters():
        assert (found[name] - parameter.grad).norm() <= 2e-4 * parameter.grad.norm(), name
        assert parameter.grad.norm() > 0
