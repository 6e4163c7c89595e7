"""The config of a model whose rope turns only the first part of each head."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

from minitrain.errors import ConfigError
from minitrain.models.config import DecoderConfig

P = TypeVar("P", bound="PartialRopeConfig")


@dataclass(frozen=True, kw_only=True)
class PartialRopeConfig(DecoderConfig):
    partial_rotary_factor: float

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.partial_rotary_factor)

    def check(self) -> None:
        require_a_share(self.partial_rotary_factor)
        super().check()

    def shrunk(self: P) -> P:
        factor = 1.0 if self.rotary_size == self.head_size else 0.25
        return dataclasses.replace(super().shrunk(), partial_rotary_factor=factor)

    def to_hf(self) -> dict[str, Any]:
        table = super().to_hf()
        table["rope_parameters"]["partial_rotary_factor"] = self.partial_rotary_factor
        return table | {"head_dim": self.head_size}


def require_a_share(factor: float) -> None:
    if not 0 < factor <= 1:
        raise ConfigError(
            f"The model's partial_rotary_factor = {factor} must be above 0 and at most 1."
        )
