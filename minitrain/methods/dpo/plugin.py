"""`objective.name = "dpo"`."""

import math
from dataclasses import dataclass
from typing import Annotated

from minitrain.config.conditions import When, key
from minitrain.config.methods import Method
from minitrain.config.schema import Config
from minitrain.config.values import Bound
from minitrain.errors import ConfigError

IS_DPO = When(
    'unless objective.name is "dpo", or names a subclass of DPO',
    lambda config: config.objective.name == "dpo" or ":" in config.objective.name,
)


@dataclass(frozen=True)
class ObjectiveKeys:
    beta: Annotated[float, Bound("finite and above 0", lambda x: 0 < x < math.inf)] | None = key(
        None, IS_DPO
    )
    """For `dpo`: the factor on the margin. Higher keeps nearer to the reference. Unset: 0.1."""


def check(config: Config) -> None:
    if config.objective.name == "dpo":
        check_pairs(config)


def check_pairs(config: Config) -> None:
    if "beta" in config.objective.options:
        raise ConfigError("DPO takes beta from objective.beta, and not from objective.options.")
    if config.data.packing != "in_order":
        raise ConfigError(
            f'data.packing = "{config.data.packing}" does nothing: DPO packs each microbatch. '
            "Remove it."
        )
    if weight := getattr(config.objective, "mtp_weight", 0):
        raise ConfigError(
            f"objective.mtp_weight = {weight} would teach DPO's rejected answers too. Set it to 0."
        )


def seams(config: Config) -> list[object]:
    from minitrain.methods.dpo.objective import DPO
    from minitrain.training.objective import find_objective

    beta, name = config.objective.beta, config.objective.name
    if beta is not None and not issubclass(find_objective(name), DPO):
        raise ConfigError(f"objective.beta = {beta} does nothing {IS_DPO.text}.")
    return []


METHOD = Method(
    keys={"objective": ObjectiveKeys},
    objectives={"dpo": "minitrain.methods.dpo.objective:DPO"},
    seams=seams,
    check=check,
    evaluated=("objective.beta",),
)
