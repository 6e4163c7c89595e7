"""The layers that have a sliding window in Qwen2 and Qwen3."""

from dataclasses import dataclass
from typing import ClassVar

from minitrain.families.parts.layer_types import FULL, SLIDING, WindowSwitchConfig


@dataclass(frozen=True, kw_only=True)
class QwenConfig(WindowSwitchConfig):
    max_position_embeddings: int = 32_768
    max_window_layers: int = 28
    """The number of the first layer that has a window."""

    PATTERN_KEYS: ClassVar[tuple[str, ...]] = ("use_sliding_window", "max_window_layers")

    def usual_layer_type(self, number: int) -> str:
        return SLIDING if self.has_window and number >= self.max_window_layers else FULL
