"""The shapes that are measured, under their Hugging Face `config.json` names, and their cost."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

# torchtitan's Llama cannot tie its embeddings, so nobody does. The FLOPs are the same either way.
COMMON = {"tie_word_embeddings": False, "rms_norm_eps": 1e-5}
COMMON_MOE = {
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
# The GPU column is Llama 3.2 1B, and as many of DeepSeek 16B's layers as should leave the eager
# peers room in 80 GB.
SCALES = ("smoke", "cpu", "cuda")
SEQ_LEN = (32, 512, 4096)
SIZES = {
    "dense": {
        "vocab_size": (256, 32_000, 128_256),
        "hidden_size": (64, 512, 2048),
        "intermediate_size": (192, 1408, 8192),
        "num_hidden_layers": (2, 8, 16),
        "num_attention_heads": (4, 8, 32),
        "num_key_value_heads": (2, 4, 8),
        "head_dim": (16, 64, 64),
    },
    "moe": {
        "vocab_size": (256, 32_000, 102_400),
        "hidden_size": (64, 512, 2048),
        "intermediate_size": (192, 1408, 10_944),
        "num_hidden_layers": (2, 6, 5),
        "num_attention_heads": (4, 8, 16),
        "num_key_value_heads": (4, 8, 16),
        "kv_lora_rank": (32, 128, 512),
        "qk_nope_head_dim": (16, 64, 128),
        "qk_rope_head_dim": (16, 32, 64),
        "v_head_dim": (16, 64, 128),
        "moe_intermediate_size": (32, 256, 1408),
        "n_routed_experts": (4, 16, 64),
        "num_experts_per_tok": (2, 4, 6),
        "n_shared_experts": (1, 1, 2),
    },
}
SIZES["qwen3_5"] = SIZES["dense"] | {
    "num_hidden_layers": (4, 4, 16),
    "linear_num_key_heads": (2, 8, 16),
    "linear_num_value_heads": (4, 8, 16),
    "linear_key_head_dim": (16, 64, 128),
    "linear_value_head_dim": (16, 64, 128),
}
SIZES["masks"] = SIZES["muon"] = SIZES["dense"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TUNING = ("lora", "dpo")
"""These adapt SMOLLM2, and a step is one pass over their data."""
LORA_RANK = 8
QUESTION_TOKENS, CHOICE_TOKENS, CHOICES = 48, 12, 4
"""The mean sizes in `choices`, where SMOLLM2 scores questions and nothing is trained."""
ON_POLICY = {"grpo": 8, "distill": 1}
"""These train all of SMOLLM2 on so many completions of each prompt. TRL distils on only one."""
TEACHER, PROMPT_TOKENS, COMPLETION_TOKENS = "HuggingFaceTB/SmolLM2-135M", 128, 32
PEERS = {
    "dense": ("transformers", "torchtitan"),
    "moe": ("transformers", "torchtitan"),
    "qwen3_5": ("transformers",),
    "masks": ("unmasked",),
    "muon": ("torch_muon",),
    "lora": ("trl", "trl_packed"),
    "dpo": ("trl",),
    "choices": ("lm_eval",),
    "grpo": ("trl",),
    "distill": ("trl",),
}
LEARNING_RATE = 3e-4


def shape(workload: str, scale: str) -> tuple[dict[str, Any], int]:
    """A workload's architecture and sequence length."""
    column = SCALES.index(scale)
    if workload in (*TUNING, "choices"):
        return {}, 512
    if workload in ON_POLICY:
        return {}, PROMPT_TOKENS + COMPLETION_TOKENS
    sizes = {key: values[column] for key, values in SIZES[workload].items()}
    seq_len = SEQ_LEN[column] * (8 if workload == "masks" else 1)
    return sizes | COMMON | (COMMON_MOE if workload == "moe" else {}), seq_len


@dataclass(frozen=True)
class Case:
    """The work that every contender does, and what it is given to do it with."""

    workload: str
    sizes: dict[str, Any]
    seq_len: int
    rows: int
    """Sequences in a step, over all ranks. Under `TUNING`, conversations or pairs."""
    ranks: int
    threads: int
    """Per rank."""
    device: str
    dtype: str
    folder: Path
    """For the data, and for whatever the contenders write."""
    minitrain_overrides: tuple[str, ...]
    baseline: str | None = None
    """The folder of another checkout of minitrain."""
    same_malloc: bool = True
    """Whether peers get minitrain's settings of glibc's `malloc`."""

    @property
    def data(self) -> Path:
        is_text = self.workload in (*TUNING, *ON_POLICY, "masks", "choices")
        return self.folder / ("records.jsonl" if is_text else "tokens.npy")

    @property
    def family(self) -> str:
        return {"moe": "deepseek_v3", "qwen3_5": "qwen3_5"}.get(self.workload, "llama3")

    @property
    def is_counted(self) -> bool:
        """Whether `parameters` and `flops_per_token` describe its step."""
        return self.workload in ("dense", "moe")

    @property
    def moe(self) -> bool:
        return self.workload == "moe"

    @property
    def matmul_size(self) -> int:
        """The side of the square matrices that measure the device's rate."""
        return 8192 if self.device == "cuda" else min(4 * self.seq_len, 2048)

    def parameters(self, active_only: bool = False) -> int:
        """All parameters, or only those that one token is multiplied by."""
        s = self.sizes
        width, heads, layers = s["hidden_size"], s["num_attention_heads"], s["num_hidden_layers"]
        count = width * (s["vocab_size"] * (1 if active_only else 2) + 2 * layers + 1)
        if not self.moe:
            attention = 2 * width * s["head_dim"] * (heads + s["num_key_value_heads"])
            return count + layers * (attention + 3 * width * s["intermediate_size"])
        nope, rope, value = s["qk_nope_head_dim"], s["qk_rope_head_dim"], s["v_head_dim"]
        attention = width * (heads * (nope + rope + value) + rope)
        attention += s["kv_lora_rank"] * (width + 1 + heads * (nope + value))
        experts = s["num_experts_per_tok" if active_only else "n_routed_experts"]
        sparse = 3 * s["moe_intermediate_size"] * (experts + s["n_shared_experts"])
        dense_layers = s["first_k_dense_replace"]
        count += layers * attention + dense_layers * 3 * width * s["intermediate_size"]
        return count + (layers - dense_layers) * width * (sparse + s["n_routed_experts"])

    def flops_per_token(self) -> int:
        """torchtitan's formula, which gives no discount for the causal mask."""
        s = self.sizes
        keys = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        head = sum(s[key] for key in keys) if self.moe else 2 * s["head_dim"]
        attention = s["num_hidden_layers"] * s["num_attention_heads"] * head * self.seq_len
        return 6 * (self.parameters(active_only=True) + attention)
