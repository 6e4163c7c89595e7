"""The mean of several checkpoints' weights."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from minitrain.checkpoint.dcp_io import read_tensors
from minitrain.checkpoint.reader import Reader
from minitrain.checkpoint.resume import Start
from minitrain.errors import CheckpointError
from minitrain.models.info import ModelInfo

logger = logging.getLogger(__name__)


def check_alike(readers: Sequence[Reader], info: ModelInfo) -> None:
    """`info` is the model of the last one."""
    last, seen = readers[-1], set()
    for reader in readers:
        if (place := reader.folder.resolve()) in seen:
            raise CheckpointError(f"{reader.folder} is given twice. Name each checkpoint once.")
        seen.add(place)
    for reader in readers[:-1]:
        advice = f"It cannot be averaged with {last.folder}. Leave one of them out."
        Start(reader.folder, reader.manifest).check_model(info, advice=advice)
        if _vocabulary(reader) != _vocabulary(last):
            raise CheckpointError(f"{reader.folder} has another tokenizer. {advice}")
        if reader.manifest.run_id != last.manifest.run_id:
            logger.warning(
                f"{reader.folder} and {last.folder} are from different runs. Their mean is of use "
                "only if both began with the same trained weights."
            )


def _vocabulary(reader: Reader) -> str | None:
    return tokenizer.identity(chat=False) if (tokenizer := reader.tokenizer()) else None


def read_mean(tensors: Mapping[str, Tensor], folders: Sequence[Path]) -> None:
    """Fill `tensors`, rounding to their dtype once. Integer buffers are the last one's."""
    read_tensors(tensors, folders[-1])
    if len(folders) == 1:
        return
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    means = {name: torch.zeros_like(t, dtype=torch.float32) for name, t in floats.items()}
    values = {name: torch.empty_like(mean) for name, mean in means.items()}
    for count, folder in enumerate(folders, 1):
        read_tensors(values, folder)
        for name, mean in means.items():
            mean.lerp_(values[name], 1 / count)  # unlike a sum, it keeps a frozen weight's bits
    for name, mean in means.items():
        tensors[name].copy_(mean)
