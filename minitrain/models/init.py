"""Give a model memory and starting values. Each rank computes only its own shard."""

import torch
from torch import Tensor

from minitrain.errors import ConfigError
from minitrain.models.decoder import Decoder
from minitrain.rng import Counters
from minitrain.shards import as_rows, local, shard_extent

# Elements drawn at a time: within a CPU's cache, or enough to keep a GPU busy.
_CHUNK = {"cpu": 2**18, "cuda": 2**25}


@torch.no_grad()
def allocate(model: Decoder, device: torch.device) -> None:
    """Move from the meta device. Buffers get their values; parameters are left unset."""
    model.to_empty(device=device)
    model.tie_weights()
    for name, module in model.named_modules():
        if reset := getattr(module, "reset_buffers", None):
            reset()
        elif buffers := [buffer for buffer, _ in module.named_buffers(name, recurse=False)]:
            raise ConfigError(
                f"The buffer {buffers[0]} would start with arbitrary values. "
                f"Give {type(module).__name__} a method reset_buffers() that fills it."
            )


@torch.no_grad()
def initialize(model: Decoder, seed: int) -> None:
    """Matrices are normal with deviation `initializer_range`, biases 0, and other vectors 1."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            _fill_normal(parameter, model.config.initializer_range, seed, name)
        else:
            local(parameter).fill_(0 if name.endswith("bias") else 1)


def _fill_normal(parameter: Tensor, deviation: float, seed: int, name: str) -> None:
    values = as_rows(local(parameter))
    counters = Counters.of(shard_extent(parameter), seed, name, values.device)
    step = max(_CHUNK[values.device.type] // parameter.shape[-1], 1)
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        torch.mul(counters.of_rows(rows).normal(), deviation, out=values[rows])
