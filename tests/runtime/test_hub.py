"""A job asks the hub once per host, for the revision that was pinned. The hub here is a mock."""

import json
import os
import shutil
import socket
import tempfile
from collections import Counter
from unittest import mock

import datasets
import huggingface_hub
import numpy as np
import pytest
import torch
from huggingface_hub.errors import RevisionNotFoundError
from safetensors.torch import load_file

from minitrain import CheckpointError, ConfigError, DataError, MinitrainError
from minitrain.checkpoint.reader import Reader
from minitrain.config import from_settings
from minitrain.config.schema import ModelConfig
from minitrain.errors import HOST_FOLDER
from minitrain.hf.base import read_checkpoint
from minitrain.ingest.choose_tokenizer import load_tokenizer
from minitrain.ingest.load import load_data
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.models import build_model
from minitrain.models.init import allocate, initialize
from minitrain.runtime import hub
from minitrain.training.build.model import full_model
from tests.families import export
from tests.harness import LLAMA, errors_of, make_trainer, merged, on_ranks, snapshot, tiny

OLD, NEW = "a" * 40, "b" * 40
QUESTION = {"question": "Which?", "choices": ["x", "y"], "answer": 1}


class Hub:
    """Has `main` and `v1` of everything, and notes each request in a file."""

    def __init__(self, folder):
        self.folder, self.branches = folder, {None: NEW, "v1": OLD, OLD: OLD, NEW: NEW}
        for seed, commit in enumerate((OLD, NEW)):
            model = build_model(
                ModelConfig(overrides=LLAMA["model.overrides"] | {"vocab_size": 300})
            )
            allocate(model, torch.device("cpu"))
            initialize(model, seed)
            self.path("model", commit).parent.mkdir(parents=True, exist_ok=True)
            Tokenizer.of_bytes().save(export(model, self.path("model", commit)))

    def path(self, name, commit):
        return self.folder / name.removeprefix("owner/") / "snapshots" / commit

    def note(self, *request):
        with (self.folder / "requests").open("a") as file:
            file.write(json.dumps([socket.gethostname(), *request]) + "\n")

    def requests(self):
        return [*map(json.loads, (self.folder / "requests").read_text().splitlines())]

    def snapshot_download(self, name, revision, allow_patterns):
        self.note(name, revision, str(allow_patterns))
        if revision not in self.branches:
            raise RevisionNotFoundError("404", response=mock.Mock(status_code=404, headers={}))
        return str(self.path(name, self.branches[revision]))

    def load_dataset(self, name, subset, streaming, revision=None):
        self.note(name, revision, "records")
        text = {"text": f"Some words of {self.branches[revision]}. " * 20}
        records = datasets.Dataset.from_list([QUESTION if "quiz" in name else text])
        return records.to_iterable_dataset()

    def dataset_info(self, name, revision, timeout):
        self.note(name, revision, "commit")
        return mock.Mock(sha=self.branches[revision])

    def serve(self, setattr=setattr):
        setattr(huggingface_hub, "snapshot_download", self.snapshot_download)
        setattr(huggingface_hub, "dataset_info", self.dataset_info)
        setattr(datasets, "load_dataset", self.load_dataset)
        setattr(hub, "commits", {})


@pytest.fixture
def mocked(tmp_path, monkeypatch):
    (served := Hub(tmp_path / "hub")).serve(monkeypatch.setattr)
    return served


def start_on(hosts, served, settings, stale=""):
    host = hosts[int(os.environ["RANK"])]
    socket.gethostname, tempfile.tempdir = lambda: host, str(served.folder)
    if host == stale:
        served.branches[None] = OLD
    served.serve()
    trainer = make_trainer(settings | {"data.cache_folder": str(served.folder / host)})
    trainer.close()
    return snapshot(trainer)


@pytest.mark.slow
def test_each_host_asks_once_and_for_the_pinned_revision(mocked, tmp_path):
    settings = tiny(tmp_path, {"model.from_pretrained": "owner/model", "model.revision": "v1"}) | {
        "training.dataset": "owner/corpus",
        "data.revision": "v1",
        "evaluation.tasks": [{"dataset": "owner/quiz", "revision": "v1"}],
    }
    found = merged(on_ranks(4, start_on, "aabb", mocked, settings))
    stored = load_file(mocked.path("model", OLD) / "model.safetensors")
    assert torch.equal(found["lm_head.weight"], stored["lm_head.weight"])
    requests = mocked.requests()
    assert {revision for _, _, revision, _ in requests} == {"v1", OLD}
    asked = Counter((host, name, what) for host, name, _, what in requests)
    # A source is opened once for its columns, and once for its records.
    assert all(n == 1 + (what[1:] == ("owner/corpus", "records")) for what, n in asked.items())
    assert Counter(name for _, name, _ in asked) == {
        "owner/model": 7,
        "owner/corpus": 4,
        "owner/quiz": 1,  # rank 0 reads tasks for all
    }


@pytest.mark.slow
def test_hosts_that_get_different_commits_are_refused(mocked, tmp_path):
    settings = tiny(tmp_path, {"model.from_pretrained": "owner/model"})
    for message in errors_of(2, start_on, "ab", mocked, settings, "b", kind=ConfigError):
        assert f"commit {NEW} on the first host, but {OLD} on another" in message


@pytest.mark.slow
@pytest.mark.parametrize("key", ["model.revision", "data.revision"])
def test_a_refusal_is_shared_too(mocked, tmp_path, key):
    settings = tiny(tmp_path, {"model.from_pretrained": "owner/model", key: "v9"})
    settings["training.dataset"] = "owner/corpus"
    assert all(
        "v9" in m for m in errors_of(2, start_on, "aa", mocked, settings, kind=MinitrainError)
    )
    asked = Counter(what for _, _, revision, what in mocked.requests() if revision == "v9")
    assert set(asked.values()) == {1}


def test_a_rank_that_comes_again_after_a_failure_asks_again(monkeypatch, tmp_path):
    monkeypatch.setenv(HOST_FOLDER, str(tmp_path / "host"))
    ask = mock.Mock(side_effect=[DataError("429"), "served"])
    with pytest.raises(DataError, match="429"):
        hub.once_per_host("request", ask)
    assert [hub.once_per_host("request", ask) for _ in range(2)] == ["served"] * 2


def test_a_branch_that_moves_does_not_mix_two_commits(mocked):
    first = hub.local_folder("owner/model", ["config.json"], hub.KEY)
    mocked.branches[None] = OLD
    assert hub.local_folder("owner/model", ["model*.safetensors"], hub.KEY) == first


def test_each_revision_of_a_dataset_has_its_own_tokens(mocked):
    def tokens(**keys):
        config = from_settings({"training.seq_len": 16, "training.steps": 9} | keys)
        data = load_data(config, Tokenizer.of_bytes(), 300, 2)
        return np.asarray(data.sources[0].corpus.tokens[0:40]).tolist()

    main = tokens(**{"training.dataset": "owner/corpus"})
    old = tokens(**{"training.dataset": "owner/corpus", "data.revision": "v1"})
    assert main != old == tokens(**{"data.sources": [{"dataset": "owner/corpus", "revision": OLD}]})


@pytest.mark.parametrize(
    ("keys", "revision"),
    [
        ({"tokenizer_revision": "v1"}, "v1"),
        ({"from_pretrained": "owner/model", "revision": "v1"}, "v1"),
        ({"from_pretrained": "owner/other", "revision": "v1"}, None),
    ],
)
def test_a_tokenizer_is_pinned(mocked, keys, revision):
    load_tokenizer(from_settings({"model": {"hf_assets_path": "owner/model"} | keys}))
    assert mocked.requests()[0][1:3] == ["owner/model", revision]


def train_adapter(served, settings):
    served.serve()
    make_trainer(settings).train()


@pytest.mark.slow
def test_an_adapter_remembers_its_bases_revision_and_has_its_own(mocked, tmp_path):
    base = {"model.from_pretrained": "owner/model", "model.revision": "v1"}
    saved = {"lora.rank": 2, "checkpoint.enable": True, "checkpoint.last_save_in_hf": True}
    on_ranks(1, train_adapter, mocked, tiny(tmp_path, base) | saved)
    table = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())
    assert (table["base_model_name_or_path"], table["revision"]) == ("owner/model", OLD)
    reader = Reader(tmp_path / "run/checkpoint/step-3")
    read_checkpoint(reader, reader.meta_model())  # which refuses a base with other weights

    shutil.copytree(tmp_path / "run/adapter", mocked.path("adapter", OLD))
    pinned = {"lora.from_pretrained": "owner/adapter", "lora.revision": "v1"}
    assert full_model(from_settings(base | pinned), torch.float32).base_names


@pytest.mark.slow
def test_an_adapter_finds_its_base_after_the_branch_has_moved(mocked, tmp_path):
    settings = tiny(tmp_path, {"model.from_pretrained": "owner/model"})
    settings |= {"lora.rank": 2, "checkpoint.enable": True}
    on_ranks(1, train_adapter, mocked, settings)
    mocked.branches[None] = OLD
    reader = Reader(tmp_path / "run/checkpoint/step-3")
    read_checkpoint(reader, reader.meta_model())
    (message,) = errors_of(1, train_adapter, mocked, settings, kind=CheckpointError)
    assert f'model.revision = "{NEW}"' in message
    on_ranks(1, train_adapter, mocked, settings | {"model.revision": NEW})


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"model.revision": "v1"}, "without model.from_pretrained"),
        ({"model.tokenizer_revision": "v1"}, "without model.hf_assets_path"),
        ({"lora.revision": "v1"}, "without lora.from_pretrained"),
        ({"validation.revision": "v1"}, "without validation.dataset"),
        ({"data.revision": "v1", "data.sources": [{"dataset": "a/b"}]}, "Give each its own"),
        ({"model.revision": "v1", "model.from_pretrained": "."}, "is a folder, which has no rev"),
        ({"model.revision": "v9", "model.from_pretrained": "owner/model"}, 'no revision "v9"'),
        ({"data.revision": "v1"}, "is not on the hub"),
    ],
)
def test_a_revision_is_never_ignored(mocked, keys, said):
    with pytest.raises(MinitrainError, match=said):
        build_model((config := from_settings(keys)).model)
        load_data(config, Tokenizer.of_bytes(), 300, 2)
