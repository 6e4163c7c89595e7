"""Multi-token prediction, against transformers' `MtpModel`."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.modeling_layers import MtpModel

from minitrain.config import from_settings
from minitrain.hf.load import Pretrained
from minitrain.hf.stored import SINGLE_FILE
from minitrain.models.choose import built_in
from minitrain.models.decoder import count_parameters
from minitrain.models.info import hf_config
from minitrain.models.init import allocate
from minitrain.nn.predictions import HeadRequest
from minitrain.tools import export
from minitrain.training.build.model import full_model
from tests import reference
from tests.families import FAMILIES
from tests.harness import (
    DEEPSEEK,
    assert_same,
    from_folder,
    layout,
    record,
    run_cases,
    sizes,
    tiny,
    traced,
    trained,
    uneven_documents,
)

IDS = torch.randint(97, (6, 17), generator=torch.Generator().manual_seed(0))
WEIGHT = {"objective.mtp_weight": 0.3}


def with_mtp(folder, layers=1):
    """The model and its multi-token layers, as transformers reads them from the files."""
    net = reference.load(folder)
    if not net.config.model_type.startswith("qwen3_5"):  # it knows only of DeepSeek's layer 61
        net._keys_to_ignore_on_load_unexpected = [
            rf"model\.layers\.{4 + n}.*" for n in range(layers)
        ]
    return net, MtpModel.from_pretrained(net)


def logits_ahead(net, mtp, ids):
    """For each depth: those of tokens 0 to S - depth - 1."""
    hidden = net.model(ids).last_hidden_state
    for index in range(len(mtp.layers)):
        places = torch.arange(index + 1, ids.shape[1])[None]
        hidden = mtp.forward_layer(index, hidden[:, :-1], places, None, ids[:, index + 1 :])
        yield net.lm_head(hidden)


def exported(tmp_path, table, layers):
    """A folder that a run has added the layers to, with norm weights that are far from 1."""
    reference.save_random_model(tmp_path / "plain/start", table)
    settings = from_folder(tmp_path / "plain") | WEIGHT | {"objective.mtp_layers": layers}
    trained(1, settings | {"checkpoint.enable": True, "training.steps": 1})
    export.main([str(tmp_path / "plain/run"), str(tmp_path / "start")])
    tensors = load_file(tmp_path / "start" / SINGLE_FILE)
    for name, tensor in tensors.items():
        if "norm" in name:
            tensor += 0.3 * torch.randn_like(tensor)
    save_file(tensors, tmp_path / "start" / SINGLE_FILE, {"format": "pt"})
    return tensors


def test_qwens_layer_is_exported_and_read_under_its_own_names(tmp_path):
    assert "mtp.fc.weight" in exported(tmp_path, FAMILIES["qwen3_5"], 1)
    assert json.loads((tmp_path / "start/config.json").read_text())["mtp_num_hidden_layers"] == 1
    assert_same_logits(tmp_path, 1)


# Two have tests of their own, and MtpModel cannot build a layer of Gemma 4.
OTHERS = [name for name in FAMILIES if name not in ("qwen3_5", "deepseek_v3", "gemma4")]


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_transformers_reads_the_layer_of_any_family(name, tmp_path):
    # MtpModel drops the window of a config that has no layer_types.
    exported(tmp_path, FAMILIES[name] | ({"sliding_window": None} if name == "mistral" else {}), 1)
    assert_same_logits(tmp_path, 1)


def assert_same_logits(tmp_path, layers):
    config, seen = from_settings(from_folder(tmp_path) | WEIGHT), []
    model = full_model(config, torch.float32)
    pretrained = Pretrained(config.model.from_pretrained, model)
    allocate(model, torch.device("cpu"))
    pretrained.load_into(model)
    assert not pretrained.lacking
    model.lm_head.register_forward_pre_hook(lambda head, args: seen.append(head.logits(args[0])))
    model({"input_ids": IDS, "labels": IDS}, head=HeadRequest())
    expected = list(logits_ahead(*with_mtp(tmp_path / "start", layers), IDS))
    assert len(expected) == len(seen) - 1 == layers
    for found, logits in zip(seen[1:], expected):
        assert_close(found[:, : logits.shape[1]], logits, atol=3e-5, rtol=0)


def test_deepseeks_layer_has_experts_even_if_the_model_is_truncated_to_its_dense_layers():
    settings = {"model.name": "deepseek_v3"} | sizes(num_hidden_layers=2, first_k_dense_replace=3)
    model = full_model(from_settings(settings | WEIGHT), torch.float32)
    table = transformers.AutoConfig.for_model(**hf_config(model))
    with torch.device("meta"):
        theirs = MtpModel(transformers.AutoModelForCausalLM.from_config(table), 1)
    assert count_parameters(model.model.layers["2"]) == count_parameters(theirs.layers[0].mtp_block)


def two_documents(_trainer, batch):
    batch["input_ids"], batch["labels"] = IDS[:, :-1], IDS[:, 1:]
    batch["positions"] = torch.cat([torch.arange(9), torch.arange(7)]).expand(6, -1)


@pytest.mark.slow
def test_deepseeks_layers_give_the_logits_and_gradients_of_a_plain_loop(tmp_path):
    tensors = exported(tmp_path, reference.DEEPSEEK, 2)
    assert torch.equal(tensors["model.layers.5.shared_head.head.weight"], tensors["lm_head.weight"])
    assert json.loads((tmp_path / "start/config.json").read_text())["num_nextn_predict_layers"] == 2
    assert_same_logits(tmp_path, 2)

    settings = from_folder(tmp_path) | WEIGHT | layout(pp=2, cp=2, ep=2) | {"training.steps": 1}
    found = traced(4, settings, two_documents)
    net, mtp = with_mtp(tmp_path / "start", 2)
    main, ahead = [], [[], []]
    # The first document's last label belongs to the second, so nothing may predict it from afar.
    for start, stop, end in [(0, 9, 9), (9, 16, 17)]:
        ids = IDS[:, start:stop]
        main.append(
            F.cross_entropy(net(ids).logits.mT, IDS[:, start + 1 : stop + 1], reduction="none")
        )
        for index, logits in enumerate(logits_ahead(net, mtp, ids)):
            labels = IDS[:, start + index + 2 : end]
            ahead[index].append(
                F.cross_entropy(logits[:, : labels.shape[1]].mT, labels, reduction="none")
            )
    mtp_loss = sum(torch.cat(parts, dim=1).mean() for parts in ahead) / 2
    (torch.cat(main, dim=1).mean() + 0.3 * mtp_loss).backward()

    assert found["step 1/mtp_loss"].item() == pytest.approx(mtp_loss.item(), rel=1e-5)
    expected = dict(net.named_parameters())
    for index, layer in enumerate(mtp.layers):
        for name, parameter in layer.named_parameters():
            name = re.sub("^mtp_block", f"layers.{4 + index}", name).replace("post_norm", "norm")
            prefix = "model." if name.startswith("layers") else f"model.mtp.{4 + index}."
            expected[prefix + name] = parameter
    for name, parameter in expected.items():
        if name.endswith("gate_up_proj"):
            parts = (found[f"step 1/{name.replace('gate_up', x)}"] for x in ("gate", "up"))
            gradient = torch.cat(list(parts), dim=1)
        else:
            gradient = found[f"step 1/{name}"]
        assert (gradient - parameter.grad).norm() <= 2e-4 * parameter.grad.norm(), name


@pytest.mark.slow
def test_every_mesh_gives_one_processs_result(tmp_path):
    settings = tiny(tmp_path, DEEPSEEK) | WEIGHT | {"objective.mtp_layers": 2}
    interleaved = {"parallelism.pipeline_parallel_schedule": "Interleaved1F1B"}
    meshes = {
        "tp": layout(tp=2, ep=2, etp=2) | {"activation_checkpoint.mode": "full"},
        "hsdp": layout(replicate=2) | {"training.local_batch_size": 1},
        "pp": layout(pp=2, tp=2) | interleaved,
    }
    for extra in (
        sizes(tie_word_embeddings=True),
        {"training.freeze": ["*emb*", "*.[0-3].*", "lm*"]},
    ):
        expected = traced(1, settings | extra, uneven_documents)
        cases = {name: (settings | extra | mesh, uneven_documents) for name, mesh in meshes.items()}
        for trace in run_cases(4, record, cases).values():
            assert_same(trace, expected)


@pytest.mark.slow
def test_every_family_takes_it(tmp_path):
    settings = tiny(tmp_path, {}) | WEIGHT | {"training.steps": 1}
    cases = {name: (settings | {"model.name": name}, uneven_documents) for name in built_in()}
    expected = run_cases(1, record, cases)
    cases = {name: (case | layout(pp=2), edit) for name, (case, edit) in cases.items()}
    for name, trace in run_cases(2, record, cases).items():
        assert trace["step 1/mtp_loss"] > 0
        assert_same(trace, expected[name])


@pytest.mark.slow
def test_the_layers_may_come_and_go_with_a_checkpoints_weights(tmp_path):
    def branch(run, source):
        path = str(tmp_path / source / "checkpoint/step-3")
        return tiny(tmp_path, run=run) | {
            "checkpoint.enable": True,
            "checkpoint.initial_load_path": path,
        }

    trained(1, tiny(tmp_path) | {"checkpoint.enable": True})
    added = trained(1, branch("added", "run") | WEIGHT)
    dropped = traced(1, branch("dropped", "added"))
    assert "model.mtp.4.eh_proj.weight" in added and not any("mtp" in name for name in dropped)
    assert torch.equal(dropped["start/lm_head.weight"], added["lm_head.weight"])
