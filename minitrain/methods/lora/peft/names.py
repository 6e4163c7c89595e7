"""What PEFT calls an adapted weight, and the order of that weight's outputs there."""

import torch
from torch import Tensor

from minitrain.errors import ConfigError
from minitrain.models import DecoderConfig, ModelSpec
from minitrain.models.layouts import ByHead, Interleaved

PREFIX = "base_model.model."
INSIDE = ".base_layer"
"""PEFT wraps a module once for each adapted weight, and each time moves it to this name."""


def loaded_name(hf_name: str) -> str:
    """PEFT goes by the modules of `transformers`, which renames Mixtral's as it loads them."""
    return hf_name.replace(".block_sparse_moe.", ".mlp.")


def module_name(spec: ModelSpec, target: str) -> str:
    stored = spec.hf_name(target)  # experts that the files number are loaded as one stack
    return loaded_name(target if "{}" in stored else stored).rpartition(".")[0]


def pattern_name(spec: ModelSpec, target: str) -> str:
    """What `rank_pattern` and `alpha_pattern` are matched against."""
    module, last = module_name(spec, target), target.rpartition(".")[2]
    return module if last == "weight" else f"{module}.{last}"


def output_order(spec: ModelSpec, config: DecoderConfig, target: str, outputs: int) -> Tensor:
    """Which of our outputs each of Hugging Face's is."""
    layout, ours = spec.hf_layout(target, config), torch.arange(outputs)
    if isinstance(layout, ByHead):
        return layout.to_hf(ours[:, None]).flatten()
    if isinstance(layout, Interleaved):
        return ours.view(2, -1).T.flatten()
    if layout and target.endswith(".weight"):
        raise ConfigError(f"{target} has a layout of its own, so PEFT cannot share its adapter.")
    return ours
