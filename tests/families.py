"""A tiny config.json for each family, and the way in and out of minitrain that tests share."""

import json

import torch
from safetensors.torch import save_file

from minitrain.config.schema import ModelConfig
from minitrain.hf.load import Pretrained, hf_pieces
from minitrain.hf.stored import SINGLE_FILE
from minitrain.models import build_model
from minitrain.models.info import hf_config
from minitrain.models.init import allocate
from tests.reference import DEEPSEEK, LLAMA

IDS = torch.randint(97, (2, 40), generator=torch.Generator().manual_seed(0))

GQA = LLAMA | {"head_dim": 12, "eos_token_id": None}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
HYBRID = GQA | {
    "head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 6,
    "linear_key_head_dim": 8, "linear_value_head_dim": 5,
    "rms_norm_eps": 1e-2,  # DeltaNet's norm would magnify the rounding of outputs near 0
}  # fmt: skip
NO_IDS = {"pad_token_id": None, "bos_token_id": None}
GEMMA4 = GQA | ALTERNATING | {
    "model_type": "gemma4_text", "global_head_dim": 16, "final_logit_softcapping": 2.0,
    "hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 97, "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "rms_norm_eps": 0.3,  # its attention scores are not scaled down, and would magnify rounding
}  # fmt: skip
GEMMA4_MOE = GEMMA4 | {
    "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "attention_k_eq_v": True,
    "num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2,
    "moe_intermediate_size": 12,
}  # fmt: skip
FAMILIES = {
    "llama3": GQA,
    "mistral": GQA | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": GQA | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": GQA | {"model_type": "qwen3"},
    "qwen3_moe": GQA | EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen3_5": HYBRID | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": HYBRID
    | EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 11},
    "gemma3": GQA
    | ALTERNATING
    | {"model_type": "gemma3_text", "num_key_value_heads": 1, "query_pre_attn_scalar": 20},
    "gemma4": GEMMA4,
    "glm4_moe": GQA
    | {"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True}
    | {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "mixtral": GQA | {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 20},
    "olmo3": GQA | ALTERNATING | NO_IDS | {"model_type": "olmo3"},
    "smollm3": GQA | NO_IDS | {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "gpt_oss": GQA
    | ALTERNATING
    | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"intermediate_size": 20, "swiglu_limit": 0.8},
    "deepseek_v2": DEEPSEEK | {"model_type": "deepseek_v2", "eos_token_id": None},
    "deepseek_v3": DEEPSEEK | {"eos_token_id": None},
}


def load(folder, name="llama3", **overrides):
    model = build_model(ModelConfig(name, overrides=overrides, from_pretrained=str(folder)))
    pretrained = Pretrained(str(folder), model)
    allocate(model, torch.device("cpu"))
    pretrained.load_into(model)
    return model


def export(model, folder):
    folder.mkdir()
    pieces = (hf_pieces(model, *named) for named in model.tensors().items())
    save_file({name: x for own in pieces for name, x in own}, folder / SINGLE_FILE)
    (folder / "config.json").write_text(json.dumps(hf_config(model)))
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
