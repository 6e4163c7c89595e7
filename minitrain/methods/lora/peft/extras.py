"""An adapter's tensors for the layers of multi-token prediction. PEFT's model lacks those layers,
so they have a file of their own, under our names."""

import json
import logging
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from minitrain.errors import ConfigError, listed
from minitrain.methods.lora.adapter import Adapter, extra_parts, possible_targets
from minitrain.methods.lora.layers import adapt
from minitrain.methods.lora.peft.config import EXTRAS_FILE
from minitrain.models import Decoder

logger = logging.getLogger(__name__)


def read_extras(folder: Path, model: Decoder) -> tuple[Adapter, dict[str, Tensor]]:
    """What the folder has for the extra layers of `model`, which has no adapter yet."""
    if not (path := folder / EXTRAS_FILE).exists():
        return Adapter({}, {}), {}
    try:
        values = load_file(path)
        stored = Adapter.of(json.loads(safe_open(path, "pt").metadata()["adapter"]))
        unused, used = stored.split(extra_parts(model))
        shapes = _shapes(used, model) if used.names else {}
        misfits = [name for name in used.names if values[name].shape != shapes[name]]
    except (
        SafetensorError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ZeroDivisionError,
    ) as error:
        raise ConfigError(f"{path} is damaged, or is for another model: {error!r}") from None
    if misfits:
        raise ConfigError(f"{path} does not fit the model: {listed(sorted(misfits), limit=3)}.")
    if unused.names:
        logger.warning(
            f"Left out of {folder}, and so of an export: what it learnt for multi-token "
            "prediction. Logits are the same without it, and the run's checkpoint has it."
        )
    return used, {name: values[name] for name in used.names}


def _shapes(adapter: Adapter, model: Decoder) -> dict[str, tuple[int, ...]]:
    copy = model.rebuilt()
    modules = possible_targets(copy)
    with torch.device("meta"):
        for target, (rank, alpha) in adapter.targets.items():
            adapt(modules[target], target.rpartition(".")[2], rank, alpha / rank)
    return {name: tensor.shape for name, tensor in copy.tensors().items()}
