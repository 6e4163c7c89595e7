"""With no key set for it, a run keeps its weights, and trains what was meant."""

import json
import math
import shutil

import pytest
import torch.nn.functional as F

from minitrain import Trainer
from minitrain.checkpoint.manifest import Manifest
from minitrain.config import from_settings
from minitrain.guards import memory
from minitrain.training import Hook
from tests import reference
from tests.data.conftest import train_backend
from tests.harness import (
    DEEPSEEK,
    assert_same,
    errors_of,
    from_folder,
    logged,
    make_trainer,
    message_of,
    on_ranks,
    rows,
    sizes,
    tiny,
    train,
    trained,
)

UNSET = {"optimizer.lr": None, "lr_scheduler.warmup_steps": None}


def refusal(settings):
    return on_ranks(1, message_of, train, settings)[0]


def saved(folder):
    return sorted(path.name for path in folder.glob("step-*"))


def stop_after_two(settings):
    trainer = make_trainer(settings)
    trainer.add_writer(lambda step, _: step == 1 and trainer.request_stop())
    trainer.train()


@pytest.mark.slow
def test_a_stopped_run_goes_on_from_last_as_its_message_says(tmp_path):
    settings = tiny(tmp_path)
    [(_, log)] = on_ranks(1, logged, stop_after_two, settings)
    assert "--checkpoint.folder last" in log and saved(tmp_path / "run/last") == ["step-2"]
    resumed = trained(1, settings | {"checkpoint.folder": "last"})
    assert_same(resumed, trained(1, tiny(tmp_path, run="unbroken")), tolerance=0)


def test_only_a_written_false_saves_nothing(tmp_path):
    off = {"checkpoint.enable": False}
    trained(1, tiny(tmp_path) | off)
    assert not list(tmp_path.glob("run/*/step-*"))
    on_ranks(1, stop_after_two, tiny(tmp_path) | off | {"checkpoint.last_save_in_hf": True})
    assert (tmp_path / "run/hf/model.safetensors").exists()


@pytest.mark.slow
def test_a_plain_run_leaves_the_checkpoints_of_another_alone(tmp_path):
    saving = tiny(tmp_path) | {"checkpoint.interval": 2}
    trained(1, saving)
    first = Manifest.read(tmp_path / "run/checkpoint/step-3").run_id
    trained(1, tiny(tmp_path) | {"training.seed": 1})
    trained(1, saving | {"training.steps": 4})
    assert Manifest.read(tmp_path / "run/checkpoint/step-4").run_id == first
    assert [row["step"] for row in rows(saving)] == [1, 2, 3, 4]


@pytest.mark.slow
def test_going_back_keeps_the_later_records(tmp_path):
    settings = tiny(tmp_path) | {"checkpoint.interval": 1}
    trained(1, settings)
    before, back = rows(settings), settings | {"checkpoint.load_step": 1}
    on_ranks(1, verdict, back)
    assert rows(settings) == before
    trained(1, back | {"optimizer.lr": 0.1})
    superseded = (tmp_path / "run/metrics.superseded.jsonl").read_text().splitlines()
    assert list(map(json.loads, superseded)) == before[1:]
    assert [row["lr"] for row in rows(settings)] == [0.01, 0.1, 0.1]


def verdict(settings):
    return logged(message_of, lambda: make_trainer(settings).close())


def test_a_finished_run_refuses_settings_that_it_would_not_use(tmp_path):
    settings = tiny(tmp_path) | {"checkpoint.enable": True}
    trained(1, settings)
    assert "optimizer.lr would do nothing" in refusal(settings | {"optimizer.lr": 0.1})
    assert "past the end" in refusal(settings | {"training.steps": 2})
    assert refusal(settings | {"checkpoint.last_save_in_hf": True}) == "nothing was raised"


def test_a_run_from_its_own_last_weights_cannot_replace_them(tmp_path):
    trained(1, tiny(tmp_path))
    again = {"checkpoint.initial_load_path": str(tmp_path / "run/last/step-3")}
    assert "another job.dump_folder" in refusal(tiny(tmp_path) | again)


@pytest.mark.slow
def test_only_an_edited_config_is_moved_aside(tmp_path):
    settings = tiny(tmp_path) | {"checkpoint.enable": True}
    for steps in (1, 2):
        trained(1, settings | {"training.steps": steps})
    assert not list(tmp_path.glob("run/config.edited*"))
    path = tmp_path / "run/config.toml"
    path.write_text(edited := "# the good one\n" + path.read_text())
    trained(1, settings)
    assert (tmp_path / "run/config.edited-1.toml").read_text() == edited


class FailsAtTheEnd(Hook):
    def after_step(self, trainer, result):
        if trainer.is_last_step:
            raise ValueError("in a hook")


def fail_at_the_end(settings):
    trainer = make_trainer(settings)
    trainer.add_hook(FailsAtTheEnd())
    with pytest.raises(ValueError, match="in a hook"):
        trainer.train()


def test_a_hook_that_fails_after_the_last_step_loses_no_weights(tmp_path):
    on_ranks(1, fail_at_the_end, tiny(tmp_path))
    assert saved(tmp_path / "run/last") == ["step-3"]


def test_a_missing_tokenizer_folder_is_named_with_token_files_too(tmp_path):
    settings = tiny(tmp_path) | {"model.hf_assets_path": f"{tmp_path}/nowhere"}
    [(message, log)] = on_ranks(1, verdict, settings)
    assert message == "nothing was raised" and "exports will have none" in log


def test_a_resume_refuses_other_starting_weights_but_not_moved_ones(tmp_path):
    net = reference.save_random_model(tmp_path / "start", reference.LLAMA)
    settings = from_folder(tmp_path) | {"checkpoint.enable": True}
    trained(1, settings)
    settings["training.steps"] = 4
    net.save_pretrained(tmp_path / "moved", max_shard_size="50KB")
    net.lm_head.weight.data *= 2
    net.save_pretrained(tmp_path / "start")
    assert "model.from_pretrained = " in refusal(settings)
    other = {"checkpoint.initial_load_path": str(tmp_path / "copy")}
    shutil.copytree(tmp_path / "run/checkpoint/step-3", tmp_path / "copy")
    moved = settings | {"model.from_pretrained": str(tmp_path / "moved")}
    assert "checkpoint.initial_load_path = " in refusal(moved | other)
    assert refusal(moved) == "nothing was raised"


def test_a_run_does_not_export_over_its_own_base(tmp_path):
    reference.save_random_model(tmp_path / "run/hf", reference.LLAMA)
    own = {"model.from_pretrained": str(tmp_path / "run/hf"), "checkpoint.last_save_in_hf": True}
    assert "another job.dump_folder" in refusal(from_folder(tmp_path) | own | {"lora.rank": 2})


def with_little_memory(settings):
    needed = 12 * 4 * make_trainer(settings).info.n_parameters // 3  # weights, gradients, moments
    memory.host_memory = lambda: int(1.2 * needed)
    make_trainer(settings)
    make_trainer(settings | {"checkpoint.async_mode": "async"})


def test_the_async_copy_is_counted_at_start_up(tmp_path):
    assert "checkpoint.async_mode" in errors_of(1, with_little_memory, tiny(tmp_path))[0]


def resolved(cases):
    found = []
    for settings in cases:
        trainer, log = logged(make_trainer, settings)
        config = trainer.config
        rates = config.optimizer.lr, config.lr_scheduler.warmup_steps, config.moe.bias_update_rate
        found.append((*rates, next(line for line in log.splitlines() if line.startswith("lr"))))
    return found


def test_the_defaults_follow_the_weights_the_objective_and_the_length(tmp_path):
    reference.save_random_model(tmp_path / "start", reference.DEEPSEEK, tokenizer=True)
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text(json.dumps({"prompt": "A", "chosen": "B", "rejected": "C"}))
    loaded = from_folder(tmp_path) | UNSET | {"training.steps": 16}
    dpo = {"objective.name": "dpo", "training.dataset": str(pairs)}
    new = tiny(tmp_path, DEEPSEEK) | UNSET | {"training.steps": 5000}
    cases = [new, loaded, loaded | {"lora.rank": 2}, loaded | dpo, loaded | dpo | {"lora.rank": 2}]
    [found] = on_ranks(1, resolved, cases)
    expected = [(8e-4, 200, 1e-3), (2e-5, 2, 0), (2e-4, 2, 0), (1e-6, 2, 0), (1e-5, 2, 0)]
    assert [row[:3] for row in found] == expected
    assert "new model" in found[0][3] and "pretrained weights with LoRA" in found[2][3]


def test_a_resume_keeps_the_values_that_the_run_began_with(tmp_path):
    reference.save_random_model(tmp_path / "start", reference.DEEPSEEK)
    settings = from_folder(tmp_path) | {"checkpoint.enable": True}
    began = {"optimizer.lr": 8e-4, "lr_scheduler.warmup_steps": 200, "moe.bias_update_rate": 1e-3}
    trained(1, settings | began)
    [[found]] = on_ranks(1, resolved, [settings | UNSET | {"training.steps": 9}])
    assert found[:3] == (8e-4, 200, 1e-3)


def decayed(settings):
    trainer = make_trainer(settings)
    groups = [group for group in trainer.optimizer.param_groups if group["weight_decay"]]
    members = {parameter for group in groups for parameter in group["params"]}
    return {name: p in members for name, p in trainer.model.named_parameters() if p.ndim > 1}


def test_no_bias_is_decayed(tmp_path):
    [found] = on_ranks(1, decayed, tiny(tmp_path, {"model.name": "gpt_oss"}))
    assert any("experts" in name and name.endswith("bias") for name in found)
    assert found == {name: "bias" not in name for name in found}


def first_ids(settings):
    return make_trainer(settings).next_batch()["input_ids"]


@pytest.mark.slow
def test_a_checkpoint_brings_its_tokenizer_and_bare_weights_refuse_text(tmp_path):
    (tmp_path / "tok").mkdir()
    (backend := train_backend("byte-level")).save(str(tmp_path / "tok/tokenizer.json"))
    (tmp_path / "text.txt").write_text("The heron waits by the weir. " * 40)
    text = {"training.dataset": str(tmp_path / "text.txt"), "data.shuffle": False}
    settings = tiny(tmp_path) | text | sizes(vocab_size=backend.get_vocab_size())
    trained(1, settings | {"model.hf_assets_path": str(tmp_path / "tok")})
    branch = {"checkpoint.initial_load_path": str(tmp_path / "run/last/step-3")}
    [ids] = on_ranks(1, first_ids, settings | branch | {"job.dump_folder": str(tmp_path / "b")})
    expected = backend.encode((tmp_path / "text.txt").read_text()).ids
    assert ids[0].tolist() == expected[:16]

    reference.save_random_model(tmp_path / "start", reference.LLAMA | {"vocab_size": 300})
    assert "model.hf_assets_path" in refusal(from_folder(tmp_path) | text)


@pytest.mark.slow
def test_a_setting_that_differs_from_the_weights_source_is_named(tmp_path):
    trained(1, tiny(tmp_path) | sizes(rms_norm_eps=0.1))
    branch = tiny(tmp_path, run="branch")
    branch["checkpoint.initial_load_path"] = str(tmp_path / "run/last/step-3")
    assert "Set rms_norm_eps in model.overrides" in refusal(branch)
    reference.save_random_model(tmp_path / "start", reference.LLAMA)
    for settings in (branch, from_folder(tmp_path, "loaded")):
        [(error, log)] = on_ranks(1, verdict, settings | sizes(rms_norm_eps=0.2))
        assert error == "nothing was raised" and "rms_norm_eps was" in log


class OwnLoss(Trainer):
    def forward_backward(self, batch):
        F.cross_entropy(self.model(batch["input_ids"]).value.mT, batch["labels"]).backward()


def own_loss(settings):
    OwnLoss(from_settings(settings)).train_step()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_backward_pass_of_ones_own_is_refused(tmp_path, ranks):
    assert all("Objective" in error for error in errors_of(ranks, own_loss, tiny(tmp_path)))


def compiled_dpo(settings):
    trainer, widths = make_trainer(settings), set()
    trainer.model.register_forward_pre_hook(
        lambda _, args: widths.add(args[0]["input_ids"].shape[1])
    )
    return [trainer.train_step().loss for _ in range(8)], widths


@pytest.mark.slow
def test_compiled_dpo_starts_at_log_2_in_bfloat16_on_few_widths(tmp_path):
    table = reference.LLAMA | {"num_hidden_layers": 2}
    reference.save_random_model(tmp_path / "start", table, tokenizer=True)
    pairs = [
        {"prompt": "A" * n, "chosen": "BC" * 3, "rejected": "D" * 5} for n in range(38, 115, 5)
    ]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    settings = from_folder(tmp_path) | {
        "objective.name": "dpo",
        "training.dataset": str(tmp_path / "pairs.jsonl"),
        "training.seq_len": 128,
        "training.global_batch_size": 2,
        "training.local_batch_size": 1,
        "training.mixed_precision_param": "bfloat16",
        "optimizer.lr": 0.0,
        "compile.enable": True,
        "lora.rank": 2,
    }
    [(losses, widths)] = on_ranks(1, compiled_dpo, settings)
    assert losses == pytest.approx([math.log(2)] * 8, abs=1e-6) and widths == {64, 96, 128}
