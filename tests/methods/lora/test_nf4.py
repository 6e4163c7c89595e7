"""NF4 against bitsandbytes, and QLoRA against PEFT on a base that bitsandbytes has rounded."""

import copy
import json
import re

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import minitrain
from minitrain import ConfigError
from minitrain.config import from_settings
from minitrain.methods.lora import nf4, quantized
from minitrain.methods.lora.low_rank import adapted_linear, quantized_linear
from minitrain.models import Converter
from minitrain.shards import ShardExtent, empty_part, local, shard_extent
from minitrain.tools import evaluate, export
from minitrain.tools.plan.memory import memory_of
from tests import cuda_on_cpu, reference, rollouts
from tests.families import FAMILIES, IDS, edit_config
from tests.harness import (
    DEEPSEEK,
    assert_same,
    assert_same_updates,
    command,
    curve,
    flags,
    from_folder,
    layout,
    make_trainer,
    message_of,
    on_ranks,
    record,
    rows,
    run_cases,
    sizes,
    tiny,
    train,
    trained,
    uneven_documents,
)

bnb = pytest.importorskip("bitsandbytes.functional")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

NF4 = {"lora.quantize": "nf4"}
# Rows of 48 begin within blocks, and so do TP's and ETP's halves of any row.
MOE = FAMILIES["qwen3_moe"] | {"num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 256}
MOE |= {"moe_intermediate_size": 48}


def rounded(weight):
    return bnb.dequantize_4bit(*bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4"))


def with_rounded_blocks(net):
    for name, parameter in net.model.layers.named_parameters():
        if parameter.ndim > 1 and not name.endswith("mlp.gate.weight"):
            parameter.data = rounded(parameter.data).view_as(parameter)
    return net


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_codes_and_scales_are_bitsandbytes(dtype):
    torch.manual_seed(0)
    weight = (torch.randn(512, 1024) * torch.randn(512, 1).mul(4).exp()).to(dtype)
    levels = torch.tensor(nf4.LEVELS)
    weight[0], weight[1, :16] = 0, torch.cat([(levels[1:] + levels[:-1]) / 2, levels[:1]])
    weight[1, 16:] = 0  # so that the first 15 lie on the boundaries between levels
    codes, state = bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    groups = nf4.quantize(weight.float(), 64).view(-1, 36)
    assert torch.equal(groups[:, :32].flatten(), codes.flatten())
    assert torch.equal(groups[:, 32:].contiguous().view(torch.float32).flatten(), state.absmax)
    assert torch.equal(levels, state.code)
    expected = levels[torch.stack([codes >> 4, codes & 15], -1).int()].view(-1, 64)
    expected = (expected * state.absmax[:, None]).view_as(weight).to(dtype)
    assert_close(expected, bnb.dequantize_4bit(codes, state))
    assert torch.equal(nf4.dequantize(groups.view(512, -1), 1024, weight), expected)
    with cuda_on_cpu.cuda_branches():
        assert torch.equal(nf4.dequantize(groups.view(512, -1), 1024, weight), expected)


@pytest.mark.slow
@given(st.data(), st.integers(1, 3), st.integers(1, 40), st.sampled_from([5, 12, 48, 64, 160]))
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
def test_any_part_has_the_full_matrixs_values(data, experts, outputs, width):
    stack = torch.randn(experts, outputs, width, generator=torch.Generator().manual_seed(0))
    expected = torch.stack([rounded(x.flatten()[None]).view_as(x) for x in stack])
    converter = quantized.NF4({"w": quantized.Matrix(stack.shape, None)})

    def read(tensors):
        tensors["w"].copy_(stack[shard_extent(tensors["w"]).slices])

    offset = [data.draw(st.integers(0, n - 1)) for n in stack.shape]
    size = [data.draw(st.integers(1, n - first)) for n, first in zip(stack.shape, offset)]
    extent = ShardExtent(tuple(stack.shape), tuple(offset), tuple(size))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(quantized._READ_AT_ONCE, "cpu", 100)
        converter.reading(read, {})({"w": (part := empty_part(extent, torch.float32, "cpu"))})
        packed = torch.empty_like(converter.packed["w"], device="cpu")
        converter.reading(read, {})({"w": packed})
    assert_close(part, expected[extent.slices], rtol=1e-6, atol=0)
    values = nf4.dequantize(packed, width, stack)
    assert torch.equal(values[extent.slices], part)
    assert torch.equal(nf4.quantize(values, nf4.group_size(packed, width)), packed)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_backward_keeps_only_the_packed_weight(grouped, compiled):
    torch.manual_seed(0)
    stack, ends = ([3], torch.tensor([5, 5, 9]).int()) if grouped else ([], None)
    packed = nf4.quantize(torch.randn(*stack, 96, 128), 64)
    shapes = (9, 128), (9, 2), (*stack, 96, 2)
    x, low, b = leaves = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]
    function = (
        torch.compile(quantized_linear, backend="aot_eager") if compiled else quantized_linear
    )
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        found = function(x, packed, low, b, ends)
    assert max(tensor.nbytes for tensor in kept) == packed.nbytes
    expected = adapted_linear(x, nf4.dequantize(packed, 128, x.detach()), low, b, ends)
    grads = (torch.autograd.grad(y, leaves, expected.detach()) for y in (found, expected))
    assert_close((found, next(grads)), (expected, next(grads)), rtol=0, atol=0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """With PEFT's curve, its trained model and its starting weights."""
    folder = tmp_path_factory.mktemp("qlora")
    net = with_rounded_blocks(reference.save_random_model(folder / "start", MOE))
    options = {"target_modules": ["q_proj", "o_proj"], "target_parameters": ["experts.down_proj"]}
    net = peft.get_peft_model(net, peft.LoraConfig(r=3, init_lora_weights=False, **options))
    net.save_pretrained(folder / "adapter")
    start = copy.deepcopy(net).merge_and_unload().state_dict()
    settings = from_folder(folder) | NF4 | {"lora.from_pretrained": str(folder / "adapter")}
    settings |= {"checkpoint.enable": True, "checkpoint.last_save_in_hf": True}
    trained(1, settings)
    expected = reference.train(net.train(), settings["training.dataset"])
    return folder, settings, expected, net.merge_and_unload().eval(), start


def test_training_and_both_exports_are_pefts(run):
    folder, settings, expected, net, start = run
    np.testing.assert_allclose(curve(settings, ["loss", "grad_norm"]), expected, rtol=1e-5)
    base = with_rounded_blocks(reference.load(folder / "start"))
    loaded = peft.PeftModel.from_pretrained(base, folder / "run/adapter").merge_and_unload()
    for found in (reference.load(folder / "run/hf"), loaded):
        assert_same_updates(found.state_dict(), net, start)


@torch.no_grad()
def test_every_command_takes_the_model_that_was_trained(run, tmp_path):
    folder, settings, _, net, _ = run
    data = flags({"validation.dataset": settings["training.dataset"], "training.seq_len": 16})
    for name in ("checkpoint/step-3", "adapter"):
        model = minitrain.load(path := folder / "run" / name, device="cpu").model
        experts = model.model.layers["0"].mlp.experts
        assert experts.up_proj.dtype == experts.down_proj.dtype == torch.uint8
        assert_close(model(IDS).value, net(IDS).logits, atol=1e-4, rtol=1e-4)
        export.main([str(path), str(out := tmp_path / path.name)])
        assert_close(*(load_file(x / "model.safetensors") for x in (out, folder / "run/hf")))
    losses = [
        evaluate.evaluate([str(folder / "run" / name), *data])["metrics"]["val_loss"]
        for name in ("adapter", "hf")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_run_keeps_the_base_that_its_adapter_was_trained_on(run, tmp_path):
    folder, settings, *_ = run
    assert 'lora.quantize = "nf4"' in message_of(make_trainer, settings | {"lora.quantize": "off"})
    following = from_folder(folder, tmp_path) | {
        "lora.from_pretrained": str(folder / "run/adapter")
    }
    for change, dtype in (({}, torch.uint8), ({"lora.quantize": "off"}, torch.float32)):
        trainer = make_trainer(following | change)
        trainer.close()
        assert trainer.model.model.layers["0"].self_attn.k_proj.weight.dtype == dtype


def values_and_steps(settings):
    """`record`, with the packed tensors as their values."""
    trace, trainer = record(settings, uneven_documents), make_trainer(settings)
    trainer.close()
    for name, tensor in trainer.model.tensors().items():
        if not tensor.is_floating_point():
            shape, offset, packed = trace[f"start/{name}"]
            width, full = trainer.info.tensors[name].shape[-1], shape[-1]
            values = nf4.dequantize(packed, packed.shape[-1] * width // full, torch.empty(0))
            place = (*shape[:-1], width), (*offset[:-1], offset[-1] * width // full)
            trace[f"start/{name}"] = trace[f"start/{name}"]._make((*place, values))
            assert not trace.pop(f"update/{name}").values.any()
    return trace


@pytest.mark.slow
def test_any_mesh_has_the_same_base_and_steps(tmp_path):
    reference.save_random_model(tmp_path / "start", FAMILIES["gpt_oss"] | {"num_hidden_layers": 4})
    settings = from_folder(tmp_path) | NF4 | {"lora.rank": 2, "training.steps": 2}
    by_op = {"activation_checkpoint.mode": "selective"}
    by_op |= {"activation_checkpoint.selective_ac_option": "op"}
    meshes = [layout(tp=4, ep=2, etp=2), layout(cp=2, ep=2, replicate=2) | by_op]
    (expected,) = run_cases(1, values_and_steps, {"": (settings,)}).values()
    for found in run_cases(4, values_and_steps, {str(x): (settings | x,) for x in meshes}).values():
        assert_same(found, expected)


@pytest.mark.slow
def test_an_exact_run_is_bitwise_the_same_in_bfloat16_and_with_dropout(run, tmp_path):
    exact = {"training.exact": True, "training.local_batch_size": 1, "lora.dropout": 0.2}
    exact |= {"training.mixed_precision_param": "bfloat16", "checkpoint.last_save_in_hf": False}
    hashes = []
    for number, (ranks, mesh) in enumerate([(1, {}), (4, layout(pp=2, ep=2))]):
        settings = run[1] | exact | mesh | {"job.dump_folder": str(tmp_path / str(number))}
        on_ranks(ranks, train, settings)
        hashes.append([row["weights_hash"] for row in rows(settings)])
    assert hashes[0] == hashes[1] and len(set(hashes[0])) == 3


@pytest.mark.slow
def test_a_checkpoints_weights_are_quantised_and_then_move_between_meshes(tmp_path):
    plain = tiny(tmp_path, DEEPSEEK) | sizes(intermediate_size=96, num_hidden_layers=2)
    plain |= {"checkpoint.enable": True, "checkpoint.last_save_in_hf": True}
    train(plain | {"training.steps": 1})
    later = plain | NF4 | {"lora.rank": 2, "lora.targets": ["o_proj"]}
    later |= {"checkpoint.initial_load_path": str(tmp_path / "run/checkpoint/step-1")}
    unbroken, moved = (later | {"job.dump_folder": str(tmp_path / name)} for name in "ab")
    train(unbroken)
    on_ranks(2, train, moved | layout(tp=2, etp=2) | {"training.steps": 2})
    train(moved)
    np.testing.assert_allclose(curve(moved), curve(unbroken), rtol=1e-5)
    export.main([str(tmp_path / "b/checkpoint/step-2"), str(tmp_path / "early")])
    name, files = "model.layers.1.mlp.experts.3.down_proj.weight", ("run/hf", "b/hf", "early")
    base, *found = (load_file(tmp_path / x / "model.safetensors")[name] for x in files)
    assert_close(found, [rounded(base).view_as(base)] * 2, rtol=1e-6, atol=0)


def grpo_steps(settings):
    trainer = make_trainer(settings)
    results = [trainer.train_step() for _ in range(2)]
    trainer.close()
    return [(result.grad_norm, result.metrics) for result in results]


@pytest.mark.slow
def test_grpo_samples_from_the_quantised_model_without_dropout(tmp_path):
    rollouts.save_model(
        tmp_path / "start", MOE | rollouts.IDS | {"vocab_size": rollouts.MODEL["vocab_size"]}
    )
    settings = rollouts.grpo(tmp_path, beta=0.1) | NF4 | {"lora.rank": 2, "optimizer.lr": 0.3}
    gap = "sampling/sampling_logp_difference/mean"
    plain, dropped = (grpo_steps(settings | {"lora.dropout": rate}) for rate in (0.0, 0.5))
    assert plain[1][1][gap] < 2e-5 < dropped[1][1][gap] and plain[1][1]["kl"] > 0
    assert dropped[0][1]["reward"] == plain[0][1]["reward"] and dropped[0][0] != plain[0][0]
    meshed = settings | layout(tp=2, etp=2) | {"lora.dropout": 0.5}
    found = on_ranks(2, grpo_steps, meshed)[0]
    assert [norm for norm, _ in found] == pytest.approx([norm for norm, _ in dropped], rel=1e-3)


def held_bytes(settings):
    trainer = make_trainer(settings)
    trainer.close()
    return sum(local(tensor).nbytes for tensor in trainer.model.tensors().values())


@pytest.mark.slow
def test_plan_counts_the_packed_bytes(run, tmp_path):
    settings = run[1] | {"job.dump_folder": str(tmp_path)}
    plans = [from_settings(settings | {"lora.quantize": x}) for x in ("nf4", "off")]
    packed, plain = (on_ranks(1, memory_of, config, 1)[0] for config in plans)
    assert packed.weights == held_bytes(settings) < plain.weights / 2
    assert packed.activations <= plain.activations


@pytest.mark.slow
def test_verify_takes_a_quantised_base_with_dropout():
    settings = NF4 | layout(tp=2, etp=2) | {"lora.rank": 2, "lora.dropout": 0.1}
    status, output = command("verify", "--config=debug_moe.toml", *flags(settings), NGPU=2)
    assert status == 0 and "Verified" in output, output


class OwnForward(Converter):
    def convert_part(self, name, part):
        if name == "model.layers.1":
            part.mlp.up_proj.__class__ = Doubled


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ReadsAWeight(Converter):
    def convert_part(self, name, part):
        if name.startswith("model.layers."):
            part.mlp.register_forward_hook(lambda mlp, _, y: y + mlp.down_proj.weight[:, 0])


def test_what_would_get_packed_bytes_is_refused(tmp_path):
    settings = tiny(tmp_path) | NF4 | {"lora.rank": 2, "lora.targets": ["q_proj"]}
    cases = {
        "OwnForward": r"cannot store model.layers.1.mlp.up_proj.weight .* Doubled",
        "ReadsAWeight": "holds model.layers.0.mlp.down_proj.weight as packed bytes",
    }
    for name, words in cases.items():
        plugins = {"training.plugins": [{"name": f"{__name__}:{name}"}]}
        assert re.search(words, message := message_of(make_trainer, settings | plugins)), message
    (error,) = on_ranks(1, message_of, memory_of, from_settings(settings | layout(tp=2)), 2)
    assert "tensor_parallel_degree = 2 does not divide the 45 inputs" in error
    with pytest.raises(ConfigError, match=r"lora.quantize.* does nothing"):
        from_settings(NF4)


@pytest.mark.parametrize(
    ("kind", "nested", "storage"), [("nf4", True, torch.uint8), ("fp4", False, torch.bfloat16)]
)
def test_a_base_in_bitsandbytes_format_is_read(kind, nested, storage, tmp_path):
    reference.save_random_model(tmp_path, reference.LLAMA | {"num_hidden_layers": 1})
    stored, expected = load_file(path := tmp_path / "model.safetensors"), {}
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        options = {"quant_type": kind, "compress_statistics": nested, "quant_storage": storage}
        stored[name], state = bnb.quantize_4bit(stored[name], blocksize=64, **options)
        stored |= {f"{name}.{k}": x.clone() for k, x in state.as_dict(packed=True).items()}
        expected[name] = bnb.dequantize_4bit(stored[name], state)
    save_file(stored, path)
    edit_config(
        tmp_path, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True}
    )
    saved = minitrain.load(tmp_path, lazy=True)
    read = saved.reader(saved.meta_model())
    for name, values in expected.items():
        extent = ShardExtent(tuple(values.shape), (3, 5), (11, 20))
        read({name: (part := empty_part(extent, torch.float32, "cpu"))})
        assert_close((saved.model.tensors()[name], part), (values, values[extent.slices]))

    state = json.dumps({"shape": [32, 64], "blocksize": 64}).encode()
    key = f"{name}.quant_state.bitsandbytes__{kind}"
    save_file(stored | {key: torch.tensor([*state], dtype=torch.uint8)}, path)
    assert f"of {name}" in message_of(minitrain.load, tmp_path)
    edit_config(
        tmp_path, quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True}
    )
    assert '"bitsandbytes" in 8 bits' in message_of(minitrain.load, tmp_path)
