"""What a user is told about a source, and shown of it."""

import io
import sys
from pathlib import Path

import pytest

from minitrain.tools import preview
from tests.ingest import chats
from tests.ingest.chats import bot, call, record, reply, system, user

HELLO = user("Hi"), bot("Hello")
NO_STOP = "an answer that ends in no stop token"


@pytest.mark.parametrize(
    ("template", "stored", "words"),
    [
        (chats.CHATML, record(user("?"), bot("!", thinking="hm")), "drops reasoning"),
        (chats.CHATML, record(*HELLO, tools=[{"name": "f"}]), 'drops "tools"'),
        (chats.CHATML, record(*HELLO, chat_template_kwargs={"brief": 1}), 'drops "brief"'),
        (chats.PASTES, record(user("?"), bot("<think>hm</think>!")), "drops reasoning"),
        (chats.THINKS_LAST, record(user("?"), bot("!", reasoning="hm"), *HELLO), "drops reasoning"),
        (chats.OWN_END, record(user("?"), call({}, "Hi")), 'drops text of the role "assistant"'),
        (chats.MOVES_SYSTEM, record(*HELLO, reply("Hi")), 'drops text of the role "tool"'),
        (chats.MOVES_SYSTEM, record(*HELLO, system("Hi"), *HELLO), "drops a system prompt"),
        (
            chats.CHATML.replace("| trim", "[:3]"),
            record(*HELLO),
            'drops text of the role "assistant"',
        ),
        (chats.CHATML.replace("<|close|>", ""), record(*HELLO), NO_STOP),
        (chats.NO_END, record(*HELLO), NO_STOP),
        (
            chats.CHATML,
            record(*HELLO, {"role": "critic", "content": "No"}),
            'unknown role "critic"',
        ),
        (chats.CHATML, record(user("?"), bot(" "), *HELLO), "empty answers, which are not trained"),
        (chats.CHATML, record(*HELLO, input_ids=[1]), '"messages" hides "input_ids"'),
        (chats.CHATML, record(*HELLO, label=0), '"label": 0, which are trained'),
        (chats.CHATML, record(user("a<|close|>"), bot("!")), "spell a special token"),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_a_loss_is_counted_at_every_start(
    load, jsonl, chat_folder, caplog, template, stored, words
):
    path, folder = jsonl([stored] * 2), chat_folder(template)
    for _ in range(2):
        caplog.clear()
        load(path, seq_len=80, model__hf_assets_path=folder)
        assert f"{words}: 2 (first: {path}, line 1)" in caplog.text


@pytest.mark.parametrize("name", ["THINKS_LAST", "CHANNELS", "OWN_END", "PASTES"])
def test_a_clean_chat_is_quiet(trained_parts, caplog, name):
    messages = user("Rain?"), call({"town": "Oslo"}), reply('"dry"\n'), bot("<b>No</b>"), *HELLO
    assert len(trained_parts(getattr(chats, name), record(*messages))) == 3
    assert not caplog.text


def test_a_reply_within_an_answer_is_not_trained(trained_parts, caplog):
    # As Gemma 4 does, this prints the text of a call's message after the tool's reply.
    template = """{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}<|bot|>
    {%- elif m.tool_calls %}{{ m.tool_calls[0].function.name }}<|call|>
    {{- messages[loop.index].content ~ m.content ~ eos_token if not loop.last }}
    {%- elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}{% endfor %}"""
    stored = record(user("?"), call({}, "Well."), reply("dry"))
    assert trained_parts(template, stored) == ["sky<|call|>"]
    assert "part of an answer outside its turn, untrained: 1" in caplog.text


def test_a_base_model_stops_only_at_a_token_that_it_has(trained_parts, caplog):
    with_eos = chats.CHATML.replace("'<|close|>\\n'", "eos_token")
    assert trained_parts(with_eos, record(*HELLO), special=False) == ["Hello</s>"]
    assert not caplog.text
    assert trained_parts(chats.CHATML, record(*HELLO), special=False) == ["Hello<|close|>\n"]
    assert NO_STOP in caplog.text


def test_the_manuals_template_for_a_base_model_stops(trained_parts, caplog):
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text("utf-8")
    template = manual.partition("```jinja\n")[2].partition("```")[0]
    assert trained_parts(template, record(*HELLO * 2)) == ["Hello</s>"] * 2
    assert not caplog.text


def test_documents_that_nothing_parts_are_reported(load, jsonl, tokenizer_folder, caplog):
    path = jsonl(["some text", "and more"])
    load(path, model__hf_assets_path=tokenizer_folder())
    load(path, data__document_masks=True)
    load("builtin")
    assert not caplog.text
    load(path, model__hf_assets_path=tokenizer_folder(eos_token=None))
    assert "rows.jsonl: the tokenizer" in caplog.text
    assert "no end token, so its 2 documents run into each other" in caplog.text


def test_start_up_shows_a_short_sample_of_a_chat(load, jsonl, chat_folder):
    talk = jsonl([record(user("Hi\x1b"), bot("é" * 200), *HELLO * 3)], "talk.jsonl")
    sources = [{"dataset": str(jsonl(["text " * 200]))}, {"dataset": str(talk)}]
    data = load(seq_len=800, data__sources=sources, model__hf_assets_path=chat_folder(chats.CHATML))
    assert data.describe()[-1].partition(": ")[2] == (
        rf"<|open|>user\nHi\x1b<|close|>\n<|open|>assistant\n[[{'é' * 40} ... {'é' * 31}<|close|>]]"
        r"\n<|open|>user\nHi<|close|>\n<|open|>assistant\n[[Hello<|close|>]] ..."
    )


def test_the_sample_fits_any_terminal(load, jsonl, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert load(jsonl(["aébc"])).describe()[-1].endswith(r"a[[\xe9bc]]")


def test_preview_prints_each_document_of_each_sequence(jsonl, tmp_path, capsys):
    pairs = [{"prompt": p, "completion": c} for p, c in [("a", "bc"), ("de", "f"), ("ghij", "klm")]]
    arguments = [f"--training.dataset={jsonl(pairs)}", f"--data.cache_folder={tmp_path / 'cache'}"]
    arguments += ["--training.seq_len=6", "--data.no-shuffle"]
    preview.main([*arguments, "-n", "2"])
    assert capsys.readouterr().out.split("\n\n") == [
        "rows.jsonl#0: 3 tokens trained\na[[bc]]\nde[[f]]",
        "rows.jsonl#1: 3 tokens trained\nghij[[klm]]",
        "",
    ]
    preview.main([*arguments, "--validation.enable", "--validation.fraction=0.5", "--validation"])
    assert capsys.readouterr().out == "the end of rows.jsonl#0: 3 tokens trained\nghij[[klm]]\n\n"
