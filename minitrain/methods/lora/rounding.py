"""In bfloat16, an adapter's term must count in full even when it is below the base's ulp.

`verify`'s trial cannot show this: its losses are within rounding of each other either way.
"""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minitrain import rng
from minitrain.checkpoint.overlay import overlay_of
from minitrain.errors import ConfigError
from minitrain.methods.lora.adapter import Adapter, extra_parts, factors_of, possible_targets
from minitrain.methods.lora.plugin import LoRA
from minitrain.models import Decoder
from minitrain.nn import Experts, Router

# The term's size beside the base's product, whose last digit is worth about 2**-8 of it.
SMALL = 2.0**-12
OUTPUTS = 2**17  # enough to average the rounding out to a few percent
TOLERANCE = 0.2


def same_kinds_of_layer(model: Decoder) -> dict[str, Any]:
    """A stored adapter would not fit the trial's sizes, nor need its layers' numbers."""

    def kinds(names: Iterable[str]) -> list[str]:
        paths = (name.removesuffix(".weight").removesuffix(".bias") for name in names)
        return sorted({re.sub(r"^model\.layers\.\d+\.", "", path) for path in paths})

    adapter, _ = _adapter_of(model).split(extra_parts(model))
    rank, alpha = min(adapter.targets.values(), default=(1, 1.0))
    saved = kinds(name for name, x in adapter.full.items() if x and name.endswith(".weight"))
    lora = LoRA(rank, alpha, tuple(kinds(adapter.targets)), tuple(saved))
    return dataclasses.asdict(lora) | {"dropout": adapter.dropout, "quantize": adapter.quantize}


def _adapter_of(model: Decoder) -> Adapter:
    lora: Any = overlay_of(model)
    return lora.adapter


def check_rounding(model: Decoder, compiled: bool) -> None:
    """`model` is unsharded, has an adapter, and is on the meta device."""
    adapter = _adapter_of(model)
    kinds: dict[object, tuple[str, nn.Module]] = {}
    for target, module in possible_targets(model).items():
        if target in adapter.targets and not isinstance(module, Router):  # it is in float32
            parameters = tuple(name for name, _ in module.named_parameters())
            kinds.setdefault((type(module), parameters, target.split(".")[-1]), (target, module))
    for target, module in kinds.values():
        with rng.seeding_torch(torch.device("cpu"), "rounding"):
            share = _surviving_share(copy.deepcopy(module).to_empty(device="cpu"), target, compiled)
        if not abs(share - 1) < TOLERANCE:
            raise ConfigError(
                f"In bfloat16, a small LoRA update to {target} has {share:.0%} of its effect in "
                "float32. A layer with its own forward() or project() rounds its result before the "
                "update is added. Leave it out of lora.targets, or set "
                'training.mixed_precision_param = "float32".'
            )
    print("a small LoRA update has its full effect in bfloat16", flush=True)


@torch.no_grad()
def _surviving_share(layer: Any, target: str, compiled: bool) -> float:
    """The change in bfloat16's output, measured along the change in float32's."""
    for tensor in (*layer.parameters(), *layer.buffers()):
        tensor.copy_((torch.randn(tensor.shape) * tensor.shape[-1] ** -0.5).bfloat16())
    a_name, b_name = (name.split(".")[-1] for name in factors_of(target))
    a, b = getattr(layer, a_name), getattr(layer, b_name)
    call: Callable[[Tensor], Tensor] = layer
    count, weight = len(b) if isinstance(layer, Experts) else 1, target.split(".")[-1]
    each = OUTPUTS // b[..., 0].numel() + 1  # tokens for each expert
    if isinstance(layer, Experts):
        weight = weight if hasattr(layer, weight) else "up_proj"
        call = partial(layer.project, weight, counts=torch.full([count], each))
    x, update = torch.randn(count * each, a.shape[-1]).bfloat16(), b.clone()

    def change(call: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        """What `update` adds to the output, and the output without it."""
        b.zero_()
        without = call(x).double()
        b.copy_(update)
        return call(x).double() - without, without

    term, product = change(call, x.float())
    update *= (factor := SMALL * product.norm() / term.norm())
    layer.bfloat16()  # in place, so `b` is still its parameter
    found, _ = change(torch.compile(call) if compiled else call, x)
    return float((found * term).sum() / (factor * term.square().sum()))
