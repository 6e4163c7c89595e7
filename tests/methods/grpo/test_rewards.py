"""The built-in reward functions, and how any reward function is called."""

import asyncio
import functools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from minitrain import DataError
from minitrain.methods.grpo import rewards
from tests import rollouts
from tests.harness import make_trainer, messages, on_ranks, rows, train
from tests.rollouts import GENERATIONS, grpo, logged


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewards")
    rollouts.save_model(folder / "start", template=rollouts.TEMPLATE)
    return folder


@pytest.mark.parametrize(
    "text, answer, reward",
    [
        ("so 3 + 4 = 7.", 7, 1),
        ("It costs $1,250.50", "48 / 2 = 24\n#### 1250.5", 1),
        ("pages 3-4", 4, 1),
        ("x = -4", 4, 0),
        ("x = \N{MINUS SIGN}.5", -0.5, 1),
        ("1,2,3", "3", 1),
        ("7, or rather 8", 7, 0),
        ("1/4", "3/4", 0),
        ("0.75", ["1", "3/4"], 1),
        (r"\boxed{\frac{3}{2}}", r"\frac{1}{2}", 0),
        ("-0.5", r"-\dfrac{1}{2}", 1),
        ("1000", "1{,}000", 1),
        ("0.00001", 1e-5, 1),
        pytest.param("9" * 5000, 9, 0, id="endless"),
        ("none", 0, 0),
        ("7", None, None),
    ],
)
def test_the_last_number_counts(text, answer, reward):
    assert rewards.numeric_answer([[{"role": "assistant", "content": text}]], [answer]) == [reward]


@given(st.integers(-(10**20), 10**20))
@settings(max_examples=50, derandomize=True)
def test_a_number_is_read_with_or_without_separators(number):
    texts = [f"It is {number:,}.", f"({number})", f"{number}.0", f"{number + 1}"]
    assert rewards.numeric_answer(texts, [number] * 4) == [1, 1, 1, 0]


def test_exact_answers_patterns_and_lengths():
    assert rewards.exact_answer([" 42\n", "42.", "x"], [[7, 42.0], "42", None]) == [1, 0, None]
    assert rewards.regex(["<a>\n</a>", "x<a></a>"], ["^<a>.*</a>$"] * 2) == [1, 0]
    assert rewards.length([[0] * n for n in (2, 4, 8)], [4] * 3) == [0.5, 1, 0.5]


def by_rank(completions):
    return (
        np.argsort(np.argsort(completions, kind="stable")) + random.random() + torch.rand(1).item()
    )


async def waiting(completion_ids, log_extra, log_metric, **_):
    await asyncio.sleep(0.01)
    log_extra("length", list(map(len, completion_ids)))
    log_metric("first_length", len(completion_ids[0]))
    return [torch.tensor(len(ids)) for ids in completion_ids]


def test_rewards_that_rank_draw_or_wait_are_the_same_on_any_mesh(folder):
    functions = [f"{__name__}:by_rank", f"{__name__}:waiting"]
    runs = [grpo(folder, f"{n}", reward_funcs=functions) | {"training.steps": 1} for n in (1, 2)]
    train(runs[0])
    on_ranks(2, train, runs[1])
    one, two = ([(r["rewards"], r["length"]) for r in logged(run, 1)] for run in runs)
    assert one == two and all(found["waiting"] == length for found, length in one)
    assert rows(runs[1])[0]["first_length"] == np.mean([n for _, n in one[::GENERATIONS]])


def test_a_completion_with_no_reward_is_left_out_of_its_groups_mean(folder):
    functions = [lambda **_: [None, 1.0, 4.0], functools.partial(lambda x, **_: [x] * 3, None)]
    settings = grpo(folder, "none", reward_funcs=functions, scale_rewards="none")
    [row] = make_trainer(settings).train(1)
    assert [r["advantage"] for r in logged(settings, 1)[:3]] == [0, -1.5, 1.5]
    assert (row["reward"], row["rewards/<lambda>_1/mean"]) == (2.5, None)


def faulty(prompts, fault, **_):
    if prompts[0] != rollouts.records()[1]["prompt"]:  # which only rank 1 is given
        return [0.0] * len(prompts)
    return {"nan": [0, 1, float("nan")], "short": [1.0], "text": ["1"] * 3, "none": None}[fault[0]]


def first_step(settings):
    make_trainer(settings).train_step()


def test_a_fault_on_one_rank_is_one_error_on_all(folder):
    function = {"reward_funcs": [f"{__name__}:faulty"], "reward_weights": []}
    cases = {
        fault: (first_step, grpo(folder, fault, reward_kwargs={"fault": fault}, **function))
        for fault in ("nan", "short", "text", "none", "raises")
    }
    for fault, message in messages(2, cases).items():
        assert message.startswith("DataError: The reward function faulty"), message
        assert f"prompts.jsonl#1, {rollouts.records()[1]['prompt']!r}" in message
        assert ("raised KeyError" in message) == (fault == "raises")


def test_a_blank_cell_is_no_answer_and_a_run_with_no_signal_says_so(folder, tmp_path, caplog):
    def shadowing(prompts, log_metric, **_):
        log_metric("reward", 7)
        return [None] * len(prompts)

    (tmp_path / "p.csv").write_text("prompt,pattern\n" + "bc,\ncd,zz\n" * 5)
    settings = grpo(folder, "blank", reward_funcs=["regex", shadowing])
    *_, row = make_trainer(settings | {"training.dataset": str(tmp_path / "p.csv")}).train()
    assert [r["reward"] for r in logged(settings, 1)[: 2 * GENERATIONS : GENERATIONS]] == [None, 0]
    assert (row["reward"], row["logged/reward"]) == (0, 7)
    assert caplog.text.count("nothing is learnt") == 1


@pytest.mark.parametrize("error", [OSError, SystemExit])
def test_an_error_in_an_async_function_is_named_too(folder, error):
    async def broken(**_):
        raise error("the judge is down")

    with pytest.raises(DataError, match=rf"broken raised {error.__name__}\('the judge is down'\)"):
        first_step(grpo(folder, "async", reward_funcs=broken, reward_weights=[]))


@pytest.mark.slow
def test_the_functions_of_trl_work_unchanged(folder, tmp_path):
    theirs = pytest.importorskip("trl.rewards")
    functions = ["trl.rewards:think_format_reward", theirs.get_soft_overlong_punishment(8, 4)]
    data = rollouts.write(
        tmp_path / "p.jsonl", [{"prompt": [{"role": "user", "content": "b"}]}] * 5
    )
    settings = grpo(folder, "trl", reward_funcs=functions) | {"training.dataset": data}
    make_trainer(settings).train(1)
    for rollout in logged(settings, 1):
        assert rollout["reward"] == 0.5 * min((4 - len(rollout["completion_ids"])) / 4, 0)
