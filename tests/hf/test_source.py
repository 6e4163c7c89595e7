"""An export loads where its source did: with its vision tower, and its untrained MTP layers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

from minitrain.hf.export import Export
from minitrain.hf.origin import Origin
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.models.info import ModelInfo
from minitrain.tools.export import main as export_command
from tests import reference
from tests.families import FAMILIES, IDS, load
from tests.harness import from_folder, make_trainer, on_ranks
from tests.models.test_published import fp8_deepseek, saved, wrapped_gemma4, wrapped_qwen, write

PROCESSOR = '{"image_processor_type": "Gemma3ImageProcessor"}'


def save_wrapped(folder, name, **options):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "depth": 1}
    vision |= {"num_attention_heads": 2, "num_heads": 2, "out_hidden_size": 32}
    towers = {"vision_config": vision}
    if name == "gemma4":  # some of this one's tensors have no dimensions
        towers["audio_config"] = {"hidden_size": 8, "num_hidden_layers": 1, "output_proj_dims": 8}
    text = json.loads(json.dumps(FAMILIES[name]))
    config = transformers.AutoConfig.for_model(name, text_config=text, **towers)
    torch.manual_seed(0)
    net = transformers.AutoModelForImageTextToText.from_config(config).eval()
    net.save_pretrained(folder, **options)
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    (folder / "modeling_own.py").write_text("")
    return net


def export(model, source, out, tokenizer=None, dtype="float32", shard_bytes=30_000):
    def read(tensors):
        for name, tensor in tensors.items():
            tensor.copy_(model.tensors()[name].detach())

    out.mkdir()
    writer = Export(ModelInfo.of(model, 8, str(source)), dtype, shard_bytes)
    writer.write_weights([read], out)
    writer.write_the_rest(out, tokenizer)
    return out


def tensors_in(folder):
    files = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    if len(files) > 1:
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert index["weight_map"] == {name: file for file in files for name in files[file]}
    return {name: tensor for tensors in files.values() for name, tensor in tensors.items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def load_wrapped(folder):
    kind = getattr(transformers, config_of(folder)["architectures"][0])
    net, faults = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(faults.values())
    return net


@pytest.mark.parametrize("original", [True, False], ids=["published-names", "module-names"])
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_5", "qwen3_5_moe"])
@torch.no_grad()
def test_a_wrapped_model_goes_out_with_its_tower(tmp_path, name, original):
    source = tmp_path / "in"
    net = save_wrapped(source, name, save_original_format=original)
    model = load(source)
    for each in (model.model.norm, net.model.language_model.norm):
        each.weight += 0.5
    tokenizer = Tokenizer(Tokenizer.of_bytes()._definition, {"chat_template": "mine"}, "own")
    out = export(model, source, tmp_path / "out", tokenizer)
    found = load_wrapped(out)
    assert type(found) is type(net)
    assert_close(found.state_dict(), net.state_dict(), atol=0, rtol=0)
    assert torch.equal(found(IDS).logits, net(IDS).logits)
    assert_close(load(out).tensors(), model.tensors(), atol=0, rtol=0)
    if "moe" not in name:  # experts go out one by one
        assert tensors_in(out).keys() == tensors_in(source).keys()
    assert (out / "preprocessor_config.json").read_text() == PROCESSOR
    assert transformers.ProcessorMixin.get_processor_dict(out)[0]["chat_template"] == "mine"
    assert not list(out.glob("*.py"))


def test_qwens_mtp_layer_and_image_positions_are_kept(tmp_path):
    wrapped_qwen(source := tmp_path / "in")
    out = export(load(source), source, tmp_path / "out", dtype="bfloat16")
    before, after = tensors_in(source), tensors_in(out)
    others = [name for name in before if name.startswith(("mtp.", "model.visual."))]
    assert_close([after[x] for x in others], [before[x] for x in others], atol=0, rtol=0)
    text = config_of(out)["text_config"]
    assert text["mtp_num_hidden_layers"] == 1
    assert text["rope_parameters"]["mrope_section"] == [1, 1, 0]


@torch.no_grad()
def test_gemma_4_keeps_its_unused_tensors_and_gets_its_trained_ones(tmp_path):
    wrapped_gemma4(source := tmp_path / "in")
    model, expected = load(source), tensors_in(source)
    model.model.layers["0"].embed_tokens_per_layer.weight += 1
    expected["model.language_model.embed_tokens_per_layer.weight"] += 1
    assert_close(tensors_in(export(model, source, tmp_path / "out")), expected, atol=0, rtol=0)


def test_a_quantised_mtp_layer_is_dequantised(tmp_path):
    fp8_deepseek(source := tmp_path / "in")  # its layer 4 repeats layer 3
    after = tensors_in(out := export(load(source), source, tmp_path / "out"))
    expected = {k.replace("layers.3", "layers.4"): v for k, v in after.items() if "layers.3" in k}
    assert_close({k: v for k, v in after.items() if "layers.4" in k}, expected, atol=0, rtol=0)
    assert config_of(out)["num_nextn_predict_layers"] == 1
    assert "quantization_config" not in config_of(out)


@pytest.mark.parametrize("change", [{}, {"vocab_size": 100}, {"num_hidden_layers": 3}], ids=str)
def test_an_mtp_layer_is_kept_as_far_as_it_fits(tmp_path, change, caplog):
    _, table = saved(source := tmp_path / "in", FAMILIES["deepseek_v3"])
    copy, own = "model.layers.4.embed_tokens.weight", "model.layers.4.enorm.weight"
    layer = {copy: torch.randn(97, 32), own: torch.randn(32)}
    write(source, table | {"num_nextn_predict_layers": 1}, tensors_in(source) | layer)
    after = tensors_in(out := export(load(source, **change), source, tmp_path / "out"))
    if "vocab_size" in change:
        layer[copy] = after["model.embed_tokens.weight"]
    elif change:
        layer = {}
        assert "num_hidden_layers changed" in caplog.text
    assert_close({k: v for k, v in after.items() if "layers.4" in k}, layer, atol=0, rtol=0)
    assert config_of(out)["num_nextn_predict_layers"] == bool(layer)


@torch.no_grad()
def test_a_llama3_rope_that_took_our_defaults_loads(tmp_path):
    reference.save_random_model(source := tmp_path / "in", reference.LLAMA)
    rope = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
    model = load(source, rope_scaling=rope)
    found = load_wrapped(export(model, source, tmp_path / "out"))
    assert_close(found(IDS).logits, model(IDS).value, atol=2e-5, rtol=0)


@pytest.mark.parametrize("lost", ["*", "*.safetensors"])
@torch.no_grad()
def test_without_its_source_the_text_model_is_written(tmp_path, lost, caplog):
    net = save_wrapped(source := tmp_path / "in", "gemma3")
    model = load(source)
    for path in source.glob(lost):
        path.unlink()
    out = export(model, source, tmp_path / "out")
    assert "only the text model" in caplog.text
    assert torch.equal(load_wrapped(out)(IDS).logits, net(IDS).logits)
    assert config_of(out)["model_type"] == "gemma3_text"


def train(settings):
    trainer = make_trainer(settings | {"checkpoint.enable": True})
    trainer.train()


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"lora.rank": 2}], ids=["full", "lora"])
def test_runs_and_commands_export_the_tower(tmp_path, lora):
    start = save_wrapped(tmp_path / "start", "gemma3").state_dict()
    settings = from_folder(tmp_path) | lora | {"checkpoint.last_save_in_hf": True}
    on_ranks(2, train, settings)
    export_command([str(tmp_path / "run/checkpoint/step-3"), str(tmp_path / "again")])
    live, again = (load_wrapped(tmp_path / x).state_dict() for x in ("run/hf", "again"))
    assert_close(live, again, atol=0, rtol=0)
    changed = [name for name in start if not torch.equal(live[name], start[name])]
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)


@pytest.mark.slow
def test_the_source_is_remembered_through_initial_load_path(tmp_path):
    save_wrapped(tmp_path / "start", "gemma3")
    on_ranks(1, train, from_folder(tmp_path))
    sizes = {k: v for k, v in FAMILIES["gemma3"].items() if not k.endswith(("_type", "_id"))}
    sizes["sliding_window_pattern"] = 6
    settings = from_folder(tmp_path, "later") | {"model.name": "gemma3", "model.overrides": sizes}
    del settings["model.from_pretrained"]
    settings["checkpoint.initial_load_path"] = str(tmp_path / "run/checkpoint/step-3")
    on_ranks(1, train, settings | {"checkpoint.last_save_in_hf": True})
    export_command([str(tmp_path / "later/checkpoint/step-3"), str(tmp_path / "again")])
    moved = (tmp_path / "start").rename(tmp_path / "moved")
    export_command([str(tmp_path / "later"), str(tmp_path / "found"), f"--base={moved}"])
    for folder in ("later/hf", "again", "found"):
        assert tensors_in(tmp_path / folder).keys() == tensors_in(moved).keys()


def edit_and_export_again(settings, folder):
    trainer = make_trainer(settings)
    is_first = trainer.world.rank == 0
    files = [folder / "hf/config.json", folder / "adapter/adapter_config.json"]

    def export_after(change, step=False):
        trainer.world.control.gather(None)
        for file in files * is_first:
            change(file)
        if step:
            trainer.train_step()
        trainer.export()
        return sorted(p.parent.name for p in folder.glob("*/*.json") if p.read_text().endswith(" "))

    def edit(file):  # of the same size
        file.write_text(file.read_text().replace(" ", "", 1) + " ")

    def as_released(file):
        edit(file)
        (file.parent / ".minitrain.json").unlink()
        (file.parent / ".run_id").write_text(trainer.folder.run_id)

    export_after(lambda _: None)
    export_after(lambda _: None, step=True)
    assert not list(folder.glob("*.earlier*"))
    assert Origin.read(folder / "hf").step == Origin.read(folder / "adapter").step == 1
    assert export_after(edit) == ["adapter", "hf"]
    assert export_after(lambda _: None, step=True) == ["adapter.earlier", "hf.earlier"]
    assert {"adapter.earlier-2", "hf.earlier-2"} < {*export_after(as_released)}
    export_after(lambda file: next(file.parent.glob("*.safetensors")).write_text("damaged"))
    assert tensors_in(folder / "hf") and tensors_in(folder / "adapter")
    assert not list(folder.glob(".*.partial"))
    trainer.close()


@pytest.mark.slow
def test_no_export_discards_an_edit(tmp_path):
    reference.save_random_model(tmp_path / "start", reference.LLAMA)
    on_ranks(2, edit_and_export_again, from_folder(tmp_path) | {"lora.rank": 2}, tmp_path / "run")
