"""Several agents on 127.0.0.1, each with a disk of its own, that leave and join."""

import json
import signal
from contextlib import suppress

import psutil
import pytest
import torch.distributed as dist

from minitrain import ConfigError
from minitrain.config import from_settings
from minitrain.parallel import ParallelDims
from minitrain.runtime import launch
from minitrain.tools import train
from tests.harness import (
    finish,
    flags,
    layout,
    rows,
    sizes,
    start_command,
    tiny,
    trained,
    wait_until,
)
from tests.s3 import s3, s3_server  # noqa: F401

# ruff: noqa: F811

BRISK = "is_host=0,last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=4"


@pytest.fixture
def start_host(tmp_path):
    """The rendezvous is on a machine of its own, as docs/cluster.md advises."""
    meeting = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    started = []

    def start(settings, disk):
        variables = {"NNODES": "1:2", "NGPU": 1, "RDZV_ENDPOINT": f"127.0.0.1:{meeting.port}"}
        variables |= {"RDZV_CONF": BRISK, "PET_LOCAL_ADDR": "127.0.0.1"}
        own = flags(settings | {"job.dump_folder": str(tmp_path / disk)})
        cache = tmp_path / disk / "cache"
        started.append(start_command("train", *own, **variables, XDG_CACHE_HOME=cache))
        return started[-1]

    yield start
    for agent in started:
        if agent.poll() is None:
            kill(agent)


def kill(agent):
    for process in [psutil.Process(agent.pid), *psutil.Process(agent.pid).children()]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def newest_manifest(s3):
    steps = [name for name in s3.sizes("step-") if name.endswith("manifest.json")]
    with suppress(s3.client.exceptions.NoSuchKey, ValueError):  # pruned meanwhile, or none yet
        return json.loads(s3.read(max(steps, key=lambda name: int(name.split("/")[0][5:]))))


def wait_for_save_on(ranks, s3):
    wait_until(lambda: (x := newest_manifest(s3)) and x["mesh"]["shard"] == ranks, pause=0.5)


@pytest.mark.slow
def test_hosts_join_leave_and_die_and_the_run_keeps_its_bits(s3, start_host, tmp_path):
    settings = tiny(tmp_path) | sizes(num_hidden_layers=1) | {"training.exact": True}
    settings |= {"training.global_batch_size": -1, "training.local_batch_size": 2}
    settings |= {"training.steps": 10**6, "lr_scheduler.total_steps": 10**6}
    job = settings | {"checkpoint.folder": s3.url, "checkpoint.interval": 2}
    job["checkpoint.keep_latest_k"] = 2

    first = start_host(job, "first")
    wait_for_save_on(1, s3)
    second = start_host(job, "second")
    wait_for_save_on(2, s3)
    first.terminate()  # as on a notice of preemption
    status, output = finish(first, 60)
    assert status == 0 and "Traceback" not in output, output
    wait_for_save_on(1, s3)
    third = start_host(job, "third")
    wait_for_save_on(2, s3)
    kill(second)
    wait_for_save_on(1, s3)
    third.send_signal(signal.SIGUSR1)
    status, output = finish(third, 60)
    assert status == 0 and "Traceback" not in output and "died or left" in output, output

    found = rows({"job.dump_folder": tmp_path / "third"})
    trained(1, settings | {"training.steps": len(found), "checkpoint.enable": False})
    for key in ("step", "weights_hash", "n_tokens_seen"):
        assert [row[key] for row in found] == [row[key] for row in rows(settings)]


@pytest.mark.slow
def test_a_count_with_no_mesh_waits_and_a_mistake_ends_the_job(s3, start_host, tmp_path):
    job = tiny(tmp_path) | layout(tp=2) | {"checkpoint.folder": f"{s3.url}".replace("//", "//no-")}
    first = start_host(job, "first")
    assert "No mesh with these degrees fits 1 host(s)" in first.stdout.readline()
    while "No mesh fits 1 host(s)" not in (line := first.stdout.readline()):
        assert line
    for status, output in map(finish, (start_host(job, "second"), first), (90, 90)):
        assert status == 1 and output.count("does not exist") == 1, output
        assert "Traceback" not in output, output


@pytest.mark.parametrize(
    ("nodes", "settings", "words"),
    [
        ("2:1", {}, "MAX=1 must be a whole number from 2"),
        ("1:", {}, "MAX= must be"),
        ("1:2", {"checkpoint.enable": False}, "Set checkpoint.enable"),
        ("1:2", {"checkpoint.load_step": 2}, "no checkpoint.load_step"),
        ("1:3", layout(tp=2), "cannot run on a world size of 3"),
        ("1:4", {"training.local_batch_size": 2}, "global_batch_size to 4 or more"),
    ],
)
def test_what_would_fail_on_a_change_of_hosts_is_refused_now(nodes, settings, words, monkeypatch):
    monkeypatch.setenv("NNODES", nodes)
    monkeypatch.setenv("NGPU", "1")
    monkeypatch.setattr(launch, "launch", lambda *_: pytest.fail("launched"))
    with pytest.raises(ConfigError, match=words):
        train.main(flags({"checkpoint.enable": True, "job.device": "cpu"} | settings))


def test_replicas_can_take_the_ranks_that_are_left():
    settings = from_settings(layout(replicate=-1, shard=4, ep=2)).parallelism
    for hosts in (1, 3):
        assert ParallelDims.of(settings, 4 * hosts) == ParallelDims(1, hosts, 4, ep=2)
    with pytest.raises(ConfigError, match="Start 4, 8, 12"):
        ParallelDims.of(settings, 6)
    with pytest.raises(ConfigError, match="both -1"):
        from_settings(layout(replicate=-1))
