"""Checkpoints of format version 1 must resume for ever. Never write these files anew.

Each archive holds a dump folder after 2 steps on 2 ranks, and the curve that the run went on to.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.harness import curve, trained

STORED = Path(__file__).with_name("format_1")


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "float8"])
def test_a_version_1_checkpoint_resumes(state_dtype, tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / f"{state_dtype}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    settings = json.loads(Path("settings.json").read_text())
    before = Path("run/metrics.jsonl").read_text()
    trained(1, settings)
    assert Path("run/metrics.jsonl").read_text().startswith(before)
    np.testing.assert_allclose(
        curve(settings), json.loads(Path("curve.json").read_text()), rtol=1e-3
    )
