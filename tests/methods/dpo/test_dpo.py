"""DPO against a plain loop over two transformers models, and against TRL."""

import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from minitrain.errors import ConfigError, DataError
from minitrain.tools import evaluate
from minitrain.training import DPO
from tests import reference
from tests.data.conftest import train_backend
from tests.harness import (
    ROOT,
    command,
    curve,
    flags,
    from_folder,
    layout,
    make_trainer,
    on_ranks,
    rows,
    train,
)
from tests.methods.lora.test_peft import with_peft

BETA, BATCH, STEPS = 0.5, 5, 4
MODEL = reference.LLAMA | {"num_hidden_layers": 2}
KEYS = ("loss", "margin", "chosen_log_ratio", "grad_norm")


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def random_pairs(seed, count):
    """Capitals, whose bytes are in the tiny vocabulary. Batches of them come in several widths."""
    random = np.random.default_rng(seed)
    word = lambda n: "".join(map(chr, random.integers(65, 91, random.integers(2, n))))  # noqa: E731
    return [{"prompt": word(8), "chosen": word(18), "rejected": word(14)} for _ in range(count)]


PAIRS, HELD_OUT = random_pairs(0, BATCH * STEPS), random_pairs(1, 7)


def log_prob(model, prompt, answer):
    ids = torch.tensor([*(prompt + answer).encode()])
    losses = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    return -losses[-len(answer) :].sum()


def log_ratios(net, frozen, pairs):
    """Of the chosen and of the rejected answers, each run alone."""

    def ratio(*texts):
        return log_prob(net, *texts) - log_prob(frozen, *texts)

    return (torch.stack([ratio(p["prompt"], p[k]) for p in pairs]) for k in ("chosen", "rejected"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The folder, each step's `KEYS`, and the last validation."""
    folder = tmp_path_factory.mktemp("dpo")
    return folder, *plain_loop(reference.save_random_model(folder / "start", MODEL, tokenizer=True))


def plain_loop(net):
    frozen, steps = copy.deepcopy(net).requires_grad_(False), []
    groups = [
        {"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in net.parameters()
    ]  # fmt: skip
    optimizer = reference.adamw(groups)
    for first in range(0, len(PAIRS), BATCH):
        chosen, rejected = log_ratios(net, frozen, PAIRS[first : first + BATCH])
        optimizer.zero_grad()
        (loss := -F.logsigmoid(BETA * (chosen - rejected)).mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        steps.append([x.item() for x in (loss, (chosen - rejected).mean(), chosen.mean(), norm)])
    chosen, rejected = log_ratios(net.requires_grad_(False), frozen, HELD_OUT)
    margins = chosen - rejected
    validation = {
        "val_loss": -F.logsigmoid(BETA * margins).mean().item(),
        "val_margin": margins.mean().item(),
        "val_accuracy": (margins > 0).double().mean().item(),
        "val_chosen_log_ratio": chosen.mean().item(),
        "val_rewards/chosen": BETA * chosen.mean().item(),
        "val_rewards/rejected": BETA * rejected.mean().item(),
        "val_rewards/margins": BETA * margins.mean().item(),
        "val_rewards/accuracies": (margins > 0).double().mean().item(),
    }
    for side in ("chosen", "rejected"):
        log_probs = [log_prob(net, pair["prompt"], pair[side]).item() for pair in HELD_OUT]
        validation[f"val_logps/{side}"] = np.mean(log_probs)
    return steps, validation


def settings_of(folder, run):
    return from_folder(folder, run) | {
        "objective.name": "dpo",
        "objective.beta": BETA,
        "training.dataset": write(folder / "pairs.jsonl", PAIRS),
        "training.steps": STEPS,
        "training.seq_len": 24,
        "training.global_batch_size": BATCH,
        "training.local_batch_size": 2,
        "validation.enable": True,
        "validation.dataset": write(folder / "other.jsonl", HELD_OUT),
        "checkpoint.enable": True,
    }


def assert_as_plain(settings, plain):
    _, steps, validation = plain
    np.testing.assert_allclose(curve(settings, KEYS), steps, rtol=1e-4, atol=2e-5)
    found = {name: value for name, value in rows(settings)[-1].items() if name.startswith("val_")}
    assert found == pytest.approx(validation, abs=1e-4)


@pytest.fixture(scope="module")
def finished(plain):
    """A run that was stopped and resumed."""
    settings = settings_of(plain[0], "finished")
    train(settings | {"training.steps": 2})
    train(settings)
    return settings


@pytest.mark.slow
def test_an_adapter_trains_as_in_peft_with_its_starting_values_as_the_reference(tmp_path):
    net = with_peft(tmp_path, MODEL, target_modules="all-linear").train()
    reference.save_byte_tokenizer(tmp_path / "start")
    settings = settings_of(tmp_path, "run") | {"lora.from_pretrained": str(tmp_path / "adapter")}
    on_ranks(2, train, settings | layout(tp=2) | {"training.steps": 2, "validation.freq": 3})
    on_ranks(1, train, settings)
    assert_as_plain(settings, (tmp_path, *plain_loop(net)))


def test_a_resumed_run_keeps_the_starting_model_as_its_reference(plain, finished):
    assert rows(finished)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert_as_plain(finished, plain)


@pytest.mark.slow
@pytest.mark.parametrize("first, second", [({"pp": 2}, {"cp": 2}), ({"tp": 2}, {})])
def test_a_run_moves_between_meshes(plain, first, second):
    settings = settings_of(plain[0], "-".join(first))
    on_ranks(2, train, settings | layout(**first) | {"training.steps": 2})
    on_ranks(2, train, settings | layout(**second))
    assert_as_plain(settings, plain)


def branch(finished, folder):
    path = Path(finished["job.dump_folder"], "checkpoint", "step-2")
    return finished | {"job.dump_folder": str(folder), "checkpoint.initial_load_path": str(path)}


def test_a_run_from_weights_takes_those_as_its_reference(finished, tmp_path):
    trainer = make_trainer(branch(finished, tmp_path) | {"objective.z_loss_weight": 0.1})
    trainer.objective = DPO(beta=2.0)  # a script's own inherits the reference
    result = trainer.train_step()
    assert result.loss == pytest.approx(math.log(2), abs=1e-4)
    assert result.metrics["z_loss"] > 0
    batch = trainer.next_batch()
    batch["input_ids"][3, 0] += 1
    with pytest.raises(DataError, match=r"no reference for pairs\.jsonl#8\."):
        trainer.forward_backward(batch)
    trainer.close()


class OwnLoss(DPO):
    def sums(self, predictions, batch):
        return dict.fromkeys((*KEYS[:3], "accuracy"), predictions.cross_entropy)


class OwnTerms(DPO):
    terms = {key: DPO.terms[key] for key in (*KEYS[:3], "accuracy")}  # noqa: RUF012


def test_a_subclass_need_not_know_of_trls_metrics(plain, tmp_path):
    trainer = make_trainer(settings_of(plain[0], tmp_path) | {"validation.enable": False})
    for kind in (OwnLoss, OwnTerms):
        trainer.objective = kind()
        assert ("logps/rejected" in trainer.train_step().metrics) == (kind is OwnLoss)
    trainer.close()


def test_a_microbatchs_pairs_are_packed_into_one_sequence(plain, tmp_path):
    pairs = [{"prompt": "AB", "chosen": "C" * n, "rejected": "D" * n} for n in (3, 4, 66, 2, 11)]
    settings = settings_of(plain[0], "narrow") | {
        "validation.enable": False,
        "training.seq_len": 96,
    }
    trainer = make_trainer(settings | {"training.dataset": write(tmp_path / "p.jsonl", pairs)})
    widths, embedding = [], trainer.model.model.embed_tokens
    embedding.register_forward_pre_hook(lambda _, given: widths.append([*given[0].shape]))
    trainer.train_step()
    trainer.close()
    assert widths == [[1, 32], [1, 144], [1, 32]]  # unpacked, the second would be [2, 144]


def test_a_resume_takes_known_pairs_and_refuses_new_ones(plain, finished, tmp_path):
    resumed = branch(finished, tmp_path / "run")
    resumed |= {"checkpoint.initial_load_model_only": False, "checkpoint.allow_data_change": True}
    for key, known in {"training.dataset": PAIRS, "validation.dataset": HELD_OUT}.items():
        more = write(tmp_path / "more.jsonl", known + random_pairs(2, 1))
        with pytest.raises(DataError, match=rf"no reference for more\.jsonl#{len(known)}\."):
            make_trainer(resumed | {key: more})
    train(longer := resumed | {"training.seq_len": 32})
    np.testing.assert_allclose(curve(longer, KEYS), plain[1][2:], rtol=1e-4, atol=2e-5)


def test_evaluate_reads_the_reference_from_a_checkpoint(plain, finished):
    report = evaluate.evaluate([finished["job.dump_folder"]])
    assert report["metrics"] == pytest.approx(plain[2], abs=1e-4)
    data = f"--validation.dataset={finished['validation.dataset']}"
    evaluate.evaluate(
        [
            finished["job.dump_folder"],
            data,
            "--objective.name=next_token",
            "--validation.text_column=chosen",
        ]
    )
    with pytest.raises(ConfigError, match="a checkpoint of a run with that objective"):
        evaluate.evaluate(
            [
                str(plain[0] / "start"),
                data,
                "--objective.name=dpo",
                f"--model.hf_assets_path={finished['job.dump_folder']}/checkpoint/step-2/tokenizer",
            ]
        )


@pytest.mark.slow
def test_verify_runs_on_pairs(plain):
    settings = settings_of(plain[0], "verify") | layout(cp=2) | {"data.document_masks": True}
    status, output = command("verify", "--world-size=2", *flags(settings))
    assert status == 0 and "Verified" in output, output


CHATML = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["messages", "implicit", "strings"])
def test_losses_equal_those_of_trl(tmp_path, form):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    lines = (ROOT / "examples" / "preferences.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines[: BATCH * STEPS]]
    if form == "implicit":
        records = [{k: r["prompt"] + r[k] for k in ("chosen", "rejected")} for r in records]
    elif form == "strings":  # the space merges with the next token in only some answers
        records = [{k: r[k][0]["content"] + " " * (k == "prompt") for k in r} for r in records]
    reference.save_random_model(start := tmp_path / "start", reference.LLAMA | {"vocab_size": 600})
    named = {"bos_token": "<s>", "eos_token": "<|end|>", "pad_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=train_backend("byte-level"), chat_template=CHATML, **named
    )
    tokenizer.save_pretrained(start)

    settings = settings_of(tmp_path, "run") | {"training.seq_len": 96, "validation.enable": False}
    write(tmp_path / "pairs.jsonl", records)
    train(settings | {"optimizer.weight_decay": 0.0})

    arguments = trl.DPOConfig(
        tmp_path / "trl", beta=BETA, max_steps=STEPS, per_device_train_batch_size=BATCH,
        learning_rate=1e-2, lr_scheduler_type="constant", adam_beta2=0.95, adam_epsilon=1e-2,
        train_sampling_strategy="sequential", logging_steps=1, save_strategy="no", report_to=[],
        use_cpu=True, bf16=False, gradient_checkpointing=False,
    )  # fmt: skip
    theirs = trl.DPOTrainer(
        reference.load(start), reference.load(start), arguments,
        train_dataset=datasets.Dataset.from_list(records), processing_class=tokenizer,
    )  # fmt: skip
    theirs.train()
    keys = ["loss", "grad_norm", "rewards/margins"]
    keys += [f"{kind}/{side}" for kind in ("rewards", "logps") for side in ("chosen", "rejected")]
    expected = [[row[key] for key in keys] for row in theirs.state.log_history[:STEPS]]
    found = curve(settings, keys)
    print(form, found, np.array(expected), sep="\n")
    np.testing.assert_allclose(found, expected, rtol=2e-4, atol=5e-5)
