"""A user's layers compute the same on every mesh and in sampling, or are refused by name."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from minitrain import ConfigError
from minitrain.config import from_settings
from minitrain.guards.mixing import check_batch_split
from minitrain.guards.sharding import check_expert_sharding, check_tensor_sharding
from minitrain.models import build_model
from minitrain.models.choose import built_in
from minitrain.models.init import allocate, initialize
from minitrain.tools.verify.model import check_model
from minitrain.training import HeadRequest
from tests.harness import (
    DEEPSEEK,
    LLAMA,
    assert_same,
    layout,
    logged,
    make_trainer,
    merged,
    merged_with_log,
    messages,
    on_ranks,
    piece,
    record,
    run_cases,
    sizes,
    tiny,
    traced,
    train,
    uneven_documents,
)

IDS = torch.randint(97, (2, 16), generator=torch.Generator().manual_seed(0))


def custom(name, model=LLAMA):
    return model | {"model.name": f"tests.seams.custom:{name}"}


SUBCLASSED = custom("SUBCLASSED", DEEPSEEK) | sizes(num_hidden_layers=2)


def plain_model(settings):
    """With no trainer, mesh or wrapper."""
    model = build_model(from_settings(settings).model)
    allocate(model, torch.device("cpu"))
    initialize(model, seed=0)
    return model


def on_ids(trainer, batch):
    batch["input_ids"], batch["labels"] = IDS.repeat(3, 1), IDS.roll(1).repeat(3, 1)


def test_subclasses_run_their_own_forward_on_every_mesh(tmp_path):
    settings = tiny(tmp_path, SUBCLASSED) | {"training.steps": 2, "moe.aux_loss_weight": 0}
    expected, model = traced(1, settings, on_ids), plain_model(settings)
    F.cross_entropy(model(IDS).value.mT, IDS.roll(1)).backward()
    for name, parameter in model.named_parameters():
        assert_close(expected[f"step 1/{name}"], parameter.grad, atol=1e-6, rtol=1e-4)
    meshes = [layout(tp=2, cp=2, ep=2, etp=2), layout(pp=2, ep=2)]
    found = run_cases(4, record, {n: (settings | mesh, on_ids) for n, mesh in enumerate(meshes)})
    for trace in found.values():
        assert_same(trace, expected)


def test_a_modules_own_initial_values_are_kept(tmp_path):
    tensors = plain_model(tiny(tmp_path, SUBCLASSED)).tensors()
    own = {name.removeprefix("model.layers.1."): tensor for name, tensor in tensors.items()}
    assert (own["input_layernorm.weight"] == 0.7).all()
    assert torch.equal(own["self_attn.attend.blend"], torch.eye(4) + 0.25)
    assert own["self_attn.o_proj.weight"].std().item() == pytest.approx(32**-0.5 / 4, rel=0.1)
    assert_close(
        own["self_attn.kv_b_proj.weight"].T @ own["self_attn.kv_b_proj.weight"], torch.eye(8)
    )
    assert own["mlp.experts.up_proj"].std().item() == pytest.approx(0.1, rel=0.1)


def with_gains(trainer, batch):
    uneven_documents(trainer, batch)
    batch["gain"] = 1 + batch["input_ids"] % 3 / 3


@pytest.mark.slow
def test_a_block_reads_extra_keys_and_a_mixer_gets_whole_documents(tmp_path):
    settings = tiny(tmp_path, custom("READS_THE_BATCH")) | {"training.steps": 1}
    expected = traced(1, settings, with_gains)
    assert expected["step 1/model.layers.0.self_attn.mean.gain"].all()
    assert_same(traced(4, settings | layout(tp=2, cp=2), with_gains), expected)


def whole_logits(settings):
    model = make_trainer(settings).model
    loss = model({"input_ids": IDS, "labels": IDS}, head=HeadRequest()).predictions.cross_entropy
    return {"logits": piece(model(IDS).value), "loss": piece(loss)}


def test_the_trainers_model_gives_whole_logits(tmp_path):
    found = merged(on_ranks(4, whole_logits, tiny(tmp_path) | layout(tp=2, cp=2)))
    logits = plain_model(tiny(tmp_path))(IDS).value
    assert_close(found["logits"], logits)
    assert_close(found["loss"], F.cross_entropy(logits.mT, IDS, reduction="sum"))


def patch_a_forward(trainer, _):
    mlp = trainer.model.model.layers["0"].mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.up_proj(x))


@pytest.mark.parametrize("family", built_in())
def test_no_family_is_taken_for_one_that_cannot_be_cut(family, caplog):
    model = build_model(from_settings({"model.name": family}).model)
    check_tensor_sharding(model, tp=2)
    check_tensor_sharding(model, tp=model.config.num_attention_heads // 2)
    check_expert_sharding(model, ep=2, etp=2)
    check_batch_split(model)
    assert not caplog.records


def test_buffers_and_reset_parameters_give_their_own_values(tmp_path):
    one, again = (plain_model(tiny(tmp_path, custom("PROJECTED"))).model.layers for _ in range(2))
    assert torch.equal(one["0"].mlp.signs, again["0"].mlp.signs)
    assert not torch.equal(one["0"].mlp.signs, one["1"].mlp.signs)
    assert one["0"].mlp.up_proj.weight.all() and not one["0"].mlp.down_proj.weight.any()
    routers = plain_model(tiny(tmp_path, custom("BIASED_ROUTER", DEEPSEEK))).routers()
    assert routers[1].e_score_correction_bias.tolist() == [0.25] * 8


def test_a_plain_tensor_is_named_and_a_custom_export_needs_its_model_again(tmp_path):
    settings = tiny(tmp_path, custom("PLAIN_TENSOR")) | {"checkpoint.last_save_in_hf": True}
    _, log = merged_with_log(1, train, settings)
    assert "model.layers.0.gain is a plain tensor" in log and "as a LlamaForCausalLM" in log
    with pytest.raises(ConfigError, match=r'model\.name = "tests\.seams\.custom:PLAIN_TENSOR"'):
        build_model(from_settings({"model.from_pretrained": str(tmp_path / "run/hf")}).model)


@pytest.mark.slow
def test_what_a_mesh_cannot_do_for_a_block_is_refused(tmp_path):
    def start(name, model=LLAMA, **degrees):
        return make_trainer, tiny(tmp_path, custom(name, model)) | layout(**degrees)

    cases = {
        "gives model.layers.0 a slice.*CausalAttention": start("OWN_ATTENTION", cp=2),
        "tensor_parallel_degree = 2 gives model.layers.0 a slice": start("SHIFTS_TOKENS", tp=2),
        "model.layers.0.mlp gives another result": start("NOT_A_SUM", tp=2),
        "model.layers.0.mlp gives another.*fused": start("FUSED_HALVES", tp=2),
        "model.layers.0.self_attn gives another.*spans": start("NORM_OVER_HEADS", tp=2),
        "model.layers.0.self_attn gives another.*numbers": start("NUMBERED_HEADS", tp=2),
        "gives model.layers.1.mlp.experts only some": start("CODE_IN_A_CHILD", DEEPSEEK, ep=2),
        "shards the width of model.layers.1": start("SOFTMAX_EXPERTS", DEEPSEEK, etp=2),
        "model.layers.1, a sequence's result depends": start("CENTERED_ROUTER", DEEPSEEK),
        "gives model.norm a slice": start("SHIFTING_NORM", cp=2),
        "gives model.layers.1 a slice": start("SHIFTS_LATER", cp=2),
        "buffer model.layers.1.mlp.gate.count": start("UNSET_BUFFER", DEEPSEEK),
        "override scores": start("UNKNOWN_SCORES", DEEPSEEK),
        "forward of model.layers.0.mlp was replaced": (
            record,
            tiny(tmp_path, run="patched") | layout(tp=2),
            patch_a_forward,
        ),
        "override logits": start("LINEAR_HEAD"),
        "cannot be called by itself": (whole_logits, tiny(tmp_path, run="pp") | layout(pp=2)),
        "a token in model.layers.0 sees the document before": (
            record,
            tiny(tmp_path, custom("OWN_ATTENTION"), run="masks"),
            uneven_documents,
        ),
    }
    for pattern, message in messages(2, cases).items():
        assert re.match(f"ConfigError: .*{pattern}", message), message


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("SEES_AHEAD", "model.layers.0, a token sees later ones"),
        ("OWN_ATTENTION", "sees the document before"),
        ("FORGETS", "For token 6, sampling gives other logits"),
    ],
)
def test_verify_finds_what_a_token_should_not_see(name, words, tmp_path):
    check_model(build_model(from_settings(tiny(tmp_path, SUBCLASSED)).model))
    with pytest.raises(ConfigError, match=words):
        check_model(build_model(from_settings(tiny(tmp_path, custom(name))).model))


def test_an_unread_key_and_unreported_routing_are_named_once(tmp_path):
    ((_, unread),) = on_ranks(1, logged, record, tiny(tmp_path), with_gains)
    ((_, silent),) = on_ranks(1, logged, record, tiny(tmp_path, custom("NO_ROUTING", DEEPSEEK)))
    assert unread.count("The batch has the key gain, which neither") == 1
    assert silent.count("model.layers.3 reported no routing") == 1


def test_bfloat16_gradients_follow_float32_with_any_microbatch(tmp_path):
    """The space occurs hundreds of times, which a sum in bfloat16 cannot count."""
    settings = tiny(tmp_path) | {"training.dataset": "builtin", "training.seq_len": 512}
    settings |= sizes(vocab_size=256, num_hidden_layers=1) | {"training.steps": 1}
    low = settings | {"training.mixed_precision_param": "bfloat16"}
    cases = {"exact": settings, "whole": low, "cut": low | {"training.local_batch_size": 1}}
    found = run_cases(1, record, {name: (case,) for name, case in cases.items()})
    found["mesh"] = traced(2, low | layout(tp=2))
    expected = {k: v for k, v in found.pop("exact").items() if k.startswith("step 1/")}
    for trace in found.values():
        assert_same({name: trace[name] for name in expected}, expected, tolerance=0.02)
