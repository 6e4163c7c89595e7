"""The validation loss: the sum over all labels, divided by their count."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from minitrain.batch import Batch
from minitrain.training.microbatches import MicrobatchRunner, count_labels


def validate(passes: MicrobatchRunner, batches: Iterable[Batch]) -> float:
    loss, labels = torch.zeros((), dtype=torch.float64, device=passes.mesh.device), 0
    passes.model.eval()
    try:
        for batch in batches:
            loss += passes.evaluate(batch)
            labels += count_labels(batch)
    finally:
        passes.model.train()
    dist.all_reduce(loss)
    return float(loss) / max(labels, 1)
