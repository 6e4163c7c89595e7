"""Distillation against full logits from two transformers models, and against TRL's loss."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minitrain import CheckpointError, ConfigError, DataError
from minitrain.config import from_settings
from minitrain.methods.distill.divergence import InTiles
from minitrain.methods.distill.store import store_top_k
from tests import reference, rollouts
from tests.families import FAMILIES
from tests.harness import (
    assert_same,
    command,
    flags,
    from_folder,
    layout,
    make_trainer,
    on_ranks,
    record,
    rows,
    run_cases,
    traced,
    train,
)
from tests.rollouts import IDS, assert_gradients_of, gradients, save_model

TEACHER = FAMILIES["qwen3"] | IDS | {"hidden_size": 48, "initializer_range": 0.3}


def models(folder, student=rollouts.MODEL, teacher=TEACHER):
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(16, size=20 * 16 + 1))
    return save_model(folder / "start", student), save_model(folder / "teacher", teacher)


def distill(folder, run="run", base=from_folder, **keys):
    table = {
        f"distill.{key}": x for key, x in ({"teacher": str(folder / "teacher")} | keys).items()
    }
    return base(folder, run) | {"objective.name": "distill", "training.local_batch_size": 2} | table


def plain(student, teacher, beta):
    """Per token, from log-probabilities."""
    kl = lambda p, q: F.kl_div(q, p, reduction="none", log_target=True).sum(-1)  # noqa: E731
    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = ((1 - beta) * student.exp() + beta * teacher.exp()).log()
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def check_step(settings, student, teacher, beta, temperature=1.0, ce_weight=0.0, k=None):
    trainer = make_trainer(settings)
    found, result = gradients(trainer, batch := trainer.next_batch())
    trainer.close()
    logits = [net(batch["input_ids"]).logits[..., :16] for net in (student, teacher)]
    ours, theirs = ((x / temperature).log_softmax(-1) for x in logits)
    if k:
        order = theirs.argsort(-1, descending=True)
        parts = (x.gather(-1, order).split([k, 16 - k], -1) for x in (ours, theirs))
        ours, theirs = (torch.cat([top, rest.logsumexp(-1, True)], -1) for top, rest in parts)
    loss, ce = (
        plain(ours, theirs.detach(), beta).mean(),
        F.cross_entropy(logits[0].mT, batch["labels"]),
    )
    ((1 - ce_weight) * loss + ce_weight * ce).backward()
    assert_gradients_of(student, found)
    assert (result.loss, result.metrics["ce_loss"]) == pytest.approx((loss.item(), ce.item()), 1e-5)


@pytest.mark.parametrize(
    "beta, temperature, ce_weight, sizes",
    [(0, 1, 0, (16, 16)), (1, 2, 0.3, (21, 16)), (0.3, 0.5, 0.5, (16, 21))],
)
def test_gradients_are_those_of_full_logits(tmp_path, beta, temperature, ce_weight, sizes):
    nets = models(
        tmp_path, *(t | {"vocab_size": n} for t, n in zip((rollouts.MODEL, TEACHER), sizes))
    )
    options = {"beta": beta, "temperature": temperature, "ce_weight": ce_weight}
    check_step(distill(tmp_path, **options), *nets, **options)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])  # the second cannot share a prompt
def test_on_policy_gradients_are_those_of_full_logits(tmp_path, family):
    student, teacher = models(tmp_path, teacher=FAMILIES[family] | IDS)
    settings = distill(tmp_path, base=rollouts.sampling, on_policy=True, temperature=1.5)
    found, _ = gradients(trainer := make_trainer(settings))
    trainer.close()
    terms = [
        plain(*(rollouts.distributions(net, rollout, 1.5) for net in (student, teacher)), 1)
        for rollout in rollouts.logged(settings, 1)
    ]
    torch.cat(terms).mean().backward()
    assert_gradients_of(student, found)


@pytest.mark.slow
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_the_divergence_and_its_gradient_equal_those_of_trl(beta):
    theirs = pytest.importorskip("trl.trainer.distillation_trainer")._chunked_divergence_loss
    torch.manual_seed(0)
    (hidden, other), (head, other_head) = torch.randn(2, 1, 30, 8), torch.randn(2, 40_000, 8)
    hidden.requires_grad_()
    expected, *_ = theirs(hidden, other, head, other_head, torch.ones(1, 30), beta, temperature=2.0)
    given = ((x[0] @ w.T / 2).log_softmax(-1) for x, w in ((hidden, head), (other, other_head)))
    found = InTiles.apply(*given, beta).mean()
    pairs = ([x, *torch.autograd.grad(x, hidden)] for x in (found, expected))
    torch.testing.assert_close(*pairs, rtol=1e-3, atol=1e-5)


def test_stored_top_k_gives_the_divergence_with_a_bucket_for_the_rest(tmp_path):
    nets = models(tmp_path)
    options = {"beta": 0.3, "temperature": 2.0, "ce_weight": 0.2}
    settings = distill(tmp_path, top_k_folder=str(tmp_path / "top"), top_k=3, **options)
    with pytest.raises(DataError, match="minitrain topk"):
        make_trainer(settings)
    on_ranks(2, store_top_k, from_settings(settings | layout(tp=2)))
    save_model(tmp_path / "teacher", TEACHER | {"num_hidden_layers": 1})
    with pytest.raises(DataError, match="before the teacher's weights changed"):
        make_trainer(settings)
    shutil.rmtree(tmp_path / "teacher")
    check_step(settings | {"data.shuffle": True}, *nets, k=3, **options)
    faults = {"distill.temperature": "temperature = 2.0", "training.seq_len": "lacks the tokens"}
    for key, message in faults.items():
        with pytest.raises(DataError, match=message):
            make_trainer(settings | {key: 8})
    with pytest.raises(ConfigError, match="not empty"):
        save_model(tmp_path / "teacher", TEACHER)
        store_top_k(from_settings(settings))


def test_with_every_id_stored_repacked_chats_train_as_with_the_teacher(tmp_path):
    models(tmp_path)
    chats = [
        {"prompt": r["prompt"][:6], "completion": r["target"]} for r in rollouts.records(0, 30)
    ]
    data = {
        "training.dataset": rollouts.write(tmp_path / "chats.jsonl", chats),
        "training.steps": 5,
    }
    data |= {"data.packing": "best_fit", "data.shuffle": True, "training.seq_len": 24}
    stored = distill(tmp_path, "stored", beta=0.5, top_k_folder=str(tmp_path / "top")) | data
    store_top_k(from_settings(stored))
    train(stored)
    train(live := distill(tmp_path, "live", beta=0.5) | data)
    assert rows(live)[-1]["epoch"] > 2
    np.testing.assert_allclose(*([row["loss"] for row in rows(x)] for x in (stored, live)), 1e-4)


def test_a_teacher_with_other_ids_is_refused(tmp_path):
    models(tmp_path)
    save_model(tmp_path / "other", TEACHER, letters=rollouts.LETTERS[::-1])
    with pytest.raises(
        ConfigError, match="'a' has the id 1 for the student, and 15 for the teacher"
    ):
        make_trainer(distill(tmp_path, teacher=str(tmp_path / "other")))
    reference.save_random_model(tmp_path / "bare", TEACHER | {"vocab_size": 12})
    with pytest.raises(ConfigError, match="more than a difference in padding"):
        make_trainer(distill(tmp_path, teacher=str(tmp_path / "bare")))


def test_a_teacher_that_has_changed_under_its_name_stops_a_resume(tmp_path):
    models(tmp_path)
    train((settings := distill(tmp_path) | {"checkpoint.enable": True}) | {"training.steps": 1})
    reference.save_random_model(tmp_path / "teacher", TEACHER | {"num_hidden_layers": 1})
    with pytest.raises(CheckpointError, match="other weights than when the run"):
        make_trainer(settings)


@pytest.mark.slow
def test_any_mesh_gives_the_gradients_of_one_process(tmp_path):
    """The student's ids split otherwise over TP than the teacher's, and only it has experts."""
    models(tmp_path, FAMILIES["qwen3_moe"] | IDS | {"vocab_size": 21}, TEACHER | {"vocab_size": 18})
    settings = distill(tmp_path, beta=0.4, temperature=2.0, ce_weight=0.1) | {"training.steps": 2}
    meshes = {"a": layout(tp=2, cp=2, ep=2), "b": layout(pp=2, ep=2), "c": layout(pp=2, tp=2)}
    cases = {k: [settings | x | {"job.dump_folder": str(tmp_path / k)}] for k, x in meshes.items()}
    expected = traced(1, settings)
    for found in run_cases(4, record, cases).values():
        assert_same(found, expected)


@pytest.mark.slow
def test_an_exact_run_with_a_teacher_of_experts_is_bitwise_identical_under_ep(tmp_path):
    models(tmp_path, *(FAMILIES["qwen3_moe"] | IDS | {"hidden_size": n} for n in (32, 48)))
    runs = [
        distill(tmp_path, name, rollouts.sampling, on_policy=True) | {"training.exact": True}
        for name in "ab"
    ]
    on_ranks(1, train, runs[0])
    on_ranks(2, train, runs[1] | layout(ep=2))
    assert rows(runs[0])[-1]["weights_hash"] == rows(runs[1])[-1]["weights_hash"]


@pytest.mark.slow
def test_verify_runs_with_a_stand_in_for_the_teacher(tmp_path):
    models(tmp_path)
    settings = distill(tmp_path, base=rollouts.sampling, on_policy=True) | layout(cp=2)
    status, output = command("verify", "--world-size=2", *flags(settings))
    assert status == 0 and "Verified" in output, output


def test_a_run_teaches_only_by_a_checkpoint_that_stays_the_same(tmp_path):
    models(tmp_path)
    train(teaching := from_folder(tmp_path, "big") | {"training.steps": 1})
    with pytest.raises(ConfigError, match=r"can change. Give .*step-1"):
        make_trainer(distill(tmp_path, teacher=str(tmp_path / "big")))
    settings = distill(tmp_path, teacher=str(tmp_path / "big/last/step-1"))
    train(settings | {"checkpoint.enable": True, "training.steps": 1})
    train(teaching | {"optimizer.lr": 0.1})
    with pytest.raises(CheckpointError, match="other weights than when the run"):
        make_trainer(settings | {"checkpoint.enable": True})


def test_a_teacher_with_a_shorter_context_is_named(tmp_path, caplog, capsys):
    models(tmp_path, teacher=TEACHER | {"max_position_embeddings": 8})
    make_trainer(distill(tmp_path)).close()
    assert "teacher's context of 8" in caplog.text + "".join(capsys.readouterr())
