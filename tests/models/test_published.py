"""Small folders in the forms in which models are published: wrapped, fused and quantised."""

import json
import logging
from itertools import product

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from minitrain import ConfigError
from minitrain.config.schema import ModelConfig
from minitrain.families.gemma4 import Halves
from minitrain.hf.stored import INDEX_FILE, SINGLE_FILE
from minitrain.models import build_model
from minitrain.models.choose import find_spec
from minitrain.models.layouts import ByHead, Interleaved, Transposed
from tests import reference
from tests.families import FAMILIES, GEMMA4_MOE, IDS, edit_config, export, load
from tests.harness import each, layout, make_trainer, merged, on_ranks, piece, tiny

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def write(folder, table, tensors):
    """In two shards, with a weight and its scales in different ones."""
    folder.mkdir(exist_ok=True)
    (folder / SINGLE_FILE).unlink(missing_ok=True)
    (folder / "config.json").write_text(json.dumps(table))
    places = {
        name: f"model.safetensors-0000{number % 2 + 1}-of-00002.safetensors"
        for number, name in enumerate(sorted(tensors))
    }
    for file in set(places.values()):
        own = {name: tensors[name].contiguous().clone() for name in places if places[name] == file}
        save_file(own, folder / file)
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": places}))


def saved(folder, table):
    net = reference.save_random_model(folder, table).requires_grad_(False)
    return net, json.loads((folder / "config.json").read_text())


def wrapped_qwen(folder, name="qwen3_5_moe", tied=False):
    """With fused experts, beside a vision tower and a multi-token layer."""
    net, text = saved(folder, FAMILIES[name] | {"tie_word_embeddings": tied})
    del text["tie_word_embeddings"], text["architectures"]
    text |= {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [1, 1, 0]}
    if "num_experts" in text:
        del text["intermediate_size"]
    tensors = {k.replace("model.", "model.language_model."): v for k, v in net.state_dict().items()}
    if tied:
        del tensors["lm_head.weight"]
    others = ("model.visual.pos_embed.weight", "mtp.fc.weight", "mtp.layers.0.mlp.gate.weight")
    table = {"model_type": name, "text_config": text, "vision_config": {"depth": 1}}
    write(folder, table | {"tie_word_embeddings": tied}, tensors | dict.fromkeys(others, IDS))
    return net, ["the vision tower (model.visual.*)", "the multi-token prediction layers (mtp.*)"]


def wrapped_gemma(folder):
    """In the old spelling, and with no key that has its default."""
    text = {
        "model_type": "gemma3_text", "vocab_size": 97, "hidden_size": 32, "intermediate_size": 45,
        "num_hidden_layers": 6, "head_dim": 8, "sliding_window": 5,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }  # fmt: skip
    net, _ = saved(folder, json.loads(json.dumps(text)))
    tensors = {f"language_model.{name}": tensor for name, tensor in net.named_parameters()}
    others = (
        "vision_tower.vision_model.head.probe",
        "multi_modal_projector.mm_soft_emb_norm.weight",
    )
    table = {"model_type": "gemma3", "text_config": text, "eos_token_id": [1, 6]}
    write(folder, table, tensors | dict.fromkeys(others, IDS))
    return net, ["the vision tower (multi_modal_projector.* and vision_tower.*)"]


def fp8_deepseek(folder):
    """Blocks of 8 x 8, of which the last are smaller, and a multi-token layer."""
    _, table = saved(folder, FAMILIES["deepseek_v3"])
    plain, tensors = load_file(folder / SINGLE_FILE), {}
    for name, weight in plain.items():
        tensors[name] = weight
        if "proj" in name:
            scales = (1 + torch.rand([-(-size // 8) for size in weight.shape])) / 100
            each_value = scales.kron(torch.ones(8, 8))[: len(weight), : weight.shape[1]]
            tensors[name] = (weight / each_value).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"], plain[name] = scales, tensors[name].float() * each_value
    save_file(plain, folder / SINGLE_FILE)
    net = reference.load(folder).requires_grad_(False)
    tensors |= {k.replace("layers.3", "layers.4"): v for k, v in tensors.items() if "layers.3" in k}
    table |= {"quantization_config": FP8 | {"weight_block_size": [8, 8]}}
    write(folder, table | {"num_nextn_predict_layers": 1}, tensors)
    return net, ["the multi-token prediction layers (model.layers.4.*)"]


def mxfp4_gpt_oss(folder):
    """The experts are square, so that only values can show a missed transpose."""
    net, table = saved(folder, FAMILIES["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 64})
    tensors = net.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = (weight := tensors.pop(name)).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        powers = torch.randint(-6, -3, codes.shape[:3])
        weight.copy_((FP4_VALUES[codes] * 2.0 ** powers[..., None]).flatten(2).mT)
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        tensors[f"{name}_scales"] = (powers + 127).byte()
    scaling = table.pop("rope_parameters")
    table |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    table |= {"experts_per_token": 2, "initial_context_length": 4096}
    write(folder, table | {"quantization_config": {"quant_method": "mxfp4"}}, tensors)
    return net, []


def wrapped_gemma4(folder, table=FAMILIES["gemma4"]):
    """With the full layers' sizes in their published spelling, and keys that no layer uses."""
    net, text = saved(folder, table)
    del text["per_layer_config"]
    text |= {key: table.get(key) for key in ("global_head_dim", "num_global_key_value_heads")}
    tensors = {k.replace("model.", "model.language_model."): v for k, v in net.state_dict().items()}
    del tensors["lm_head.weight"]
    others = ["model.audio_tower.output_proj.bias", "model.embed_audio.embedding_projection.weight"]
    if table["num_kv_shared_layers"]:
        others.append("model.language_model.layers.3.self_attn.k_norm.weight")
    write(
        folder, {"model_type": "gemma4", "text_config": text}, tensors | dict.fromkeys(others, IDS)
    )
    return net, ["the audio tower (model.audio_tower.* and model.embed_audio.*)"]


def fused(folder, name):
    net, table = saved(folder, FAMILIES[name])
    write(folder, table, net.state_dict())
    return net, []


FORMS = {
    "qwen3_5-tied": lambda folder: wrapped_qwen(folder, "qwen3_5", tied=True),
    "qwen3_5_moe": wrapped_qwen,
    "gemma3": wrapped_gemma,
    "fp8": fp8_deepseek,
    "mxfp4": mxfp4_gpt_oss,
    "fused": lambda folder: fused(folder, "qwen3_moe"),
    "fused-mixtral": lambda folder: fused(folder, "mixtral"),
    "gemma4": wrapped_gemma4,
    "gemma4-experts": lambda folder: wrapped_gemma4(folder, GEMMA4_MOE),
}


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_the_text_model_comes_in_and_goes_out(form, tmp_path, caplog):
    net, left_out = FORMS[form](tmp_path / "in")
    with caplog.at_level(logging.INFO, "minitrain"):
        model = load(tmp_path / "in")
    said = [r.getMessage() for r in caplog.records if r.name.startswith("minitrain")]
    assert sorted(line.rpartition(": ")[2] for line in said) == sorted(f"{x}." for x in left_out)
    assert_close(model(IDS).value, net(IDS).logits, atol=2e-5, rtol=0)
    assert torch.equal(reference.load(export(model, tmp_path / "out"))(IDS).logits, net(IDS).logits)


@pytest.mark.parametrize(
    ("order", "shape"),
    [
        (Transposed(), (3, 6, 7)),
        (Interleaved(), (3, 2, 6, 7)),
        (Interleaved(), (3, 2, 6)),
        (Halves(6), (3, 2, 6, 7)),
        (ByHead(3, (2, 2, 3)), (21, 6)),
        (ByHead(3, (2, 2, 3)), (3, 7, 4)),
    ],
)
def test_any_part_of_a_reordered_tensor_can_be_read(order, shape):
    full = torch.randn(shape)
    spans = [(slice(0, n), slice(1, n), slice(n // 3, n // 2 + 1)) for n in shape]
    for part in product(*spans):
        assert torch.equal(order.read(order.to_hf(full), part), full[part])


def starting_weights(settings):
    trainer = make_trainer(settings)
    trainer.close()
    return {name: piece(tensor) for name, tensor in trainer.model.tensors().items()}


@pytest.mark.slow
def test_each_rank_reads_its_own_part_of_every_form(tmp_path):
    """Three FSDP2 ranks split heads and blocks; TP and ETP shard the other dimensions."""
    cases = {}
    for form in ("qwen3_5_moe", "fp8", "mxfp4"):
        FORMS[form](tmp_path / form)
        settings = tiny(tmp_path, {"model.from_pretrained": str(tmp_path / form)}, f"run-{form}")
        cases[form] = (settings | layout(tp=2, etp=2),)
    results = on_ranks(6, each, starting_weights, cases)
    for form in cases:
        found = merged([result[form] for result in results])
        assert_close(found, load(tmp_path / form).tensors(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "qwen3_5_moe"])
@torch.no_grad()
def test_a_wrapped_model_that_transformers_saved(name, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        name, text_config=dict(FAMILIES[name]), vision_config=vision | {"num_attention_heads": 2}
    )
    torch.manual_seed(0)
    net = transformers.AutoModelForImageTextToText.from_config(config).eval()
    net.save_pretrained(tmp_path)
    assert_close(load(tmp_path)(IDS).value, net(IDS).logits, atol=2e-6, rtol=0)


def test_gemmas_short_text_config_gives_the_published_model(tmp_path):
    text = {
        "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240,
        "num_hidden_layers": 34, "sliding_window": 1024,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    config = build_model(ModelConfig(from_pretrained=str(tmp_path))).config
    assert config == find_spec("gemma3").flavors["4B"]
    theirs = transformers.AutoConfig.from_pretrained(tmp_path).text_config.to_dict()
    shared = {k: v for k, v in config.to_hf().items() if k in theirs}
    assert len(shared) > 15 and shared == {key: theirs[key] for key in shared}


def test_quantised_weights_without_their_config_are_refused(tmp_path):
    fp8_deepseek(tmp_path)
    edit_config(tmp_path, quantization_config=None)
    with pytest.raises(ConfigError, match="quantised to F8_E4M3"):
        load(tmp_path)
