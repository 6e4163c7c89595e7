"""Two hosts made of network namespaces, joined by a veth pair. Needs root and iproute2."""

import os
import shutil
import subprocess

import numpy as np
import psutil
import pytest

from tests.harness import curve, finish, flags, start_command, tiny, trained, wait_until

ADDRESSES = ["10.213.0.1", "10.213.0.2"]


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


@pytest.fixture
def hosts(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)  # a trainer in this process has set it
    names = [f"minitrain-{os.getpid()}-{n}" for n in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("network namespaces need root and iproute2")
    try:
        ip(f"netns add {names[1]}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def start_on(host, settings, **variables):
    meeting = {"NNODES": 2, "NGPU": 1, "RDZV_ENDPOINT": f"{ADDRESSES[0]}:29400"}
    prefix = ["ip", "netns", "exec", host]
    return start_command("train", *flags(settings), prefix=prefix, **meeting | variables)


@pytest.mark.parametrize("lost", [0, 1], ids=["the rendezvous host", "the other host"])
@pytest.mark.slow
def test_a_run_on_two_hosts_survives_the_loss_of_one(lost, hosts, tmp_path):
    extra = {"training.steps": 100_000, "checkpoint.enable": True, "checkpoint.interval": 5}
    single, settings = (tiny(tmp_path, run=run) | extra for run in ("single", "run"))
    jobs = [start_on(host, settings) for host in hosts]
    try:
        wait_until((tmp_path / "run/checkpoint/step-10").exists)
        for process in [*psutil.Process(jobs[lost].pid).children(), jobs[lost]]:
            process.kill()
        status, output = finish(jobs[1 - lost], timeout=120)
    finally:
        for job in jobs:
            job.kill()
    assert status != 0 and "waited in step" in output and "Traceback" not in output, output

    end = {"training.steps": len(curve(settings)) + 3}
    status, output = finish(start_on(hosts[1 - lost], settings | end, NNODES=1))
    assert status == 0 and "Resuming from" in output, output
    trained(2, single | end)
    np.testing.assert_allclose(curve(settings), curve(single), rtol=1e-4)


@pytest.mark.slow
def test_a_dump_folder_that_is_not_shared_is_found_before_step_1(hosts, tmp_path):
    jobs = [start_on(host, tiny(tmp_path, run=host)) for host in hosts]
    for status, output in map(finish, jobs):
        assert status != 0 and "is not shared" in output, output
