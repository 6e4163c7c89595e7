"""A quiet trainer in a temporary folder, and a stopwatch."""

import logging
import shlex
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from minitrain import Trainer, load_config
from minitrain.cpu import tune_process


@contextmanager
def trainer_for(*arguments: str) -> Iterator[Trainer]:
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        words = shlex.split(" ".join(arguments))
        trainer = Trainer(load_config(["--job.dump_folder", folder, *words]))
        if trainer.world.device.type == "cpu":
            tune_process()
        try:
            yield trainer
        finally:
            trainer.close()


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median, with the least and the most."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
