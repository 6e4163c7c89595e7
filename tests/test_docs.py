"""The manual's links, paths and config keys lead somewhere, and its references are complete."""

import dataclasses
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

from minitrain.config import Config
from scripts import config_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    listed = prose(PAGES[0]).partition("## Documentation")[2]
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in listed]


@each_page
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_source_files_exist(page):
    for name in re.findall(r"\b\w+/[\w/]+\.py\b", page.read_text("utf-8")):
        assert (ROOT / name).exists() or (ROOT / "minitrain" / name).exists(), name


@each_page
def test_commands_use_known_keys(page):
    tables = dataclasses.asdict(Config())
    for table, key in re.findall(r"--(\w+)\.(?:no-)?(\w+)", page.read_text("utf-8")):
        assert key in tables[table], f"{table}.{key}"


def test_the_config_reference_is_that_of_the_schema():
    page = config_reference.PAGE.read_text("utf-8")
    assert page == config_reference.current_page(), "run scripts/config_reference.py"


@each_page
def test_keys_in_the_text_exist(page):
    tables, modules = dataclasses.asdict(Config()), ("py", "toml", "jsonl", "json")
    for table, key in re.findall(r"`(\w+)\.(\w+)(?:`| = )", prose(page)):
        if table in tables.keys() - {"model"} and key not in modules:  # `model` is also a module
            assert key in tables[table], f"{table}.{key}"


def test_the_api_page_lists_the_names_of_each_all_and_no_others():
    listed = {}
    for section in prose(ROOT / "docs/api.md").split("\n### `")[1:]:
        module, _, text = section.partition("`")
        cells = re.findall(r"^\| (`.*?) \|", text.partition("\n#")[0], flags=re.MULTILINE)
        listed[module] = {name for cell in cells for name in re.findall(r"`(\w+)", cell)}
    files = (x for x in ROOT.glob("minitrain/**/*.py") if "\n__all__ =" in x.read_text("utf-8"))
    paths = (".".join(x.relative_to(ROOT).with_suffix("").parts) for x in files)
    modules = [importlib.import_module(path.removesuffix(".__init__")) for path in paths]
    assert listed == {module.__name__: set(module.__all__) for module in modules}
    assert all(hasattr(module, name) for module in modules for name in module.__all__)


def test_the_manual_and_the_examples_import_only_public_names():
    texts = (
        path.read_text("utf-8")
        for path in [*PAGES, *ROOT.glob("examples/**/*.*py*")]
        if path.suffix != ".pyc"
    )
    found = re.findall(r"from (minitrain[\w.]*) import ([\w, ]+)", "\n".join(texts))
    for module, names in found:
        assert set(names.split(", ")) <= set(pkgutil.resolve_name(module).__all__), module
    assert len(found) > 20


def test_excerpts_of_the_source_are_in_it():
    """A block that begins with a comment naming a file has only lines of that file."""
    blocks = [
        block
        for page in PAGES
        for block in re.findall(
            r"```python\n# (minitrain/\S+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL
        )
    ]
    for name, excerpt in blocks:
        lines = {line.strip() for line in (ROOT / name).read_text("utf-8").splitlines()}
        assert {line.strip() for line in excerpt.splitlines()} - {"..."} <= lines, name
    assert len(blocks) > 5
