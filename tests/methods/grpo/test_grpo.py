"""GRPO against a plain loop over a transformers model, and against TRL, on the run's rollouts."""

import copy
import itertools
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from minitrain import CheckpointError, ConfigError, DataError, Trainer, load_config
from minitrain.tools import evaluate, plan, preview
from tests import harness, rollouts
from tests.families import FAMILIES
from tests.harness import command, flags, layout, make_trainer, message_of, on_ranks, rows, train
from tests.rollouts import GENERATIONS, LONGEST, PROMPTS, drawn, gradients, grpo, logged, records


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    rollouts.save_model(folder / "start", template=rollouts.TEMPLATE)
    return folder


def rewards_of(found, step):
    targets = [r["target"] for r in records()[PROMPTS * (step - 1) :] for _ in range(GENERATIONS)]
    texts = ["".join(rollouts.LETTERS[n - 1] for n in r["completion_ids"] if n) for r in found]
    first = rollouts.shares_letters(texts, targets)
    second = rollouts.is_short(*([r[key] for r in found] for key in ("prompt", "completion_ids")))
    return torch.tensor([a + 0.5 * (b or 0) for a, b in zip(first, second)]).view(-1, GENERATIONS)


def second_step(settings, net):
    """Its gradients and result. `net` gets the weights from before it."""
    trainer = make_trainer(settings)
    gradients(trainer)
    net.load_state_dict({k: x.full_tensor() for k, x in trainer.model.named_parameters()})
    found = gradients(trainer)
    trainer.close()
    return found


OPTIONS = [
    {"loss_type": "dapo", "scale_rewards": "group", "beta": 0.0},
    {"loss_type": "grpo", "scale_rewards": "batch", "beta": 2.0},
    {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 2.0},
    {
        "loss_type": "dapo",
        "scale_rewards": "group",
        "beta": 2.0,
        "mask_truncated_completions": True,
    },
]


@pytest.mark.parametrize(
    "options", OPTIONS, ids=lambda options: "-".join(map(str, options.values()))
)
def test_gradients_and_metrics_are_those_of_a_plain_loop(folder, options):
    start = rollouts.reference.load(folder / "start")
    settings, net = grpo(folder, **options), copy.deepcopy(start)
    found, result = second_step(settings, net)
    rewards = rewards_of(sampled := logged(settings, 2), 2)
    scale = {"group": rewards.std(1, keepdim=True) + 1e-4, "batch": rewards.std() + 1e-4, "none": 1}
    advantages = (
        (rewards - rewards.mean(1, keepdim=True)) / scale[options["scale_rewards"]]
    ).flatten()
    terms, kls, entropies = [], [], []
    for rollout, advantage in zip(sampled, advantages):
        own = drawn(net, rollout)
        np.testing.assert_allclose(rollout["log_probs"], own.detach(), atol=1e-4)
        if not (options.get("mask_truncated_completions") and rollout["truncated"]):
            gap = drawn(start, rollout).detach() - own
            kls.append(gap.exp() - gap - 1)
            terms.append((own - own.detach()).exp() * (options["beta"] * kls[-1] - advantage))
            entropies.append(-((x := rollouts.distributions(net, rollout)).exp() * x).sum(-1))
    loss = {
        "dapo": torch.cat(terms).mean(),
        "grpo": sum(term.mean() for term in terms) / len(sampled),
        "dr_grpo": torch.cat(terms).sum() / (len(sampled) * LONGEST),
    }[options["loss_type"]]
    loss.backward()
    rollouts.assert_gradients_of(net, found)

    truncated = [r["completion_ids"][-1] != 0 for r in sampled]
    expected = {
        "reward": rewards.mean(),
        "reward_std": rewards.std(1).mean(),
        "frac_reward_zero_std": (rewards.std(1) == 0).float().mean(),
        "completions/mean_length": np.mean([len(r["completion_ids"]) for r in sampled]),
        "completions/clipped_ratio": np.mean(truncated),
        "entropy": torch.cat(entropies).mean().detach(),
        "sampling/sampling_logp_difference/mean": 0,
    } | ({"kl": torch.cat(kls).mean().detach()} if options["beta"] else {})
    assert 0 < sum(truncated) < len(sampled) and result.loss == pytest.approx(loss.item(), abs=1e-5)
    for name, value in expected.items():
        assert result.metrics[name] == pytest.approx(float(value), rel=1e-3, abs=2e-6), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", OPTIONS, ids=lambda options: "-".join(map(str, options.values()))
)
def test_gradients_equal_those_of_trl_on_the_same_rollouts(folder, tmp_path, options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    settings, net = grpo(folder, **options), rollouts.reference.load(folder / "start")
    found, _ = second_step(settings, net)
    sampled, theirs = logged(settings, 2), {}
    arguments = trl.GRPOConfig(
        tmp_path, max_steps=1, per_device_train_batch_size=GENERATIONS,
        gradient_accumulation_steps=PROMPTS, num_generations=GENERATIONS,
        max_completion_length=LONGEST,
        temperature=rollouts.TEMPERATURE, reward_weights=[1.0, 0.5], shuffle_dataset=False,
        max_grad_norm=0, save_strategy="no", report_to=[], use_cpu=True, bf16=False,
        gradient_checkpointing=False, **options,
    )  # fmt: skip
    trainer = trl.GRPOTrainer(
        net, [rollouts.shares_letters, rollouts.is_short], arguments,
        train_dataset=datasets.Dataset.from_list(records()[PROMPTS : 2 * PROMPTS]),
        rollout_func=lambda prompts, _: {
            "logprobs": None,
            **{key: [r[key] for r in sampled] for key in ("prompt_ids", "completion_ids")},
        },
    )  # fmt: skip
    trainer.create_optimizer().register_step_pre_hook(
        lambda *_: theirs.update({name: p.grad.clone() for name, p in net.named_parameters()})
    )
    trainer.train()  # its reference is the folder that `net` was loaded from
    for name, gradient in theirs.items():
        assert (found[name] - gradient).norm() <= 2e-4 * gradient.norm(), name
    assert theirs.keys() == found.keys()


def exact(folder, run, **keys):
    held_out = rollouts.write(folder / "other.jsonl", records(1, 4))
    return grpo(folder, run, beta=0.5, **keys) | {
        "training.exact": True,
        "training.steps": 4,
        "checkpoint.enable": True,
        "validation.dataset": held_out,
    }


@pytest.fixture(scope="module")
def unbroken(folder):
    on_ranks(1, train, settings := exact(folder, "unbroken"))
    return settings


def test_a_resume_on_other_meshes_has_the_same_rollouts_weights_and_reference(folder, unbroken):
    settings = exact(folder, "moved")
    on_ranks(2, train, settings | layout(pp=2) | {"training.steps": 2})
    on_ranks(2, train, settings)
    assert all(logged(settings, step) == logged(unbroken, step) for step in range(1, 5))
    assert logged(settings, 4, "validation") == logged(unbroken, 4, "validation")
    for key in ("weights_hash", "kl", "reward"):
        assert [row[key] for row in rows(settings)] == [row[key] for row in rows(unbroken)]
    assert rows(settings)[0]["kl"] == 0 < rows(settings)[-1]["kl"]


def test_a_reference_cannot_be_added_to_a_run_under_way(folder):
    train(settings := grpo(folder, "late") | {"checkpoint.enable": True, "training.steps": 1})
    with pytest.raises(CheckpointError, match="lacks the starting model"):
        make_trainer(settings | {"grpo.beta": 0.1, "training.steps": 2})


def test_a_finished_run_refuses_settings_that_it_could_not_use(folder):
    train(settings := grpo(folder, "done") | {"checkpoint.enable": True, "training.steps": 1})
    with pytest.raises(ConfigError, match=r"change of grpo\.loss_type and rollout\.temperature"):
        train(settings | {"grpo.loss_type": "dr_grpo", "rollout.temperature": 2})


def test_a_model_in_eval_mode_still_samples_as_in_training(folder):
    runs = [grpo(folder, name) for name in ("train mode", "eval mode")]
    for settings, mode in zip(runs, (True, False)):
        (trainer := make_trainer(settings)).model.train(mode)
        trainer.train(steps=1)
    assert logged(runs[0], 1) == logged(runs[1], 1) != []


def test_choices_that_the_model_is_not_shown_are_named(folder, tmp_path, caplog):
    data = rollouts.write(tmp_path / "q.jsonl", [{"question": "abc", "choices": ["a", "b"]}])
    preview.main(flags(grpo(folder) | {"training.dataset": data}))
    assert 'column "choices" is not shown' in caplog.text


def test_evaluate_repeats_the_validation_but_imports_no_code_on_a_folders_word(folder, unbroken):
    run, names = unbroken["job.dump_folder"], ",".join(unbroken["grpo.reward_funcs"])
    with pytest.raises(ConfigError, match=r"add --grpo\.reward_funcs tests"):
        evaluate.evaluate([run])
    report = evaluate.evaluate([run, "--grpo.reward_funcs", names])
    assert report["metrics"]["val_reward"] == pytest.approx(rows(unbroken)[-1]["val_reward"])
    found, expected = report["rollouts"], logged(unbroken, 4, "validation")
    assert [r["completion_ids"] for r in found] == [r["completion_ids"] for r in expected]


def test_evaluate_gives_any_model_its_pass_at_k(folder):
    settings = {k: v for k, v in grpo(folder).items() if k.startswith(("objective", "rollout"))}
    settings |= {"validation.dataset": str(folder / "prompts.jsonl"), "grpo.reward_funcs": "regex"}
    settings |= {"grpo.reward_kwargs.pattern": "[ab]", "rollout.num_generations": 4}
    report = evaluate.evaluate([str(folder / "start"), *flags(settings)])
    passed = np.array([bool({*"ab"} & {*r["completion"]}) for r in report["rollouts"]]).reshape(
        20, 4
    )
    for k in (1, 2, 4):
        expected = np.mean(
            [passed[:, c].any(1) for c in map(list, itertools.combinations(range(4), k))]
        )
        assert 0 < expected < 1 and report["metrics"][f"val_pass@{k}"] == pytest.approx(expected)
    greedy = settings | {"rollout.num_generations": 1, "rollout.temperature": 0}
    net = rollouts.reference.load(folder / "start")
    for rollout in evaluate.evaluate([str(folder / "start"), *flags(greedy)])["rollouts"]:
        assert rollouts.distributions(net, rollout).argmax(-1).tolist() == rollout["completion_ids"]


def test_a_chat_goes_through_the_template_and_rewards_get_messages(folder, tmp_path):
    seen = []

    def watch(prompts, completions, context, trainer_state, **_):
        seen.append((prompts[0], completions[0], context[0], trainer_state.global_step))
        return [0.1] * len(prompts)

    question = [{"role": "user", "content": "bc"}]
    data = [
        {"prompt": question, "context": "hidden"},
        {"prompt": "bc", "system": "dd"},
        {"messages": [*question, {"role": "assistant", "content": "eee"}]},
        {"question": "bc"},
        {"prompt": "bc", "label": False},
    ]
    settings = grpo(folder, str(tmp_path), reward_funcs=watch, reward_weights=[])
    config = load_config(settings | {"training.dataset": "builtin", "training.steps": 1})
    [row] = Trainer(config, train_dataset=data).train()
    found = logged(settings, 1)
    as_text = [
        "".join(rollouts.LETTERS[n - 1] for n in r["prompt_ids"]) for r in found[::GENERATIONS]
    ]
    assert as_text == ["obca", "nddobca", "obca", "obca", "bc"]
    assert seen[0] == (
        question,
        [{"role": "assistant", "content": found[0]["completion"]}],
        "hidden",
        0,
    )
    assert seen[4][::2] == ("bc", None)
    assert found[0]["completion_ids"] != found[2 * GENERATIONS]["completion_ids"]
    # Equal rewards of 0.1 leave no residue for the deviation to blow up.
    assert row["grad_norm"] == 0 and {r["advantage"] for r in found} == {0}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"rollout.top_p": 0.9}, "not be the sampled one"),
        ({"rollout.top_k": 5}, "not be the sampled one"),
        ({"rollout.temperature": 0}, "would be the same"),
        ({"rollout.num_generations": 1}, "no others"),
        ({"rollout.max_completion_length": 24}, "no room for a prompt"),
        (
            {"rollout.max_completion_length": 23},
            "seq_len = 24 beside rollout.max_completion_length",
        ),
        ({"grpo.reward_weights": [1.0]}, "one for each"),
        ({"grpo.reward_funcs": ["exact_answer", "length"]}, "exact_answer needs 'answer'"),
        ({"grpo.reward_kwargs.target": "a"}, "a column already"),
        ({"objective.name": "next_token"}, "does nothing"),
    ],
)
def test_what_would_go_wrong_is_refused_at_start_up(folder, changes, message):
    with pytest.raises((ConfigError, DataError), match=message):
        make_trainer(grpo(folder, "refused") | changes)


def test_a_long_prompt_is_named_and_left_out_but_never_truncated(folder, tmp_path, caplog, capsys):
    data = rollouts.write(
        tmp_path / "p.jsonl", [{"prompt": "a" * 17}, {"prompt": "b" * 16, "x": 1}]
    )
    preview.main([*flags(grpo(folder) | {"training.dataset": data}), "-n", "2"])
    assert "1 of 2 prompts are too long" in caplog.text and "needs 25" in caplog.text
    output = capsys.readouterr().out
    assert output.count("b" * 16 + "[[...]]") == 2 and '"x": 1' in output


def test_another_runs_rollouts_are_set_aside(folder):
    train(settings := grpo(folder, "twice") | {"training.steps": 2})
    first = logged(settings, 1)
    train(settings | {"training.steps": 1, "training.seed": 1})
    run = Path(settings["job.dump_folder"])
    assert [path.name for path in (run / "rollouts").iterdir()] == ["step-1.jsonl"]
    kept = (run / "earlier_runs/1/rollouts/step-1.jsonl").read_text().splitlines()
    assert list(map(json.loads, kept)) == first != logged(settings, 1)


def test_plan_counts_the_samplers_copy_and_refuses_one_that_does_not_fit():
    settings = {"model.flavor": "70B", "objective.name": "grpo", "grpo.reward_funcs": "length"}
    arguments = [
        *flags(settings | {"training.local_batch_size": 1}),
        "--world-size=256",
        "--parallelism.tensor_parallel_degree=2",  # which does not divide a group's width
        "--device=H100",
    ]
    [(message, output)] = on_ranks(1, harness.logged, message_of, plan.main, arguments)
    # 70,553,706,496 parameters in bfloat16.
    assert (
        re.search(r"sampler's copy +131\.42 GiB", output) and "131.42 GiB, and a device" in message
    )


def three_steps(settings):
    trainer = make_trainer(settings)
    results = [trainer.train_step() for _ in range(3)]
    trainer.close()
    return [r.metrics["sampling/sampling_logp_difference/mean"] for r in results], results[
        -1
    ].grad_norm


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "lora"])
def test_the_sampler_has_the_weights_as_they_now_are(tmp_path, family):
    rollouts.save_model(tmp_path / "start", FAMILIES.get(family, rollouts.MODEL) | rollouts.IDS)
    changes = {"lora.rank": 2} if family == "lora" else {"moe.bias_update_rate": 0.1}
    gaps, norm = three_steps(grpo(tmp_path, beta=0.1) | changes)
    assert max(gaps) < 2e-5 and math.isfinite(norm) and norm > 0


@pytest.mark.slow
def test_verify_and_replay_work_with_rollouts(folder, unbroken):
    settings = exact(folder, "verify") | layout(tp=2)
    status, output = command("verify", "--world-size=2", *flags(settings))
    assert status == 0 and "bitwise identical to those" in output, output
    status, output = command("replay", unbroken["job.dump_folder"])
    assert status and "add --import" in output, output
    trusted = [f"--import={name}" for name in unbroken["grpo.reward_funcs"]]
    status, output = command("replay", unbroken["job.dump_folder"], *trusted, NGPU=2)
    assert status == 0 and "Steps 1 to 4 repeat" in output and "a script" not in output, output
