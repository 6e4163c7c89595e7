import json

import pyarrow
import pyarrow.parquet
import pytest

from minitrain import MinitrainError
from minitrain.config import from_settings
from minitrain.data import Tokenizer
from minitrain.data.tasks import load_tasks

ASKED = "Question: Sky?\nAnswer:"
PLAIN = {"question": "Sky?", "choices": ["red", "blue"], "answer": 1}
LABELLED = [{"text": "red", "label": "1"}, {"text": "blue", "label": "2"}]


def load(path, tokenizer=None, seq_len=64, vocab_size=1000, **keys):
    tasks = [{"dataset": str(path), "name": "task", **keys}]
    config = from_settings({"evaluation.tasks": tasks, "training.seq_len": seq_len})
    return load_tasks(config, tokenizer or Tokenizer.of_bytes(), vocab_size)["task"]


def read(path, **keys):
    """Each question's texts, with a bar before the tokens that are scored, and its answer."""
    task = load(path, **keys)
    marked = [
        [bytes([*t[:-n], ord("|"), *t[-n:]]).decode() for t, n in row] for row in task.requests
    ]
    return [(texts, question.answer) for texts, question in zip(marked, task.questions)]


@pytest.mark.parametrize(
    "record",
    [
        PLAIN,
        PLAIN | {"answer": "b"},
        PLAIN | {"answer": "blue"},
        PLAIN | {"answer": 1.0},
        PLAIN | {"choices": {"A": "red", "B": "blue"}, "answer": "B"},
        {"query": ASKED, "options": ["red", "blue"], "gold": "1"},
        {"goal": "Sky?", "sol1": "red", "sol2": "blue", "label": "2"},
        {"question": {"stem": "Sky?", "choices": LABELLED}, "answerKey": "2"},
        {"question": "Sky?", "answerKey": "2"}
        | {"choices": {"text": ["red", "blue"], "label": ["1", "2"]}},
    ],
)
def test_forms_of_a_record(jsonl, tmp_path, record):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "q.parquet")
    for path in (jsonl([record]), tmp_path / "q.parquet"):
        assert read(path) == [([f"{ASKED}| red", f"{ASKED}| blue"], 1)]


@pytest.mark.parametrize(
    "text",
    [
        "Question;Option A;Option B;Option C;Answer\r\n;;;;\r\nSky?;red;blue;;B\r\n",
        "question,B,A,answer\nSky?,blue,red,B\n",
        "question,choices,answer\nSky?,\"['red', 'blue']\",1\n",
        'question,choices,answer\nSky?,"[""red"", ""blue""]",blue\n',
    ],
)
def test_forms_of_a_spreadsheet(tmp_path, text):
    (tmp_path / "q.csv").write_text(text, "utf-8-sig")
    assert read(tmp_path / "q.csv") == [([f"{ASKED}| red", f"{ASKED}| blue"], 1)]


def test_datasets_with_a_wording_of_their_own(jsonl):
    piqa = {"goal": "Sky?", "sol1": "red", "sol2": "blue", "label": 1}
    both = [f"{ASKED}| red", f"{ASKED}| blue"]
    assert read(jsonl([piqa, piqa | {"label": 0}])) == [(both, 1), (both, 0)]
    gap = {"sentence": "The _ is wet.", "option1": "sea", "option2": "sun", "answer": "2"}
    assert read(jsonl([gap])) == [(["The sea| is wet.", "The sun| is wet."], 1)]
    swag = {"activity_label": "Tea", "ctx_a": "[header] Boil [title] Pour.", "ctx_b": "she"}
    swag |= {"ctx": "unused", "endings": ["[step]sips.", "flies. "], "label": "0"}
    assert read(jsonl([swag])) == [
        (["Tea: Boil. Pour. She| sips.", "Tea: Boil. Pour. She| flies."], 0)
    ]


def test_templates_white_space_and_truncation(jsonl, caplog):
    path = jsonl([{"passage": "It is.", "question": "Is it", "label": True}] * 3)
    keys = {"prompt": "{{ passage }} {{ question }}?\n", "choices": "{{ ['no', 'yes'] }}"}
    keys |= {"answer": "label | int", "delimiter": "", "max_records": 2}
    assert read(path, **keys) == [(["It is. Is it?|\nno", "It is. Is it?|\nyes"], 1)] * 2
    assert not caplog.text
    assert read(path, seq_len=6, **keys)[0] == ([" it?|\nno", "it?|\nyes"], 1)
    assert "2 of 2 questions lose their beginning" in caplog.text


def test_one_reading_of_the_answers_fits_the_whole_file(jsonl):
    sums = {"question": "1 + 0?", "choices": ["1", "0", "7"]}
    answers = lambda *given, **keys: [  # noqa: E731
        answer for _, answer in read(jsonl([sums | {"answer": x} for x in given]), **keys)
    ]
    assert answers("1", "7") == [0, 2]
    assert answers("1", "2") == [1, 2]
    assert answers(1, 0) == [1, 0]
    assert answers("1", "3", answer="answer | int - 1") == [0, 2]
    assert answers("1", "0", answer="choices.index(answer)") == [0, 1]
    with pytest.raises(
        MinitrainError, match=r"line 1: the answer could be a choice's index or text"
    ):
        answers("1", "0")


def test_tokens_are_split_from_those_of_the_whole_text(jsonl, tokenizer_folder, backends):
    tokenizer, backend = (
        Tokenizer.from_folder(tokenizer_folder("prefix-space")),
        backends["prefix-space"],
    )
    records = [{"query": query, "choices": ["object", "is"], "gold": 0} for query in ("the ", "")]
    whole, bare = (row[0] for row in load(jsonl(records), tokenizer, delimiter="").requests)
    context, joint = backend.encode("the").ids, backend.encode("the object").ids
    assert whole == ((*context, *joint[len(context) :]), len(joint) - len(context))
    assert joint[len(context) :] != backend.encode(" object", add_special_tokens=False).ids
    assert (list(bare.tokens), bare.scored) == (backend.encode("object").ids, len(bare.tokens) - 1)


def test_a_hub_dataset(monkeypatch):
    import datasets

    splits = {"test": [PLAIN | {"answer": -1}], "validation": [PLAIN]}
    splits = {k: datasets.Dataset.from_list(v).to_iterable_dataset() for k, v in splits.items()}
    monkeypatch.setattr(datasets, "load_dataset", lambda _, subset, **__: {"easy": splits}[subset])
    assert read("owner/quiz", subset="easy") == [([f"{ASKED}| red", f"{ASKED}| blue"], 1)]
    with pytest.raises(MinitrainError, match=r"owner/quiz, record 1: the answer -1 .* test split"):
        read("owner/quiz", subset="easy", split="test")
    with pytest.raises(MinitrainError, match=r"Set evaluation.tasks\[0\].split to test or valid"):
        read("owner/quiz", subset="easy", split="dev")


@pytest.mark.parametrize(
    ("change", "keys", "cause"),
    [
        ({"answer": 2}, {}, "the answer 2 is not"),
        ({"answer": True}, {}, "the answer True is not"),
        ({"answer": ""}, {"answer": "answer | int"}, "invalid literal"),
        ({"answer": None}, {"answer": "answer"}, "'answer' is undefined"),
        ({"answer": None}, {}, "no value under gold"),
        ({"choices": "['red' 'blue']"}, {}, "not a list of two or more"),
        ({"choices": ["red", ""]}, {}, "choice 2 of 2 is empty"),
        ({"choices": ["red", None]}, {}, "None is not a text"),
        ({"choices": ["red", "b" * 64]}, {}, "adds 65 tokens"),
        ({"question": None}, {"prompt": "{{ question }}"}, "'question' is undefined"),
        ({"question": ""}, {}, "is empty"),
        ({"question": "\ud83d"}, {}, "half a character"),
        ({"question": "é"}, {"vocab_size": 128}, "has the id 195"),
        ({"passage": "At night."}, {}, 'would leave out "passage"'),
        ({"query": "", "question": None}, {}, "no prompt"),
    ],
)
def test_a_bad_record_is_named(jsonl, change, keys, cause):
    with pytest.raises(MinitrainError, match=rf"rows.jsonl, line 2\b.*{cause}"):
        load(jsonl([PLAIN, PLAIN | change]), **keys)


def test_a_gap_between_choice_columns_is_refused(jsonl):
    with pytest.raises(MinitrainError, match="line 1: the choices a and c have a gap"):
        load(jsonl([{"question": "Sky?", "A": "red", "B": None, "C": "blue", "answer": 1}]))


def test_settings_that_cannot_work(jsonl, tmp_path):
    path = jsonl([PLAIN])
    (tmp_path / "q.txt").write_text(json.dumps(PLAIN))
    for dataset, keys, message in [
        (path, {"split": "test"}, "is one file"),
        (path, {"prompt": "{{ question"}, "unexpected end of template"),
        (tmp_path / "q.txt", {}, "is not .jsonl"),
        (jsonl([], "none.jsonl"), {}, "has no questions"),
    ]:
        with pytest.raises(MinitrainError, match=message):
            load(dataset, **keys)
    twice = from_settings({"evaluation.tasks": [{"dataset": str(path)}] * 2})
    with pytest.raises(MinitrainError, match='Two tasks have the name "rows"'):
        load_tasks(twice, Tokenizer.of_bytes(), 256)
    with pytest.raises(MinitrainError, match="needs the model's tokenizer"):
        load_tasks(twice, None, 256)
    for key, value in {"evaluation.freq": 5, "evaluation.at_start": True}.items():
        with pytest.raises(MinitrainError, match=f"{key} needs"):
            from_settings({key: value})
