"""The `[lora]` table."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from minitrain.config.conditions import When, beside, key
from minitrain.config.methods import Method, Trial
from minitrain.config.schema import BelowOne, Config, Place, Positive
from minitrain.config.values import Bound

ADAPTING = (
    When(
        "beside lora.from_pretrained, which sets it. Remove the key, or give its default",
        lambda c: not c.lora.from_pretrained,
    ),
    beside("lora.rank"),
)
IS_ON = When(
    "without lora.rank or lora.from_pretrained", lambda c: c.lora.rank or c.lora.from_pretrained
)


@dataclass(frozen=True)
class LoRA:
    rank: Annotated[int, Bound("from 0 to 4096", lambda value: 0 <= value <= 4096)] = key(
        0, *ADAPTING
    )
    """PEFT's `r`. Above 0, the model is frozen and low-rank adapters are trained."""
    alpha: Positive | None = key(None, *ADAPTING)
    """PEFT's `lora_alpha`: an adapter's output is scaled by alpha / rank. Unset: 8."""
    targets: tuple[str, ...] = key((), *ADAPTING)
    """PEFT's `target_modules`, such as `q_proj` or `lm_head`. Empty: `all-linear`, routed experts
    included."""
    modules_to_save: tuple[str, ...] = key((), *ADAPTING)
    """Modules to train in full beside the adapters, such as `embed_tokens` for new tokens."""
    from_pretrained: Place | None = None
    """A PEFT adapter's folder or hub id, which gives all of the above and the starting weights."""
    revision: Place | None = key(None, beside("lora.from_pretrained"))
    """The commit, tag or branch of `from_pretrained` on the hub. Unset: `main`."""
    dropout: BelowOne | None = key(None, IS_ON)
    """PEFT's `lora_dropout`, on each adapter's input. Unset: that of `from_pretrained`, or 0."""
    quantize: Literal["nf4", "off"] | None = key(None, IS_ON)
    """`nf4` holds the blocks' frozen matrices in 4 bits, experts included (QLoRA). Unset: as the
    starting adapter was trained, or off."""


def seams(config: Config) -> list[object]:
    if not (config.lora.rank or config.lora.from_pretrained):
        return []
    from minitrain.methods.lora.configured import ConfiguredLowRank

    return [ConfiguredLowRank(config.lora)]


def restore(manifest: Any) -> list[object]:
    if not (stored := manifest.adapter):
        return []
    from minitrain.methods.lora.adapter import Adapter
    from minitrain.methods.lora.converter import LowRank

    return [LowRank(Adapter.of(stored))]


def trial(config: Config, small: Trial) -> dict[str, Any]:
    if not (config.lora.rank or config.lora.from_pretrained):
        return {}
    from minitrain.methods.lora.rounding import same_kinds_of_layer

    return {"lora": same_kinds_of_layer(small.model)}


METHOD = Method(keys={"lora": LoRA}, seams=seams, restore=restore, trial=trial)
