"""A run outlives its terminal, keeps a true record, and says in time what will not fit."""

import errno
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from minitrain import ConfigError, MinitrainError, load_config
from minitrain.config import from_settings
from minitrain.models import build_model
from tests.harness import (
    ROOT,
    errors_of,
    flags,
    layout,
    logged,
    make_trainer,
    message_of,
    messages,
    on_ranks,
    outcomes,
    rows,
    sizes,
    tiny,
    train,
    wait_until,
)


@pytest.mark.parametrize("prefix", [["nohup"], []])
@pytest.mark.slow
def test_a_closed_terminal(prefix, tmp_path):
    settings = tiny(tmp_path) | {"training.steps": 100_000, "checkpoint.enable": True}
    terminal, end = pty.openpty()
    job = subprocess.Popen(
        [*prefix, sys.executable, "-m", "minitrain", "train", *flags(settings)],
        env=os.environ | {"PYTHONPATH": str(ROOT), "NGPU": "1"},
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # pytest may be in nohup
        **dict.fromkeys(["stdin", "stdout", "stderr"], end),
    )
    os.close(end)
    try:
        wait_until((tmp_path / "run/metrics.jsonl").exists)
        os.close(terminal)
        job.send_signal(signal.SIGHUP)
        if prefix:
            size = (tmp_path / "run/metrics.jsonl").stat().st_size
            wait_until(lambda: (tmp_path / "run/metrics.jsonl").stat().st_size > size + 20_000)
            assert job.poll() is None
            job.terminate()
        assert job.wait(60) == 0
    finally:
        job.kill()
    assert (tmp_path / f"run/checkpoint/step-{rows(settings)[-1]['step']}").exists()


def again_and_further(settings):
    train(settings)
    with pytest.raises(MinitrainError, match=r"optimizer\.lr"):
        train(settings | {"optimizer.lr": 0.5})
    rates = []
    for more in ({}, {"optimizer.lr": 0.5, "training.steps": 4}):
        train(settings | more)
        paths = sorted(Path(settings["job.dump_folder"]).glob("config*"))
        rates.append({p.name: load_config(["--config", p]).optimizer.lr for p in paths})
    return rates


@pytest.mark.slow
def test_the_recorded_config_is_the_one_that_the_curves_came_from(tmp_path):
    settings = tiny(tmp_path) | {"checkpoint.enable": True}
    (((finished, further), log),) = on_ranks(1, logged, again_and_further, settings)
    assert finished == {"config.toml": 0.01}
    assert further == {"config.toml": 0.5, "config.until-step-3.toml": 0.01}
    assert "optimizer.lr was 0.01 and is now 0.5" in log
    assert re.findall(r"(\S+) was", log)[-2:] == ["training.steps", "optimizer.lr"]


def warnings_of(cases):
    logs = (logged(make_trainer, settings)[1] for settings in cases)
    return [re.findall("Warning: (.*)", log) for log in logs]


def test_settings_that_are_seldom_meant_get_a_warning(tmp_path):
    short = tiny(tmp_path) | {"training.steps": 8, "lr_scheduler.warmup_steps": 200}
    part_of_a_longer = short | {"lr_scheduler.total_steps": 1000}
    cases = [short, tiny(tmp_path) | sizes(max_position_embeddings=8), part_of_a_longer]
    (((warm_up,), (context,), none),) = on_ranks(1, warnings_of, cases)
    assert "only 4% of optimizer.lr" in warm_up and "context of 8" in context and not none


def two_trainers(settings):
    first = make_trainer(settings)
    first.train_step()
    first.save(wait=False)
    second = make_trainer(settings)
    refusals = [message_of(call) for call in (first.save, first.export, first.log, first.train)]
    second.train()
    return refusals


def test_a_second_trainer_takes_the_folder_from_the_first(tmp_path):
    settings = tiny(tmp_path) | {"checkpoint.enable": True}
    for refusals in on_ranks(2, two_trainers, settings):
        assert all("has gone to a later Trainer" in message for message in refusals), refusals
    assert [row["step"] for row in rows(settings)] == [2, 3]


def allocate_too_much(settings):
    trainer = make_trainer(settings)
    trainer.model.model.norm.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    trainer.train_step()


@pytest.mark.slow
def test_what_cannot_fit_is_refused_before_it_is_allocated(tmp_path):
    huge = sizes(intermediate_size=2**25, hidden_size=2**12)
    size = 16 * sum(
        p.numel() for p in build_model(from_settings(tiny(tmp_path) | huge).model).parameters()
    )
    cases = {
        f"alone need {size / 2**40:.2f} TiB.*minitrain plan": (make_trainer, tiny(tmp_path) | huge),
        "counts sequences": (make_trainer, tiny(tmp_path) | {"training.global_batch_size": 2**36}),
        "Memory ran out.*minitrain plan": (allocate_too_much, tiny(tmp_path)),
    }
    for pattern, message in messages(2, cases).items():
        assert re.search(pattern, message), message


def test_a_pipeline_does_not_hide_a_failed_allocation(tmp_path):
    _, last = outcomes(2, allocate_in_the_last_stage, tiny(tmp_path) | layout(pp=2))
    assert isinstance(last, torch.OutOfMemoryError) and "minitrain plan" in str(last)


def allocate_in_the_last_stage(settings):
    if os.environ["RANK"] == "1":
        return allocate_too_much(settings)
    make_trainer(settings).train_step()


def fill_the_disk_under(pattern, settings):
    trainer = make_trainer(settings)
    trainer.train_step()
    trainer.log()
    if trainer.world.rank == 0:
        (path,) = trainer.folder.path.glob(pattern)
        path.unlink()
        path.symlink_to("/dev/full")
    trainer.train()


@pytest.mark.parametrize("pattern", ["metrics.jsonl", "tb/*"])
def test_a_full_disk_names_its_path(pattern, tmp_path):
    settings = tiny(tmp_path) | {"metrics.enable_tensorboard": True}
    for message in errors_of(2, fill_the_disk_under, pattern, settings, kind=MinitrainError):
        assert os.strerror(errno.ENOSPC) in message
        assert str(tmp_path / "run" / pattern.rstrip("*")) in message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("training.steps = 1e30", "at most 1e15"),
        ("optimizer.lr = 1" + "0" * 400, "larger than 1e300"),
        ("optimizer.lr = 1" + "0" * 5000, "cannot be read"),
        ("model.overrides.num_hidden_layers = 1_000_000", "limit of 2,048"),
        ("model.overrides.hidden_size = 1e15", "past the limit"),
        ("x = " + "[" * 40 + "]" * 40, "more than 32 deep"),
        ("x = " + "[" * 100_000 + "]" * 100_000, "more than 32 deep"),
        ("model.overrides" + ".a" * 5000 + " = 1", "more than 32 deep"),
        ("critic.teachers = 8", r"known key. `minitrain train --help`"),
        ("optimiser.lr = 1", "Did you mean optimizer.lr"),
        ("optimizer.nesterov = true", r"key. \[optimizer\] has name, lr"),
        ("model.overrides.hiden_size = 8", "Did you mean model.overrides.hidden_size"),
        ("model.overrides.dropout = 8", "key. The keys are vocab_size"),
    ],
    ids=lambda value: value[:30],
)
def test_limits_and_near_misses(text, words, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ConfigError, match=words):
        build_model(load_config(["--config", tmp_path / "a.toml"]).model)


def test_nesting_on_the_command_line():
    with pytest.raises(ConfigError, match="more than 32 deep"):
        load_config(["--model.overrides.x", "[" * 5000 + "]" * 5000])
