"""The set-up script reads requirements without pip's help, and must agree with it."""

import pytest
import tomli
from packaging.requirements import Requirement

from scripts import find_python
from tests.harness import ROOT

PROJECT = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"]


def test_it_finds_every_requirement():
    assert find_python.requirements(dev=False) == PROJECT["dependencies"]
    assert find_python.requirements(dev=True) == REQUIREMENTS


@pytest.mark.parametrize("installed", ["0.20.3", "0.23.3", "1.0.0", "1.0.1", "2.13.0+cpu", "9.0"])
def test_it_accepts_the_versions_that_pip_does(installed, monkeypatch):
    monkeypatch.setattr(find_python.metadata, "version", lambda name: installed)
    for text in REQUIREMENTS:
        assert find_python.is_met(text) == (installed in Requirement(text).specifier), text
