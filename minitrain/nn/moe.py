"""DeepSeek-V3's mixture of experts: route, sort the rows by expert, dispatch, combine."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.nn.grouped import grouped_matmul


class Routing(NamedTuple):
    """What a layer reports about the real tokens it saw. Both add up over ranks."""

    load: Tensor
    """Tokens per expert."""
    balance_loss: Tensor
    """The sequence-wise balance loss, summed over rows."""


class Router(nn.Module):
    e_score_correction_bias: Tensor

    def __init__(
        self,
        dim: int,
        n_experts: int,
        top_k: int,
        n_groups: int = 1,
        top_groups: int = 1,
        normalize: bool = True,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.n_experts, self.top_k = n_experts, top_k
        self.n_groups, self.top_groups = n_groups, top_groups
        self.normalize, self.scale = normalize, scale
        self.weight = nn.Parameter(torch.empty(n_experts, dim))
        # A buffer, so it stays float32: in bfloat16, 1.0 + 0.001 is 1.0.
        self.register_buffer("e_score_correction_bias", torch.zeros(n_experts))

    def reset_buffers(self) -> None:
        self.e_score_correction_bias.zero_()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Every expert's score, then the weights and the numbers of each token's experts."""
        scores = F.linear(x.float(), self.weight.float()).sigmoid()
        # The bias steers the choice only; the weights come from the plain scores.
        biased_scores = scores.detach() + self.e_score_correction_bias
        if self.top_groups < self.n_groups:
            groups = biased_scores.unflatten(-1, (self.n_groups, -1))
            group_scores = groups.topk(2).values.sum(-1)
            best = group_scores.topk(self.top_groups).indices
            closed = torch.ones_like(group_scores, dtype=torch.bool).scatter(-1, best, False)
            biased_scores = groups.masked_fill(closed[..., None], -torch.inf).flatten(-2)
        chosen = biased_scores.topk(self.top_k).indices
        weights = scores.gather(-1, chosen)
        return scores, self.scale * (_shares(weights) if self.normalize else weights), chosen

    def rebalance(self, load: Tensor, rate: float) -> None:
        """Nudge each expert towards the mean of `load`, which counts the whole global batch."""
        self.e_score_correction_bias += rate * torch.sign(load.mean() - load).float()


class Experts(nn.Module):
    """Many feed-forward layers, their weights stacked as [experts, out, in]."""

    def __init__(self, n_experts: int, dim: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Parameter(torch.empty(n_experts, width, dim))
        self.up_proj = nn.Parameter(torch.empty(n_experts, width, dim))
        self.down_proj = nn.Parameter(torch.empty(n_experts, dim, width))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        return run_experts(rows, counts, self.gate_proj, self.up_proj, self.down_proj)


def run_experts(rows: Tensor, counts: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """`rows` are sorted by expert, and expert `e` takes `counts[e]` of them."""
    ends = counts.cumsum(0, dtype=torch.int32)
    hidden = F.silu(grouped_matmul(rows, gate.mT, ends)) * grouped_matmul(rows, up.mT, ends)
    return grouped_matmul(hidden, down.mT, ends)


Dispatch = Callable[[Tensor, Tensor, Experts], Tensor]


def dispatch_here(rows: Tensor, counts: Tensor, experts: Experts) -> Tensor:
    return experts(rows, counts)


def _whole_rows(counts: Tensor) -> Tensor:
    return counts


class MoE(nn.Module):
    def __init__(self, gate: Router, experts: Experts, shared_experts: nn.Module | None) -> None:
        super().__init__()
        self.gate, self.experts, self.shared_experts = gate, experts, shared_experts
        # The seams for parallel code: experts on other ranks, and rows cut over ranks.
        self.dispatch: Dispatch = dispatch_here
        self.sum_over_row: Callable[[Tensor], Tensor] = _whole_rows

    def forward(self, x: Tensor, is_token: Tensor) -> tuple[Tensor, Routing]:
        scores, weights, chosen = self.gate(x)
        picked = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, chosen, True)
        routing = self._report(scores, picked, is_token)
        # Queued before dispatch, so that a GPU has work while the host waits for split sizes.
        shared = self.shared_experts(x) if self.shared_experts else 0

        order, inverse = sorting(chosen.flatten())
        rows = take_rows(x.flatten(0, 1), order // self.gate.top_k, inverse)
        replies = self.dispatch(rows, picked.sum((0, 1)), self.experts)
        replies = take_rows(replies, inverse, order).unflatten(0, chosen.shape)
        return (replies * weights[..., None]).sum(-2).type_as(x) + shared, routing

    def _report(self, scores: Tensor, picked: Tensor, is_token: Tensor) -> Routing:
        """Equations 17 to 20 of arXiv 2412.19437, with the experts that were really chosen."""
        real = is_token[..., None]
        load = (picked & real).sum(1)
        row_load = self.sum_over_row(load).float()
        picks = row_load.sum(-1, keepdim=True).clamp(min=1)
        relative_load = row_load * self.gate.n_experts / picks
        # Linear in the scores, so the ranks that share a row each add their own tokens' part.
        mean_score = (_shares(scores) * real).sum(1) * self.gate.top_k / picks
        return Routing(load.sum(0), (relative_load * mean_score).sum())


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def sorting(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The stable order that sorts `keys`, and the order that undoes it."""
    order = keys.argsort(stable=True)
    places = torch.arange(len(keys), device=keys.device)
    return order, torch.empty_like(order).scatter(0, order, places)


def take_rows(x: Tensor, index: Tensor, places: Tensor) -> Tensor:
    """`x[index]`, where every row is taken equally often and `places` lists where each one went."""
    return _TakeRows.apply(x, index, places)


class _TakeRows(torch.autograd.Function):
    """Backward gathers too. A scatter-add would be slower, and on a GPU not reproducible."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.rows = x.shape[0]
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        grad = grad.index_select(0, places)
        if grad.shape[0] != ctx.rows:
            grad = grad.unflatten(0, (ctx.rows, -1)).sum(1)
        return grad, None, None
