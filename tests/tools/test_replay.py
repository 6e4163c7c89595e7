"""`minitrain replay`, on runs that are clean, corrupted, changed on the way, or not exact."""

import dataclasses
import json
import os
import re
import shutil

import numpy as np
import pytest
import torch

from minitrain import MinitrainError
from minitrain.checkpoint import Manifest
from minitrain.config import load_config
from minitrain.methods.exact.fingerprint import THREADS
from minitrain.shards import local
from minitrain.tools.replay import command as replay_command
from minitrain.tools.replay.history import History
from minitrain.tools.replay.segments import choose_steps, plan_segments
from minitrain.tools.replay.steps import repeat
from tests import reference
from tests.harness import (
    DEEPSEEK,
    LLAMA,
    command,
    from_folder,
    layout,
    make_trainer,
    on_ranks,
    sizes,
    tiny,
    train,
)

EXACT = {"training.exact": True, "training.local_batch_size": 2, "training.steps": 6}
EXACT |= {"checkpoint.enable": True, "checkpoint.interval": 2, "lr_scheduler.decay_ratio": 1.0}
SMALL = LLAMA | sizes(num_hidden_layers=1)
VICTIM = "model.layers.0.self_attn.o_proj.weight"


@pytest.fixture
def replay(monkeypatch, capsys):
    """The command's exit status and output. Its ranks are forked, which spares their imports."""

    def launch(_, arguments, ranks):
        on_ranks(ranks, repeat, load_config(arguments))

    def run(*arguments, ranks=1):
        monkeypatch.setenv("NGPU", str(ranks))
        try:
            replay_command.main(list(map(str, arguments)))
        except SystemExit as stop:
            return stop.code, capsys.readouterr().out
        except MinitrainError as error:
            return "refused", str(error)
        return 0, capsys.readouterr().out

    monkeypatch.setattr(replay_command, "launch", launch)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return run


def train_with_a_flip(settings, step, bit):
    """Rank 1's gradient has one wrong bit in that step."""
    trainer = make_trainer(settings)
    update = trainer.update

    def faulty_update():
        if trainer.progress.step + 1 == step and trainer.world.rank == 1:
            gradient = local(trainer.model.get_parameter(VICTIM).grad).view(-1)
            gradient.view(torch.int32)[gradient.abs().argmax()] ^= 1 << bit
        return update()

    trainer.update = faulty_update
    trainer.train()


def in_turn(*runs):
    for settings in runs:
        train(settings)


def contents(folder):
    """A folder's time changes even if a file in it only comes and goes."""
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


@pytest.fixture(scope="module")
def flipped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flipped")
    settings = tiny(folder, SMALL) | EXACT | {"training.max_norm": 1e9}
    on_ranks(2, train_with_a_flip, settings, 4, 20)
    return folder / "run"


@pytest.fixture
def copy(flipped, tmp_path):
    return shutil.copytree(flipped, tmp_path / "copy")


def edit_manifests(run, edit):
    for folder in run.glob("checkpoint/step-*"):
        manifest = Manifest.read(folder)
        dataclasses.replace(manifest, **edit(manifest)).write(folder)


def test_one_flipped_bit_is_found_with_its_step_and_tensor(flipped, replay):
    before = contents(flipped)
    status, output = replay(flipped)
    assert status == 1 and "Step 4 is the first that differs: weights_hash" in output, output
    named = re.findall(r"^  \S+  (\S+)$", output, re.M)
    assert named == [VICTIM, *(f"optimizer.{VICTIM}.{key}" for key in ("exp_avg", "exp_avg_sq"))]
    assert "computed wrongly" in output and "arose" not in output
    assert contents(flipped) == before


@pytest.mark.slow
def test_the_steps_on_either_side_of_it_agree(flipped, replay):
    assert "Steps 1 to 3 repeat bit for bit" in replay(flipped, "--last=3")[1]
    status, output = replay(flipped, "--first=6")
    assert status == 0 and "Steps 5 to 6 repeat bit for bit" in output, output


def test_a_sparse_log_gives_a_range_and_other_numerics_are_not_blamed(copy, replay):
    lines = (copy / "metrics.jsonl").read_text().splitlines(keepends=True)
    (copy / "metrics.jsonl").write_text(lines[0] + lines[4] + lines[5][:-9])
    shutil.rmtree(copy / "checkpoint/step-4")
    edit_manifests(copy, lambda manifest: {"recipe": manifest.recipe | {"torch": "1.0"}})
    status, output = replay(copy, "--first=3")
    assert status == 1 and "in one of steps 3 to 5" in output and "No tensor" in output, output
    assert "torch was 1.0" in output and "computed wrongly" not in output


def test_what_cannot_be_compared_is_refused(copy, replay):
    def refusal(*arguments, **options):
        status, message = replay(*arguments, **options)
        assert status == "refused", message
        return message

    assert "has no config.toml" in refusal(copy / "checkpoint")
    assert "nothing to compare" in refusal(copy, "--first=7")
    assert "nothing to compare" in refusal(copy, "--first=4", "--last=3")
    assert "no use for job.dump_folder" in refusal(copy, "--job.dump_folder", copy)
    assert "multiple of 2" in refusal(copy, "--parallelism.tensor_parallel_degree=2", ranks=3)
    (copy / "metrics.jsonl").write_text("")
    assert "no checkpoint before step 2" in refusal(copy, "--last=2")
    edit_manifests(copy, lambda _: {"optimizer_assigned": True})
    assert "its own optimizer" in refusal(copy)
    edit_manifests(copy, lambda _: {"run_id": "another"})
    assert "nothing to compare" in refusal(copy)
    config = copy / "config.toml"
    config.write_text(config.read_text().replace("exact = true", "exact = false"))
    assert "without training.exact" in refusal(copy)


def test_each_segment_has_the_numerics_that_its_steps_were_made_with(copy):
    later = {THREADS: 3, "compile.components": ["loss", "model"]}
    state = {"state.average": {}}
    edit_manifests(
        copy,
        lambda m: {"recipe": m.recipe | later, "values": state} if m.progress.step > 2 else {},
    )
    history = History(copy, {})
    segments = plan_segments(history, *choose_steps(history, None, None))
    found = [(x.begin, x.end, x.numerics[THREADS], x.config.compile.enable) for x in segments]
    assert found == [(0, 2, 1, False), (2, 6, 3, True)]
    assert not segments[0].caveats and "average" in segments[1].caveats[0]


def resume_after_a_change(settings, run, change):
    """With one config throughout. The checkpoint of the resume is then deleted, as old ones are."""
    train(settings)
    shutil.rmtree(run / "checkpoint/step-4")
    if change == "recipe":
        edit_manifests(run, lambda manifest: {"recipe": manifest.recipe | {THREADS: 3}})
    elif change == "data":
        np.save(settings["training.dataset"], np.load(settings["training.dataset"])[::-1])
    train(settings)
    shutil.rmtree(run / "checkpoint/step-2")


@pytest.mark.parametrize("change", ["recipe", "data", None])
@pytest.mark.slow
def test_a_checkpoint_does_not_vouch_for_steps_before_a_change(change, tmp_path):
    settings = tiny(tmp_path, SMALL) | EXACT | {"training.steps": 4}
    settings |= {"checkpoint.allow_data_change": True}
    on_ranks(1, resume_after_a_change, settings, tmp_path / "run", change)
    history = History(tmp_path / "run", {})
    segments = plan_segments(history, *choose_steps(history, None, None))
    expected = [(0, 2, True), (2, 4, False)] if change else [(0, 4, False)]
    assert [(segment.begin, segment.end, bool(segment.caveats)) for segment in segments] == expected


@pytest.mark.slow
def test_other_data_and_a_damaged_checkpoint_are_not_taken_for_a_result(copy, replay, tmp_path):
    tokens = np.load(load_config([f"--config={copy}/config.toml"]).training.dataset)
    np.save(moved := tmp_path / "moved.npy", tokens)
    assert replay(copy, "--last=1", "--training.dataset", moved)[0] == 0
    np.save(other := tmp_path / "other.npy", tokens[::-1])
    assert "The data differs" in replay(copy, "--training.dataset", other)[1]
    (copy / "metrics.jsonl").write_text("")
    next(copy.glob("checkpoint/step-6/*.distcp")).write_text("")
    assert "Nothing was compared" in replay(copy, "--first=5")[1]


@pytest.mark.slow
def test_a_bit_that_the_weights_round_away_shows_in_the_optimizer_state(tmp_path, replay):
    settings = tiny(tmp_path, SMALL) | EXACT | {"training.steps": 2, "optimizer.lr": 1e-6}
    on_ranks(2, train_with_a_flip, settings | {"training.max_norm": 1e9}, 2, 4)
    status, output = replay(tmp_path / "run", ranks=3)
    assert status == 1 and "checkpoint has other values" in output, output
    assert f"  optimizer.{VICTIM}.exp_avg" in output and f"  {VICTIM}" not in output


@pytest.mark.slow
def test_the_command_replays_a_cluster_s_run_while_it_is_live(tmp_path):
    settings = tiny(tmp_path, DEEPSEEK | sizes(num_hidden_layers=2)) | EXACT | layout(pp=2, ep=2)
    settings |= {"training.steps": 3, "optimizer.state_dtype": "float8"}
    settings |= {"training.mixed_precision_param": "bfloat16", "checkpoint.last_save_in_hf": True}
    settings |= {"training.dataset": str(tmp_path / "text.txt"), "model.overrides.vocab_size": 260}
    settings |= {"data.cache_folder": str(tmp_path / "run/cache")}
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(300))))
    on_ranks(4, train, settings)
    shutil.rmtree(tmp_path / "run/cache")
    before = contents(tmp_path / "run")
    with open(tmp_path / "run/.lock", "r+") as lock:
        os.lockf(lock.fileno(), os.F_TLOCK, 0)
        status, output = command("replay", tmp_path / "run", NGPU="")
    assert status == 0 and "Steps 1 to 3 repeat" in output and "Warning" not in output, output
    assert contents(tmp_path / "run") == before


@pytest.mark.slow
def test_changes_at_resumes_are_followed_and_so_is_a_cooldown(tmp_path, replay):
    base = tiny(tmp_path, SMALL) | EXACT | {"validation.enable": True, "validation.fraction": 0.2}
    del base["training.steps"]
    run, branch = tmp_path / "run", tmp_path / "branch"
    cooldown = {k: v for k, v in base.items() if not k.startswith("lr_scheduler")}
    cooldown |= {"job.dump_folder": str(branch), "lr_scheduler.cooldown_steps": 2}
    runs = [
        base | {"training.epochs": 1},
        base | {"training.steps": 5, "optimizer.lr": 3e-3, "training.local_batch_size": 3},
        base | {"training.steps": 8, "metrics.log_freq": 4},
        cooldown | {"checkpoint.initial_load_path": str(run / "checkpoint/step-6")},
    ]
    on_ranks(1, in_turn, *runs)
    shutil.rmtree(run / "checkpoint/step-3")
    assert "Steps 1 to 8 repeat bit for bit, compared at 7" in replay(run, ranks=2)[1]
    assert "Steps 7 to 8 repeat" in replay(branch)[1]


@pytest.mark.slow
def test_lora_and_dpo_under_tp_replay_from_step_0_and_from_a_checkpoint(tmp_path, replay):
    table = reference.LLAMA | {"vocab_size": 260, "num_hidden_layers": 1}
    reference.save_random_model(tmp_path / "start", table, tokenizer=True)
    pairs = [{"prompt": f"{n}+1=", "chosen": f"{n + 1}", "rejected": "no" * n} for n in range(1, 8)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    settings = from_folder(tmp_path) | EXACT | layout(tp=2) | {"training.steps": 3, "lora.rank": 2}
    settings |= {"objective.name": "dpo", "training.dataset": str(tmp_path / "pairs.jsonl")}
    on_ranks(4, train, settings | {"training.seq_len": 32})
    assert "Steps 1 to 3 repeat" in replay(tmp_path / "run", ranks=2)[1]
    assert "Steps 3 to 3 repeat" in replay(tmp_path / "run", "--first=3", ranks=2)[1]


@pytest.mark.slow
def test_a_run_from_another_s_weights_replays_and_new_ones_there_blame_no_machine(
    copy, replay, tmp_path, caplog
):
    origin, run = copy / "checkpoint/step-2", tmp_path / "run"
    settings = tiny(tmp_path, SMALL) | EXACT | {"checkpoint.initial_load_path": str(origin)}
    on_ranks(1, train, settings | {"training.steps": 3})
    assert "Steps 1 to 3 repeat bit for bit" in replay(run, ranks=2)[1]

    shutil.rmtree(origin)
    assert "Steps 3 to 3 repeat" in replay(run)[1]
    assert caplog.text.count("which is not there") == 1

    shutil.copytree(copy / "checkpoint/step-4", origin)
    status, output = replay(run)
    assert status == 1 and f"{origin} may have changed" in output, output
    assert "computed wrongly" not in output
