"""Adapters to and from PEFT, for every family, in one process."""

import json

import peft
import pytest
import torch
from torch.testing import assert_close

from minitrain import ConfigError
from minitrain.checkpoint.overlay import overlay_of
from minitrain.config import from_settings
from minitrain.hf.export import Export
from minitrain.hf.load import Pretrained
from minitrain.models.info import ModelInfo
from minitrain.models.init import allocate, initialize
from minitrain.training.build.model import full_model
from tests import reference
from tests.families import FAMILIES, GEMMA4_MOE, IDS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
QUICK = ("qwen3_5_moe", "gpt_oss", "deepseek_v3")
TABLES = FAMILIES | {"gemma4_moe": GEMMA4_MOE}
EVERY_FAMILY = pytest.mark.parametrize(
    "family", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in TABLES]
)


def with_peft(folder, table, **options):
    """A base in `start`, and in `adapter` factors that are not zero."""
    net = reference.save_random_model(folder / "start", table)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "init_lora_weights": False} | options)
    net = peft.get_peft_model(net, config).eval()
    net.save_pretrained(folder / "adapter")
    return net


def ours(folder, overrides=None, **lora):
    model = {"from_pretrained": str(folder / "start"), "overrides": overrides or {}}
    config = from_settings({"model": model, "lora": lora})
    model = full_model(config, torch.float32)
    base = Pretrained(config.model.from_pretrained, model)
    allocate(model, torch.device("cpu"))
    base.load_into(model)
    initialize(model, seed=0, only=base.lacking)
    overlay_of(model).load(model.tensors())
    return model


def reading(model):
    def read(tensors):
        for name, tensor in tensors.items():
            tensor.copy_(model.tensors()[name])

    return read


@torch.no_grad()
def assert_both_exports_give(logits, model, folder, load=reference.load):
    info, read = ModelInfo.of(model, 16), reading(model)
    (folder / "out").mkdir(), (folder / "merged").mkdir()
    overlay_of(model).write(info, read, folder / "out", str(folder / "start"), None)
    again = ours(folder, from_pretrained=str(folder / "out"))
    assert_close(again(IDS).value, logits, atol=1e-4, rtol=1e-4)
    loaded = peft.PeftModel.from_pretrained(load(folder / "start"), folder / "out")
    assert_close(loaded(IDS).logits, logits, atol=1e-4, rtol=1e-4)
    export = Export(info, "float32", shard_bytes=20_000)
    export.write_weights([read], folder / "merged")
    export.write_the_rest(folder / "merged", None)
    assert_close(reference.load(folder / "merged")(IDS).logits, logits, atol=1e-4, rtol=1e-4)


@EVERY_FAMILY
@torch.no_grad()
def test_an_adapter_of_pefts_computes_the_same_here_and_back_there(family, tmp_path):
    stacks = STACKS if family in ("gpt_oss", "qwen3_5_moe", "gemma4_moe") else None
    net = with_peft(tmp_path, TABLES[family], target_modules="all-linear", target_parameters=stacks)
    model, logits = ours(tmp_path, from_pretrained=str(tmp_path / "adapter")), net(IDS).logits
    assert_close(model(IDS).value, logits, atol=1e-4, rtol=1e-4)
    assert (logits - reference.load(tmp_path / "start")(IDS).logits).abs().max() > 0.1
    assert_both_exports_give(logits, model, tmp_path)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_moe", ["gate_proj", "up_proj", "k_proj"]),
        ("deepseek_v3", ["down_proj", "1.self_attn.o_proj"]),
        ("llama3", "all-linear"),
    ],
)
@torch.no_grad()
def test_targets_choose_what_they_do_in_peft(family, targets, tmp_path):
    with_peft(tmp_path, FAMILIES[family], target_modules=targets)
    model = ours(tmp_path, rank=3, alpha=5, targets=targets)
    theirs = ours(tmp_path, from_pretrained=str(tmp_path / "adapter"))
    assert overlay_of(model).adapter == overlay_of(theirs).adapter
    assert_close(model(IDS).value, reference.load(tmp_path / "start")(IDS).logits)
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad == ("lora_" in name)
        if name.endswith("lora_B"):
            parameter.normal_(std=0.1)
    assert_both_exports_give(model(IDS).value, model, tmp_path)


@pytest.mark.parametrize("family", ["llama3", "qwen2"], ids=["untied", "tied"])
@torch.no_grad()
def test_patterns_rslora_and_full_modules(family, tmp_path):
    options = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"2\.self_attn\.q_proj": 9}}
    options |= {"use_rslora": True, "modules_to_save": ["embed_tokens", "lm_head", "model.norm"]}
    net = with_peft(tmp_path, FAMILIES[family], layers_to_transform=[0, 2], **options)
    for name, parameter in net.named_parameters():
        if "modules_to_save" in name:
            parameter.mul_(1.25)
    net.save_pretrained(tmp_path / "adapter")
    model, logits = ours(tmp_path, from_pretrained=str(tmp_path / "adapter")), net(IDS).logits
    assert_close(model(IDS).value, logits, atol=1e-4, rtol=1e-4)
    assert model.lm_head.weight.requires_grad and model.model.norm.weight.requires_grad
    assert_both_exports_give(logits, model, tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"use_dora": True}, "use_dora = true"),
        ({"lora_bias": True}, "lora_bias = true.*adds a bias"),
        ({"init_lora_weights": "pissa"}, "pissa.*changes the base"),
        ({"r": 4}, "the rank 4, but its factors have 3"),
        ({"lora_alpha": "16"}, "lora_alpha.*a number"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern.*regular expressions"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"an_option_of_tomorrow": 2}, "an_option_of_tomorrow"),
    ],
)
def test_an_option_that_is_lacking_is_refused(change, words, tmp_path):
    with_peft(tmp_path, FAMILIES["llama3"])
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ConfigError, match=words):
        ours(tmp_path, from_pretrained=str(path.parent))


def test_what_does_not_fit_is_refused(tmp_path):
    with_peft(tmp_path, FAMILIES["qwen2"], modules_to_save=["lm_head"])
    for key, value in {"tie_word_embeddings": True, "vocab_size": 99}.items():
        with pytest.raises(ConfigError, match=f"model.overrides.{key} is"):
            ours(tmp_path, {key: value}, from_pretrained=str(tmp_path / "adapter"))
    with_peft(tmp_path, FAMILIES["llama3"] | {"head_dim": 8})
    reference.save_random_model(tmp_path / "start", FAMILIES["qwen3_moe"])
    cases = {
        r"\[48, 32\] for .*q_proj.lora_A": {"from_pretrained": str(tmp_path / "adapter")},
        '"head" in lora.targets.*lm_head': {"rank": 2, "targets": ["head"]},
        "adapted together": {"rank": 2, "targets": ["up_proj"]},
        '"head" in lora.modules_to_save': {"rank": 2, "modules_to_save": ["head"]},
        "cannot hold all of": {"rank": 2, "modules_to_save": ["experts"]},
        "lora.alpha.* does nothing": {"alpha": 2},
        "lora.rank.* beside lora.from_pretrained": {"rank": 2, "from_pretrained": "x"},
    }
    for words, lora in cases.items():
        with pytest.raises(ConfigError, match=words):
            ours(tmp_path, **lora)
