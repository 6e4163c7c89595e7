"""LoRA (arXiv 2106.09685): a frozen weight W acts as W + scale B A, with A [r, in] and B [out, r].

An adapted layer keeps its own class and `forward`, and its parameters' names. A built-in layer is
computed by `adapted_linear`, which in 16 bits rounds the sum and not its terms.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from minitrain import rng
from minitrain.methods.lora.dropout import Dropout, without_keys
from minitrain.methods.lora.low_rank import adapted_linear, quantized_linear
from minitrain.nn.grouped import grouped_linear
from minitrain.nn.layers import Embedding, Linear, declared
from minitrain.nn.lm_head import OutputHead
from minitrain.nn.moe import Experts
from minitrain.nn.router import Router
from minitrain.torch_private import stored_tensor

HALVES = {"gate_proj": ("gate_up_proj", 0), "up_proj": ("gate_up_proj", 1)}


class LoRALinear(nn.Linear):
    """Under TP, the factor on W's sharded side is sharded with it. The other is replicated."""

    lora_dropout: Dropout | None = None

    def forward(self, x: Tensor) -> Tensor:
        keys = None if self.lora_dropout is None else self.lora_dropout.keys_of(x)
        return _adapted(self, super().forward, x, keys)


class LoRAHead(OutputHead):
    """It stands under a subclass's own `logits`, so that a cap applies to the adapter's too."""

    lora_dropout: Dropout | None = None
    is_plain_matmul = True

    def logits(self, hidden: Tensor) -> Tensor:
        return _adapted(self, super().logits, *without_keys(hidden, self.in_features))


def _adapted(layer: Any, base: Callable, x: Tensor, keys: Tensor | None) -> Tensor:
    rows = x.reshape(-1, width := x.shape[-1])
    if keys is None:
        low = F.linear(rows, layer.lora_A)
    else:
        shard = layer.lora_dropout.shard
        first = _first_unit(width, layer.in_features, shard.tp_rank, shard.tp)
        low = layer.lora_dropout.linear(rows, layer.lora_A, keys, layer.lora_salt, first)
    low, b = layer.lora_scale * low, layer.lora_B  # [N, r]
    has_own_kernel = x.itemsize > 2 and getattr(layer, "linear_fn", F.linear) is not F.linear
    if has_own_kernel or not layer.is_plain_matmul:
        return base(x) + (low @ b.T.contiguous()).view(*x.shape[:-1], len(b))
    out = _rounded_once(rows, layer.weight, low, b).view(*x.shape[:-1], len(b))
    return out if layer.bias is None else out + layer.bias


def _first_unit(width: int, full_width: int, rank: int, ranks: int) -> int:
    """Of an input that may be this rank's shard."""
    return 0 if width == full_width else rank * math.ceil(full_width / ranks)


def _rounded_once(
    x: Tensor, weight: Tensor, low: Tensor, b: Tensor, ends: Tensor | None = None
) -> Tensor:
    product: Any = adapted_linear if weight.is_floating_point() else quantized_linear
    return product(x, weight, low, b, ends)


class LoRAEmbedding(Embedding):
    """W is [V, D], so B has a row for each id. It stands under a subclass's own `forward`, which
    may scale both terms. As in PEFT, it has no dropout."""

    lora_A: Tensor
    lora_B: Tensor
    lora_scale: float

    def forward(self, input: Tensor) -> Tensor:
        low = F.embedding(input, self.lora_B.float(), self.padding_idx)  # [B, S, r]
        vectors = super().forward(input)
        return (vectors + self.lora_scale * low @ self.lora_A.float()).type_as(vectors)


class LoRARouter(Router):
    lora_A: Tensor
    lora_B: Tensor
    lora_scale: float

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """Merged while the router computes, since it is small and `scores` may use it anyhow."""
        weight = stored_tensor(self, "weight")
        if isinstance(weight, DTensor) or weight.is_meta:
            return weight
        return weight.float() + self.lora_scale * self.lora_B.float() @ self.lora_A.float()


class LoRAExperts(Experts):
    """As in PEFT, each expert's gate and up matrices share an A, and B is [E, 2, width, r]."""

    lora_scales: Mapping[str, float]
    lora_inputs: Mapping[str, int]
    """The unsharded width of each target's input."""
    lora_salt: int
    lora_dropout: Dropout | None = None
    is_plain_matmul: bool
    _keys: Tensor | None = None

    def forward(self, rows: Tensor, counts: Tensor, *args: Any) -> Tensor:
        if self.lora_dropout is not None:
            rows, self._keys = without_keys(rows, self.lora_inputs["gate_up_proj"])
        return super().forward(rows, counts, *args)

    def project(self, name: str, rows: Tensor, counts: Tensor) -> Tensor:
        target, half = HALVES.get(name, (name, None))
        if target not in self.lora_scales:
            return super().project(name, rows, counts)
        a, b = getattr(self, f"{target}_lora_A"), getattr(self, f"{target}_lora_B")
        ends, dropout = counts.cumsum(0, dtype=torch.int32), self.lora_dropout
        if dropout is None or self._keys is None:
            low = grouped_linear(rows, a, counts)
        else:
            first = _first_unit(rows.shape[1], self.lora_inputs[target], *dropout.etp)
            low = dropout.linear(rows, a, self._keys, rng.key(self.lora_salt, name), first, ends)
        low = self.lora_scales[target] * low  # [N, r]
        b = b.flatten(1, -2) if half is None else b[:, half]
        if rows.itemsize > 2 or not self.is_plain_matmul:
            return super().project(name, rows, counts) + grouped_linear(low, b, counts)
        return _rounded_once(rows, getattr(self, name).flatten(1, -2), low, b, ends)


def is_plain_matmul(module: Any) -> bool:
    """Whether a linear layer, or experts, multiply by their weights as the built-in ones do."""
    if isinstance(module, LoRALinear | LoRAExperts):
        return bool(module.is_plain_matmul)
    if isinstance(module, Experts):
        return type(module).project is Experts.project
    return type(module).forward in (Linear.forward, nn.Linear.forward)


def adapt(module: Any, weight: str, rank: int, scale: float) -> None:
    """Give `module` the two factors for that weight. B is 0, so it starts as it was."""
    cls: type = type(module)
    if isinstance(module, Experts):
        _adapt_experts(module, weight, rank, scale)
        return
    outputs, inputs = module.weight.shape
    std = 1.0 if isinstance(module, nn.Embedding) else None  # as in PEFT
    module.lora_A, module.lora_B = _factors((rank, inputs), (outputs, rank), std)
    module.lora_scale = scale
    if isinstance(module, Router):
        module.__class__ = _over(LoRARouter, cls)
    elif isinstance(module, OutputHead):
        module.is_matmul = False  # type: ignore[misc]
        _adapt_vocabulary(module, LoRAHead, "logits")
    elif isinstance(module, nn.Embedding):
        _adapt_vocabulary(module, LoRAEmbedding, "forward")
    else:
        for attribute, more in (("column_dims", {"lora_B": 0}), ("row_dims", {"lora_A": 1})):
            is_plain = cls is nn.Linear and "forward" not in vars(module)
            dims = getattr(Linear, attribute) if is_plain else declared(module, attribute)
            setattr(module, attribute, dims and dims | more)
        module.is_plain_matmul = is_plain_matmul(module)
        module.__class__ = _over(LoRALinear, cls)


def _adapt_vocabulary(module: Any, lora: type, method: str) -> None:
    dims = declared(module, "vocab_dims", method)
    module.vocab_dims = dims and dims | {"lora_B": 0}
    module.__class__ = under(lora, module.__class__)


def _adapt_experts(experts: Any, weight: str, rank: int, scale: float) -> None:
    count, dim, width = experts.down_proj.shape
    if weight == "down_proj":
        factors, by_width = _factors((count, rank, width), (count, dim, rank)), "A"
    else:
        factors, by_width = _factors((count, rank, dim), (count, 2, width, rank)), "B"
    for letter, factor in zip("AB", factors):
        setattr(experts, f"{weight}_lora_{letter}", factor)
    dims = declared(experts, "etp_dims")
    experts.etp_dims = dims and dims | {f"{weight}_lora_{by_width}": 2}
    experts.lora_scales = getattr(experts, "lora_scales", {}) | {weight: scale}
    if not isinstance(experts, LoRAExperts):
        experts.lora_inputs = {"gate_up_proj": dim, "down_proj": width}
        experts.is_plain_matmul = is_plain_matmul(experts)
        experts.__class__ = _over(LoRAExperts, experts.__class__)


def _factors(
    a_shape: tuple, b_shape: tuple, std: float | None = None
) -> tuple[nn.Parameter, nn.Parameter]:
    # By default A has the deviation of PEFT's uniform draw.
    a = nn.init.normal_(torch.empty(a_shape), std=std or (3 * a_shape[-1]) ** -0.5)
    return nn.Parameter(a), nn.Parameter(torch.empty(b_shape).zero_())


@cache  # so that alike layers have one class, and share a compiled program
def _over(lora: type, cls: type) -> Any:
    return lora if issubclass(lora, cls) else type(f"LoRA{cls.__name__}", (lora, cls), {})


@cache
def under(kind: type, cls: type) -> Any:
    """`cls`, with `kind` in place of the built-in layer that it extends."""
    if issubclass(kind, cls) or issubclass(cls, kind):
        return kind if issubclass(kind, cls) else cls
    return type(f"{cls.__name__}On{kind.__name__}", (cls, kind), {})
