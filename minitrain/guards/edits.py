"""Find what a script has changed since start-up that could not take effect."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import nn

from minitrain.checkpoint.overlay import overlay_of
from minitrain.config import Config
from minitrain.config.load import REPLACES, changed_keys
from minitrain.data.batch import Batch
from minitrain.errors import ConfigError, listed
from minitrain.optim.groups import owners_of
from minitrain.training import Objective
from minitrain.training.engine import Engine
from minitrain.training.step import Guard

# The keys that are read anew in every step.
LIVE_KEYS = (
    "training.steps", "training.max_norm", "training.max_skipped_steps", "lr_scheduler.", "moe.",
    "objective.z_loss_weight", "checkpoint.interval", "checkpoint.async_mode", "validation.freq",
    "metrics.log_freq", "debug.check_replicas_freq", "profiling.", "comm.train_timeout_seconds",
    "evaluation.freq", "evaluation.at_start",
)  # fmt: skip
OWN_DATA = "{} brings its own data, so it cannot be assigned. Name it in objective.name."
FIXED_ATTRIBUTES = {
    "hooks": "Use add_hook(), or give your attribute another name.",
    **dict.fromkeys(("metrics", "checkpoints", "summary"), "Give your attribute another name."),
    "model": "Build the model that you want through model.name, and compile with compile.enable.",
    "data": "Override next_batch(), or give your batches to forward_backward().",
    "source": "Name a BatchSource in training.plugins.",
    "progress": "Change its fields in place.",
    **dict.fromkeys(
        (
            "world",
            "mesh",
            "dims",
            "dtype",
            "plan",
            "folder",
            "info",
            "compiled",
            "engine",
            "tokenizer",
        ),
        "It follows from the config that the Trainer is made with.",
    ),
}


def check_config_change(old: Config, new: Config) -> None:
    changed = changed_keys(dataclasses.asdict(old), dataclasses.asdict(new))
    if fixed := [k for k in changed if k in REPLACES or not k.startswith(LIVE_KEYS)]:
        raise ConfigError(
            f"{listed(fixed)} cannot change in a Trainer that is set up. Make a new one."
        )


class ModelAsBuilt(Guard):
    """The parameters that were sharded, and the modules that were wrapped."""

    def __init__(self, engine: Engine) -> None:
        self._engine, model = engine, engine.model
        self._model, self._parameters = model, dict(model.named_parameters())
        self._wrapped = {name: m for name, m in model.named_modules() if "forward" in vars(m)}
        # A block's own wrappers only recompute or compile.
        blocks = {block for _, block in model.blocks()}
        self._forwards = {k: m.forward for k, m in self._wrapped.items() if m not in blocks}

    def before_forward(self, batch: Batch, objective: Objective) -> ConfigError | None:
        now = dict(self._model.named_parameters())
        known = set(self._parameters.values())
        edits = [name for name, parameter in now.items() if parameter not in known]
        if not edits and self._wrapped:
            modules = set(self._model.modules())
            edits = [name for name, module in self._wrapped.items() if module not in modules]
        if edits:
            return ConfigError(
                f"{listed(edits)} was added or replaced after start-up, so it is not sharded, "
                "reduced, trained or saved. Build it in the block of a ModelSpec, and to start "
                "from pretrained weights, name its parameters in model.new_parameters."
            )
        if overlay := overlay_of(self._model):
            for name in (
                k for k, p in now.items() if p.requires_grad and k in self._model.base_names
            ):
                return ConfigError(
                    f"{name} is a frozen base weight, which {overlay.title} checkpoints do not "
                    f"save. To train it, add its module to {overlay.modules_key}."
                )
        for name, forward in self._forwards.items():
            if self._wrapped[name].forward is not forward:
                return ConfigError(
                    f"The forward of {name} was replaced after start-up, and with it what the "
                    "mesh had wrapped around it. Use a Converter, or a subclass in a ModelSpec."
                )
        return find_mismatch(now.items(), self._engine.optimizer)


def find_mismatch(
    named: Iterable[tuple[str, nn.Parameter]], optimizer: torch.optim.Optimizer
) -> ConfigError | None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        return ConfigError(f"The optimizer is {optimizer!r}, not an instance of an Optimizer.")
    names, optimized = {parameter: name for name, parameter in named}, owners_of(optimizer)
    if strangers := [parameter for parameter in optimized if parameter not in names]:
        return ConfigError(
            f"The optimizer has a parameter of shape {list(strangers[0].shape)} that is not in "
            "trainer.model, so its gradient is not reduced. Make it a part of the model."
        )
    if missing := [name for p, name in names.items() if p.requires_grad and p not in optimized]:
        return ConfigError(
            f"The optimizer lacks {listed(missing)}. Add them to it, or freeze them, as "
            "training.freeze does."
        )
    return None
