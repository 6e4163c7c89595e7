"""`objective.mtp_weight`: predict further tokens too, as DeepSeek-V3 does."""

from dataclasses import dataclass
from typing import Annotated, Any

from minitrain.config.conditions import beside, key
from minitrain.config.methods import Method, Trial
from minitrain.config.schema import Config, Rate
from minitrain.config.values import Bound


@dataclass(frozen=True)
class ObjectiveKeys:
    mtp_weight: Rate = 0.0
    """The weight of multi-token prediction. At 0, its layers are not built."""
    mtp_layers: Annotated[int, Bound("from 1 to 64", lambda value: 1 <= value <= 64)] | None = key(
        None, beside("objective.mtp_weight")
    )
    """How many further tokens it predicts. Unset: as the pretrained model does, or else 1."""


def seams(config: Config) -> list[object]:
    if not config.objective.mtp_weight:
        return []
    from minitrain.methods.mtp.converter import MultiToken
    from minitrain.methods.mtp.loss import MultiTokenLoss

    return [MultiToken(config.objective.mtp_layers), MultiTokenLoss()]


def restore(manifest: Any) -> list[object]:
    from minitrain.methods.mtp.converter import MultiToken
    from minitrain.runtime.config_json import extra_layers_in

    return [MultiToken(layers)] if (layers := extra_layers_in(manifest.model)) else []


def trial(config: Config, small: Trial) -> dict[str, Any]:
    return {"objective.mtp_layers": small.model.extra_predictions or None}


METHOD = Method(keys={"objective": ObjectiveKeys}, seams=seams, restore=restore, trial=trial)
