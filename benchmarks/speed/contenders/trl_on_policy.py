"""TRL's `GRPOTrainer` and `DistillationTrainer`, without vLLM: they sample with `generate`."""

import torch
import trl
from datasets import Dataset

from benchmarks.speed.contenders import Loop
from benchmarks.speed.data import distinct_tokens
from benchmarks.speed.workloads import COMPLETION_TOKENS, ON_POLICY, SMOLLM2, TEACHER, Case

MICROBATCHES = 2


def build(case: Case, compiled: bool) -> Loop:
    model = {"dtype": case.dtype, "attn_implementation": "sdpa"}
    settings = {
        "output_dir": str(case.folder / "trl"),
        "model_init_kwargs": model,
        "use_cpu": case.device == "cpu",
        "bf16": case.dtype == "bfloat16",
        "gradient_checkpointing": False,  # the default recomputes, which nobody else does
        "per_device_train_batch_size": case.rows * ON_POLICY[case.workload] // MICROBATCHES,
        "gradient_accumulation_steps": MICROBATCHES,
        "max_completion_length": COMPLETION_TOKENS,
        "report_to": [],
    }
    data = Dataset.from_json(str(case.data), cache_dir=str(case.folder / "datasets"))
    if case.workload == "grpo":
        config = trl.GRPOConfig(num_generations=ON_POLICY["grpo"], **settings)
        trainer = trl.GRPOTrainer(SMOLLM2, distinct_tokens, config, train_dataset=data)
    else:
        config = trl.DistillationConfig(teacher_model_init_kwargs=model, **settings)
        trainer = trl.DistillationTrainer(SMOLLM2, TEACHER, config, train_dataset=data)
    if compiled:
        for layer in trainer.model.model.layers:
            layer.compile()
    trainer.current_gradient_accumulation_steps = MICROBATCHES
    trainer.create_optimizer()
    batches = iter(trainer.get_train_dataloader())

    def step() -> None:
        for _ in range(MICROBATCHES):  # the first samples for them all
            trainer.training_step(trainer.model, next(batches), None)
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()

    return Loop(step)
