"""`objective.name = "grpo"`, and the `[grpo]` table."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from minitrain.config.conditions import When, key
from minitrain.config.methods import Method, Trial
from minitrain.config.schema import Config, Rate
from minitrain.config.values import Bound, Code
from minitrain.errors import ConfigError

IS_GRPO = When(
    'unless objective.name is "grpo", or names a subclass of GRPO',
    lambda config: config.objective.name == "grpo" or ":" in config.objective.name,
)
Finite = Annotated[float, Bound("finite", math.isfinite)]


@dataclass(frozen=True)
class Grpo:
    reward_funcs: tuple[Code, ...] = key((), IS_GRPO)
    """`exact_answer`, `numeric_answer`, `regex`, `length`, or `package.module:NAME` for a function
    as TRL takes it. From Python, also the function itself."""
    reward_weights: tuple[Finite, ...] = key((), IS_GRPO)
    """One for each function. Empty: all 1."""
    reward_kwargs: dict[str, Any] = key({}, IS_GRPO)
    """Columns that are the same for every prompt, such as `pattern` for `regex`."""
    scale_rewards: Literal["group", "batch", "none"] = key("group", IS_GRPO)
    """Whose standard deviation divides a reward minus its group's mean."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = key("dapo", IS_GRPO)
    """The divisor: all trained tokens; each completion's length and then their number; or their
    number times `rollout.max_completion_length`."""
    beta: Rate = key(0.0, IS_GRPO)
    """The weight of the KL term against the starting model. At 0 there is no reference model."""
    mask_truncated_completions: bool = key(False, IS_GRPO)
    """Leave completions with no end token out of the loss, but not out of their group's mean."""
    pass_reward: Finite = key(1.0, IS_GRPO)
    """For pass@k, a completion passes if the first function gives it at least this."""


def _is_used(config: Config) -> bool:
    if not (IS_GRPO.holds and IS_GRPO.holds(config)):
        return False
    from minitrain.methods.grpo.objective import GRPO
    from minitrain.training.objective import objective_class

    return issubclass(objective_class(config), GRPO)


def check(config: Config) -> None:
    functions, weights = config.grpo.reward_funcs, config.grpo.reward_weights
    if weights and len(weights) != len(functions):
        raise ConfigError(
            f"grpo.reward_weights has {len(weights)} weight(s) for the {len(functions)} "
            "function(s) of grpo.reward_funcs. Give one for each, or none."
        )


def seams(config: Config) -> list[object]:
    if not _is_used(config):
        if config.grpo != Grpo():
            raise ConfigError(f"[grpo] does nothing {IS_GRPO.text}.")
        return []
    from minitrain.methods.grpo.reference import Reference

    if config.rollout.num_generations < 2:
        raise ConfigError(
            "With rollout.num_generations = 1, a completion has no others to be compared with, so "
            "GRPO would learn nothing. Use 2 or more."
        )
    return [Reference()] if config.grpo.beta else []


def trial(config: Config, small: Trial) -> dict[str, Any]:
    """Random tokens have no columns. A reward sees whole groups, so no layout can change it."""
    reward = {"reward_funcs": ["length"], "reward_weights": [], "reward_kwargs.target_length": 2}
    return {f"grpo.{name}": value for name, value in reward.items()} if _is_used(config) else {}


METHOD = Method(
    keys={"grpo": Grpo},
    objectives={"grpo": "minitrain.methods.grpo.objective:GRPO"},
    seams=seams,
    check=check,
    evaluated=("grpo.reward_", "grpo.pass_", "grpo.mask_", "grpo.loss_", "grpo.scale_"),
    trains=("grpo.reward_", "grpo.mask_", "grpo.loss_", "grpo.scale_", "grpo.beta"),
    trial=trial,
)
