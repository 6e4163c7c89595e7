"""A dropless mixture of experts: route, sort the tokens by expert, dispatch, combine.

There is no capacity factor. The load-balancing loss is per sequence, so no layout can change it.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.nn.grouped import grouped_linear
from minitrain.nn.layers import Dims
from minitrain.nn.router import Router, normalized


class Routing(NamedTuple):
    """What a layer reports about the real tokens it saw. Both add up over ranks."""

    load: Tensor
    """Tokens per expert."""
    balance_loss: Tensor
    """The sequence-wise balance loss, summed over sequences."""


class Experts(nn.Module):
    """Many feed-forward layers, their weights stacked as [E, out, in]. SwiGLU by default.

    EP shards every parameter and buffer whose first dimension counts the experts.
    """

    etp_dims: ClassVar[Dims] = {"gate_proj": 1, "up_proj": 1, "down_proj": 2}
    gate_proj: Tensor | None

    def __init__(
        self,
        n_experts: int,
        dim: int,
        width: int,
        activation: Callable[[Tensor], Tensor] = F.silu,
        gated: bool = True,
    ) -> None:
        """`activation` must be elementwise, since ETP shards the width."""
        super().__init__()
        self.activation_fn = activation
        gate = nn.Parameter(torch.empty(n_experts, width, dim)) if gated else None
        self.register_parameter("gate_proj", gate)
        self.up_proj = nn.Parameter(torch.empty(n_experts, width, dim))
        self.down_proj = nn.Parameter(torch.empty(n_experts, dim, width))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`rows` [N, D] are tokens sorted by expert, and expert `e` takes `counts[e]` of them."""
        if self.gate_proj is None:
            hidden = self.activation(self.project("up_proj", rows, counts))
        else:
            hidden = self.activation(self.project("gate_proj", rows, counts))
            hidden = hidden * self.project("up_proj", rows, counts)
        return self.project("down_proj", hidden, counts)

    def activation(self, x: Tensor) -> Tensor:
        return self.activation_fn(x)

    def project(self, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        """Each token through its expert's part of that weight, [E, ..., in]."""
        return grouped_linear(rows, getattr(self, name).flatten(1, -2), counts)


Dispatch = Callable[[Tensor, Tensor, Experts], Tensor]


def dispatch_here(tokens: Tensor, counts: Tensor, experts: Experts) -> Tensor:
    return experts(tokens, counts)


def _unsharded(counts: Tensor) -> Tensor:
    return counts


class MoE(nn.Module):
    compiles_experts = True
    """False if `dispatch` is kept out of the compiled block, and its experts run eagerly."""

    def __init__(self, gate: Router, experts: Experts, shared_experts: nn.Module | None) -> None:
        super().__init__()
        self.gate, self.experts, self.shared_experts = gate, experts, shared_experts
        # The seams for parallel code: experts on other ranks, and sequences split over ranks.
        self.dispatch: Dispatch = dispatch_here
        self.sum_over_sequence: Callable[[Tensor], Tensor] = _unsharded

    def forward(
        self, x: Tensor, is_token: Tensor, router_input: Tensor | None = None
    ) -> tuple[Tensor, Routing]:
        # [B, S, E], then [B, S, K] twice.
        scores, weights, chosen = self.gate(x if router_input is None else router_input)
        picks = torch.zeros_like(scores, dtype=torch.int32)
        picks = picks.scatter_add(-1, chosen, torch.ones_like(chosen, dtype=torch.int32))
        top_k = chosen.shape[-1]
        routing = self._report(scores, picks, is_token, top_k)
        # Queued before dispatch, so that a GPU has work while the host waits for split sizes.
        shared = self.shared_experts(x) if self.shared_experts else 0

        order, inverse = sorting(chosen.flatten())
        tokens = take_rows(x.flatten(0, 1), order // top_k, inverse)  # [B*S*K, D]
        replies = self.dispatch(tokens, picks.sum((0, 1)), self.experts)
        replies = take_rows(replies, inverse, order).unflatten(0, chosen.shape)  # [B, S, K, D]
        return (replies * weights[..., None]).sum(-2).type_as(x) + shared, routing

    def _report(self, scores: Tensor, picks: Tensor, is_token: Tensor, top_k: int) -> Routing:
        """Equations 17 to 20 of arXiv 2412.19437, with the experts that were really chosen."""
        real = is_token[..., None]
        load = (picks * real).sum(1)  # [B, E]
        full_load = self.sum_over_sequence(load).float()
        total = full_load.sum(-1, keepdim=True).clamp(min=1)
        relative_load = full_load * self.gate.n_experts / total
        # Linear in the scores, so each rank of a sequence adds its local tokens' part.
        mean_score = (normalized(scores) * real).sum(1) * top_k / total
        return Routing(load.sum(0), (relative_load * mean_score).sum())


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
