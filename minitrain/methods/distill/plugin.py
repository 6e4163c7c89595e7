"""`objective.name = "distill"`, and the `[distill]` table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from minitrain.config.conditions import When, beside, key
from minitrain.config.methods import Method, Trial
from minitrain.config.schema import BelowOne, Config, Place, Proportion
from minitrain.config.values import Bound
from minitrain.errors import ConfigError

IS_DISTILL = When(
    'unless objective.name is "distill"', lambda config: config.objective.name == "distill"
)
ON_DATA = When(
    "with distill.on_policy, whose completions are new in each step",
    lambda config: not config.distill.on_policy,
)


@dataclass(frozen=True)
class Distillation:
    teacher: Place | None = key(None, IS_DISTILL)
    """A Hugging Face folder or hub id, or a `step-N` folder, with the student's vocabulary."""
    revision: Place | None = key(None, beside("distill.teacher"))
    """The commit, tag or branch of `teacher` on the hub. Unset: `main`."""
    beta: Proportion | None = key(None, IS_DISTILL)
    """0 is forward KL, 1 reverse KL, and between is the generalised Jensen-Shannon divergence.
    Unset: 0, or 1 with `on_policy`."""
    on_policy: bool = key(False, IS_DISTILL)
    """Train on the student's own completions of the data's prompts, as `[rollout]` says."""
    temperature: Annotated[float, Bound("finite and above 0", lambda x: 0 < x < math.inf)] = key(
        1.0, IS_DISTILL
    )
    """Divides both models' logits in the divergence. There is no factor of its square."""
    ce_weight: BelowOne = key(0.0, IS_DISTILL, ON_DATA)
    """The weight of the next-token loss. The divergence has the rest of 1."""
    top_k_folder: Place | None = key(None, IS_DISTILL, ON_DATA)
    """Where `minitrain topk` stores the teacher's likeliest tokens. Training then reads those, and
    loads no teacher."""
    top_k: Annotated[int, Bound("from 1 to 4096", lambda k: 1 <= k <= 4096)] | None = key(
        None, beside("distill.top_k_folder")
    )
    """How many it stores for each token. Unset: 32."""


def check(config: Config) -> None:
    settings = config.distill
    if config.objective.name == "distill" and not (settings.teacher or settings.top_k_folder):
        raise ConfigError('objective.name = "distill" needs distill.teacher.')


def weights(tables: Mapping) -> list[str]:
    return [] if tables.get("distill", {}).get("top_k_folder") else ["distill.teacher"]


def trial(config: Config, small: Trial) -> dict[str, Any]:
    if config.objective.name != "distill":
        return {}
    unset = dict.fromkeys(f"distill.{name}" for name in ("revision", "top_k_folder", "top_k"))
    return unset | {"distill.teacher": small.random_model()}


METHOD = Method(
    keys={"distill": Distillation},
    objectives={"distill": "minitrain.methods.distill.objective:Distill"},
    check=check,
    evaluated=("distill.",),
    trains=("distill.",),
    weights=weights,
    trial=trial,
)
