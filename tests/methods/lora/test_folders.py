"""Adapter folders as people have them give PEFT's logits here, and again when written back."""

import copy
import json
from contextlib import suppress
from functools import partial

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from minitrain import ConfigError
from minitrain.checkpoint.overlay import as_trained, overlay_of
from minitrain.config import from_settings
from minitrain.config.schema import ModelConfig
from minitrain.hf.base import over_base
from minitrain.hf.load import Pretrained
from minitrain.methods.lora.peft.config import adapter_base
from minitrain.methods.lora.peft.read import PeftFolder
from minitrain.models import build_model
from minitrain.models.info import ModelInfo
from minitrain.models.init import allocate
from minitrain.runtime import hub
from minitrain.training.build.model import full_model
from tests import reference
from tests.families import FAMILIES
from tests.families import IDS as ALL_IDS
from tests.methods.lora.test_peft import assert_both_exports_give, ours, reading, with_peft

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
assert_logits = partial(assert_close, atol=1e-4, rtol=1e-4)
BOTH, TIED = ["embed_tokens", "lm_head"], {"ensure_weight_tying": True}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def trained(net, folder, **options):
    options = {"r": 3, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options
    net = peft.get_peft_model(net, peft.LoraConfig(**copy.deepcopy(options)))  # it edits lists
    for parameter in filter(lambda p: p.requires_grad, net.parameters()):
        parameter.add_(0.1 * torch.randn_like(parameter))
    net.save_pretrained(folder / "adapter")
    return net.eval()


def edit(folder, **changes):
    path = folder / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def from_adapter(folder):
    return ours(folder, from_pretrained=str(folder / "adapter"))


CASES = {
    "dropout": (97, {"lora_dropout": 0.3}),
    "grown and trained": (104, {"modules_to_save": BOTH}),
    "grown": (104, {}),
    "grown, the head trained": (104, {"modules_to_save": ["lm_head"]}),
    "shrunk": (90, {}),
    "shrunk and trained": (90, {"modules_to_save": BOTH} | TIED),
    "the embedding trained": (97, {"modules_to_save": ["embed_tokens"]}),
    "the embedding trained and tied": (97, {"modules_to_save": ["embed_tokens"]} | TIED),
    "every norm": (97, {"modules_to_save": ["norm"]}),
    "factors on both": (104, {"target_modules": BOTH}),
    "factors on the head": (97, {"target_modules": ["q_proj", "lm_head"]}),
    "factors on the embedding": (97, {"target_modules": ["q_proj", "embed_tokens"]}),
    "tied factors": (97, {"target_modules": ["q_proj", "embed_tokens"]} | TIED),
    "tokens": (97, {"trainable_token_indices": [3, 8]}),
    "new tokens": (104, {"trainable_token_indices": {"embed_tokens": [100, 8]}}),
    "tokens of both": (97, {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [5, 6]}}),
    "all biases": (97, {"bias": "all"}),
    "its biases": (97, {"bias": "lora_only"}),
}


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("case", CASES)
def test_vocabularies_and_full_tensors(case, tied, tmp_path, monkeypatch):
    size, options = CASES[case]
    monkeypatch.setattr("tests.methods.lora.test_peft.IDS", ids := ALL_IDS % size)

    def load(folder):
        net = reference.load(folder)
        net.resize_token_embeddings(size, mean_resizing=False)
        return net

    table = FAMILIES["qwen2"] | {"tie_word_embeddings": tied, "num_hidden_layers": 1}
    reference.save_random_model(tmp_path / "start", table)
    net = trained(load(tmp_path / "start"), tmp_path, **options)
    model = from_adapter(tmp_path)
    assert_logits(model(ids).value, logits := net(ids).logits)
    if case != "tied factors" and "tokens" not in case:
        theirs = sum(p.numel() for p in net.parameters() if p.requires_grad)
        assert sum(p.numel() for p in model.parameters() if p.requires_grad) == theirs
    assert_both_exports_give(logits, model, tmp_path, load)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_5_moe"])
def test_beside_a_vision_tower(family, tmp_path, caplog):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "depth": 1}
    vision |= {"num_attention_heads": 2, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, text_config=FAMILIES[family] | {"initializer_range": 0.15}, vision_config=vision
    )
    full = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    full.from_config(config).save_pretrained(tmp_path / "start")
    name = "model.language_model.layers.3.self_attn.v_proj"
    options = {"rank_pattern": {name: 5}, "alpha_pattern": {name: 32}}
    options |= {"target_modules": ["v_proj", "qkv"], "modules_to_save": ["language_model.norm"]}
    if family == "qwen3_5_moe":
        options["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    logits = trained(full.from_pretrained(tmp_path / "start"), tmp_path, **options)(ALL_IDS).logits
    model = from_adapter(tmp_path)
    assert "for the vision tower" in caplog.text
    assert_logits(model(ALL_IDS).value, logits)
    assert model.model.norm.weight.requires_grad
    assert_both_exports_give(logits, model, tmp_path)
    loaded = peft.PeftModel.from_pretrained(
        full.from_pretrained(tmp_path / "start"), tmp_path / "out"
    )
    assert_logits(loaded(ALL_IDS).logits, logits)


@pytest.mark.parametrize("sparse", [False, True], ids=["all", "some, of two ranks"])
def test_experts_one_by_one(sparse, tmp_path):
    with_peft(tmp_path, FAMILIES["qwen3_moe"] | {"num_hidden_layers": 1}, target_modules=["q_proj"])
    weights, factors = load_file(tmp_path / "start/model.safetensors"), {}
    for number, name in enumerate(name for name in weights if ".experts." in name):
        rank, alpha = (2, 7) if sparse and "experts.1." in name else (3, 5)
        if not (sparse and number % 4 == 0):
            a, b = torch.randn(rank, weights[name].shape[1]), torch.randn(len(weights[name]), rank)
            path = f"base_model.model.{name.removesuffix('.weight')}"
            factors |= {f"{path}.lora_A.weight": a / 9, f"{path}.lora_B.weight": b}
            weights[name] = weights[name] + alpha / rank * b @ a / 9
    save_file(factors, tmp_path / "adapter/adapter_model.safetensors")
    patterns = {"rank_pattern": {r"experts\.1\..*": 2}, "alpha_pattern": {r"experts\.1\..*": 7}}
    edit(
        tmp_path, target_modules=["gate_proj", "up_proj", "down_proj"], **patterns if sparse else {}
    )
    reference.load(tmp_path / "start").save_pretrained(tmp_path / "formula")
    save_file(weights, tmp_path / "formula/model.safetensors", {"format": "pt"})
    logits, model = reference.load(tmp_path / "formula")(ALL_IDS).logits, from_adapter(tmp_path)
    assert_logits(model(ALL_IDS).value, logits)
    assert_both_exports_give(logits, model, tmp_path)


def test_the_biases_of_adapted_experts(tmp_path):
    net = reference.save_random_model(tmp_path / "start", FAMILIES["gpt_oss"])
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    logits = trained(net, tmp_path, target_parameters=stacks, bias="all")(ALL_IDS).logits
    assert_logits((model := from_adapter(tmp_path))(ALL_IDS).value, logits)
    assert_both_exports_give(logits, model, tmp_path)


@pytest.mark.parametrize(
    "change",
    [{"target_modules": ["q_proj"]}, {"layers_to_transform": 0}, {"exclude_modules": ".*v_proj"}],
    ids=str,
)
def test_factors_that_the_config_does_not_target_are_left_out(change, tmp_path):
    with_peft(tmp_path, FAMILIES["llama3"])
    edit(tmp_path, **change)
    net = peft.PeftModel.from_pretrained(reference.load(tmp_path / "start"), tmp_path / "adapter")
    assert_logits(from_adapter(tmp_path)(ALL_IDS).value, net(ALL_IDS).logits)


def test_a_pickled_adapter_is_read_as_tensors_only(tmp_path):
    net = with_peft(tmp_path, FAMILIES["llama3"])
    (tmp_path / "adapter/adapter_model.safetensors").unlink()
    with pytest.raises(ConfigError, match="holds neither"):
        from_adapter(tmp_path)
    net.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    assert_logits(from_adapter(tmp_path)(ALL_IDS).value, net(ALL_IDS).logits)
    cases = {"more than tensors": tmp_path, "by name": [1], "gathered": {"x": torch.empty(0)}}
    for words, content in cases.items():
        torch.save(content, tmp_path / "adapter/adapter_model.bin")
        with pytest.raises(ConfigError, match=words):
            from_adapter(tmp_path)


@pytest.mark.slow
def test_any_value_of_any_option_is_read_or_refused(tmp_path):
    with_peft(tmp_path, FAMILIES["llama3"] | {"num_hidden_layers": 1})
    path = tmp_path / "adapter/adapter_config.json"
    table, model = (
        json.loads(path.read_text()),
        build_model(ModelConfig(from_pretrained=str(tmp_path / "start"))),
    )
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text("(*.q\0", max_size=3)
    values = leaves | st.lists(leaves, max_size=2) | st.dictionaries(st.text("(*q"), leaves)

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(sorted(table)), values)
    def check(key, value):
        path.write_text(json.dumps(table | {key: value}))
        with suppress(ConfigError):
            assert PeftFolder(str(path.parent), model).adapter.targets

    check()


def test_training_says_where_it_differs_from_pefts(tmp_path, caplog):
    net = reference.save_random_model(tmp_path / "start", FAMILIES["llama3"])
    trained(net, tmp_path, trainable_token_indices=[3, 8])
    model = build_model(ModelConfig(from_pretrained=str(tmp_path / "start")))
    folder = PeftFolder(str(tmp_path / "adapter"), model, ModelConfig(from_pretrained=model.source))
    assert not caplog.text
    folder.warn_of_training()
    assert "model.embed_tokens.weight held fixed" in caplog.text


def test_the_bases_commit_is_recorded(tmp_path):
    reference.save_random_model(tmp_path / "start", FAMILIES["llama3"])
    model, base = ours(tmp_path, rank=2), as_trained({"name": "org/base@main", "commit": "abc"})
    overlay_of(model).write(ModelInfo.of(model, 16), reading(model), tmp_path, base, None)
    assert peft.PeftConfig.from_pretrained(tmp_path).revision == "abc"
    assert adapter_base(str(tmp_path)) == ("org/base", "abc")


def test_the_base_is_taken_at_the_adapters_commit(tmp_path, monkeypatch):
    with_peft(tmp_path, FAMILIES["llama3"])
    edit(tmp_path, base_model_name_or_path="org/base", revision="abc")
    asked = []
    monkeypatch.setattr(hub, "_download", lambda *args: asked.append(args[1]) or tmp_path / "start")
    given = {"model.from_pretrained": "org/base", "lora.from_pretrained": str(tmp_path / "adapter")}
    for own in ({}, {"model.revision": "main"}):
        full_model(from_settings(given | own), torch.float32)
    assert asked == ["abc", "main"]


def test_an_export_takes_the_base_unrounded_while_its_files_match(tmp_path):
    name, base = "model.layers.0.mlp.up_proj.weight", {"name": str(tmp_path)}
    stored = reference.save_random_model(tmp_path, FAMILIES["llama3"]).state_dict()[name]
    config = from_settings({"model.from_pretrained": str(tmp_path), "lora.rank": 2})
    model = full_model(config, torch.bfloat16)
    files, info = Pretrained(str(tmp_path), model), ModelInfo.of(model, 16)
    allocate(model, torch.device("cpu"))
    files.load_into(model)

    def exported():
        over_base(reading(model), info, base)({name: (found := torch.empty_like(stored))})
        return found

    assert torch.equal(exported(), stored)
    reference.save_random_model(tmp_path, FAMILIES["llama3"] | {"vocab_size": 96})
    assert torch.equal(exported(), stored.bfloat16().float())
