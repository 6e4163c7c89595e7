"""The one kind of module in which tokens meet: attention, a convolution or a recurrence."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from minitrain.nn.cache import IN_USE
from minitrain.nn.layers import Dims


class TokenMixer(nn.Module):
    """Context parallelism gives `forward` full sequences, and generation gives it a KV cache.

    Its `inputs` and its result are [B, S, H, ...]. Other arguments, such as `context.mask` or
    `context.documents`, reach it as they are.
    """

    inputs: ClassVar[tuple[str, ...]] = ("x",)
    """The names of the first arguments of `forward`."""
    head_dims: ClassVar[Dims]
    """Declares that heads do not meet, so that a rank may get only some. Lists the dimension
    that counts heads for each parameter or buffer that has one."""
    shares_prompts: ClassVar[bool] = False
    """Declares that it follows any `context.mask`, so that answers may share one prompt."""
    fork: Any = None
    """Optional, beside `decode`: a method `fork(cache, sequences)` that lets one prompt's cache
    serve that many samples. Without it, `decode` is given the prompt once for each."""

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        cache = None if torch.compiler.is_compiling() else IN_USE.get()
        if cache is None:
            return super().__call__(*args, **kwargs)
        return cache.mix(self, super().__call__, args, kwargs)

    def decode(self, cache: dict[str, Any], *inputs: Tensor) -> Tensor:
        """Optional: `forward` for the prompt and then for one token at a time, given a dict to
        keep things in. Without it, generation runs `forward` on the inputs of all tokens."""
        raise NotImplementedError

    def split_arguments(self, args: tuple, kwargs: dict) -> tuple[list[Tensor], tuple, dict]:
        """A call's `inputs`, then its other positional and keyword arguments."""
        count = len(self.inputs)
        inputs = [*args[:count], *(kwargs[name] for name in self.inputs[len(args) :])]
        return inputs, args[count:], {k: v for k, v in kwargs.items() if k not in self.inputs}


def mixers_of(model: nn.Module) -> dict[str, TokenMixer]:
    """By name, without those that are only a part of another."""
    found: dict[str, TokenMixer] = {}
    for name, module in model.named_modules():
        if isinstance(module, TokenMixer) and not name.startswith(tuple(f"{n}." for n in found)):
            found[name] = module
    return found
