"""The core knows no feature, and trains without the plug-ins."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from minitrain.config import load_config, to_toml
from tests.harness import ROOT

CORE = ("training", "nn", "models", "parallel", "optim", "data")
FEATURES = r"(?<![a-z])(dpo|lora)|adapter|mtp|multi.token|cooldown|\.exact\b|exact (mode|run)"
MLA_KEYS = r"(q|kv)_lora_rank"


def test_the_core_names_no_feature():
    files = [file for folder in CORE for file in (ROOT / "minitrain" / folder).rglob("*.py")]
    found = [
        f"{file.relative_to(ROOT)}: {line.strip()}"
        for file in files
        for line in file.read_text().splitlines()
        if re.search(FEATURES, re.sub(MLA_KEYS, "", line), re.IGNORECASE)
    ]
    assert len(files) > 40 and not found


SCRIPT = """
from minitrain import MinitrainError, Trainer, load_config
small = {"training.steps": 1, "seq_len": 16, "data.max_tokens": 1000}
for name in ("debug", "debug_moe"):
    print("trained", len(Trainer(load_config(name, **small)).train()))
stored = load_config("everything.toml")  # it has the tables of the methods that are gone
for changes in [
    {"lora.rank": 2}, {"objective.name": "dpo"}, {"training.exact": True}, {"model.name": "qwen3"},
    {"objective.mtp_weight": 0.1}, {"evaluation.tasks": [{"dataset": "quiz.jsonl"}]},
]:
    try:
        Trainer(load_config("debug", **small, **changes))
    except MinitrainError as error:
        print("refused:", error)
"""


@pytest.mark.slow
def test_the_core_trains_with_the_plug_in_folders_emptied(tmp_path):
    shutil.copytree(ROOT / "minitrain", tmp_path / "minitrain")
    shutil.copytree(ROOT / "train_configs", tmp_path / "train_configs")
    for folder in ("methods", "families", "tasks", "cpu"):
        shutil.rmtree(tmp_path / "minitrain" / folder)
        (tmp_path / "minitrain" / folder).mkdir()
    (tmp_path / "everything.toml").write_text(to_toml(load_config("debug")))
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout.count("trained 1") == 2, done.stderr
    refusals = re.findall("refused: .*", done.stdout)
    folders = ["methods/lora", "methods/dpo", "methods/exact", "families", "methods/mtp", "tasks"]
    assert [name for name, text in zip(folders, refusals) if name in text] == folders, refusals
