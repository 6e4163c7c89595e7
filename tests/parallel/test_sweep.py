"""Random legal layouts against one process. SWEEP_CASES=50 runs the whole sweep."""

import math
import os
import random

import pytest

from tests.harness import (
    DEEPSEEK,
    LLAMA,
    assert_same,
    layout,
    sizes,
    tiny,
    traced,
    uneven_documents,
)


def draw(seed):
    """The model and batch, the way to run them, and the number of ranks."""
    rng = random.Random(seed)
    pick, is_moe = rng.choice, seed % 3 != 0
    while True:
        degrees = {axis: pick([1, 1, 2]) for axis in ("pp", "replicate", "cp", "tp")}
        degrees |= {"shard": pick([1, 2, 2, 3, 4]), "tp": pick([1, 1, 2, 2, 3, 4])}
        if 2 <= (ranks := math.prod(degrees.values())) <= 8:
            break
    tp, cp, dp = degrees["tp"], degrees["cp"], degrees["replicate"] * degrees["shard"]

    kv_heads = tp * pick([1, 2])
    heads = math.lcm(kv_heads, tp * cp) * pick([1, 2])
    shape = {
        "vocab_size": rng.randint(61, 130),
        "hidden_size": heads * pick([4, 6]) * (1 if heads > 3 else 4),
        "intermediate_size": rng.randint(20, 70),
        "num_hidden_layers": rng.randint(degrees["pp"] + 1, 4),
        "num_attention_heads": heads,
    }
    if is_moe:
        pool = degrees["shard"] * cp * tp
        ep = pick([n for n in range(1, pool + 1) if pool % n == 0])
        degrees |= {"ep": ep, "etp": pick([n for n in (1, 2, 3) if pool // ep % n == 0])}
        shape |= {"n_routed_experts": math.lcm(ep, pick([4, 6])), "n_group": pick([1, 2])}
        shape |= {"moe_intermediate_size": rng.randint(13, 24), "n_shared_experts": pick([0, 1, 2])}
        shape |= {"q_lora_rank": pick([None, 10]), "first_k_dense_replace": pick([0, 1])}
    else:
        tied = degrees["pp"] == 1 and pick([False, True])
        shape |= {"num_key_value_heads": kv_heads, "tie_word_embeddings": tied}

    interleaves = shape["num_hidden_layers"] == 4 and pick([False, True])
    maths = sizes(**shape) | {
        "training.global_batch_size": rng.randint(dp, 3 * dp + 1),
        # In shorter rows every labelled token may see only itself. The queries' gradient is then
        # mostly rounding, on one process too.
        "training.seq_len": tp * cp * max(rng.randint(3, 6), math.ceil(8 / (tp * cp))),
        "training.seed": seed,
        "training.steps": 2,
    }
    way = layout(**degrees) | {
        "training.local_batch_size": rng.randint(1, 3),
        "activation_checkpoint.mode": pick(["none", "selective", "full"]),
        "activation_checkpoint.selective_ac_option": pick(["op", "2"]),
        "parallelism.pipeline_parallel_schedule": "Interleaved1F1B" if interleaves else "1F1B",
        "parallelism.fsdp_reshard_after_forward": pick(["default", "always", "never"]),
    }
    return DEEPSEEK if is_moe else LLAMA, maths, way, ranks


@pytest.mark.parametrize("seed", range(int(os.environ.get("SWEEP_CASES", 5))))
def test_a_random_layout_matches_one_process(seed, tmp_path):
    model, maths, way, ranks = draw(seed)
    settings, edit = tiny(tmp_path, model) | maths, uneven_documents if seed % 2 else None
    assert_same(traced(ranks, settings | way, edit), traced(1, settings, edit))
