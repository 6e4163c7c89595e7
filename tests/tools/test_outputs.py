"""No command writes over what is not its own, and none takes a URL for a path."""

import json
import os
import sys

import pytest

from minitrain import ConfigError, DataError
from minitrain import tools as cli
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.tools import compare, evaluate, generate, prepare
from tests import reference


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_evaluate_replaces_only_a_report(tmp_path):
    reference.save_random_model("model", reference.LLAMA | {"vocab_size": 256})
    Tokenizer.of_bytes().save("model")
    text = json.dumps({"question": "Which?", "choices": ["a", "b"], "answer": 1})
    (tmp_path / "quiz.jsonl").write_text(text)
    (tmp_path / "link").symlink_to("quiz.jsonl")
    for name in ("quiz.jsonl", "link", "model/config.json", "model", os.devnull, "no/folder"):
        with pytest.raises(ConfigError, match=f"--output {name} "):
            evaluate.evaluate(["model", "--task=quiz.jsonl", "--output", name])
    assert (tmp_path / "quiz.jsonl").read_text() == text
    (tmp_path / "out.json").touch()
    for _ in range(2):
        report = evaluate.evaluate(["model", "--task=quiz.jsonl", "--output=out.json"])
    assert json.loads((tmp_path / "out.json").read_text()) == report


@pytest.mark.parametrize("name", ["curves.svg", "curves.png"])
def test_compare_replaces_only_its_plot(tmp_path, name):
    pytest.importorskip("matplotlib")
    (tmp_path / "config.toml").touch()
    (tmp_path / name).write_text("made by minitrain compare, and then redrawn")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n')
    with pytest.raises(ConfigError, match="did not write it"):
        compare.main([".", "--plot", name])
    (tmp_path / name).unlink()
    compare.main([".", "--plot", name])
    first = (tmp_path / name).stat().st_ino
    compare.main([".", "--plot", name])
    assert (tmp_path / name).stat().st_ino != first


def test_prepare_replaces_only_the_tokens_of_the_same_source(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    for name in ("a.jsonl", "b.jsonl", "other/a.jsonl"):
        (tmp_path / name).write_text(json.dumps({"text": name, "title": "more"}))
    arguments = ["--training.dataset=a.jsonl", f"--output={tmp_path}/tokens"]
    prepare.main(arguments)
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "edited", "title": "more"}))
    prepare.main(arguments)
    for more in ("--training.dataset=b.jsonl", "--data.text_column=title", None):
        monkeypatch.chdir("." if more else "other")
        with pytest.raises(DataError, match="--output"):
            prepare.main([*arguments, *filter(None, [more])])
    assert (tmp_path / "tokens/tokens.bin").read_bytes()[::2] == b"edited"


@pytest.mark.parametrize(
    ("main", "arguments"),
    [
        (generate.main, "model --prompt=A --base=URL"),
        (generate.main, "model --prompt=A --tokenizer=URL"),
        (evaluate.main, "model --output=URL"),
        (evaluate.main, "model --task=URL"),
        (compare.main, "URL"),
        (compare.main, "run --plot=URL"),
        (prepare.main, "--output=URL"),
        (prepare.main, "--train-tokenizer=URL"),
    ],
)
def test_a_url_is_no_path(tmp_path, main, arguments):
    with pytest.raises(ConfigError, match="s3://bucket/one is a URL"):
        main(arguments.replace("URL", "s3://bucket/one").split())
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (os.fsdecode(b"caf\xe9"), r"caf\\xe9' is not UTF-8"),
        ("./" + "x" * 999, "too long|no such folder"),
        ("~no-such-user/run", "of no user"),
    ],
)
def test_an_impossible_name_gives_one_message(monkeypatch, name, words):
    monkeypatch.setattr(sys, "argv", ["minitrain", "inspect", name])
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(os, "environ", {**os.environ})
    with pytest.raises(SystemExit, match=words):
        cli.main()
