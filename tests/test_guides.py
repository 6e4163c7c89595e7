"""Every command and snippet of the README and the two guides, and the notebook, as written."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import pytest

from tests.harness import ROOT, free_port, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def clone(tmp_path):
    others = shutil.ignore_patterns(".*", "outputs", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "clone", ignore=others)


@pytest.fixture
def hub():
    try:
        huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    except Exception as error:
        pytest.skip(f"the hub is out of reach: {error}")


def start(words, folder, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.Popen(
        words,
        cwd=folder,
        env=os.environ | {"PATH": path, "PYTHONPATH": str(folder)} | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def run(words, folder, **variables):
    output, _ = (process := start(words, folder, **variables)).communicate(timeout=3600)
    print(words[-1], output, sep="\n")
    assert process.returncode == 0
    return output


def tensorboard_tags(command, folder):
    port, found = free_port(), []

    def has_tags():
        with suppress(OSError):
            url = f"http://127.0.0.1:{port}/data/plugin/scalars/tags"
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            found.append(opener.open(url).read().decode())
        return found and "loss" in found[-1]

    server = start(["bash", "-c", f"{command.strip()} --host 127.0.0.1 --port {port}"], folder)
    try:
        wait_until(has_tags, pause=0.5)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.communicate()
    return found[-1]


def follow(page, folder, **variables):
    """What each block prints. One that begins with a file's name in a comment is that file."""
    outputs, text = [], (ROOT / page).read_text("utf-8")
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if named := re.match(r"# (\w+\.(?:toml|py|jsonl))\n", block):
            (folder / named[1]).write_text(block)
        elif block.startswith("tensorboard"):
            outputs.append(tensorboard_tags(block, folder))
        elif language != "text":
            program = {"sh": ["bash", "-euc"], "python": [sys.executable, "-c"]}[language]
            outputs.append(run([*program, block], folder, **variables))
    return "\n".join(outputs)


def records(folder, name):
    lines = (folder / "outputs" / name / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_the_readme(clone, tmp_path, hub):
    # Nothing is installed over this environment, and the tests within are only one.
    target = tmp_path / "installed"
    variables = {"BASH_FUNC_pip%%": f'() {{ command pip "$@" --no-deps --target {target}; }}'}
    variables["PYTEST_ADDOPTS"] = "tests/test_docs.py -k lists_every_page"
    output = follow("README.md", clone, MYPY_CACHE_DIR=str(ROOT / ".mypy_cache"), **variables)
    for step in ("10/10", "120/120"):
        first, second = re.findall(rf"step +{step} \|.* weights (\w+)", output)
        assert first == second
    assert records(clone, "debug_grpo")[-1]["val_reward"] >= 0.95
    assert "1 passed" in output and "Steps 1 to 10 repeat" in output
    outside = [str(target / "bin/minitrain"), "plan", "--config=debug.toml", "--world-size=2"]
    assert "2 rank(s)" in run(outside, tmp_path, PYTHONPATH=str(target))


def test_the_tutorial(clone):
    output = follow("docs/tutorial.md", clone)
    one, two, muon = (records(clone, name) for name in ("one_rank", "two_ranks", "muon"))
    assert [row["weights_hash"] for row in one] == [row["weights_hash"] for row in two]
    assert muon[-1]["val_loss"] < one[-1]["val_loss"] < one[0]["loss"] / 2
    assert "Verified" in output and "one_rank" in output


def test_the_post_training_guide(clone, hub):
    output = follow("docs/post-training.md", clone)
    assert re.search("^Minitrain promises that the layout never changes", output, re.MULTILINE)
    assert "Madrid" in output  # it has kept what it knew
    assert records(clone, "smollm2_dpo")[-1]["val_accuracy"] > 0.9
    rewards = [row["val_reward"] for row in records(clone, "smollm2_grpo") if "val_reward" in row]
    assert rewards[-1] > rewards[0]


def test_the_notebook(clone, hub):
    cells = json.loads((ROOT / "examples/post_training.ipynb").read_text("utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    variables = {"PYTHONPATH": str(clone), "GOMP_SPINCOUNT": "2000"}  # beside another worker
    output = run([sys.executable, "-c", code], clone / "examples", **variables)
    assert "after: Minitrain promises that the layout never changes the maths" in output
    assert records(clone / "examples", "dpo")[-1]["val_accuracy"] > 0.9
    assert (clone / "examples/outputs/grpo/hf/config.json").exists()
