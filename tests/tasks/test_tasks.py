import json
import os

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from minitrain import MinitrainError
from minitrain.config import from_settings
from minitrain.ingest import formats, sandbox
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.tasks.requests import load_tasks
from minitrain.tools.prepare import load_without_model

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
        [bytes([*t[:-n], ord("|"), *t[-n:]]).decode() for t, n in choices]
        for choices in task.requests
    ]
    return [(texts, question.answer) for texts, question in zip(marked, task.questions)]


@pytest.mark.parametrize(
    "record",
    [
        PLAIN,
        PLAIN | {"answer": "b"},
        PLAIN | {"answer": "blue"},
        PLAIN | {"answer": 1.0},
        PLAIN | {"answer": "(B)"},
        PLAIN | {"answer": " Blue"},
        PLAIN | {"answer": 2},
        PLAIN | {"query": ASKED},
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
        "No.,Question:,A),B),Correct answer\n1,Sky?,red,blue,Option B\n  \n",
        "question,choices,answer\nSky?,['red' 'blue'],1\n",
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
    assert "WARNING" not in caplog.text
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
    words = st.lists(st.sampled_from(["the", "object", " ", "is", "s", "a", ":"]), max_size=4)
    texts = words.map("".join)

    @settings(derandomize=True, max_examples=60, deadline=None)
    @given(texts, st.lists(texts.filter(str.strip), min_size=2, max_size=3), st.sampled_from("- "))
    @example("the ", ["object", "is"], "-")  # a token spans the join of one choice only
    def check(query, choices, delimiter):
        delimiter = delimiter.strip("-")
        path = jsonl([{"query": query, "choices": choices, "gold": 0}])
        (requests,) = load(path, tokenizer, delimiter=delimiter).requests
        wholes = [backend.encode(query + delimiter + choice).ids for choice in choices]
        assert [list(request.tokens) for request in requests] == wholes
        (unscored,) = {tokens[:-scored] for tokens, scored in requests}
        context = backend.encode(query.rstrip()).ids
        assert list(unscored) == os.path.commonprefix([context, *wholes])  # noqa: RUF071

    check()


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
        ({"answer": 3}, {}, "the answer 3 is not"),
        ({"answer": True}, {}, "the answer True is not"),
        ({"answer": ""}, {"answer": "answer | int"}, "invalid literal"),
        ({"answer": None}, {"answer": "answer"}, "'answer' is undefined"),
        ({"answer": None}, {}, "no value under gold"),
        ({"choices": "red or blue"}, {}, "not a list of two or more"),
        ({"choices": ["red", ["blue"]]}, {}, "is not a text"),
        ({"choices": ["red", "b" * 64]}, {}, "adds 65 tokens"),
        ({"question": None}, {"prompt": "{{ question }}"}, "'question' is undefined"),
        ({"question": ""}, {}, "is empty"),
        ({"question": "\ud83d"}, {}, "half a character"),
        ({"question": "é"}, {"vocab_size": 128}, "has the id 195"),
        ({"setting": "It is night."}, {}, 'would leave out "setting"'),
        ({"source": "It is night. " * 4}, {}, 'would leave out "source"'),
        ({"Question": "At which hour?"}, {}, 'would leave out "Question"'),
        ({"option_c": "a shade of green"}, {}, "have a gap"),
        ({"query": "", "question": None}, {}, "no prompt"),
    ],
)
def test_a_bad_record_is_named(jsonl, change, keys, cause):
    with pytest.raises(MinitrainError, match=rf"rows.jsonl, line 2\b.*{cause}"):
        load(jsonl([PLAIN, PLAIN | change]), **keys)


def test_a_gap_between_choice_columns_is_refused(jsonl):
    with pytest.raises(MinitrainError, match="line 1: the choices a and c have a gap"):
        load(jsonl([{"question": "Sky?", "A": "red", "C": "blue", "answer": 1}]))


def test_settings_that_cannot_work(jsonl, tmp_path):
    path = jsonl([PLAIN])
    (tmp_path / "q.txt").write_text(json.dumps(PLAIN))
    for dataset, keys, message in [
        (path, {"split": "test"}, "has no splits"),
        (tmp_path / "*.jsonl", {"subset": "easy"}, "has no subsets"),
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
        with pytest.raises(MinitrainError, match=f"{key}.* does nothing"):
            load_without_model(from_settings({key: value}))


@pytest.mark.parametrize(
    ("record", "texts", "answer"),
    [
        (
            {"context": "Al ran.", "question": "Why?", "label": "1"}
            | {"answerA": "fear", "answerB": "joy", "answerC": "rain"},
            [f"Q: Al ran. Why?\nA:| {choice}" for choice in ("fear", "joy", "rain")],
            0,
        ),
        (
            {"premise": "Al ran.", "question": "cause", "label": 1, "idx": 3}
            | {"choice1": "He slept.", "choice2": "It rained."},
            ["Al ran because| he slept.", "Al ran because| it rained."],
            1,
        ),
        (
            {"passage": "Al ran.", "question": "did he", "answer": True},
            [f"Al ran.\nQuestion: did he?\nAnswer:| {choice}" for choice in ("no", "yes")],
            1,
        ),
        (
            {f"input_sentence_{n}": f"{n}." for n in range(1, 5)}
            | {"story_id": "x", "sentence_quiz1": "5.", "sentence_quiz2": "0."}
            | {"answer_right_ending": 1},
            ["1. 2. 3. 4.| 5.", "1. 2. 3. 4.| 0."],
            0,
        ),
        (
            {"flores_passage": "Al ran.", "question": "Sky?", "correct_answer_num": "1"}
            | {"mc_answer1": "red", "mc_answer2": "blue", "link": "x", "dialect": "eng_Latn"},
            [f"Al ran.\n{ASKED}| red", f"Al ran.\n{ASKED}| blue"],
            0,
        ),
        (
            {"question_id": 7, "question": "Sky?", "options": ["red", "blue"], "answer": "B"}
            | {"answer_index": 1, "cot_content": "Let us think.", "category": "a", "src": "b"},
            [f"{ASKED}| red", f"{ASKED}| blue"],
            1,
        ),
    ],
    ids=["SIQA", "COPA", "BoolQ", "StoryCloze", "Belebele", "MMLU-Pro"],
)
def test_known_datasets_need_no_keys(jsonl, caplog, record, texts, answer):
    assert read(jsonl([record])) == [(texts, answer)]
    assert not caplog.text


@pytest.mark.parametrize("column", ["prompt", "story", "article", "Passage", "context", "query"])
def test_every_part_of_the_input_is_in_the_prompt(jsonl, column):
    texts = [f"It is night.\n{ASKED}| {choice}" for choice in ("red", "blue")]
    assert read(jsonl([PLAIN | {column: "It is night."}])) == [(texts, 1)]


def test_a_column_that_may_matter_is_named_unless_a_template_chooses(jsonl, caplog):
    path = jsonl([PLAIN | {"answer": 0, "hour": 23, "id": "q1", "explanation": "As it is so."}])
    read(path, prompt="{{ question }}")
    assert not caplog.text
    read(path)
    assert len(caplog.messages) == 1 and '"hour" is not read' in caplog.text


def test_an_expression_sees_a_column_under_its_own_name(jsonl):
    path = jsonl([{"query": "?", "Left side": "x", "Right": "y", "Key": 0}])
    assert read(path, choices="[left_side, Right]", answer="Key") == [(["?| x", "?| y"], 0)]


def test_choice_columns_go_on_past_j(jsonl):
    columns = {letter: letter * 2 for letter in "ABCDEFGHIJKL"}
    ((texts, answer),) = read(jsonl([{"query": "?", **columns, "answer": "K", "x": 1}]))
    assert (texts, answer) == ([f"?| {choice}" for choice in columns.values()], 10)


def test_answers_that_count_from_1(jsonl, caplog):
    def answers(*given, **keys):
        records = [{"query": "?", "choices": ["x", "y", "z"], "answer": x} for x in given]
        return [answer for _, answer in read(jsonl(records), **keys)]

    assert answers(1, 2, 3) == answers("1", "2", "3") == answers(0, 1, 2) == [0, 1, 2]
    assert answers(1, 2, 3, answer="answer") == [0, 1, 2]
    assert answers(1, 2, 3, max_records=2) == [0, 1]
    assert answers(1, 2, 0, max_records=2) == [1, 2]
    assert answers(*[1, 2] * 5, answer="answer | int") == [1, 2] * 5
    assert not caplog.text
    with pytest.raises(MinitrainError, match="could be a choice's index or number from 1"):
        answers(*[1, 2] * 5)
    with pytest.raises(MinitrainError, match="line 2: the answer 3 is not"):
        answers(0, 3)
    assert answers(1, 2) == [1, 2]
    assert "could be a choice's number from 1" in caplog.text


def test_a_number_that_may_be_the_choice_itself_is_not_guessed(jsonl):
    sums = {"query": "2 + 2 =", "choices": [2, 4, 6, 8], "answer": 4}
    with pytest.raises(MinitrainError, match="number from 1 or value"):
        load(jsonl([sums]))
    assert [answer for _, answer in read(jsonl([sums, sums | {"answer": 6}]))] == [1, 2]


@pytest.mark.parametrize("empty", ["", " ", None, float("nan")])
def test_an_empty_choice_is_left_out_and_shifts_no_answer(jsonl, caplog, empty):
    listed = {"query": "?", "choices": ["x", empty, "z"], "answer": "C"}
    apart = {"query": "?", "A": "x", "B": empty, "C": "z", "answer": "C"}
    assert read(jsonl([listed, apart, listed | {"answer": "B"}])) == [(["?| x", "?| z"], 1)] * 2
    assert "without an empty choice: 2" in caplog.text
    assert "skipped questions whose answer, or every other choice, is empty: 1" in caplog.text
    with pytest.raises(MinitrainError, match="21 of 22 questions"):
        load(jsonl([listed] + [listed | {"answer": "B"}] * 21))


LOOP = "{% set n = namespace(v=START) %}{% for _ in range(99) %}{% set n.v = STEP %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ 2.0 ** 9999 }}", "out of range"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran"),
        ("{% for a in range(999) %}{{ 'x' * 999 }}{% endfor %}", "too large"),
        (LOOP.replace("START", "'x'").replace("STEP", "n.v ~ n.v"), "too large"),
        (LOOP.replace("START", "[1]").replace("STEP", "n.v + n.v"), "too large"),
        (LOOP.replace("START", "3").replace("STEP", "n.v * n.v"), "too large|ran"),
        ("{{ 'x' | center(10000000) }}", "too large"),
        ("{{ 'x'.ljust(10000000) }}", "too large"),
        ("{{ '%10000000s' % 1 }}", "too large"),
        ("{{ '{:>10000000}'.format(1) }}", "too large"),
        ("{{ ('x' * 999) | replace('x', 'y' * 999) }}", "too large"),
        ("{{ ('x' * 999) | join('y' * 999) }}", "too large"),
        ("{{ " + "(" * 999 + "1" + ")" * 999 + " }}", "nested too deeply"),
        ("{{ 1 | no_such_filter }}", "broken in line 1"),
    ],
    ids=lambda value: value[:30],
)
def test_one_guard_holds_every_template(jsonl, monkeypatch, template, words):
    monkeypatch.setattr(sandbox, "SECONDS", 0.05 if words == "ran" else 5)
    monkeypatch.setattr(sandbox, "LARGEST_VALUE", 100_000)
    with pytest.raises(MinitrainError, match=f"chat template.*({words})"):
        sandbox.Sandbox(template, {}, {}).run({})
    for key in ("prompt", "choices", "answer") if template.startswith("{{") else ["prompt"]:
        with pytest.raises(MinitrainError, match=rf"tasks\[0\].{key}.*({words})"):
            load(jsonl([PLAIN]), **{key: template})


def test_a_huge_question_is_truncated_before_it_is_tokenised(jsonl, monkeypatch):
    path, tokenizer = jsonl([PLAIN | {"story": "x" * 10**6}]), Tokenizer.of_bytes()
    encode, sizes = tokenizer.encode_rendered, []
    tokenizer.encode_rendered = lambda texts: sizes.extend(map(len, texts)) or encode(texts)
    assert read(path, tokenizer=tokenizer)[0][0][0] == f"{'x' * 38}\n{ASKED}| red"
    assert max(sizes) < 20_000
    monkeypatch.setattr(formats, "LARGEST_RECORD", 10**5)
    with pytest.raises(MinitrainError, match="line 1 has more than 100,000 characters"):
        load(path)
