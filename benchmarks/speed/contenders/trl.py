"""TRL's trainers with PEFT: their own data, collators and `training_step`, with no logging."""

import torch
import trl
from datasets import Dataset
from peft import LoraConfig

from benchmarks.speed.contenders import Loop, trl_on_policy
from benchmarks.speed.workloads import LEARNING_RATE, LORA_RANK, ON_POLICY, SMOLLM2, Case


def build(case: Case, compiled: bool, packing: bool = False) -> Loop:
    if case.workload in ON_POLICY:
        return trl_on_policy.build(case, compiled)
    settings = {
        "output_dir": str(case.folder / "trl"),
        "model_init_kwargs": {"dtype": case.dtype, "attn_implementation": "sdpa"},
        "use_cpu": case.device == "cpu",
        "bf16": case.dtype == "bfloat16",
        "gradient_checkpointing": False,  # the default recomputes, which nobody else does
        "per_device_train_batch_size": 1 if case.device == "cpu" else case.rows,  # 1 is not padded
        "max_length": case.seq_len,
        "learning_rate": LEARNING_RATE,
        "report_to": [],
    }
    if case.workload == "dpo":
        kind, config = trl.DPOTrainer, trl.DPOConfig(precompute_ref_log_probs=True, **settings)
    else:
        kind, config = trl.SFTTrainer, trl.SFTConfig(packing=packing, **settings)
    trainer = kind(
        SMOLLM2,
        args=config,
        train_dataset=Dataset.from_json(str(case.data), cache_dir=str(case.folder / "datasets")),
        peft_config=LoraConfig(r=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    model, batches = trainer.model, list(trainer.get_train_dataloader())
    if compiled:
        for layer in model.get_base_model().model.layers:
            layer.compile()
    trainer.current_gradient_accumulation_steps = len(batches)
    trainer.create_optimizer()

    def step() -> None:
        for batch in batches:
            trainer.training_step(model, dict(batch))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()

    return Loop(step)
