"""Random legal layouts against one process. SWEEP_CASES=50 runs the full sweep."""

import math
import os
import random

import pytest

from minitrain.models.choose import built_in
from tests.harness import assert_same, layout, sizes, tiny, traced, uneven_documents

# The default tier takes the first five, which between them have every kind of layer.
FIRST = ["llama3", "deepseek_v3", "gpt_oss", "qwen3_5_moe", "gemma3"]
FAMILIES = FIRST + [name for name in built_in() if name not in FIRST]
EXPERT_KEYS = {
    "deepseek_v2": "n_routed_experts", "deepseek_v3": "n_routed_experts",
    "gpt_oss": "num_local_experts", "qwen3_moe": "num_experts", "qwen3_5_moe": "num_experts",
    "gemma4": "num_experts", "glm4_moe": "n_routed_experts", "mixtral": "num_local_experts",
}  # fmt: skip


def own_sizes(family, rng, head_ranks):
    """What only some families have. TP and CP share the heads among `head_ranks`."""
    pick, shape = rng.choice, {}
    if family.startswith("deepseek"):
        shape |= {"q_lora_rank": pick([None, 10]), "kv_lora_rank": 8, "v_head_dim": 8}
        shape |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "n_group": pick([1, 2])}
        shape |= {"n_shared_experts": pick([0, 1, 2]), "first_k_dense_replace": pick([0, 1])}
    elif family != "llama3":
        shape["head_dim"] = 8
    if family == "deepseek_v2":
        shape["topk_method"] = "group_limited_greedy"
    if family in EXPERT_KEYS and family not in ("gpt_oss", "mixtral"):
        shape["moe_intermediate_size"] = rng.randint(13, 24)
    if family in ("mistral", "mixtral", "gemma3", "gemma4", "gpt_oss", "olmo3"):
        shape["sliding_window"] = rng.randint(2, 7)
    if family in ("qwen2", "qwen3", "qwen3_moe"):
        shape |= {"use_sliding_window": pick([False, True]), "sliding_window": rng.randint(2, 7)}
        shape["max_window_layers"] = 1
    if family.startswith("qwen3_5"):
        key_heads = head_ranks * pick([1, 2])
        shape |= {"linear_num_key_heads": key_heads, "linear_key_head_dim": 6}
        shape |= {"linear_num_value_heads": key_heads * pick([1, 3]), "linear_value_head_dim": 5}
        # With the usual eps, DeltaNet's norm magnifies the rounding of outputs near 0.
        shape |= {"full_attention_interval": 2, "rms_norm_eps": 1e-2}
    if family == "gemma4":  # all its parts at once; the last layer is always full
        shape["layer_types"] = ["full_attention", "sliding_attention", "full_attention"]
        shape |= {"num_kv_shared_layers": 1, "use_double_wide_mlp": True}
        shape |= {"global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        shape |= {"hidden_size_per_layer_input": 5, "enable_moe_block": True, "top_k_experts": 2}
        shape["rms_norm_eps"] = 0.3  # its attention scores are not scaled down
    if family == "qwen3_5_moe":
        shape["shared_expert_intermediate_size"] = rng.randint(13, 24)
    return shape


def draw(seed):
    """The model and batch, the way to run them, and the number of ranks."""
    rng = random.Random(seed)
    pick, family = rng.choice, FAMILIES[seed % len(FAMILIES)]
    while True:
        degrees = {axis: pick([1, 1, 2]) for axis in ("pp", "replicate", "cp", "tp")}
        degrees |= {"shard": pick([1, 2, 2, 3, 4]), "tp": pick([1, 1, 2, 2, 3, 4])}
        if 2 <= (ranks := math.prod(degrees.values())) <= 8:
            break
    tp, cp, dp = degrees["tp"], degrees["cp"], degrees["replicate"] * degrees["shard"]

    kv_heads = pick([1, 2, tp, 2 * tp])  # TP need not divide them
    heads = math.lcm(kv_heads, tp * cp) * pick([1, 2])
    shape = {
        "vocab_size": rng.randint(61, 130),
        "hidden_size": heads * pick([4, 6]) * (1 if heads > 3 else 4),
        "intermediate_size": rng.randint(20, 70),
        "num_hidden_layers": rng.randint(degrees["pp"] + 1, 4),
        "num_attention_heads": heads,
        "tie_word_embeddings": pick([False, True]),
    }
    shape |= own_sizes(family, rng, tp * cp)
    if family in EXPERT_KEYS:
        pool = degrees["shard"] * cp * tp
        ep = pick([n for n in range(1, pool + 1) if pool % n == 0])
        degrees |= {"ep": ep, "etp": pick([n for n in (1, 2, 3) if pool // ep % n == 0])}
        shape[EXPERT_KEYS[family]] = math.lcm(ep, pick([4, 6]))
    if not family.startswith("deepseek"):
        shape["num_key_value_heads"] = kv_heads

    interleaves = shape["num_hidden_layers"] == 4 and pick([False, True])
    maths = sizes(**shape) | {
        "training.global_batch_size": rng.randint(dp, 3 * dp + 1),
        # In shorter rows every labelled token may see only itself. The queries' gradient is then
        # mostly rounding, on one process too.
        "training.seq_len": tp * cp * max(rng.randint(3, 6), math.ceil(8 / (tp * cp))),
        "training.seed": seed,
        "training.steps": 2,
    }
    if pick([False, True]):
        depth = 1 if family.startswith("qwen3_5") else pick([1, 2])
        maths |= {"objective.mtp_weight": 0.3, "objective.mtp_layers": depth}
    way = layout(**degrees) | {
        "training.local_batch_size": rng.randint(1, 3),
        "activation_checkpoint.mode": pick(["none", "selective", "full"]),
        "activation_checkpoint.selective_ac_option": pick(["op", "2"]),
        "parallelism.pipeline_parallel_schedule": "Interleaved1F1B" if interleaves else "1F1B",
        "parallelism.fsdp_reshard_after_forward": pick(["default", "always", "never"]),
    }
    if way["parallelism.fsdp_reshard_after_forward"] != "always":
        way["parallelism.fsdp_once_per_step"] = pick([False, True])
    return {"model.name": family}, maths, way, ranks


CASES = int(os.environ.get("SWEEP_CASES", len(FIRST)))
SEEDS = range(len(FAMILIES))  # with the slow tier
SLOW = [pytest.param(seed, marks=pytest.mark.slow) for seed in SEEDS if seed >= CASES]


def test_the_two_tiers_draw_every_axis_and_every_kind_of_replicated_weight():
    drawn = [maths | way for _, maths, way, _ in map(draw, SEEDS)]

    def some(holds, key):
        return any(holds(settings) and settings.get(key, 1) > 1 for settings in drawn)

    (tp,), (pp,), (kv_heads,) = layout(tp=2), layout(pp=2), sizes(num_key_value_heads=1)
    assert all(some(bool, key) for key in layout(replicate=2, shard=2, cp=2, ep=2, etp=2))
    assert some(lambda settings: settings["model.overrides.tie_word_embeddings"], pp)
    assert some(lambda settings: settings.get(kv_heads, math.inf) < settings[tp], tp)
    assert all(some(lambda settings: "objective.mtp_weight" in settings, key) for key in (tp, pp))


@pytest.mark.parametrize("seed", [*range(CASES), *SLOW])
@pytest.mark.slow
def test_a_random_layout_matches_one_process(seed, tmp_path):
    model, maths, way, ranks = draw(seed)
    settings, edit = tiny(tmp_path, model) | maths, uneven_documents if seed % 2 else None
    assert_same(traced(ranks, settings | way, edit), traced(1, settings, edit))
