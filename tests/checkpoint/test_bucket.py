"""Checkpoints, metrics and exports in an object store. Every rank has a disk of its own."""

import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing import assert_close

from minitrain import CheckpointError, ConfigError, load
from minitrain.checkpoint import dcp_io
from minitrain.checkpoint.bucket import Bucket
from minitrain.checkpoint.dcp_io import read_metadata
from minitrain.checkpoint.manifest import describe_file
from minitrain.checkpoint.reader import Reader
from minitrain.config import from_settings
from minitrain.runtime import remote
from minitrain.tools import evaluate, export, generate, inspect
from minitrain.tools.replay import main as replay
from minitrain.training import Hook
from tests import reference
from tests.harness import (
    curve,
    each,
    logged,
    make_trainer,
    merged,
    message_of,
    on_ranks,
    outcomes,
    rows,
    sizes,
    snapshot,
    tiny,
)
from tests.s3 import s3, s3_server  # noqa: F401

# ruff: noqa: F811


def job(s3, folder, disk="a", steps=4, **checkpoint):
    settings = tiny(folder, run=disk) | sizes(num_hidden_layers=2) | {"training.steps": steps}
    settings |= {"training.exact": True, "training.local_batch_size": 2}
    settings |= {"lr_scheduler.total_steps": 9}
    own = {"folder": s3.url if s3 else "checkpoint", "interval": 1, "keep_latest_k": 2}
    return settings | {f"checkpoint.{key}": x for key, x in (own | checkpoint).items()}


def on_own_disk(settings):
    """Rank 0 keeps the dump folder that the settings name."""
    rank = int(os.environ["RANK"])
    return settings | {"job.dump_folder": settings["job.dump_folder"] + f"-{rank}" * bool(rank)}


def train(settings):
    (trainer := make_trainer(on_own_disk(settings))).train()
    return snapshot(trainer)


def trained(ranks, settings):
    return merged(on_ranks(ranks, train, settings))


def hashes(settings):
    return [(row["step"], row["weights_hash"]) for row in rows(settings)]


def in_turn(*jobs):
    """Each one's state and log, on one rank."""
    results = on_ranks(1, each, logged, {n: (train, settings) for n, settings in enumerate(jobs)})
    return [(merged([state]), log) for state, log in results[0].values()]


class Notes(Hook):
    """Writes a log of its own, and a file that is none."""

    def setup(self, trainer):
        trainer.folder.logs.append("notes")

    def after_step(self, trainer, result):
        (trainer.folder.path / "notes").mkdir(exist_ok=True)
        (trainer.folder.path / f"notes/step-{result.step}.jsonl").write_text("{}")
        (trainer.folder.path / "keys.json").write_text("a user's")


@pytest.mark.slow
def test_a_run_loses_every_disk_and_keeps_its_bits_and_curves(s3, tmp_path):
    board, unbroken = {"metrics.enable_tensorboard": True}, job(None, tmp_path, "unbroken", 6)
    board["training.plugins"] = [{"name": f"{__name__}:Notes"}]
    on_ranks(2, train, job(s3, tmp_path, "a", 2) | board)
    second = job(s3, tmp_path, "b", 4, async_mode="async") | board
    last = job(s3, tmp_path, "a", 6) | board  # the first disk again, whose curves end at step 2
    (expected, _), _, (found, _) = in_turn(unbroken, second, last)

    assert_close(found, expected, atol=0, rtol=0)
    assert len(s3.sizes("logs/notes/")) == 6
    assert hashes(last) == hashes(unbroken) and s3.steps() == ["step-5", "step-6"]
    events = EventAccumulator(str(tmp_path / "a/tb")).Reload()
    assert [x.step for x in events.Scalars("grad_norm")] == [*range(1, 7)]
    assert s3.read("logs/metrics.jsonl") == (tmp_path / "a/metrics.jsonl").read_bytes()
    assert not list(tmp_path.glob("[ab]*/**/*.distcp")) and not s3.sizes("logs/keys.json")
    assert not any(s3.SECRET.encode() in s3.read(name) for name in s3.sizes())

    dcp_to_torch_save(s3.download("step-6", tmp_path / "copy"), tmp_path / "full.pt")
    assert torch.equal(
        torch.load(tmp_path / "full.pt")["lm_head.weight"], expected["lm_head.weight"]
    )


def start(settings):
    make_trainer(on_own_disk(settings)).close()


@pytest.mark.slow
def test_each_rank_downloads_only_its_part(s3, tmp_path):
    on_ranks(2, train, settings := job(s3, tmp_path, steps=1))
    stored = sum(size for name, size in s3.sizes("step-1/").items() if name.endswith(".distcp"))
    pieces = read_metadata(s3.download("step-1", tmp_path / "copy")).storage_data
    replicated = sum(info.length for index, info in pieces.items() if index.fqn.endswith(".step"))
    s3.requests.clear()
    on_ranks(2, start, settings)
    fetched = sum(x.sent for x in s3.requests if x.path.endswith(".distcp"))
    assert fetched == 2 * stored + replicated  # once for the checksums, and once for the values


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@given(st.lists(st.integers(1, 300), min_size=1, max_size=12), st.integers(500, 9000), st.data())
@settings(max_examples=15)
def test_any_tensors_come_back_through_requests_of_any_size(lengths, request_bytes, data):
    tensors = {f"t{n}": torch.arange(length) + n for n, length in enumerate(lengths)}
    wanted = data.draw(st.sets(st.sampled_from(sorted(tensors))))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        dcp.save(tensors, checkpoint_id=folder, no_dist=True)
        for module in (remote, dcp_io):
            patch.setattr(module, "REQUEST_BYTES", request_bytes)
        url, found = remote.folder_at(f"file://{folder}"), {k: 0 * tensors[k] for k in wanted}
        dcp_io.read_tensors(found, url)
        assert describe_file(url / "__0_0.distcp") == describe_file(Path(folder, "__0_0.distcp"))
    assert_close(found, {name: tensors[name] for name in wanted})


def start_with(variables, settings):
    os.environ.update(variables)
    remote._connect.cache_clear()
    return logged(message_of, start, settings)


def test_a_store_that_cannot_be_written_is_found_at_start_up(s3, tmp_path):
    settings = job(s3, tmp_path)
    cases = {
        "does not exist": ({}, settings | {"checkpoint.folder": "s3://no-such-bucket/run"}),
        "refuses": ({}, settings | {"checkpoint.folder": f"{s3.url}/read-only"}),
        "failed": ({}, settings | {"checkpoint.folder": f"{s3.url}/down"}),
    }
    faults = {
        "read-only": ("403 Forbidden", "AccessDenied", f"Not with {s3.SECRET}"),
        "down": ("503 Service Unavailable", "ServiceUnavailable"),
    }
    s3.gate = lambda method, path: method == "PUT" and faults.get(path.split("/")[3])
    (found,) = on_ranks(1, each, start_with, cases)
    for words, (error, log) in found.items():
        assert words in error and "s3://" in error and s3.SECRET not in error + log
    assert [x["Name"] for x in s3.client.list_buckets()["Buckets"] if "no-such" in x["Name"]] == []
    assert not s3.sizes()


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ConfigError, match="pip install gcsfs"):
        load("gs://bucket/run")


@pytest.mark.parametrize(
    "url",
    ["s3://key:hunter2@b/run", "s3://key:a/hunter2@b", "s3://hunter2@b", "s3://b/run?sig=hunter2"],
)
def test_a_url_with_credentials_is_refused_and_not_shown(url):
    keys = ("checkpoint.folder", "checkpoint.initial_load_path", "model.from_pretrained")
    attempts = [lambda key=key: from_settings({key: url}) for key in keys]
    attempts += [lambda: load(url), lambda: load("x", base=url), lambda: inspect.main([url])]
    for attempt in attempts:
        assert (error := message_of(attempt)).startswith("ConfigError") and "hunter2" not in error


def test_a_url_is_read_as_people_type_it():
    for url in ("s3://b/run/", " S3://b//run ", "s3://b/run//"):
        assert remote.folder_at(url) == remote.RemotePath("s3://b/run")
    for url in ("s3://", "s3:///run", "s3://b/run*", "https://b/run", "simplecache::s3://b"):
        with pytest.raises(ConfigError, match="such as s3://bucket/run"):
            from_settings({"checkpoint.folder": url})


@pytest.mark.slow
def test_training_goes_on_beside_an_upload_and_outlasts_an_outage(s3, tmp_path):
    settings, state = job(s3, tmp_path, steps=4, interval=2), {}

    def gate(method, path):
        """Down from the first shard on, until 2 s after training has reached its next save."""
        if path.endswith(".distcp"):
            state.setdefault("down", True)
        if state.get("down") and len(rows(settings)) == 4:
            state["down"] = time.monotonic() < state.setdefault("until", time.monotonic() + 2)
        return state.get("down") and ("503 Service Unavailable", "ServiceUnavailable")

    s3.gate = gate
    results = on_ranks(2, logged, train, settings | {"comm.save_timeout_seconds": 60})
    assert "Trying again" in results[0][1] and s3.steps() == ["step-2", "step-4"]
    weights = load(s3.url, device="cpu").model.lm_head.weight
    assert torch.equal(weights, merged([result for result, _ in results])["lm_head.weight"])


def save_again_and_train(settings):
    (trainer := make_trainer(settings)).save()  # over the step that it has resumed from
    trainer.train()


@pytest.mark.slow
def test_a_kill_before_any_request_would_leave_a_whole_checkpoint(s3, tmp_path):
    settings = job(s3, tmp_path, steps=1, keep_latest_k=1) | sizes(num_hidden_layers=1)
    trained(1, settings)
    settings, found = settings | {"training.steps": 2}, []

    def verify_newest():
        name, *_ = Bucket(url := remote.folder_at(s3.url)).names().values()
        Reader(url / name).verify()

    def gate(method, path):
        if method not in ("GET", "HEAD"):
            found.append(message_of(verify_newest))

    with s3.failing("PUT .*step-1/manifest"):
        assert "refuses" in str(*outcomes(1, save_again_and_train, settings))
    assert "step-1/manifest.json" not in s3.sizes()
    s3.gate = gate
    on_ranks(1, save_again_and_train, settings)
    assert len(found) > 20 and set(found) == {"nothing was raised"}
    assert s3.steps() == ["step-1.superseded", "step-2"] and len(rows(settings)) == 2


@pytest.mark.slow
def test_leftovers_go_and_damage_and_abandoned_steps_are_kept(s3, tmp_path):
    expected = trained(1, job(s3, tmp_path, steps=3, keep_latest_k=0))
    s3.write("step-9/__0_0.distcp", b"of a killed save")
    s3.write("step-8/notes.txt", b"mine")
    s3.write("step-3/__0_0.distcp", s3.read("step-3/__0_0.distcp")[::-1])
    back = job(s3, tmp_path, "c", 2, load_step=1, keep_latest_k=0)
    (found, log), _ = in_turn(job(s3, tmp_path, "b", 3, keep_latest_k=0), back)
    assert "does not match its checksum" in log and "using step-2" in log
    assert_close(found, expected, atol=0, rtol=0)
    kept = "1 2 2.superseded 3.damaged 3.superseded 8"
    assert s3.steps() == [f"step-{name}" for name in kept.split()]
    assert [step for step, _ in hashes(back)] == [1, 2]


@pytest.mark.slow
def test_a_stalled_job_that_wakes_cannot_harm_the_one_that_took_over(s3, tmp_path):
    first, second = job(s3, tmp_path, "a", 2), job(s3, tmp_path, "b", 2) | {"optimizer.lr": 0.1}
    stalled, woken, errors = threading.Event(), threading.Event(), []

    def gate(method, path):
        if method == "PUT" and path.endswith("step-2/__0_0.distcp") and not stalled.is_set():
            stalled.set()
            woken.wait(60)

    s3.gate = gate
    (thread := threading.Thread(target=lambda: errors.extend(outcomes(1, train, first)))).start()
    assert stalled.wait(60)
    expected = trained(1, second)
    woken.set()
    thread.join()
    assert isinstance(errors[0], CheckpointError) and "has taken over" in str(errors[0])
    assert torch.equal(load(s3.url, device="cpu").model.lm_head.weight, expected["lm_head.weight"])
    assert s3.read("logs/metrics.jsonl") == (tmp_path / "b/metrics.jsonl").read_bytes()


def two_jobs_that_start_together(first, second):
    early, late = make_trainer(first), make_trainer(second)
    early.train(1)
    refused = message_of(late.train)
    start(second)  # one that only looks takes nothing over
    return refused, message_of(early.train)


@pytest.mark.slow
def test_of_two_new_jobs_the_first_to_save_goes_on(s3, tmp_path):
    jobs = job(s3, tmp_path, "a", 2), job(s3, tmp_path, "b", 2)
    ((late, early),) = on_ranks(1, two_jobs_that_start_together, *jobs)
    assert "Another job has saved" in late and early == "nothing was raised"


def one_step(settings):
    (trainer := make_trainer(on_own_disk(settings))).train_step()
    trainer.close()


@pytest.mark.slow
def test_an_unset_global_batch_stays_even_before_the_first_save(s3, tmp_path):
    unset = {"training.global_batch_size": -1}
    on_ranks(2, one_step, job(s3, tmp_path, "a") | unset)
    assert not s3.steps()
    trained(1, later := job(s3, tmp_path, "b", steps=1) | unset)
    assert curve(later, ["n_tokens_seen"]).tolist() == [[2 * 2 * 16]]


def train_on_one_disk(settings):
    (trainer := make_trainer(settings)).train()
    return snapshot(trainer)


def output_of(main, *arguments):
    return logged(main, [*map(str, arguments)])[1]


@pytest.mark.slow
def test_exports_go_to_the_store_and_the_commands_read_it(s3, tmp_path):
    text = Path(tmp_path, "text.txt")
    text.write_text("So it goes. " * 100)
    own = sizes(vocab_size=256) | {"training.dataset": str(text)}
    settings = job(s3, tmp_path, steps=2, last_save_in_hf=True) | own
    weights = trained(2, settings)["lm_head.weight"]
    assert not (tmp_path / "a/hf").exists() and not s3.sizes(".scratch")
    assert torch.equal(reference.load(s3.download("hf", tmp_path / "hf")).lm_head.weight, weights)

    url = s3.url
    for place in (url, f"{url}/step-2", f"{url}/hf", tmp_path / "a"):
        assert torch.equal(load(place, device="cpu").model.lm_head.weight, weights)
    assert "Every file matches" in output_of(inspect.main, url)
    said = [output_of(generate.main, x, "--prompt=So", "--device=cpu") for x in (url, f"{url}/hf")]
    assert f"Weights: {url}/hf" in said[1] and len({x.partition("\n")[2] for x in said}) == 1
    output_of(export.main, f"{url}/step-2", f"{url}/again")
    assert s3.read("again/model.safetensors") == s3.read("hf/model.safetensors")
    assert "is not empty" in message_of(export.main, [url, f"{url}/again"])
    assert "no weights" in message_of(inspect.main, [f"{url}/nothing"])
    scoring = [f"--validation.dataset={text}", "--job.device=cpu"]
    cases = {x: ([str(x), *scoring],) for x in (url, s3.download("step-2", tmp_path / "step"))}
    remote_report, local_report = on_ranks(1, each, evaluate.evaluate, cases)[0].values()
    assert remote_report["metrics"] == local_report["metrics"]

    branch = job(None, tmp_path, "branch", 3, initial_load_path=f"{url}/step-2") | own
    expected = trained(1, branch | {"checkpoint.initial_load_model_only": False})
    s3.write("hf/README.md", b"mine")
    found = merged(on_ranks(2, train_on_one_disk, settings | {"training.steps": 3}))
    assert_close(found, expected, atol=0, rtol=0)
    assert s3.read("hf.earlier/README.md") == b"mine"
    assert s3.read("hf/model.safetensors") == (tmp_path / "a/hf/model.safetensors").read_bytes()
    assert json.loads(s3.read("hf/.minitrain.json"))["step"] == 3

    before = s3.sizes()
    assert "Steps 1 to 3 repeat bit for bit" in output_of(replay, url)
    assert s3.sizes() == before
