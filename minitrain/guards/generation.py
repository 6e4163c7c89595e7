"""Before an engine generates: does a full copy of the model fit, and is a KV cache right for it?"""

import socket
from functools import cached_property

import psutil
import torch

from minitrain.errors import ConfigError, in_bytes
from minitrain.guards.memory import host_memory
from minitrain.guards.mixing import can_decode_with_a_cache
from minitrain.training.engine import Engine
from minitrain.training.step import Guard


class GenerationGuard(Guard):
    def __init__(self, engine: Engine) -> None:
        self._model, self._world = engine.model, engine.world

    def before_generate(self, copy_bytes: int) -> None:
        control, device, host = self._world.control, self._world.device, socket.gethostname()
        ranks = control.gather((host, psutil.Process().memory_info().rss))
        with control.sync_errors():
            if device.type == "cuda":
                unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
                room = torch.cuda.mem_get_info(device)[0] + unused
            else:
                used = [size for place, size in ranks if place == host]
                room = max(host_memory() - sum(used), 0) // len(used)
            if copy_bytes > room:
                raise ConfigError(
                    f"To generate, each rank needs a full copy of the model, {in_bytes(copy_bytes)}"
                    f", and rank {self._world.rank} has {in_bytes(room)} free. Rollouts need a "
                    "model that fits one device. Other runs can do without generate() and "
                    "validation.prompts, and use `minitrain generate` afterwards."
                )

    def allows_cache(self) -> bool:
        return self._mixes_only_in_mixers

    @cached_property
    def _mixes_only_in_mixers(self) -> bool:
        return can_decode_with_a_cache(self._model)
