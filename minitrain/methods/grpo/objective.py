"""Group relative policy optimization (Shao et al., 2024), with TRL's divisors and KL term.

Each step samples once and updates once, so the probability ratio is 1 and nothing is clipped.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minitrain.config import Config
from minitrain.data.batch import Batch
from minitrain.errors import ConfigError
from minitrain.methods.grpo.reference import Reference
from minitrain.methods.grpo.reward_functions import RewardFunctions
from minitrain.methods.rollouts.objective import Group, OnPolicy, Statistics
from minitrain.models.info import ModelInfo
from minitrain.nn.predictions import entropy
from minitrain.training import HeadRequest, Objective, Predictions, Term
from minitrain.training.engine import Engine
from minitrain.training.scoring import SharedPrompts

logger = logging.getLogger(__name__)

PATIENCE = 3
GAP = "sampling/sampling_logp_difference/mean"


class GRPO(OnPolicy):
    fine_tuning_lr = 1e-6
    token_keys = ("advantages", "loss_weights", "sampler_log_probs")
    reference: Reference | None = None
    _patience = PATIENCE

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.settings, self.rewards = config.grpo, RewardFunctions(config.grpo)
        count, temperature = self.rollout.num_generations, self.rollout.temperature or 1.0
        self.head = HeadRequest({"entropy": entropy(has_gradient=False)}, temperature=temperature)
        self.ks = sorted({*(2**power for power in range(count.bit_length())), count})
        self.statistics = {
            "reward": True,
            **dict.fromkeys(["reward_std", "frac_reward_zero_std"], False),
            **{f"rewards/{name}/mean": False for name in self.rewards.functions},
            **{f"pass@{k}": k == count for k in self.ks},
            **self.statistics,
        }
        self.terms = {
            "loss": Term("divisor"),
            **self.statistic_terms(),
            "entropy": Term(weight=0),
            GAP: Term(weight=0, shown=False),
            **({"kl": Term(weight=0)} if self.settings.beta else {}),
        }

    def sums(self, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
        own, sums = predictions.log_probs, {}  # [B, S], 0 with no label
        cost = -batch["advantages"]
        if self.settings.beta:
            gap = batch["reference"] - own
            kl = gap.expm1() - gap  # the estimator k3
            cost, sums["kl"] = cost + self.settings.beta * kl, kl.sum()
        ratio = (own - own.detach()).exp()  # 1, with the policy's gradient
        return sums | {"loss": (ratio * cost * batch["loss_weights"]).sum()}

    def metrics(self, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
        return super().metrics(predictions, batch) | {
            "entropy": predictions.extras["entropy"].sum(),
            GAP: (predictions.log_probs - batch["sampler_log_probs"]).abs().sum(),
        }

    def count(self, batch: Batch) -> dict[str, float]:
        counts, completions = super().count(batch), sum(map(len, batch["completions"]))
        longest = completions * self.rollout.max_completion_length
        divisors = {"dapo": counts["labels"], "grpo": completions, "dr_grpo": longest}
        return counts | {"divisor": divisors[self.settings.loss_type]}

    def score_groups(self, groups: list[Group]) -> None:
        logged = self.rewards.compute(groups, self.engine)
        of_batch = _deviation([x for group in groups for x in _rated(group.notes["reward"])])
        for group in groups:
            rated = _rated(rewards := group.notes["reward"])
            scale = {"group": _deviation(rated) + 1e-4, "batch": of_batch + 1e-4, "none": 1}
            mean, divisor = _mean(rated), scale[self.settings.scale_rewards]
            group.notes["advantage"] = [0.0 if x is None else (x - mean) / divisor for x in rewards]
        if not self.engine.is_validating:
            self.logged = logged
            self._note_signal(groups)

    def _note_signal(self, groups: list[Group]) -> None:
        """A reward that never varies trains nothing, and its run would look like any other."""
        if any(any(group.notes["advantage"]) for group in groups):
            self._patience = -1
        self._patience -= 1
        if self._patience == 0:
            kinds = ", ".join(f"{k}: {type(x).__name__}" for k, x in groups[0].columns.items())
            logger.warning(
                f"In {PATIENCE} steps, no group's completions have differed in their reward, so "
                f"nothing is learnt. Look at rollouts/, and at the columns' types ({kinds})."
            )

    def per_token(self, group: Group, number: int) -> Mapping[str, Any] | None:
        completion = group.completions[number]
        if self.settings.mask_truncated_completions and not completion.stopped:
            return None
        return {
            "advantages": group.notes["advantage"][number],
            "loss_weights": 1 / len(completion.ids) if self.settings.loss_type == "grpo" else 1,
            "sampler_log_probs": completion.log_probs,
        }

    def describe(self, group: Group) -> Statistics:
        rated = _rated(group.notes["reward"])
        each = {n: _rated([x[n] for x in group.notes["rewards"]]) for n in self.rewards.functions}
        first = next(iter(each.values()))
        count, failed = len(first), sum(x < self.settings.pass_reward for x in first)
        return super().describe(group) | {
            "reward": rated,
            "reward_std": [_deviation(rated)] * (len(rated) > 1),
            "frac_reward_zero_std": [len(set(rated)) < 2],
            **{f"rewards/{name}/mean": values for name, values in each.items()},
            # The chance that k of these, drawn without replacement, are not all failures.
            **{
                f"pass@{k}": [1 - math.comb(failed, k) / math.comb(count, k)] if k <= count else []
                for k in self.ks
            },
        }

    def prepare(self, batch: Batch) -> Batch:
        batch = super().prepare(batch)
        if not self.settings.beta:
            return batch
        if self.reference is None:
            raise ConfigError("grpo.beta needs a reference, which only a run's own config sets up.")
        with self.reference.in_place():
            scorer = SharedPrompts(replace(self.head, extras={}))
            return batch | {"reference": self.engine.score(batch, scorer).log_probs.cpu()}

    def setup(self, engine: Engine, data: Any, previous: Objective | None) -> None:
        super().setup(engine, data, previous)
        self.rewards.set_columns(data.sources)
        self.reference = getattr(previous, "reference", None)
        if self.settings.mask_truncated_completions and not self.stop_ids:
            raise ConfigError(
                "grpo.mask_truncated_completions would leave out every completion, since the "
                "tokenizer has no end token. Set rollout.stop_token_ids."
            )

    def memory(self, info: ModelInfo, dtype: torch.dtype) -> dict[str, tuple[int, int]]:
        own = (x.nbytes for name, x in info.tensors.items() if name not in info.base_names)
        return {"reference": (sum(own), 0)} if self.settings.beta else {}


def _rated(rewards: list[float | None]) -> list[float]:
    return [reward for reward in rewards if reward is not None]


def _mean(values: list[float]) -> float:
    """From the first, so that equal rewards have exactly their own value as their mean."""
    return values[0] + math.fsum(x - values[0] for x in values) / len(values) if values else 0.0


def _deviation(values: list[float]) -> float:
    return float(np.std(np.subtract(values, values[0]), ddof=1)) if len(values) > 1 else 0.0
