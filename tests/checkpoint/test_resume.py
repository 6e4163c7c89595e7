import json
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing import assert_close

from minitrain import CheckpointError
from minitrain.checkpoint import save
from minitrain.checkpoint.dcp_io import read_tensors
from minitrain.checkpoint.manifest import Manifest
from minitrain.checkpoint.store import Store
from tests.harness import (
    DEEPSEEK,
    curve,
    errors_of,
    layout,
    logged,
    make_trainer,
    merged,
    merged_with_log,
    on_ranks,
    rows,
    sizes,
    snapshot,
    tiny,
    train,
    trained,
)

DTYPES = ["float32", "bfloat16", "float8"]


def saving(folder, *model, run="run", steps=6, **checkpoint):
    settings = tiny(folder, *model, run=run) | {"checkpoint.enable": True, "training.steps": steps}
    settings |= {"lr_scheduler.warmup_steps": 3, "lr_scheduler.total_steps": 6}
    settings |= {"lr_scheduler.decay_ratio": 0.5}
    return settings | {f"checkpoint.{key}": value for key, value in checkpoint.items()}


def until(step):
    return {"training.steps": step}


def names_in(settings):
    return sorted(path.name for path in Path(settings["job.dump_folder"], "checkpoint").iterdir())


def loaded(settings):
    return snapshot(make_trainer(settings))


@pytest.mark.parametrize(
    "state_dtype",
    [x if x == "float32" else pytest.param(x, marks=pytest.mark.slow) for x in DTYPES],
)
def test_two_resumes_are_bit_identical(state_dtype, tmp_path):
    extra = layout(tp=2, ep=2) | {"optimizer.state_dtype": state_dtype}
    straight, broken = (saving(tmp_path, DEEPSEEK, run=run) | extra for run in ("a", "b"))
    expected = trained(2, straight)
    for step in (2, 4, 6):
        found = trained(2, broken | until(step))
    assert_close(found, expected, atol=0, rtol=0)
    assert (curve(broken) == curve(straight)).all()
    assert expected["model.layers.1.mlp.gate.e_score_correction_bias"].any()


@pytest.mark.slow
def test_a_run_moves_from_pipeline_to_context_parallel_to_one_process(tmp_path):
    straight, moved = (saving(tmp_path, DEEPSEEK, run=run) for run in ("a", "b"))
    expected = trained(1, straight)
    trained(4, moved | layout(pp=2, ep=2) | until(2))
    trained(4, moved | layout(tp=2, cp=2) | until(4) | {"training.local_batch_size": 4})
    assert_close(trained(1, moved), expected, atol=2e-6, rtol=1e-3)
    np.testing.assert_allclose(curve(moved), curve(straight), rtol=1e-5)


@pytest.mark.slow
def test_pytorchs_own_tools_read_a_checkpoint(tmp_path):
    expected = trained(6, saving(tmp_path, steps=1) | layout(tp=2))
    dcp_to_torch_save(tmp_path / "run/checkpoint/step-1", tmp_path / "full.pt")
    found = torch.load(tmp_path / "full.pt")
    assert torch.equal(found["lm_head.weight"], expected["lm_head.weight"])
    assert torch.equal(
        found["optimizer.lm_head.weight.exp_avg"], expected["lm_head.weight/exp_avg"]
    )


def fixed_gradient_steps(settings):
    """The optimizer alone, on gradients that are bitwise identical on every mesh."""
    trainer = make_trainer(settings)
    for step in range(2):
        for parameter in trainer.model.parameters():
            parameter.grad = parameter.detach() * (step - 0.7)
        trainer.optimizer.step()
    trainer.save()
    return snapshot(trainer)


@pytest.mark.parametrize("state_dtype", DTYPES[1:])
@pytest.mark.slow
def test_low_bit_state_is_the_same_on_any_mesh(state_dtype, tmp_path):
    """Groups of 128 span ranks here, and some shards are uneven or empty."""
    shape = sizes(intermediate_size=300, moe_intermediate_size=150, kv_lora_rank=2)
    extra = shape | {"optimizer.state_dtype": state_dtype}
    one, many = (saving(tmp_path, DEEPSEEK, run=run) | extra for run in ("a", "b"))
    expected = merged(on_ranks(1, fixed_gradient_steps, one))
    found = merged(on_ranks(6, fixed_gradient_steps, many | layout(tp=2, etp=2)))
    assert_close(merged(on_ranks(3, loaded, many)), found, atol=0, rtol=0)
    for name, tensor in expected.items():
        # A last-bit difference between vector and scalar code can flip a rare rounding.
        assert (~torch.isclose(found[name], tensor, rtol=1e-4)).float().mean() < 2e-3, name


@pytest.mark.parametrize(("old", "new"), [("float32", "float8"), ("float8", "bfloat16")])
@pytest.mark.slow
def test_a_change_of_state_dtype_converts_and_says_so(old, new, tmp_path):
    straight, changed = (saving(tmp_path, run=run) | layout(tp=2) for run in ("a", "b"))
    trained(2, straight)
    trained(2, changed | until(3) | {"optimizer.state_dtype": old})
    _, log = on_ranks(2, logged, train, changed | {"optimizer.state_dtype": new})[0]
    assert log.count(f"from {old} to {new}") == 1
    np.testing.assert_allclose(curve(changed)[:, 1], curve(straight)[:, 1], rtol=5e-4)


def test_a_changed_model_or_data_is_refused(tmp_path):
    settings = saving(tmp_path)
    trained(1, settings | until(2))
    for change, words in [
        (sizes(intermediate_size=46), "mlp.gate_proj.weight was float32 [45, 32] and is now"),
        (sizes(rope_theta=5.0), "rope_parameters"),
        ({"training.seq_len": 8}, "allow_data_change"),
        ({"checkpoint.load_step": 5}, "It has 2"),
    ]:
        assert words in errors_of(1, train, settings | change, kind=CheckpointError)[0]
    branch = {"checkpoint.initial_load_path": f"{settings['job.dump_folder']}/checkpoint/step-2"}
    branch |= {"job.dump_folder": str(tmp_path / "branch"), "checkpoint.load_step": 1}
    assert "It has none" in errors_of(1, train, settings | branch, kind=CheckpointError)[0]
    trained(1, settings | {"training.seq_len": 8, "checkpoint.allow_data_change": True})
    assert curve(settings)[-1, -1] == 6 * (2 * 16 + 4 * 8)


def test_an_unset_global_batch_is_the_checkpoints(tmp_path):
    settings = saving(tmp_path) | {"training.global_batch_size": -1, "training.local_batch_size": 2}
    _, log = on_ranks(2, logged, train, settings | until(1))[0]
    trained(1, settings | until(2))
    assert "depends on the mesh" in log
    assert curve(settings)[:, -1].tolist() == [64, 128]


def test_load_step_rewinds_and_sets_the_abandoned_future_aside(tmp_path):
    settings = saving(tmp_path, interval=2)
    trained(1, settings)
    before = rows(settings)
    trained(1, settings | until(3) | {"checkpoint.load_step": 2})
    assert rows(settings)[:2] == before[:2] and len(rows(settings)) == 3
    assert names_in(settings) == ["step-2", "step-3", "step-4.superseded", "step-6.superseded"]


def test_initial_load_path(tmp_path):
    first = trained(1, saving(tmp_path, steps=2))
    other = saving(tmp_path, run="b", initial_load_path=str(tmp_path / "run/checkpoint/step-2"))
    weights_only = merged(on_ranks(2, loaded, other))
    assert torch.equal(weights_only["lm_head.weight"], first["lm_head.weight"])
    assert not weights_only["lm_head.weight/exp_avg"].any()
    everything = merged(on_ranks(2, loaded, other | {"checkpoint.initial_load_model_only": False}))
    assert_close(everything, first, atol=0, rtol=0)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "__1_0.distcp": flip_a_bit,
    "__0_0.distcp": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    ".metadata": Path.unlink,
    "manifest.json": lambda path: path.write_text(
        path.read_text().replace('"step": 4', '"step": 5')
    ),
}


@pytest.mark.parametrize(
    "file", [x if x == "__1_0.distcp" else pytest.param(x, marks=pytest.mark.slow) for x in DAMAGE]
)
def test_damage_is_named_kept_and_fallen_back_from(file, tmp_path):
    settings, folder = saving(tmp_path, interval=2, steps=4), tmp_path / "run" / "checkpoint"
    expected = trained(2, settings)
    DAMAGE[file](folder / "step-4" / file)
    found, log = merged_with_log(2, train, settings)
    assert f"step-4/{file}" in log and "using step-2" in log
    assert_close(found, expected, atol=0, rtol=0)
    assert names_in(settings) == ["step-2", "step-4", "step-4.damaged"]


def test_with_no_intact_checkpoint_a_run_does_not_start_afresh(tmp_path):
    settings = saving(tmp_path, steps=2)
    trained(1, settings)
    flip_a_bit(tmp_path / "run/checkpoint/step-2/__0_0.distcp")
    for message in errors_of(2, train, settings, kind=CheckpointError):
        assert "__0_0.distcp does not match" in message
    assert len(rows(settings)) == 2


def test_retention_counts_and_deletes_only_our_intact_checkpoints(tmp_path):
    settings, folder = saving(tmp_path, interval=1, keep_latest_k=2), tmp_path / "run/checkpoint"
    trained(1, settings | until(2))
    (folder / "step-1" / "notes.txt").write_text("mine")
    (folder / "step-0").mkdir()
    shutil.copytree(folder / "step-2", folder / ".step-9.partial")
    shutil.copytree(folder / "step-2", folder / "step-99", ignore=lambda *_: ["manifest.json"])
    ((_, log),) = on_ranks(1, logged, train, settings)
    assert "step-0 has none of a checkpoint's files" in log
    assert names_in(settings) == ["step-0", "step-1", "step-5", "step-6", "step-99"]


def save_twice_in_mid_step(settings):
    trainer = make_trainer(settings)
    trainer.train_step()
    trainer.next_batch()
    trainer.save(wait=False)
    trainer.export()
    trainer.save()


@pytest.mark.slow
def test_saves_and_exports_by_hand_lose_nothing(tmp_path):
    straight, settings = (saving(tmp_path, run=run, last_save_in_hf=True) for run in ("a", "run"))
    on_ranks(2, save_twice_in_mid_step, settings)
    assert names_in(settings) == ["step-1"]
    (tmp_path / "run/hf/README.md").write_text("mine")
    assert_close(trained(2, settings), trained(2, straight), atol=0, rtol=0)
    assert (tmp_path / "run/hf.earlier/README.md").read_text() == "mine"


def train_with_slow_disk(settings):
    write = save.write_pieces
    save.write_pieces = lambda *arguments: time.sleep(0.5) or write(*arguments)
    return train(settings)


@pytest.mark.slow
def test_an_async_save_holds_the_step_it_is_named_after(tmp_path):
    extra = {"checkpoint.interval": 2, "optimizer.state_dtype": "float8"}
    plain, background = (saving(tmp_path, DEEPSEEK, run=run) | extra for run in ("a", "b"))
    trained(2, plain)
    on_ranks(2, train_with_slow_disk, background | {"checkpoint.async_mode": "async"})
    for step in (2, 4):
        stored = [read_all(tmp_path / run / "checkpoint" / f"step-{step}") for run in "ab"]
        assert_close(*stored, atol=0, rtol=0)


def read_all(folder):
    entries = Manifest.read(folder).tensors.items()
    tensors = {k: torch.empty(v["shape"], dtype=getattr(torch, v["dtype"])) for k, v in entries}
    read_tensors(tensors, folder)
    return tensors


def train_with_small_files(settings):
    if (trainer := make_trainer(settings)).world.rank == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    trainer.train()


@pytest.mark.parametrize("mode", ["disabled", "async"])
@pytest.mark.slow
def test_a_failed_write_is_raised_on_all_ranks_and_harms_nothing(mode, tmp_path):
    settings = saving(tmp_path, interval=1, keep_latest_k=1, async_mode=mode)
    trained(2, settings | until(2))
    for message in errors_of(2, train_with_small_files, settings, kind=CheckpointError):
        assert "failed on rank 1" in message and "Earlier checkpoints are intact" in message
    assert names_in(settings) == ["step-2"]


def test_too_little_room_or_no_folder_is_found_beforehand(tmp_path):
    with pytest.raises(CheckpointError, match="no room"):
        Store(tmp_path).prepare(2**60)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "checkpoint").touch()
    assert "cannot be written" in errors_of(1, make_trainer, saving(tmp_path))[0]


def test_a_newer_format_is_refused_not_skipped(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(CheckpointError, match="Upgrade"):
        Manifest.read(tmp_path)
