"""Factors on the embedding and the head, LoRA beside MTP, and an adapter without a merged model."""

import copy
import json

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from minitrain import ConfigError
from minitrain.checkpoint import Manifest
from minitrain.methods.lora.peft.read import PeftFolder
from minitrain.tools import export
from tests import reference
from tests.families import FAMILIES, IDS, edit_config
from tests.harness import (
    assert_same,
    assert_same_updates,
    curve,
    from_folder,
    layout,
    make_trainer,
    message_of,
    record,
    rows,
    run_cases,
    tiny,
    train,
)
from tests.methods.lora.test_peft import assert_both_exports_give, ours, with_peft

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ENDS = ["embed_tokens", "lm_head"]
SAVED = {"checkpoint.enable": True, "checkpoint.last_save_in_hf": True}
MTP = {"objective.mtp_weight": 0.3}
SMALL = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}


def test_factors_on_the_embedding_and_the_head_train_as_in_peft(tmp_path):
    """In a model that scales its embedding."""
    table = FAMILIES["gemma3"] | SMALL | {"tie_word_embeddings": False, "pad_token_id": None}
    net = with_peft(tmp_path, table, target_modules=[*ENDS, "q_proj"]).train()
    start = copy.deepcopy(net).merge_and_unload().state_dict()
    settings = from_folder(tmp_path) | SAVED | {"lora.from_pretrained": str(tmp_path / "adapter")}
    train(settings)
    expected = reference.train(net, settings["training.dataset"])
    np.testing.assert_allclose(curve(settings, ["loss", "grad_norm"]), expected, rtol=1e-5)
    net, run = net.merge_and_unload(), tmp_path / "run"
    loaded = peft.PeftModel.from_pretrained(reference.load(tmp_path / "start"), run / "adapter")
    for found in (reference.load(run / "hf"), loaded.merge_and_unload()):
        assert_same_updates(found.state_dict(), net, start)


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens", "v_proj"], [".*(head|tokens)"]])
@torch.no_grad()
def test_they_untie_a_tied_base(targets, tmp_path):
    base = reference.save_random_model(tmp_path / "start", FAMILIES["qwen2"])
    model = ours(tmp_path, rank=2, targets=targets)
    assert_close(model(IDS).value, base(IDS).logits)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_B"):
            parameter.normal_(std=0.05)
    assert (model(IDS).value - base(IDS).logits).abs().max() > 0.1
    assert_both_exports_give(model(IDS).value, model, tmp_path)
    with pytest.raises(ConfigError, match=r"model\.overrides\.tie_word_embeddings is true"):
        ours(tmp_path, {"tie_word_embeddings": True}, rank=2, targets=targets)


def test_a_run_that_began_with_those_factors_merged_goes_on_so(tmp_path, monkeypatch):
    with_peft(tmp_path, FAMILIES["qwen2"], target_modules=[*ENDS, "q_proj"])
    settings = from_folder(tmp_path) | {"lora.from_pretrained": str(tmp_path / "adapter")}
    settings |= {"checkpoint.enable": True}
    unbroken = settings | {"job.dump_folder": str(tmp_path / "unbroken")}
    with monkeypatch.context() as patch:
        folding = lambda *given, folds: PeftFolder(*given, folds=True)  # noqa: E731
        patch.setattr("minitrain.methods.lora.configured.PeftFolder", folding)
        train(unbroken)
        train(settings | {"training.steps": 1})
    train(settings)
    assert_close(curve(settings), curve(unbroken), rtol=0, atol=0)


@pytest.fixture(scope="module")
def new_layers(tmp_path_factory):
    """A run on a base whose config.json counts a layer that its files lack."""
    folder = tmp_path_factory.mktemp("mtp")
    table = FAMILIES["deepseek_v3"] | {"num_hidden_layers": 2}
    reference.save_random_model(folder / "start", table)
    edit_config(folder / "start", num_nextn_predict_layers=1)
    train(settings := from_folder(folder) | SAVED | MTP | {"lora.rank": 2})
    return folder, settings


def saved_names(folder):
    tensors = Manifest.read(folder / "checkpoint/step-3").tensors
    return {name for name in tensors if name.startswith(("model.layers.2.", "model.mtp."))}


@torch.no_grad()
def test_new_prediction_layers_are_trained_in_full(new_layers):
    run = new_layers[0] / "run"
    names = saved_names(run)
    assert "model.layers.2.mlp.experts.up_proj" in names and not any("lora_" in x for x in names)
    assert load_file(run / "adapter/extra_layers.safetensors").keys() == names
    assert "model.layers.2.eh_proj.weight" in load_file(run / "hf/model.safetensors")
    base = reference.load(new_layers[0] / "start")
    loaded = peft.PeftModel.from_pretrained(base, run / "adapter")
    assert_close(loaded(IDS).logits, reference.load(run / "hf")(IDS).logits, atol=1e-4, rtol=1e-4)


def test_pretrained_prediction_layers_get_factors(new_layers, tmp_path):
    settings = new_layers[1] | {"model.from_pretrained": str(new_layers[0] / "run/hf")}
    settings |= {"job.dump_folder": str(run := tmp_path / "run"), "lora.quantize": "nf4"}
    train(settings | {"training.steps": 2})
    train(settings)
    names = {name for name in saved_names(run) if not name.endswith("bias")}
    assert "model.layers.2.mlp.experts.down_proj_lora_B" in names
    assert all("lora_" in name for name in names)
    export.main([str(run / "checkpoint/step-3"), str(tmp_path / "again")])
    assert_close(*(load_file(x / "model.safetensors") for x in (tmp_path / "again", run / "hf")))

    # The merged model and the adapter both go on from the run's own losses.
    plain = {k: x for k, x in settings.items() if not k.startswith(("lora.", "checkpoint."))}
    plain |= {"training.steps": 1, "checkpoint.enable": False}
    starts = (
        {"model.from_pretrained": str(run / "hf")},
        {"lora.from_pretrained": str(run / "adapter")},
    )
    found = []
    for number, start in enumerate(starts):
        train(following := plain | start | {"job.dump_folder": str(tmp_path / str(number))})
        found.append([rows(following)[0][key] for key in ("loss", "mtp_loss")])
    assert found[0] == pytest.approx(found[1], rel=1e-5)
    assert found[0][1] < rows(settings)[0]["mtp_loss"] - 1e-3

    path = run / "adapter/extra_layers.safetensors"
    path.write_bytes(path.read_bytes()[:-8])
    assert "extra_layers.safetensors is damaged" in message_of(make_trainer, following)


@pytest.mark.slow
def test_prediction_layers_share_the_factors_of_both_ends_on_a_mesh(new_layers):
    settings = from_folder(new_layers[0], "mesh") | MTP | {"training.steps": 2}
    settings |= {"model.from_pretrained": str(new_layers[0] / "run/hf"), "lora.dropout": 0.2}
    settings |= {"lora.rank": 2, "lora.targets": ["all-linear", *ENDS]}
    (expected,) = run_cases(1, record, {"": (settings,)}).values()
    (found,) = run_cases(4, record, {"": (settings | layout(pp=2, tp=2),)}).values()
    assert_same(found, expected)


def test_a_run_and_a_script_leave_an_adapter_without_a_merged_model(tmp_path):
    reference.save_random_model(tmp_path / "start", reference.LLAMA | {"num_hidden_layers": 1})
    train(from_folder(tmp_path) | {"lora.rank": 2})
    trainer = make_trainer(from_folder(tmp_path, "script") | {"lora.rank": 2})
    trainer.train_step()
    trainer.export(merged=False)
    trainer.close()
    for run in (tmp_path / "run", tmp_path / "script"):
        assert json.loads((run / "adapter/adapter_config.json").read_text())["r"] == 2
        assert not (run / "hf").exists()
    trainer = make_trainer(tiny(tmp_path, run="plain"))
    assert "this run has none" in message_of(trainer.export, False)
    trainer.close()
