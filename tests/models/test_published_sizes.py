"""The published models at full size, with no values: their settings, tensors and counts."""

import json
import logging
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from minitrain.config.schema import ModelConfig
from minitrain.hf import load
from minitrain.methods.mtp.converter import MultiToken
from minitrain.models import build_model
from minitrain.models.choose import find_spec
from minitrain.models.decoder import count_parameters

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
USUAL = {
    "attention_dropout": 0.0, "initializer_range": 0.02, "use_cache": True, "dtype": "bfloat16",
}  # fmt: skip
SILU = USUAL | {"hidden_act": "silu", "tie_word_embeddings": False}


def sized(dim, width, layers, heads, kv_heads):
    keys = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip((*keys, "num_key_value_heads"), (dim, width, layers, heads, kv_heads)))


def gemma4(sizes, period=6, **others):
    text = USUAL | sizes | {
        "model_type": "gemma4_text", "attention_bias": False, "attention_k_eq_v": False,
        "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0, "enable_moe_block": False,
        "expert_intermediate_size": None, "final_logit_softcapping": 30.0, "global_head_dim": 512,
        "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
        "hidden_size_per_layer_input": 256, "max_position_embeddings": 131_072,
        "layer_types": [*[SLIDING] * (period - 1), FULL] * (sizes["num_hidden_layers"] // period),
        "moe_intermediate_size": None, "num_experts": None, "top_k_experts": None,
        "num_global_key_value_heads": None, "num_kv_shared_layers": 0, "sliding_window": 512,
        "rope_parameters": {
            FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
            SLIDING: {"rope_theta": 1e4, "rope_type": "default"},
        },
        "tie_word_embeddings": True, "use_bidirectional_attention": None,
        "use_double_wide_mlp": False, "vocab_size": 262_144, "vocab_size_per_layer_input": 262_144,
    } | others  # fmt: skip
    towers = {"vision_config": {"num_hidden_layers": 1}, "audio_config": {"num_hidden_layers": 1}}
    return {"model_type": "gemma4", "text_config": text, "tie_word_embeddings": True} | towers


LARGE_GEMMA = {
    "attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024,
    "max_position_embeddings": 262_144, "use_bidirectional_attention": "vision",
}  # fmt: skip
GLM = SILU | {
    "model_type": "glm4_moe", "attention_bias": True, "pad_token_id": 151_329, "head_dim": 128,
    "eos_token_id": [151_329, 151_336, 151_338], "partial_rotary_factor": 0.5, "n_group": 1,
    "max_position_embeddings": 131_072, "norm_topk_prob": True, "topk_group": 1,
    "n_shared_experts": 1, "num_experts_per_tok": 8, "rms_norm_eps": 1e-5, "rope_scaling": None,
    "rope_theta": 1_000_000, "num_nextn_predict_layers": 1, "vocab_size": 151_552,
}  # fmt: skip
MIXTRAL = SILU | {
    "model_type": "mixtral", "bos_token_id": 1, "eos_token_id": 2, "num_experts_per_tok": 2,
    "num_local_experts": 8, "output_router_logits": False, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
    "router_aux_loss_coef": 0.001, "sliding_window": None, "vocab_size": 32_000,
}  # fmt: skip
OLMO = SILU | {
    "model_type": "olmo3", "attention_bias": False, "eos_token_id": 100_257, "rms_norm_eps": 1e-6,
    "pad_token_id": 100_277, "max_position_embeddings": 65_536, "rope_theta": 500_000,
    "rope_scaling": {
        "attention_factor": 1.2079441541679836, "beta_fast": 32, "beta_slow": 1, "factor": 8.0,
        "original_max_position_embeddings": 8192, "rope_type": "yarn",
    },
    "sliding_window": 4096, "vocab_size": 100_278,
}  # fmt: skip
SMOLLM = SILU | sized(2048, 11_008, 36, 16, 4) | {
    "model_type": "smollm3", "attention_bias": False, "mlp_bias": False, "pad_token_id": 128_004,
    "layer_types": [FULL] * 36, "max_position_embeddings": 65_536, "max_window_layers": 28,
    "no_rope_layer_interval": 4, "no_rope_layers": [1, 1, 1, 0] * 9, "pretraining_tp": 2,
    "rms_norm_eps": 1e-6, "rope_scaling": None, "rope_theta": 5e6, "sliding_window": None,
    "tie_word_embeddings": True, "use_sliding_window": False, "vocab_size": 128_256,
}  # fmt: skip

# Each with its text model's parameters.
PUBLISHED = {
    "gemma4/E2B": (
        gemma4(sized(1536, 6144, 35, 8, 1), 5, num_kv_shared_layers=20, use_double_wide_mlp=True),
        4_628_569_344,
    ),
    "gemma4/E4B": (gemma4(sized(2560, 10_240, 42, 8, 2), num_kv_shared_layers=18), 7_463_013_376),
    "gemma4/26B-A4B": (
        gemma4(
            sized(2816, 2112, 30, 16, 8), **LARGE_GEMMA, num_global_key_value_heads=2,
            enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
        ),
        25_233_141_760,
    ),
    "gemma4/31B": (
        gemma4(sized(5376, 21_504, 60, 32, 16), **LARGE_GEMMA, num_global_key_value_heads=4),
        30_697_345_280,
    ),
    "glm4_moe/106B-A12B": (
        GLM | sized(4096, 10_944, 46, 96, 8) | {
            "moe_intermediate_size": 1408, "n_routed_experts": 128, "routed_scaling_factor": 1.0,
            "first_k_dense_replace": 1, "use_qk_norm": False,
        },
        106_852_245_504,
    ),
    "glm4_moe/355B-A32B": (
        GLM | sized(5120, 12_288, 92, 96, 8) | {
            "moe_intermediate_size": 1536, "n_routed_experts": 160, "routed_scaling_factor": 2.5,
            "first_k_dense_replace": 3, "use_qk_norm": True,
        },
        352_797_814_784,
    ),
    "mixtral/8x7B": (
        MIXTRAL | sized(4096, 14_336, 32, 32, 8) | {"max_position_embeddings": 32_768},
        46_702_792_704,
    ),
    "mixtral/8x22B": (
        MIXTRAL | sized(6144, 16_384, 56, 48, 8) | {"max_position_embeddings": 65_536},
        140_620_634_112,
    ),
    "olmo3/7B": (OLMO | sized(4096, 11_008, 32, 32, 32), 7_298_011_136),
    "olmo3/32B": (OLMO | sized(5120, 27_648, 64, 40, 8), 32_233_522_176),
    "smollm3/3B": (SMOLLM, 3_075_098_624),
}  # fmt: skip
# All that the files hold of the text model, where that is more.
STORED = {
    "gemma4/E2B": 4_647_449_891,
    "glm4_moe/106B-A12B": 110_468_824_832,
    "glm4_moe/355B-A32B": 358_337_791_296,
}


def built(table, folder, caplog):
    (folder / "config.json").write_text(json.dumps(table))
    with caplog.at_level(logging.WARNING, "minitrain"):
        model = build_model(ModelConfig(from_pretrained=str(folder)))
    assert not caplog.text
    return model


def settings_of(config):
    return {key: value for key, value in config.to_hf().items() if not key.endswith("_token_id")}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_the_flavor_and_its_count(name, tmp_path, caplog):
    (table, count), (family, flavor) = PUBLISHED[name], name.split("/")
    model = built(table, tmp_path, caplog)
    assert settings_of(model.config) == settings_of(find_spec(family).flavors[flavor])
    assert count_parameters(model) == count


def stored_shapes(folder, table):
    """What transformers would save, and what the published files have beside that."""
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        net = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {k: x.shape for k, x in revert_weight_conversion(net, net.state_dict()).items()}
    if table["tie_word_embeddings"]:
        del shapes["lm_head.weight"]
    text = table.get("text_config", table)
    layers, dim = text["num_hidden_layers"], text["hidden_size"]
    for number in range(layers - text.get("num_kv_shared_layers", 0), layers):
        like = text["layer_types"].index(text["layer_types"][number])
        for part in ("k_proj", "v_proj", "k_norm"):
            name = f"model.language_model.layers.{{}}.self_attn.{part}.weight"
            shapes[name.format(number)] = shapes[name.format(like)]
    if "num_nextn_predict_layers" in table:
        last, extra = (f"model.layers.{number}." for number in (layers - 1, layers))
        shapes |= {k.replace(last, extra): x for k, x in shapes.items() if k.startswith(last)}
        own = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (dim,))
        own |= dict.fromkeys(("embed_tokens", "shared_head.head"), shapes["lm_head.weight"])
        shapes |= {f"{extra}{k}.weight": x for k, x in (own | {"eh_proj": (dim, 2 * dim)}).items()}
    return shapes


QUICK = ("gemma4/E2B", "mixtral/8x7B")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in PUBLISHED]
)
def test_every_published_tensor_has_its_place(name, tmp_path, caplog, monkeypatch):
    model = built(table := PUBLISHED[name][0], tmp_path, caplog)
    shapes = stored_shapes(tmp_path, table)
    if name in STORED:
        of_text = (x for k, x in shapes.items() if "glm" in name or "language_model" in k)
        assert sum(torch.Size(shape).numel() for shape in of_text) == STORED[name]
    handles = {
        key: SimpleNamespace(get_shape=lambda x=shape: list(x), get_dtype=lambda: "BF16")
        for key, shape in shapes.items()
    }
    monkeypatch.setattr(load, "open_tensors", lambda *_: handles)
    if "glm" in name:
        model.convert(MultiToken(None))
    assert load.Pretrained(str(tmp_path), model).lacking == []  # it refuses any misfit


def test_qwen_3_6_and_3_8_are_of_qwen_3_5s_family(tmp_path, caplog):
    text = SILU | sized(5120, 17_408, 64, 24, 4) | {
        "model_type": "qwen3_5_text", "attention_bias": False, "attn_output_gate": True,
        "full_attention_interval": 4, "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 16,
        "head_dim": 256, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_value_head_dim": 128,
        "mamba_ssm_dtype": "float32", "max_position_embeddings": 262_144, "pad_token_id": None,
        "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "rms_norm_eps": 1e-6,
        "output_gate_type": "swish", "partial_rotary_factor": 0.25, "vocab_size": 248_320,
        "rope_parameters": {
            "mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default",
            "partial_rotary_factor": 0.25, "rope_theta": 10_000_000,
        },
    }  # fmt: skip
    table = {"model_type": "qwen3_5", "language_model_only": False, "text_config": text}
    config = built(table, tmp_path, caplog).config
    assert settings_of(config) == settings_of(find_spec("qwen3_5").flavors["27B"])
