"""torchtitan's own `Trainer`, given the benchmark's shape and data."""

from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.speed.contenders import Loop, torchtitan_cpu
from benchmarks.speed.contenders.batches import batches
from benchmarks.speed.workloads import LEARNING_RATE, Case


def model_config(case: Case, parallelism: Any) -> Any:
    """The family's smallest model, with our sizes in place of its own."""
    from torchtitan.models.common import ComplexRoPE, Sigmoid
    from torchtitan.models.deepseek_v3 import flavors as deepseek
    from torchtitan.models.llama3 import flavors as llama

    s = case.sizes
    width, vocab, eps = s["hidden_size"], s["vocab_size"], s["rms_norm_eps"]
    rotated = s["qk_rope_head_dim" if case.moe else "head_dim"]
    common = {
        "dim": width,
        "n_layers": s["num_hidden_layers"],
        "n_heads": s["num_attention_heads"],
        "rope": ComplexRoPE.Config(dim=rotated, max_context_length=case.seq_len),
        "attn_backend": "flex",
        "enable_sp": parallelism.enable_sequence_parallel,
    }
    if case.moe:
        same_name = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        layers = deepseek._build_dsv3_layers(
            n_dense_layers=s["first_k_dense_replace"],
            dense_hidden_dim=s["intermediate_size"],
            moe_hidden_dim=s["moe_intermediate_size"],
            num_experts=s["n_routed_experts"],
            num_shared_experts=s["n_shared_experts"],
            router_top_k=s["num_experts_per_tok"],
            router_route_norm=s["norm_topk_prob"],
            router_score_func=Sigmoid.Config(),
            q_lora_rank=0,
            mscale=1.0,
            norm_eps=eps,
            enable_ep=case.ranks > 1,
            **{key: s[key] for key in same_name},
            **common,
        )
    else:
        layers = llama._build_llama3_layers(
            n_kv_heads=s["num_key_value_heads"], hidden_dim=s["intermediate_size"], **common
        )
    small = (deepseek if case.moe else llama).build_model_config(
        "debugmodel", parallelism=parallelism, attn_backend="flex"
    )
    return replace(
        small,
        dim=width,
        vocab_size=vocab,
        max_context_length=case.seq_len,
        layers=layers,
        tok_embeddings=replace(small.tok_embeddings, num_embeddings=vocab, embedding_dim=width),
        norm=replace(small.norm, normalized_shape=width, eps=eps),
        lm_head=replace(small.lm_head, in_features=width, out_features=vocab),
    )


def microbatches(case: Case) -> Iterator[Any]:
    """torchtitan takes a rank's sequences end to end, and tells them apart by their positions."""
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch

    positions = torch.arange(case.seq_len).repeat(case.rows // case.ranks)
    for inputs, labels in batches(case):
        yield TokenizedTrainingMicrobatch(
            input=inputs.flatten(),
            labels=labels.flatten(),
            positions=positions,
            padding_mask=torch.zeros_like(positions, dtype=torch.bool),
            loss_token_counts=torch.tensor(len(positions)),
            routing_token_counts=torch.tensor([len(positions)]),
        )


def build(case: Case, compiled: bool) -> Loop:
    if torch.__version__ < "2.15":
        torchtitan_cpu.patch_old_torch()
    if case.device == "cpu":
        torchtitan_cpu.patch(case)
    from torchtitan.components.loss import ChunkedLossWrapper
    from torchtitan.components.optim.optimizer import AdamW
    from torchtitan.config import TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.trainer import Trainer

    parallelism = ParallelismConfig(expert_parallel_degree=case.ranks if case.moe else 1)
    model = model_config(case, parallelism)
    if not compiled:  # by default it compiles a list of small functions, and never a whole layer
        model.local_compile_regions = []
    training = TrainingConfig(
        max_context_length=case.seq_len,
        num_tokens_per_microbatch_per_dp_rank=case.seq_len * case.rows // case.ranks,
        mixed_precision_param=case.dtype,
        # Its plain all-to-all waits for the host, which a graph cannot hold.
        disable_cuda_graphs=not compiled or parallelism.expert_parallel_degree > 1,
    )
    config = Trainer.Config(
        model=model,
        dump_folder=str(case.folder / "torchtitan"),
        loss=ChunkedLossWrapper.Config(),  # as in its recipes
        activation_remat=None,  # the default recomputes, which nobody else does
        tokenizer=SimpleNamespace(build=lambda **_: None),
        dataloader=SimpleNamespace(build=lambda **_: microbatches(case), max_num_documents=None),
        parallelism=parallelism,
        training=training,
    )
    config.optim.optimizer.optimizers = [AdamW.Config(pattern=".", lr=LEARNING_RATE, fused=True)]
    config.optim.lr_scheduler.warmup_steps = 0
    trainer = Trainer(config)
    assert trainer.engine.num_flops_per_token == case.flops_per_token()
    data = trainer.microbatch_generator(trainer.dataloader)
    return Loop(lambda: trainer.train_step(data), trainer.engine.model_parts[0])
