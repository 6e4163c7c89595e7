"""The config and the layer that the families with softmax routing share."""

import dataclasses
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from minitrain.errors import ConfigError
from minitrain.models.config import DecoderConfig
from minitrain.nn import Experts, MoE, Router

S = TypeVar("S", bound="SoftmaxMoEConfig")


def require_enough_experts(config: DecoderConfig, key: str) -> None:
    """`key` names the number of experts."""
    config.require_positive(key, "num_experts_per_tok")
    experts, chosen = (getattr(config, name) for name in (key, "num_experts_per_tok"))
    if chosen > experts:
        raise ConfigError(
            f"The model cannot choose num_experts_per_tok = {chosen} of its {key} = {experts}."
        )


@dataclass(frozen=True, kw_only=True)
class SoftmaxMoEConfig(DecoderConfig):
    num_experts: int
    num_experts_per_tok: int = 8
    moe_intermediate_size: int

    def check(self) -> None:
        super().check()
        self.require_positive("moe_intermediate_size")
        require_enough_experts(self, "num_experts")

    def shrunk(self: S) -> S:
        return dataclasses.replace(
            super().shrunk(), num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32
        )


def softmax_moe(config: SoftmaxMoEConfig, normalize: bool, shared: nn.Module | None = None) -> MoE:
    dim, experts = config.hidden_size, config.num_experts
    router = Router(
        dim,
        experts,
        config.num_experts_per_tok,
        normalize=normalize,
        score_func="softmax",
        balancing_bias=False,
    )
    return MoE(router, Experts(experts, dim, config.moe_intermediate_size), shared)
