"""Dropout on an adapter's input, with masks that do not depend on the layout.

A mask is a hash of the token's random bits in the batch, the layer, and the unit's global index.
Those bits stand for the step, the sequence and the column, and only a training step has them. So
validation, rollouts and a reference model have no dropout, and recomputation gets the same mask.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minitrain import rng
from minitrain.data.batch import RANDOM_BITS
from minitrain.errors import ConfigError
from minitrain.methods.lora.low_rank import outer, times
from minitrain.models import Decoder
from minitrain.nn import Experts, MoE
from minitrain.nn.context import SequenceShard
from minitrain.nn.moe import sorting
from minitrain.parallel import Mesh

_KEY_BYTES = 4


class Dropout:
    """Shared by the adapted layers of one block, or the head's."""

    def __init__(self, rate: float, name: str, shard: SequenceShard, mesh: Mesh) -> None:
        self.gain = 1 / (1 - rate) if rate < 1 else 0.0
        self.shard, self.etp, self._salt = shard, (mesh.rank("etp"), mesh.dims.etp), rng.key(name)
        self._threshold = min(round(rate * 2**32), 2**32 - 1) - 2**31
        self.keys: Tensor | None = None
        """[B, S], for the microbatch whose forward or backward pass is in this part."""
        self.chosen = torch.empty(0)
        """[B, S, K]: its tokens' experts."""

    def begin(self, module: nn.Module, batch: Any) -> None:
        has_bits = module.training and isinstance(batch, Mapping) and RANDOM_BITS in batch
        self.keys = batch[RANDOM_BITS] + self._salt if has_bits else None

    def keys_of(self, x: Tensor) -> Tensor | None:
        """For each row of `x` [B, S or this rank's part of it, ..., D]."""
        if self.keys is None:
            return None
        by_cp = self.shard.by_cp(self.keys)
        for keys in (self.shard.by_tp(by_cp), by_cp, self.keys):
            if x.ndim > 2 and x.shape[:2] == keys.shape:
                return keys[(..., *[None] * (x.ndim - 3))].expand(x.shape[:-1]).flatten()
        raise ConfigError(
            f"lora.dropout needs to know each input's token, but a linear layer gets {[*x.shape]} "
            "and not [sequences, tokens, ...]. Leave it out of lora.targets, or set "
            "lora.dropout = 0."
        )

    def linear(
        self, x: Tensor, a: Tensor, keys: Tensor, salt: int, first: int, ends: Tensor | None = None
    ) -> Tensor:
        """`x` [N, in], whose units count from `first`, through dropout and then `a`."""
        units = torch.arange(first, first + x.shape[1], dtype=torch.int32, device=x.device)
        units = rng.Counters(units.new_full((), salt), units).bits()
        return self.gain * _Dropped.apply(x, a, keys, units, ends, self._threshold)


class _Dropped(torch.autograd.Function):
    """Backward draws the mask again, so dropout costs no memory."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, keys: Tensor, units: Tensor, ends: Any, threshold: int
    ) -> Tensor:
        ctx.save_for_backward(x, a, keys, units, ends)
        ctx.threshold = threshold
        return times(x * (rng.Counters(keys, units).bits() >= threshold), a.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, a, keys, units, ends = ctx.saved_tensors
        kept = (rng.Counters(keys, units).bits() >= ctx.threshold).type_as(x)
        return times(grad, a, ends) * kept, outer(grad, x * kept, ends), None, None, None, None


# The experts and the head get tokens that have been sorted, selected or sent to other ranks. So
# their keys go along as further columns, a byte in each, which any dtype holds exactly.


def with_keys(x: Tensor, keys: Tensor) -> Tensor:
    return torch.cat([x, keys.contiguous().view(torch.uint8).view(*x.shape[:-1], _KEY_BYTES)], -1)


def without_keys(x: Tensor, width: int) -> tuple[Tensor, Tensor | None]:
    if x.shape[-1] != width + _KEY_BYTES:
        return x, None
    columns = x[..., width:].detach().to(torch.uint8, memory_format=torch.contiguous_format)
    return x[..., :width].contiguous(), columns.view(torch.int32).flatten()


def apply_dropout(model: Decoder, rate: float, mesh: Mesh, compiled: bool) -> None:
    """`model` is this rank's part, with its adapter."""
    for number, block in model.blocks():
        dropout = Dropout(rate, f"block {number}", model.sequence_shard, mesh)
        block.register_forward_pre_hook(partial(_enter_block, dropout))
        block.register_forward_hook(partial(_leave_block, dropout))
        for path, module in block.named_modules():
            _share(dropout, path, module)
            if isinstance(module, MoE) and hasattr(module.experts, "lora_dropout"):
                module.gate.register_forward_hook(partial(_note_routing, dropout))
                module.dispatch = partial(_dispatch, dropout, module.dispatch)
                if compiled:  # the experts keep their rows' keys in an attribute
                    module.dispatch = torch.compiler.disable(module.dispatch)
                    module.compiles_experts = False
    if hasattr(model.lm_head, "lora_dropout"):
        _share(dropout := Dropout(rate, "head", model.sequence_shard, mesh), "", model.lm_head)
        model.register_forward_pre_hook(partial(_enter_model, dropout))
        model.register_forward_hook(lambda *_: dropout.begin(model, None), always_call=True)
        model.lm_head.register_forward_pre_hook(partial(_enter_head, dropout))


def dropout_fault(model: Decoder, adapted: set[str]) -> str | None:
    """The module of a user's own, if any, whose code could part the tokens from their keys."""
    routed = {
        moe.experts
        for moe in model.modules()
        if isinstance(moe, MoE) and type(moe).forward is MoE.forward
    }
    for name, module in model.named_modules():
        if name in adapted and isinstance(module, Experts) and module not in routed:
            return name
    has_own_logits = not type(model.lm_head).logits.__module__.startswith("minitrain.")
    return "lm_head" if "lm_head" in adapted and has_own_logits else None


def _share(dropout: Dropout, path: str, module: Any) -> None:
    if hasattr(module, "lora_dropout"):
        module.lora_dropout, module.lora_salt = dropout, rng.key(path)


def _enter_block(dropout: Dropout, block: nn.Module, args: tuple) -> None:
    dropout.begin(block, args[1].batch)


def _leave_block(dropout: Dropout, _block: nn.Module, _args: tuple, output: tuple) -> None:
    """In a pipeline, other microbatches pass through before this one is recomputed."""
    keys, (x, routing, *passed) = dropout.keys, output
    for result in (x, *(routing or ()), *passed):
        if keys is not None and result.requires_grad:
            result.register_hook(lambda _: setattr(dropout, "keys", keys))


def _note_routing(dropout: Dropout, _router: nn.Module, _args: tuple, output: tuple) -> None:
    dropout.chosen = output[2]


def _dispatch(
    dropout: Dropout, dispatch: Callable, tokens: Tensor, counts: Tensor, experts: Experts
) -> Tensor:
    if (keys := dropout.keys_of(chosen := dropout.chosen)) is not None:
        # A token has another mask for each of its experts.
        keys = keys[:, None] + rng.Counters(keys.new_ones(()), chosen.flatten(0, 1).int()).bits()
        tokens = with_keys(tokens, keys.flatten()[sorting(chosen.flatten())[0]])
    return dispatch(tokens, counts, experts)


def _enter_model(dropout: Dropout, model: nn.Module, args: tuple) -> None:
    dropout.begin(model, args[0] if args else None)


def _enter_head(dropout: Dropout, _head: nn.Module, args: tuple) -> tuple:
    keys = dropout.keys_of(args[0])
    return args if keys is None else (with_keys(args[0], keys), *args[1:])
