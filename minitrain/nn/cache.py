"""The KV cache: what each token mixer keeps of earlier tokens, be it keys or a recurrent state.

Sequences of different lengths share a batch with no padding. Every other layer treats each token
alone, so only a mixer is called once for each prompt, on that prompt's sequences.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from minitrain import torch_private
from minitrain.nn.layers import declared

if TYPE_CHECKING:
    from minitrain.nn.mixer import TokenMixer

# A block calls its mixers as it likes, perhaps with no context, so they find the cache here.
IN_USE: ContextVar["KVCache | None"] = ContextVar("KV cache", default=None)


@dataclass
class CacheEntry:
    """For sequences of one length, such as the samples of one prompt."""

    sequences: int
    length: int = 0
    states: dict[tuple, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    """By mixer, and by the number of its call within a forward pass."""


class KVCache:
    """The batch holds the entries' sequences in order. For a lone entry it may hold just one,
    which then stands for them all: a shared prompt is read once."""

    def __init__(self, entries: Sequence[CacheEntry]) -> None:
        self.entries, self._calls = entries, Counter["TokenMixer"]()
        self.is_valid = True
        """False once a mixer was given a tensor, such as a mask, made for the new tokens alone."""

    def positions(self, ids: Tensor) -> Tensor:
        """[B, S], for the new tokens."""
        starts = [entry.length for entry in self.entries for _ in range(entry.sequences)]
        return (torch.tensor(starts[: len(ids)])[:, None] + torch.arange(ids.shape[1])).to(ids)

    @contextmanager
    def in_use(self, new_tokens: int) -> Iterator[None]:
        """Around one forward pass."""
        self._calls.clear()
        with _using(self):
            yield
        for entry in self.entries:
            entry.length += new_tokens

    def mix(self, mixer: "TokenMixer", call: Callable, args: tuple, kwargs: dict) -> Tensor:
        """What `call`, the mixer's usual call, would give for the new tokens of full sequences."""
        inputs, args, kwargs = mixer.split_arguments(args, kwargs)
        others = [value for value in (*args, *kwargs.values()) if value is not None]
        if any(isinstance(value, Tensor) for value in others):
            self.is_valid = False
            with _using(None):
                return call(*inputs, *args, **kwargs)
        # `decode` takes no other arguments, and would pass over the module's hooks.
        decode = not (others or torch_private.has_forward_hooks(mixer)) and declared(
            mixer, "decode"
        )
        self._calls[mixer] += 1
        (batch, new), sizes = inputs[0].shape[:2], [entry.sequences for entry in self.entries]
        if batch < sum(sizes) and decode and (fork := declared(mixer, "fork", "decode")):
            state = self.entries[0].states[mixer, self._calls[mixer]]
            with _using(None):
                output = decode(state, *inputs)
            fork(state, sum(sizes))
            return output
        if batch < sum(sizes):
            inputs = [x.repeat_interleave(sum(sizes), dim=0) for x in inputs]

        outputs = []
        with _using(None):  # a mixer within this one is its own business
            for entry, *own in zip(self.entries, *(x.split(sizes) for x in inputs)):
                state = entry.states[mixer, self._calls[mixer]]
                if decode:
                    outputs.append(decode(state, *own))
                    continue
                if state:
                    own = [torch.cat(pair, dim=1) for pair in zip(state["inputs"], own)]
                state["inputs"] = own
                outputs.append(call(*own, *args, **kwargs)[:, -new:])
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[:batch]


@contextmanager
def _using(cache: KVCache | None) -> Iterator[None]:
    token = IN_USE.set(cache)
    try:
        yield
    finally:
        IN_USE.reset(token)
