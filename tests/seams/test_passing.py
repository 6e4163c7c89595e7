"""Blocks that pass tensors to later blocks: through the seam, and behind the decoder's back."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from examples import value_residual
from minitrain import ConfigError
from minitrain.config import from_settings
from minitrain.config.schema import ModelConfig
from minitrain.guards.layout import check_layout
from minitrain.guards.probe import randomize
from minitrain.models import Passed, build_model, llama3
from minitrain.nn import Block, Embedding, FeedForward
from minitrain.parallel import ParallelDims
from minitrain.tools.plan.memory import estimate_memory, layout_of
from minitrain.tools.plan.parts import ModelParts
from minitrain.tools.plan.traffic import traffic_of
from minitrain.tools.verify.model import check_model
from tests import reference
from tests.families import IDS
from tests.harness import (
    LLAMA,
    assert_same,
    curve,
    each,
    from_folder,
    layout,
    on_ranks,
    record,
    run_cases,
    sizes,
    tiny,
    traced,
    trained,
    uneven_documents,
)
from tests.parallel.test_layouts import BY_OP, FULL, INTERLEAVED

VALUE_RESIDUAL = {"model.name": "examples.value_residual:SPEC"}
ONE_ROW = {"training.local_batch_size": 1}
MESHES = {
    "pp with recomputation": layout(pp=2) | FULL | ONE_ROW,
    "four stages": layout(pp=2) | INTERLEAVED | BY_OP | ONE_ROW,
    "tp with cp": layout(tp=2, cp=2),
    "tp over too few heads": layout(tp=4) | FULL,
}


def with_value_residuals(net):
    """In transformers' Llama, by hooks. Returns the new parameters under our names."""
    first, shares = {}, {}
    attention = [layer.self_attn for layer in net.model.layers]
    attention[0].v_proj.register_forward_hook(lambda _, __, v: first.update(v=v))
    for number, module in enumerate(attention[1:], start=1):
        share = module.first_share = nn.Parameter(torch.full([1], 0.5))
        module.v_proj.register_forward_hook(lambda _, __, v, a=share: (1 - a) * v + a * first["v"])
        shares[f"model.layers.{number}.self_attn.first_share"] = share
    return shares


def from_llama(folder, run="run"):
    return from_folder(folder, run) | VALUE_RESIDUAL | {"model.new_parameters": ["*.first_share"]}


def test_value_residuals_train_as_in_a_plain_loop(tmp_path):
    net = reference.save_random_model(tmp_path / "start", reference.LLAMA)
    with_value_residuals(net)
    cases = {name: [from_llama(tmp_path, name) | mesh] for name, mesh in MESHES.items()}
    results, expected = run_cases(4, record, cases), reference.train(net, tmp_path / "tokens.npy")
    for mesh, found in results.items():
        got = [[found[f"step {n}/{key}"] for key in ("loss", "grad_norm")] for n in (1, 2, 3)]
        np.testing.assert_allclose(got, expected, rtol=1e-5, err_msg=mesh)
        for name, parameter in net.named_parameters():
            update = parameter - found[f"start/{name}"]
            assert (found[f"update/{name}"] - update).norm() <= 1e-3 * update.norm(), (mesh, name)


@pytest.mark.slow
def test_compiled_stages_pass_them_in_training_and_in_validation(tmp_path):
    settings = LLAMA | VALUE_RESIDUAL | sizes(num_hidden_layers=2) | ONE_ROW
    settings |= {"validation.fraction": 0.2, "validation.freq": 1, "training.steps": 2}
    eager, compiled = (tiny(tmp_path, LLAMA, run) | settings for run in ("eager", "compiled"))
    trained(1, eager)
    trained(2, compiled | layout(pp=2) | {"compile.enable": True, "compile.components": ["model"]})
    keys = "loss", "grad_norm", "val_loss"
    np.testing.assert_allclose(curve(compiled, keys), curve(eager, keys), rtol=1e-5)


def small(name):
    return build_model(ModelConfig(name, overrides=LLAMA["model.overrides"]))


def test_they_are_decoded_from_a_kv_cache(capsys):
    check_model(small(VALUE_RESIDUAL["model.name"]))
    assert "cached decoding equals full forward passes" in capsys.readouterr().out


class Plain(Block):
    def __init__(self, config, number):
        mlp = FeedForward(config.hidden_size, config.intermediate_size)
        super().__init__(llama3.GroupedQueryAttention(config), mlp, config.hidden_size, 1e-6)
        self.number = number


class UNet(Plain):
    """Layers 0 and 1 give 3 and 2 their outputs. Every layer also renews a running sum."""

    def __init__(self, config, number):
        super().__init__(config, number)
        per_token = Passed(config.hidden_size)
        self.takes = [["sum"], ["sum", f"skip {3 - number}"]][number > 1] if number else []
        self.passes = {"sum": per_token} | ({f"skip {number}": per_token} if number < 2 else {})

    def forward(self, x, context, total=0, skip=0):
        y, _ = super().forward(x + 0.5 * skip + 0.25 * total, context)
        return y, None, total + x, *[y][: self.number < 2]


def spec(block, **others):
    return dataclasses.replace(llama3.SPEC, block=block, **others)


UNET = spec(UNet)


def test_skips_and_a_renewed_tensor_reach_their_takers():
    randomize(model := small(f"{__name__}:UNET"), 1)
    context = model.context(torch.arange(40)[None], {"input_ids": IDS})
    inputs, outputs = [], [model.model.embed_tokens(IDS)]
    for number, block in model.blocks():
        skip = outputs[4 - number] if number > 1 else 0
        mixed = outputs[-1] + 0.5 * skip + 0.25 * sum(inputs)
        inputs.append(outputs[-1])
        outputs.append(Plain.forward(block, mixed, context)[0])
    assert_close(model(IDS).hidden, model.model.norm(outputs[-1]))


@pytest.mark.slow
def test_a_pipeline_leaves_their_gradients_bitwise_identical(tmp_path):
    settings = {"model.name": f"{__name__}:UNET", "training.exact": True, "training.steps": 2}
    settings = tiny(tmp_path) | settings | ONE_ROW | sizes(tie_word_embeddings=True)
    stages = {"parallelism.pipeline_parallel_stage_layers": [1, 1, 1, 1]}
    expected = traced(1, settings, uneven_documents)
    found = traced(2, settings | layout(pp=2) | INTERLEAVED | stages | FULL, uneven_documents)
    assert not [name for name in expected if not torch.equal(found[name], expected[name])]


@pytest.mark.slow
def test_frozen_givers_and_added_blocks_on_a_mesh(tmp_path):
    settings = tiny(tmp_path) | VALUE_RESIDUAL | ONE_ROW | {"objective.mtp_weight": 0.3}
    settings["training.freeze"] = ["model.embed_tokens.*", "model.layers.[01].*"]
    assert_same(traced(4, settings | layout(pp=2, tp=2) | FULL), traced(1, settings))


STASH = {}


class Global(Plain):
    def forward(self, x, context):
        if self.number == 1:
            STASH["x"] = x
        return super().forward(x + STASH["x"] if self.number == 3 else x, context)


class Detached(Plain):
    def forward(self, x, context):
        if self.number == 0:
            Detached.mean = x.detach().mean(-1, keepdim=True)
        return super().forward(x + Detached.mean if self.number == 3 else x, context)


class Stack(Plain):
    def forward(self, x, context):
        skips = STASH.setdefault("skips", [])
        if self.number < 2:
            skips.append(x)
        return super().forward(x + skips.pop() if self.number > 1 else x, context)


class InTheBatch(Plain):
    def forward(self, x, context):
        if self.number == 0:
            context.batch["first"] = x
        return super().forward(x + context.batch.get("first", 0), context)


class Leaking(Embedding):
    def forward(self, input):
        STASH["x"] = super().forward(input)
        return STASH["x"]


class FromTheEmbedding(Plain):
    def forward(self, x, context):
        return super().forward(x + STASH["x"] if self.number == 2 else x, context)


class Innocent(Plain):
    """It shares a table between blocks, notes its input for a log, and draws random numbers."""

    def forward(self, x, context):
        STASH["last input"], table = x, STASH.setdefault("table", torch.arange(x.shape[-1]).cos())
        return super().forward(x + table * torch.rand_like(x), context)


GLOBAL, DETACHED, STACK, BATCH, INNOCENT = map(
    spec, (Global, Detached, Stack, InTheBatch, Innocent)
)
EMBEDDING = spec(FromTheEmbedding, embedding=lambda c: Leaking(c.vocab_size, c.hidden_size))


def start_up(name, settings):
    STASH.clear()
    config = from_settings(settings)
    name = name if ":" in name else f"{__name__}:{name}"
    check_layout(small(name), ParallelDims.smallest(config.parallelism), config)


@pytest.mark.parametrize(
    ("name", "layer"),
    [("GLOBAL", 3), ("DETACHED", 3), ("STACK", 2), ("BATCH", 1), ("EMBEDDING", 2)],
)
def test_a_tensor_behind_the_decoders_back_is_refused_where_it_matters(name, layer):
    for settings in (layout(pp=2), FULL, BY_OP):
        with pytest.raises(ConfigError, match=f"model.layers.{layer} depends on .* `passes`"):
            start_up(name, settings)
    start_up(name, {})


@pytest.mark.parametrize("name", ["INNOCENT", "UNET", VALUE_RESIDUAL["model.name"]])
def test_an_honest_block_is_let_through(name, caplog):
    start_up(name, layout(pp=2) | FULL)
    assert not caplog.text


def declaring(**attributes):
    def block(config, number):
        vars(built := value_residual.ValueResidualBlock(config, number)).update(attributes)
        return built

    return dataclasses.replace(value_residual.SPEC, block=block)


class MeanOfHeads(value_residual.Attention):
    def forward(self, x, context, *taken):
        output, v = super().forward(x, context, *taken)
        return output, v.mean(2, keepdim=True).expand_as(v)


def passing_a_mean(config, number):
    block = value_residual.ValueResidualBlock(config, number)
    block.self_attn = MeanOfHeads(config, number)
    return block


class TakingAMean(value_residual.Attention):
    def forward(self, x, context, *taken):
        return super().forward(x, context, *(v.mean(2, keepdim=True).expand_as(v) for v in taken))


def taking_a_mean(config, number):
    block = value_residual.ValueResidualBlock(config, number)
    block.self_attn = TakingAMean(config, number)
    return block


class StashingIds(torch.nn.Module):
    def __init__(self, config, number):
        super().__init__()
        self.block, self.is_first = llama3.build_block(config, number), not number

    def forward(self, x, context):
        if self.is_first:
            StashingIds.ids = context.per_token("input_ids", x)[..., None].sin()
        return self.block(x + StashingIds.ids, context)


TAKEN = dataclasses.replace(value_residual.SPEC, block=taking_a_mean)
STASHED = dataclasses.replace(llama3.SPEC, block=StashingIds)
EARLY = declaring(takes=("first values",))
NO_TUPLE = declaring(takes="first values")
MISSHAPEN = declaring(passes={"first values": Passed(8, heads=4)})
MIXED = dataclasses.replace(value_residual.SPEC, block=passing_a_mean)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("EARLY", {}, 'model.layers.0 takes "first values", which no earlier block passes'),
        ("NO_TUPLE", {}, "`takes` must be a tuple"),
        ("MISSHAPEN", FULL, r"model.layers.0 returns .*\[2, 12, 2, 8\].*\[2, 12, 4, 8\]"),
        ("TAKEN", layout(tp=2), "model.layers.1.self_attn gives another result"),
        ("STASHED", FULL, "model.layers.1 depends on something"),
        ("MIXED", layout(tp=2), "model.layers.0.self_attn gives another result"),
    ],
)
def test_a_wrong_declaration_is_refused(name, settings, words):
    with pytest.raises(ConfigError, match=words):
        start_up(name, settings)


def planned(settings):
    parts = ModelParts(config := from_settings(settings))
    mesh = layout_of(parts, config, 4)
    return [traffic_of(parts, mesh, rank)["pp"] for rank in (0, 1)], estimate_memory(parts, mesh, 0)


def test_plan_counts_them(tmp_path):
    plain = tiny(tmp_path) | layout(pp=2, tp=2) | FULL | ONE_ROW
    (plans,) = on_ranks(1, each, planned, {"passing": [plain | VALUE_RESIDUAL], "plain": [plain]})
    (sent, memory), (plain_sent, plain_memory) = plans.values()
    values = 16 * 8 * 4  # the bytes of a TP rank's one head, for one sequence
    assert [x - y for x, y in zip(sent, plain_sent)] == [6 * values] * 2
    # Two microbatches are in flight. Each keeps the values, and the messages at both ends.
    assert memory.activations - plain_memory.activations == 2 * 3 * values
