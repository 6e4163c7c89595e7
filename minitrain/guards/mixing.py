"""Find blocks in which tokens meet outside a `TokenMixer`.

CP, document masks and the KV cache reach only mixers, so such a block would compute something
else in silence. A small copy of the model shows it, whatever operations the block uses.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minitrain.errors import ConfigError
from minitrain.guards.probe import ALL, Probe, first_difference, tried
from minitrain.models import Decoder
from minitrain.nn import TokenMixer
from minitrain.nn.context import SequenceShard
from minitrain.nn.mixer import mixers_of

EARLY, LATE = slice(0, 5), slice(5, None)
USE_THE_SEAM = (
    "Attend through minitrain.nn.CausalAttention, or put the convolution or recurrence in a "
    "minitrain.nn.TokenMixer, and take positions from context.positions."
)


def check_sequence_sharding(model: Decoder, cp: int, tp: int) -> None:
    if cp > 1 and (part := tried(model, _outside_mixers, "context parallelism")):
        raise ConfigError(
            f"parallelism.context_parallel_degree = {cp} gives {part} a slice of each sequence, "
            f"but it mixes tokens or counts positions by itself. {USE_THE_SEAM}"
        )
    if tp > 1 and (part := tried(model, _outside_regions, "tensor parallelism")):
        raise ConfigError(
            f"parallelism.tensor_parallel_degree = {tp} gives {part} a slice of each sequence, but "
            "it mixes tokens or counts positions outside the modules that have a ROW layer. Move "
            "that into the module that holds its CausalAttention or other TokenMixer."
        )


def check_batch_split(model: Decoder) -> None:
    if part := tried(model, _across_sequences, "a batch in several parts"):
        raise ConfigError(
            f"In {part}, a sequence's result depends on the others in its microbatch, so it would "
            "change with the layout. Take statistics within a sequence, or run on one rank with "
            "a training.local_batch_size that holds the global batch."
        )


def check_document_masks(model: Decoder) -> None:
    if part := tried(model, _across_documents, "document masks"):
        raise ConfigError(
            f"Where documents are packed, a token in {part} sees the document before "
            "its own. Pass context.mask to minitrain.nn.CausalAttention, or use context.documents."
        )


def check_causality(model: Decoder) -> None:
    if part := tried(model, _from_the_future, "causal training"):
        raise ConfigError(f"In {part}, a token sees later ones, and so its own label.")


def can_decode_with_a_cache(model: Decoder) -> bool:
    return tried(model, _outside_mixers, "cached decoding") == ""


def _outside_mixers(probe: Probe) -> str | None:
    def per_token(mixer: TokenMixer, forward: Callable, *args: Any, **kwargs: Any) -> Tensor:
        """Each token alone, in place of the mixer."""
        inputs, _, _ = mixer.split_arguments(args, kwargs)
        shape = forward(*args, **kwargs).shape
        blend = sum(x.flatten(2).sum(-1).sin() for x in inputs)  # [B, S]
        features = torch.arange(shape[2:].numel()).cos()
        return (blend[..., None] * features).view(shape)  # type: ignore[index]

    for mixer in mixers_of(probe.model).values():
        mixer.forward = partial(per_token, mixer, mixer.forward)  # type: ignore[method-assign]
    return _not_per_token(probe)


def _outside_regions(probe: Probe) -> str | None:
    def per_token(forward: Callable, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Each token alone, in place of the region and of any heads [B, S, H, D] that it gives."""
        if isinstance(output := forward(x, *args, **kwargs), Tensor):
            return x.sin()
        blend = x.sum(-1).cos()[..., None, None]
        return x.sin(), *(y if y is None else blend.expand_as(y) for y in output[1:])

    model = probe.model
    for _, block in model.blocks():
        for region in model.spec.tp_regions(block).values():
            region.forward = partial(per_token, region.forward)
    # TP gives the embedding full sequences too.
    features = torch.arange(1, model.config.hidden_size + 1)
    model.model.embed_tokens.forward = lambda ids, **_: (ids[..., None] * features).cos()  # type: ignore[method-assign]
    return _not_per_token(probe)


def _not_per_token(probe: Probe) -> str | None:
    full = probe.outputs(probe.ids)
    if first_difference(full, probe.outputs(probe.ids, seed=1), ALL):
        # It draws random numbers, so only runs of one shape can be compared.
        return first_difference(
            full, probe.outputs(probe.changed(EARLY)), LATE
        ) or first_difference(full, probe.outputs(probe.changed(LATE)), EARLY)
    slices = []
    for rank in range(3):
        probe.model.sequence_shard = SequenceShard(rank, 3)
        slices.append(probe.outputs(probe.ids))
    joined = {name: torch.cat([part[name] for part in slices], dim=1) for name in full}
    return first_difference(full, joined, ALL)


def _across_sequences(probe: Probe) -> str | None:
    probe.model.train()  # as a batch norm would show it
    first_changed = torch.stack([probe.changed(ALL)[0], probe.ids[1]])
    one, other = (
        {name: output[1:] for name, output in probe.outputs(ids).items()}
        for ids in (probe.ids, first_changed)
    )
    return first_difference(one, other, ALL)


def _from_the_future(probe: Probe) -> str | None:
    one, other = (probe.outputs(ids) for ids in (probe.ids, probe.changed(LATE)))
    return first_difference(one, other, EARLY)


def _across_documents(probe: Probe) -> str | None:
    places = torch.arange(probe.ids.shape[1]).expand_as(probe.ids)
    documents = (places >= LATE.start).long()
    packed = {"positions": places - documents * LATE.start}
    one, other = (probe.outputs(ids, 0, **packed) for ids in (probe.ids, probe.changed(EARLY)))
    return first_difference(one, other, LATE)
