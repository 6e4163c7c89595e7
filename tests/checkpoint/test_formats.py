"""Checkpoints of every format version must resume for ever. Never write these files anew.

Each archive holds a dump folder after 2 steps on 2 ranks, and the curve that the run went on to.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.harness import curve, on_ranks, trained
from tests.seams.test_scripts import average

STORED = sorted(Path(__file__).parent.glob("format_*/*.zip"))


@pytest.mark.parametrize("archive", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_checkpoint_resumes(archive, tmp_path, monkeypatch):
    shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    settings = json.loads(Path("settings.json").read_text())
    before = Path("run/metrics.jsonl").read_text()
    if archive.stem == "script":
        on_ranks(1, average, settings)
    else:
        trained(1, settings)
    assert Path("run/metrics.jsonl").read_text().startswith(before)
    np.testing.assert_allclose(
        curve(settings), json.loads(Path("curve.json").read_text()), rtol=1e-3
    )
