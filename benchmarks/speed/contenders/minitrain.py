"""minitrain's own `Trainer`, with its defaults for all but the shape of the work."""

import importlib
import json
import zlib
from pathlib import Path
from typing import Any

import torch

import minitrain
from benchmarks.speed.contenders import Loop
from benchmarks.speed.workloads import (
    COMPLETION_TOKENS,
    LEARNING_RATE,
    LORA_RANK,
    ON_POLICY,
    SMOLLM2,
    TEACHER,
    TUNING,
    Case,
)
from minitrain import Config, Trainer, load_config


def build(case: Case, compiled: bool) -> Loop:
    # A baseline or an exact run may be beside us.
    variant = zlib.crc32(repr((minitrain.__file__, case.minitrain_overrides)).encode())
    settings = {
        "job.dump_folder": case.folder / f"run-{variant}-{compiled}",
        "job.device": case.device,
        "data.cache_folder": case.folder / "cache",
        "training.dataset": case.data,
        "training.seq_len": case.seq_len,
        "training.global_batch_size": case.rows,
        "training.mixed_precision_param": case.dtype,
        "optimizer.lr": LEARNING_RATE,
        "lr_scheduler.warmup_steps": 0,
        "compile.enable": compiled,
    }
    if case.workload in ON_POLICY:
        settings |= _on_policy(case)
    elif case.workload == "choices":
        settings |= _choices(case)
    else:
        settings |= _tuning(case) if case.workload in TUNING else _pretraining(case)
    config = _config(case, settings)
    if case.workload == "lora":  # a step takes all the sequences that the conversations fill
        (source,) = _load_data(config).sources
        config = _config(case, settings | {"training.global_batch_size": source.count})
    trainer = Trainer(config)
    # A baseline from before `tune_process` tunes itself.
    if case.device == "cpu" and (tune := getattr(getattr(minitrain, "cpu", 0), "tune_process", 0)):
        tune(pool=compiled)
    if case.workload == "choices":
        return Loop(trainer.score_tasks)
    if case.workload == "muon":
        for name, parameter in trainer.model.named_parameters():
            if ".layers." in name and parameter.ndim == 2:
                parameter.grad = torch.empty_like(parameter)
                parameter.grad.to_local().normal_()
        return Loop(trainer.optimizer.step)
    return Loop(trainer.train_step, trainer.model)


def _load_data(config: Config) -> Any:
    # A baseline may be from before ingest/.
    has_ingest = Path(minitrain.__file__).with_name("ingest").exists()
    names = ("ingest.choose_tokenizer", "ingest.load") if has_ingest else ("data", "data")
    choosing, loading = (importlib.import_module(f"minitrain.{name}") for name in names)
    tokenizer = choosing.load_tokenizer(config)
    return loading.load_data(config, tokenizer, tokenizer.vocab_size, 1)


def _pretraining(case: Case) -> dict[str, Any]:
    return {
        "model.name": case.family,
        **{f"model.overrides.{key}": str(value).lower() for key, value in case.sizes.items()},
        "training.local_batch_size": case.rows // case.ranks,
        "data.document_masks": case.workload == "masks",
        "optimizer.name": "Muon" if case.workload == "muon" else "AdamW",
        "parallelism.expert_parallel_degree": case.ranks if case.moe else 1,
    }


def _tuning(case: Case) -> dict[str, Any]:
    own = {"data.packing": "best_fit"} if case.workload == "lora" else {"objective.name": "dpo"}
    # On a CPU, a microbatch has about 512 tokens. A baseline that would pad pairs takes one.
    packs = Path(minitrain.__file__).with_name("data").joinpath("sharing.py").exists()
    size = 2 if case.workload == "dpo" and packs else 1
    return own | {
        "model.from_pretrained": SMOLLM2,
        "lora.rank": LORA_RANK,
        "training.local_batch_size": size if case.device == "cpu" else case.rows,
    }


def _choices(case: Case) -> dict[str, Any]:
    task = {"dataset": str(case.data), "prompt": "{{ question }}"}
    task |= {"choices": "choices", "answer": "answer"}
    return {
        "model.from_pretrained": SMOLLM2,
        "training.dataset": case.folder / "unused.npy",
        "training.local_batch_size": 8 if case.device == "cpu" else case.rows,
        "evaluation.tasks": json.dumps([task]),
    }


def _on_policy(case: Case) -> dict[str, Any]:
    own: dict[str, Any] = {"distill.teacher": TEACHER, "distill.on_policy": True}
    if case.workload == "grpo":
        own = {"grpo.reward_funcs": "benchmarks.speed.data:distinct_tokens"}
    # On a CPU, a microbatch has 8 completions for GRPO and 4 for distillation, here as in TRL.
    return own | {
        "objective.name": case.workload,
        "model.from_pretrained": SMOLLM2,
        "optimizer.lr": 1e-6,
        "rollout.num_generations": ON_POLICY[case.workload],
        "rollout.max_completion_length": COMPLETION_TOKENS,
        "training.local_batch_size": case.rows // 2,
    }


def _config(case: Case, settings: dict[str, Any]) -> Config:
    typed = {key: str(x).lower() if isinstance(x, bool) else x for key, x in settings.items()}
    return load_config([*(f"--{key}={x}" for key, x in typed.items()), *case.minitrain_overrides])
