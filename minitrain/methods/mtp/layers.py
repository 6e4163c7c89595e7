"""Multi-token prediction (arXiv 2412.19437, section 2.2).

At depth k, an extra block gets token i's hidden state from the depth before, joined with the
embedding of token i + k, and predicts token i + k + 1 through the model's own head.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.data.batch import NO_LABEL
from minitrain.nn.context import Context
from minitrain.nn.layers import Linear
from minitrain.nn.predictions import HeadRequest


class MultiTokenParts(nn.Module):
    """What stands before one depth's block, and the `norm` after it."""

    def __init__(self, dim: int, make_norm: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.enorm, self.hnorm = make_norm(), make_norm()
        self.eh_proj = Linear(2 * dim, dim, bias=False)
        self.norm = make_norm()

    def forward(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        return self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden)], dim=-1))


def hidden_ahead(model: Any, output: Any, context: Context) -> Iterator[Tensor]:
    """The head's input at each depth. The blocks' routing is added to `output`."""
    batch, shard, documents, x = context.batch, context.shard, context.documents, output.hidden
    ids, passed = batch["input_ids"], output.passed
    positions = batch.get("positions", torch.arange(ids.shape[1], device=ids.device)[None])
    is_token = batch.get("is_token", torch.ones_like(ids, dtype=torch.bool))
    # Full sequences are shifted, and only then sharded.
    for depth, (number, parts) in enumerate(model.model.mtp.items(), start=1):
        embeddings = model.embed(*(look_ahead(t, depth, documents) for t in (ids, positions)))
        counts = shard.by_tp(shard.by_cp(look_ahead(is_token, depth, documents)))
        context = replace(context, is_token=counts.contiguous())
        x, report, passed = model.run_block(int(number), parts(embeddings, x), context, passed)
        if report is not None:
            output.routing[int(number)] = report
        x = parts.norm(x)
        yield x


def predict_ahead(model: Any, output: Any, context: Context) -> None:
    for depth, hidden in enumerate(hidden_ahead(model, output, context), start=1):
        labels = labels_ahead(context.batch["labels"], depth, context.documents)
        predictions = model.predict(hidden, {"labels": labels}, HeadRequest(fused=True))
        output.losses[f"mtp_loss/{depth}"] = predictions.cross_entropy


def look_ahead(x: Tensor, depth: int, documents: Tensor | None, fill: int = 0) -> Tensor:
    """[B, S]: for token i, `x` of token i + `depth`, or `fill` past the end of its document."""

    def shifted(values: Tensor, fill: int) -> Tensor:
        return F.pad(values, (0, depth), value=fill)[:, depth:]

    if documents is None:
        return shifted(x, fill)
    return shifted(x, fill).masked_fill(shifted(documents, -1) != documents, fill)


def labels_ahead(labels: Tensor, depth: int, documents: Tensor | None) -> Tensor:
    if documents is not None:  # a document's last label may be the next one's first token
        is_last = F.pad(documents[:, 1:] != documents[:, :-1], (0, 1))
        labels = labels.masked_fill(is_last, NO_LABEL)
    return look_ahead(labels, depth, documents, NO_LABEL)
