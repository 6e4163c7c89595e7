"""Every built-in family against transformers, and from scratch."""

import dataclasses
import logging
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from minitrain import ConfigError
from minitrain.config.schema import ModelConfig
from minitrain.families.olmo3 import AllHeadsRMSNorm
from minitrain.models import Decoder, build_model
from minitrain.models.choose import built_in, find_spec
from minitrain.models.decoder import count_parameters
from minitrain.models.info import hf_config
from minitrain.models.init import allocate, initialize
from minitrain.tools import plan
from tests import reference
from tests.families import ALTERNATING, FAMILIES, GEMMA4_MOE, IDS, edit_config, export, load
from tests.harness import ROOT, command, layout, logged, make_trainer, on_ranks, tiny

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
OPTIONS = {
    "mistral/no-window": {"sliding_window": None},
    "mistral/ministral": ALTERNATING,
    "qwen2/late-windows": WINDOW | {"max_window_layers": 2},
    "qwen3/biases-windows": WINDOW | ALTERNATING | {"attention_bias": True},
    "qwen3_moe/some-dense": WINDOW
    | {"decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False},
    "qwen3_5/yarn-biases": {
        "rope_parameters": YARN | {"rope_theta": 500.0, "partial_rotary_factor": 0.5},
        "layer_types": ["full_attention", "linear_attention"] * 2,
        "attention_bias": True,
        "linear_conv_kernel_dim": 2,
    },
    "gemma3/two-ropes": {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
        },
        "tie_word_embeddings": False,
    },
    "gemma4/experts": GEMMA4_MOE,
    "gemma4/stretched-untied": {
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5}
            | {"factor": 4.0, "rope_theta": 300.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
        },
        "layer_types": ["full_attention", *["sliding_attention"] * 3],  # the last is made full
        "tie_word_embeddings": False,
        "final_logit_softcapping": None,
        "attention_bias": True,
        "attention_k_eq_v": True,
    },
    "glm4_moe/groups": {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
    | {"use_qk_norm": False, "norm_topk_prob": False, "routed_scaling_factor": 2.5},
    "mixtral/window": {"sliding_window": 5},
    "olmo3/yarn": {"rope_scaling": YARN | {"attention_factor": 1.2}, "attention_bias": True},
    "smollm3/windows": WINDOW | {"no_rope_layers": [0, 1, 1, 0], "mlp_bias": True},
    "gpt_oss/plain": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        "attention_bias": False,
        "swiglu_alpha": 0.5,
    },
    "deepseek_v2/groups-yarn": {
        "topk_method": "group_limited_greedy",
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "routed_scaling_factor": 3.0,
        "q_lora_rank": None,
        "rope_parameters": YARN | {"rope_theta": 500.0, "mscale": 0.7, "mscale_all_dim": 0.7},
    },
}
CASES = FAMILIES | {name: FAMILIES[name.split("/")[0]] | OPTIONS[name] for name in OPTIONS}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For a case's name, a folder that transformers wrote and the model that it holds."""
    made = {}

    def get(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("start")
            reference.save_random_model(folder, CASES[name])
            made[name] = folder, reference.load(folder).requires_grad_(False)
        return made[name]

    return get


def from_scratch(name, **overrides):
    model = build_model(ModelConfig(name, overrides=overrides))
    allocate(model, torch.device("cpu"))
    initialize(model, seed=0)
    return model


def test_these_are_all_the_families():
    assert set(FAMILIES) == set(built_in())


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_in_and_out_give_the_logits_of_transformers(name, saved, tmp_path, caplog):
    folder, net = saved(name)
    with caplog.at_level(logging.WARNING, "minitrain"):
        model = load(folder)
        again = load(export(model, tmp_path / "out"))
    assert not [record for record in caplog.records if record.name.startswith("minitrain")]
    assert_close(model(IDS).value, net(IDS).logits, atol=2e-5, rtol=0)
    assert torch.equal(reference.load(tmp_path / "out")(IDS).logits, net(IDS).logits)
    assert hf_config(again) == hf_config(model)


# At CP=2 a rank has 8 tokens. A document starts before, at and just after the ranks' border.
STARTS = [6, 8, 9]


def packed_losses(settings):
    """Each token's loss [B, S], and their mean as a training step reports it."""
    trainer, ids, labels = make_trainer(settings), IDS[:1, :16].repeat(3, 1), IDS[:1, 1:17]
    places, starts = torch.arange(16), torch.tensor(STARTS)[:, None]
    documents, labels = (places >= starts).long(), labels.repeat(3, 1)
    positions = places - documents * starts
    trainer.forward_backward({"input_ids": ids, "labels": labels, "positions": positions})
    with torch.no_grad():
        logits = trainer.model({"input_ids": ids, "positions": positions}).value
    trainer.reduce_gradients()
    mean = trainer.update().loss
    trainer.close()
    return F.cross_entropy(logits.mT, labels, reduction="none"), mean


def all_packed_losses(settings):
    return {name: packed_losses(own) for name, own in settings.items()}


@pytest.fixture(scope="module")
def at_cp_2(saved, tmp_path_factory):
    folder, batch = tmp_path_factory.mktemp("runs"), {"training.global_batch_size": 3}
    way = layout(cp=2) | batch | {"training.local_batch_size": 3}
    settings = {
        name: tiny(folder, {"model.from_pretrained": str(saved(name)[0])}, name) | way
        for name in FAMILIES
    }
    return on_ranks(2, all_packed_losses, settings)[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_packed_documents_under_cp_have_the_losses_that_each_has_alone(name, saved, at_cp_2):
    _, net = saved(name)

    def alone(start, stop):
        logits = net(IDS[:1, start:stop]).logits[0]
        return F.cross_entropy(logits, IDS[0, start + 1 : stop + 1], reduction="none")

    expected = torch.stack([torch.cat([alone(0, start), alone(start, 16)]) for start in STARTS])
    losses, mean = at_cp_2[name]
    assert_close(losses, expected, atol=2e-5, rtol=0)
    assert mean == pytest.approx(expected.mean().item(), abs=2e-5)


@pytest.mark.parametrize("name", [name for name in FAMILIES if "v3" not in name])
def test_from_scratch_every_norm_is_neutral_and_every_weight_learns(name, tmp_path):
    model, x = from_scratch(name), torch.randn(256)
    for path, module in model.named_modules():
        if path.endswith("norm") and not isinstance(module, AllHeadsRMSNorm):
            part = x[: len(module.weight)]
            assert_close(module(part), F.rms_norm(part, part.shape), atol=1e-3, rtol=1e-3)
    assert not any(
        p.any() for key, p in model.named_parameters() if re.search(r"(j|e)\.?_?bias$", key)
    )
    neutral = {"glm4_moe": 0, "gemma4": 1}  # a balancing bias, and a factor on each block's output
    assert all((buffer == neutral[name]).all() for buffer in model.buffers())

    logits = model(IDS).value
    F.cross_entropy(logits.mT, IDS.roll(-1, 1)).backward()
    assert [key for key, p in model.named_parameters() if not 0 < p.grad.norm() < 1e3] == []
    with torch.no_grad():
        assert_close(reference.load(export(model, tmp_path / "out"))(IDS).logits, logits)


def test_deltanet_starts_with_short_and_long_memories():
    recurrence = (
        from_scratch("qwen3_5", linear_num_value_heads=64).model.layers["0"].linear_attn.recurrence
    )
    tokens = 1 / (recurrence.A_log.exp() * F.softplus(recurrence.dt_bias))
    assert 0.6 < tokens.min() < 3 and 100 < tokens.max() < 1000
    assert recurrence.conv1d.std().item() == pytest.approx(12**-0.5, rel=0.1)  # as nn.Conv1d


@pytest.mark.parametrize(
    ("name", "flavor", "count"),
    [
        ("qwen2", "0.5B", 494_032_768),
        ("qwen2", "72B", 72_706_203_648),
        ("qwen3", "0.6B", 596_049_920),
        ("qwen3", "8B", 8_190_735_360),
        ("mistral", "7B", 7_248_023_552),
        ("gemma3", "1B", 999_885_952),
        ("gpt_oss", "120b", 116_829_156_672),
    ],
)
def test_flavors_have_their_published_counts(name, flavor, count):
    assert count_parameters(build_model(ModelConfig(name, flavor))) == count


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_flavor_is_about_as_large_as_its_name_says(name):
    for flavor in find_spec(name).flavors:
        if size := re.match(r"([\d.]+)([MBb])", flavor):
            named = float(size[1]) * (1e6 if size[2] == "M" else 1e9)
            found = count_parameters(build_model(ModelConfig(name, flavor)))
            assert found == pytest.approx(named, rel=0.1), flavor


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            [f"--config={ROOT}/train_configs/qwen3_30b_a3b.toml", "--device-memory=80GB"],
            ["30,532,122,624 parameters, 3,353,032,704 active", "It fits"],
        ),
        (["--model.name=gemma4", "--model.flavor=E2B"], ["4,628,569,344 parameters"]),
        (["--model.name=gpt_oss", "--model.flavor=20b"], ["20,914,757,184 parameters"]),
        (["--model.name=deepseek_v2", "--model.flavor=Lite"], ["15,706,484,224 parameters"]),
    ],
)
@pytest.mark.slow
def test_plan_gives_the_published_counts(arguments, words):
    [(_, printed)] = on_ranks(1, logged, plan.main, arguments)
    assert all(text in printed for text in words), printed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gpt_oss", "qwen3_5_moe"])
def test_the_largest_flavor_passes_verify(name):
    flavor = list(find_spec(name).flavors)[-1]
    status, printed = command(
        "verify", f"--model.name={name}", f"--model.flavor={flavor}", "--world-size=2",
        "--parallelism.tensor_parallel_degree=2", "--data.document_masks", "--compile.no-enable",
    )  # fmt: skip
    assert status == 0 and "cached decoding equals full forward passes" in printed, printed


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_a_shrunk_model_keeps_every_type_of_layer_at_any_depth(name):
    spec = find_spec(name)
    config = spec.flavors["27B"]
    config = dataclasses.replace(config, layer_types=tuple(config.all_layer_types))
    small = config.shrunk()
    assert set(small.all_layer_types) == set(config.layer_types)
    deeper = Decoder(
        spec, dataclasses.replace(small, num_hidden_layers=len(config.layer_types) + 2)
    )
    assert hf_config(deeper)["layer_types"] == [*config.layer_types, *config.layer_types[:2]]


def test_an_override_of_the_pattern_replaces_a_folders_layer_types(saved):
    config = load(saved("qwen3")[0], **WINDOW, max_window_layers=3).config
    assert [config.window(number) for number in range(4)] == [None, None, None, 5]


def test_a_window_and_deltanet_cost_no_more_flops_in_a_longer_sequence():
    for name in ("gemma3", "qwen3_5"):
        short, long = map(build_model(ModelConfig(name)).layer_flops, (1000, 2000))
        assert short[0] == long[0] and short[3] < long[3]


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma3", {"rope_parameters": {"sliding_attention": YARN}}, "sliding_attention has"),
        ("gemma3", {"sliding_window": None}, "no sliding_window"),
        ("gemma3", {"model_type": "gemma3"}, "no text_config"),
        ("gemma3", {"model_type": "gemma3", "text_config": {"model_type": "gemma2"}}, "gemma2"),
        ("gemma4", {"use_bidirectional_attention": "all"}, '"all" is not implemented'),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers = 3 must leave"),
        ("gemma4", {"vocab_size_per_layer_input": 96}, "vocab_size_per_layer_input = 96"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 16}}}, "per_layer_config"),
        (
            "gemma4",
            {"per_layer_config": {n: {"skip": ["mlp"]} for n in "13"}},
            "per_layer_config",
        ),
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block needs"),
        ("glm4_moe", {"n_group": 4, "num_experts_per_tok": 3}, "num_experts_per_tok = 3"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("mixtral", ALTERNATING, "decides for all layers"),
        ("smollm3", ALTERNATING, "use_sliding_window is off"),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 4}, "chunked_attention"),
        ("gpt_oss", {"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ("gpt_oss", {"num_experts_per_tok": 5}, "num_experts_per_tok = 5"),
        ("qwen2", {"use_mrope": True}, "use_mrope"),
        ("qwen3", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("qwen3", ALTERNATING, "use_sliding_window is off"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ("qwen3_moe", WINDOW | ALTERNATING, "decides for all layers"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings"),
        ("qwen3_5", {"linear_num_value_heads": 5}, "linear_num_value_heads = 5"),
        ("qwen3_5", {"full_attention_interval": 0}, "full_attention_interval = 0"),
        ("qwen3_5", {"model_type": "qwen3_next"}, "qwen3_next"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
    ],
)
def test_a_folder_that_cannot_be_trained_is_refused_by_name(name, changes, words, saved, tmp_path):
    (tmp_path / "config.json").write_text((saved(name)[0] / "config.json").read_text())
    edit_config(tmp_path, **changes)
    with pytest.raises(ConfigError, match=re.escape(words)):
        load(tmp_path)


def test_a_window_that_qwen_would_not_use_is_refused():
    with pytest.raises(ConfigError, match="does nothing without use_sliding_window"):
        build_model(ModelConfig("qwen3", overrides={"sliding_window": 8}))


def test_overrides_that_gemma_would_not_use_are_refused():
    with pytest.raises(ConfigError, match="must end with full_attention"):
        build_model(ModelConfig("gemma4", overrides={"layer_types": ["sliding_attention"] * 4}))
    with pytest.raises(ConfigError, match="num_experts does nothing without enable_moe_block"):
        build_model(ModelConfig("gemma4", overrides={"num_experts": 8}))


def test_an_override_of_smollms_interval_replaces_a_folders_list(saved):
    config = load(saved("smollm3")[0], no_rope_layer_interval=3).config
    assert config.to_hf()["no_rope_layers"] == [1, 1, 0, 1]


def test_gemmas_per_layer_embeddings_grow_with_the_vocabulary_and_cost_no_flops(saved):
    small, large = (load(saved("gemma4")[0], vocab_size=size) for size in (97, 100))
    old, new = (model.model.layers["0"].embed_tokens_per_layer.weight for model in (small, large))
    assert_close(new, torch.cat([old, old.mean(0).expand(3, -1)]))
    assert small.layer_flops(8)[0] == large.layer_flops(8)[0]


@pytest.mark.parametrize(
    ("like", "model_type", "nearest"),
    [
        ("llama3", "olmo2", "olmo3"),
        ("gemma3", "gemma2", "gemma3"),
        ("gemma4", "gemma4_unified_text", "gemma4"),
        ("llama3", "granite", "llama3"),
        ("deepseek_v3", "kimi_k2", "deepseek_v3"),
    ],
)
def test_an_unknown_type_is_told_the_nearest_family(like, model_type, nearest, saved, tmp_path):
    (tmp_path / "config.json").write_text((saved(like)[0] / "config.json").read_text())
    edit_config(tmp_path, model_type=model_type)
    with pytest.raises(ConfigError, match=f"The nearest family is {nearest},") as caught:
        load(tmp_path)
    (page,) = re.findall(r"docs/\S+\.md", str(caught.value))
    assert "smollm3.py" in (ROOT / page).read_text()
