"""The output projection and cross-entropy in one, a chunk of tokens at a time.

Logits are by far a step's largest tensor. Each chunk's logits are turned into its loss and its
gradients on the spot, so they never exist for the whole microbatch.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from minitrain.cpu.matmul import linear, matmul

# Enough to keep the matmuls at full speed.
CHUNK_TOKENS = {"cpu": 512, "cuda": 2048}


class OutputHead(nn.Linear):
    def __init__(self, dim: int, vocab_size: int) -> None:
        super().__init__(dim, vocab_size, bias=False)
        # The seam for a head that holds only the ids from `first_id` on.
        self.first_id = 0
        self.over_vocabulary: Callable[[Tensor, Literal["max", "sum"]], Tensor] = lambda x, _: x
        self.exponentiate = exponentiate_

    def forward(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor:
        """The logits or, given labels, the sum of their losses. A negative label is skipped."""
        return self.project(hidden, self.weight, labels)

    def project(self, hidden: Tensor, weight: Tensor, labels: Tensor | None) -> Tensor:
        if labels is None:
            return linear(hidden, weight)
        hidden, labels = hidden.flatten(0, -2), labels.flatten()
        return _ChunkedLoss.apply(hidden, weight, labels, self, torch.is_grad_enabled())


def exponentiate_(logits: Tensor, peak: Tensor) -> Tensor:
    """Replace the logits by exp(logits - peak), and return each row's sum in float32."""
    logits.copy_(logits.float().sub_(peak).exp_())
    return logits.sum(-1, keepdim=True, dtype=torch.float32)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, head: OutputHead, training: bool
    ) -> Tensor:
        has_label = labels[:, None] >= 0
        ids = labels[:, None] - head.first_id
        is_mine = has_label & (ids >= 0) & (ids < len(weight))
        ids = ids.where(is_mine, 0)
        losses = torch.empty_like(ids, dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden) if training else None
        wants_weight = training and weight.requires_grad
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if wants_weight else None

        size = CHUNK_TOKENS.get(hidden.device.type, len(hidden))
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            logits = linear(hidden[chunk], weight)
            peak = head.over_vocabulary(logits.amax(-1, keepdim=True).float(), "max")
            target = logits.gather(-1, ids[chunk]).float() - peak
            total = head.over_vocabulary(head.exponentiate(logits, peak), "sum")
            losses[chunk] = total.log() - target
            if grad_hidden is None:
                continue
            # The gradient is (exponentials - total * one_hot) / total. Dividing the small factors
            # instead of this large one saves a pass over it.
            at_target = target.exp() - total * is_mine[chunk]
            tokens = torch.arange(len(logits), device=logits.device)[:, None]
            # Not scatter_, which on a CPU makes a float32 copy of bfloat16 logits.
            logits[tokens, ids[chunk]] = at_target.type_as(logits)
            scale = has_label[chunk] / total
            grad_hidden[chunk] = matmul(logits, weight) * scale
            if grad_weight is not None:
                _add_product_(grad_weight, logits.T, (hidden[chunk] * scale).type_as(logits))
            del logits  # or two chunks would be alive at once

        ctx.grads, ctx.dtype = (grad_hidden, grad_weight), weight.dtype
        # Each label is counted by the one rank that holds its id.
        return losses.where(is_mine, 0).sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        scaled = (None if grad is None else grad.mul_(grad_loss).to(ctx.dtype) for grad in grads)
        return *scaled, None, None, None


def _add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    rows = 2048 if total.is_cpu else len(total)  # few enough for the product to stay in the cache
    for sums, factor in zip(total.split(rows), left.split(rows)):
        sums += matmul(factor, right)
