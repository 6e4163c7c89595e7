"""Read weights whose frozen base is in a Hugging Face folder."""

import logging
from collections.abc import Mapping
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from minitrain.checkpoint.dcp_io import read_tensors
from minitrain.checkpoint.overlay import (
    Base,
    Overlay,
    as_trained,
    describe_base,
    packed_tensors,
    require_base,
    through_overlay,
)
from minitrain.checkpoint.reader import Reader
from minitrain.errors import CheckpointError, ConfigError
from minitrain.hf.load import Pretrained
from minitrain.models import Decoder
from minitrain.models.converter import Read
from minitrain.models.info import ModelInfo

logger = logging.getLogger(__name__)


def read_checkpoint(reader: Reader, model: Decoder) -> Read:
    """`model` is from `reader.meta_model`, and not yet sharded."""
    folder, saved = reader.folder, reader.manifest.tensors
    if not (stored := reader.manifest.base):
        return through_overlay(model, partial(read_tensors, folder=folder), saved)
    name = reader.moved_base or as_trained(stored)
    try:
        base = Pretrained(name, model, [*saved])
    except ConfigError as error:
        raise CheckpointError(
            f"{folder} needs its base: {error}\nIf it has moved, give it with --base."
        ) from None
    require_base(folder, stored, describe_base(name, [base.digest()]))

    def read(tensors: Mapping[str, Tensor]) -> None:
        base.read({name: tensor for name, tensor in tensors.items() if name not in saved})
        if own := {name: tensor for name, tensor in tensors.items() if name in saved}:
            read_tensors(own, folder)

    return read


def over_base(read: Read, info: ModelInfo, base: Base) -> Read:
    """`read` gives a run's weights, with the base rounded for compute. This gives the base as its
    files have it, wherever they still hold what the run rounded."""
    rounded = {name for name in info.base_names if info.tensors[name].dtype != torch.float32}
    if not (rounded := rounded - packed_tensors(info).keys()):
        return read
    try:
        held = info.tensors.keys() - info.base_names
        plain = Decoder(info.spec, info.config)
        for converter in takewhile(lambda x: not isinstance(x, Overlay), info.converters):
            plain.convert(converter)  # the base may have the layers that one adds
        files = Pretrained(as_trained(base), plain, [*held])
    except ConfigError as error:
        logger.warning("The export has the base as it was rounded for compute, because %s", error)
        return read

    def read_unrounded(tensors: Mapping[str, Tensor]) -> None:
        live = {k: torch.empty_like(info.tensors[k], device="cpu") for k in rounded & {*tensors}}
        read({**tensors, **live})
        for name, used in live.items():
            files.read({name: (stored := torch.empty(used.shape))})
            tensors[name].copy_(stored if torch.equal(stored.to(used.dtype), used) else used)

    return read_unrounded
