"""Fused linear cross-entropy: the output projection and the loss in one, chunk by chunk.

Logits are by far a step's largest tensor, so they never exist for the full microbatch. For the
next-token loss, each chunk's gradients are computed on the spot, as they are for a frozen head. For
any other use of the log-probabilities, backward computes each chunk's logits again.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.errors import ConfigError
from minitrain.nn.layers import Dims, declared
from minitrain.nn.predictions import HeadRequest, Predictions

# Enough to keep the matmuls at full speed.
CHUNK_TOKENS = {"cpu": 512, "cuda": 2048}


class OutputHead(nn.Linear):
    """Override `logits` to scale, cap or otherwise change them."""

    vocab_dims: ClassVar[Dims] = {"weight": 0, "bias": 0}
    is_matmul: ClassVar[bool] = True
    """`logits` is the product with `weight`, so its gradient is known without autograd."""

    def __init__(self, dim: int, vocab_size: int, bias: bool = False) -> None:
        super().__init__(dim, vocab_size, bias=bias)
        # The seam for a head whose logits are only those of the ids from `first_id` on.
        self.first_id = 0
        self.over_vocabulary: Callable[[Tensor, Literal["max", "sum"]], Tensor] = lambda x, _: x
        # A converter, or the compiler, may set faster kernels.
        self.linear_fn: Callable[..., Tensor] = F.linear
        self.matmul_fn: Callable[..., Tensor] = torch.mm
        self.exponentiate = exponentiate_

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., D] to [..., V]."""
        return self.linear_fn(hidden, self.weight, self.bias)

    def forward(  # type: ignore[override]
        self,
        hidden: Tensor,
        batch: Mapping[str, Tensor] | None = None,
        request: HeadRequest = HeadRequest(),  # noqa: B008 (it is frozen)
    ) -> Tensor | Predictions:
        """The logits or, given a batch with these tokens' `labels`, their `Predictions`."""
        if batch is None:
            return self.logits(hidden)
        shape, hidden = batch["labels"].shape, hidden.flatten(0, -2)
        tokens = {key: values.flatten(0, 1) for key, values in batch.items()}
        if (kept := _worth_projecting(tokens["labels"], request.most_labels)) is not None:
            hidden, tokens = hidden.index_select(0, kept), {k: x[kept] for k, x in tokens.items()}

        softmax, fused = _Softmax(self, tokens, request), None
        is_plain = torch.is_grad_enabled() and not (request.extras or request.changes_logits)
        if is_plain and self._is_matmul() and request.fused:
            fused, *results = _Fused.apply(hidden, self.weight, softmax)
        elif is_plain and self._is_matmul() and not self.weight.requires_grad:
            results = _Frozen.apply(hidden, self.weight, softmax)
        else:
            results = _Recomputed.apply(hidden, softmax, *self.parameters())

        def per_sequence(x: Tensor) -> Tensor:
            if kept is not None:
                x = x.new_zeros(shape.numel(), *x.shape[1:]).index_copy(0, kept, x)
            return x.unflatten(0, shape).clone()  # FSDP2 warns of outputs that are views

        log_probs, logsumexp, *extras = map(per_sequence, results)
        return Predictions(log_probs, logsumexp, dict(zip(request.extras, extras)), fused)

    def log_softmax_(self, logits: Tensor) -> Tensor:
        """[N, V/tp], over the ids of all ranks: in place, and with no gradient."""
        peak = self.over_vocabulary(logits.amax(-1, keepdim=True), "max")
        total = self.over_vocabulary(logits.sub_(peak).exp().sum(-1, keepdim=True), "sum")
        return logits.sub_(total.log())

    def _is_matmul(self) -> bool:
        return bool(declared(self, "is_matmul", "logits")) and self.bias is None


def _worth_projecting(labels: Tensor, most_labels: int | None) -> Tensor | None:
    """The indices of the tokens with a label, and of a few more. None: all of them."""
    if most_labels is None:
        return None
    if labels.is_cpu and (found := int((labels >= 0).sum())) > most_labels:
        raise ValueError(f"The head is given {found} labels, but most_labels = {most_labels}.")
    step = CHUNK_TOKENS.get(labels.device.type, 8) // 8  # each size of chunk has its own kernels
    count = max(most_labels + -most_labels % step, step)
    return (labels < 0).argsort(stable=True)[:count] if count < len(labels) else None


def exponentiate_(logits: Tensor, peak: Tensor) -> Tensor:
    """Replace the logits by exp(logits - peak), and return each token's sum in float32."""
    is_large = len(logits) > 8 and logits.numel() > 2**20
    if is_large and logits.is_cpu and not torch.compiler.is_compiling():
        tiles = (x.split(8) for x in (logits, peak))  # whose float32 copies stay in the cache
        return torch.cat(list(map(exponentiate_, *tiles)))
    logits.copy_(logits.float().sub_(peak).exp_())
    return logits.sum(-1, keepdim=True, dtype=torch.float32)


class _Softmax:
    """Collects the predictions for N tokens, chunk by chunk."""

    def __init__(
        self, head: OutputHead, tokens: Mapping[str, Tensor], request: HeadRequest
    ) -> None:
        labels = tokens["labels"]
        self.head, self.tokens, self.request, self.labels = head, tokens, request, labels[:, None]
        self.has_label = self.labels >= 0
        self.log_probs, self.logsumexp = labels.new_empty(2, len(labels), 1, dtype=torch.float32)
        size = CHUNK_TOKENS.get(labels.device.type, len(labels))
        self.chunks = [slice(start, start + size) for start in range(0, len(labels), size)]

    def logits(self, hidden: Tensor) -> Tensor:
        logits, request = self.head.logits(hidden), self.request
        if request.temperature != 1:
            logits = logits.float() / request.temperature
        if request.vocab_size is not None:
            ids = self.head.first_id + torch.arange(logits.shape[1], device=logits.device)
            logits = logits.masked_fill(ids >= request.vocab_size, -torch.inf)
        return logits

    def tempered(self, name: str, log_probs: Tensor) -> Tensor:
        """The log-probabilities that this extra is given."""
        temperature = self.request.extras[name].temperature
        return log_probs if temperature == 1 else self.head.log_softmax_(log_probs / temperature)

    def columns(self, chunk: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each label's column in `logits` (else 0), and whether it has one on this rank."""
        ids = self.labels[chunk] - self.head.first_id
        is_local = self.has_label[chunk] & (ids >= 0) & (ids < logits.shape[1])
        return ids.where(is_local, 0), is_local

    def add_(self, chunk: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Leaves exp(logits - peak) in `logits`. Returns it at `columns`, and its sum."""
        head, (ids, is_local) = self.head, self.columns(chunk, logits)
        peak = head.over_vocabulary(logits.amax(-1, keepdim=True).float(), "max")
        target = logits.gather(-1, ids).float() - peak
        total = head.over_vocabulary(head.exponentiate(logits, peak), "sum")
        self.log_probs[chunk] = (target - total.log()).where(is_local, 0)
        self.logsumexp[chunk] = peak + total.log()
        return target.exp(), total

    def gradient(
        self, chunk: slice, hidden: Tensor, weight: Tensor, z_weight: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Adds the chunk. The gradient of each token's loss by its logits is the product of the
        results, [chunk, V] and [chunk, 1]. Scaling a small factor saves a pass over the first."""
        logits = self.head.linear_fn(hidden[chunk], weight)
        ids, is_local = self.columns(chunk, logits)
        at_target, total = self.add_(chunk, logits)
        if z_weight:
            gain = 1 + 2 * z_weight * self.logsumexp[chunk]
            logits, at_target = logits.mul_(gain), at_target * gain
        # Not scatter_, which on a CPU makes a float32 copy of bfloat16 logits.
        tokens = torch.arange(len(logits), device=logits.device)[:, None]
        logits[tokens, ids] = (at_target - total * is_local).type_as(logits)
        return logits, self.has_label[chunk] / total

    def extra(self, name: str, chunk: slice, log_probs: Tensor) -> Tensor:
        """This rank's term of it, as [chunk, width]."""
        extra = self.request.extras[name]
        inputs = [self.tokens[key][chunk] for key in extra.inputs]
        values = extra.function(log_probs, self.head.first_id, *inputs)
        if values.shape != (len(log_probs), extra.width):
            raise ConfigError(
                f'The function of the VocabularySum "{name}" gives shape {list(values.shape)} for '
                f"{len(log_probs)} tokens. It must give [tokens, width], and width = {extra.width}."
            )
        if extra.is_lookup:  # no rank has an id past the vocabulary, whose probability is 0
            values = values.masked_fill(inputs[0] >= self.head.out_features, -torch.inf)
        return values.float().where(self.has_label[chunk], 0)

    def results(self) -> tuple[Tensor, Tensor]:
        # Each label's log-probability comes from the one rank that holds its id.
        log_probs = self.head.over_vocabulary(self.log_probs.flatten(), "sum")
        return log_probs.clone(), self.logsumexp.where(self.has_label, 0).flatten()


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, softmax: _Softmax
    ) -> tuple[Tensor, Tensor, Tensor]:
        head, z_weight = softmax.head, softmax.request.z_loss_weight
        grad_hidden = torch.empty_like(hidden) if hidden.requires_grad else None
        wants_weight = weight.requires_grad
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if wants_weight else None
        for chunk in softmax.chunks:
            grad, scale = softmax.gradient(chunk, hidden, weight, z_weight)
            if grad_hidden is not None:
                grad_hidden[chunk] = head.matmul_fn(grad, weight) * scale
            if grad_weight is not None:
                scaled = (hidden[chunk] * scale).type_as(grad)
                _add_product_(grad_weight, grad.T, scaled, head.matmul_fn)
                del scaled
            del grad  # or two chunks would be alive at once

        ctx.grads, ctx.dtype = (grad_hidden, grad_weight), weight.dtype
        log_probs, logsumexp = softmax.results()
        ctx.set_materialize_grads(False)
        return torch.stack([-log_probs.sum(), logsumexp.square().sum()]), log_probs, logsumexp

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor | None, *others: Tensor | None) -> tuple:
        if any(grad is not None and grad.any() for grad in others):
            raise ConfigError(
                "The loss depends on predictions.log_probs or logsumexp, but the objective's head "
                "is HeadRequest(fused=True), under which only cross_entropy and z_loss have a "
                "gradient. Subclass Objective, or set its head to HeadRequest()."
            )
        if grad_sums is None:
            return None, None, None
        # As promised, the z-loss's factor is the cross-entropy's times its weight.
        grads, ctx.grads, grad_loss = ctx.grads, None, grad_sums[0]
        scaled = (None if grad is None else grad.mul_(grad_loss).to(ctx.dtype) for grad in grads)
        return *scaled, None


class _Frozen(torch.autograd.Function):
    """Any loss only scales each token's gradient, so forward makes that and backward no logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, softmax: _Softmax) -> tuple[Tensor, ...]:
        head, slopes = softmax.head, torch.empty_like(hidden)  # of each token's cross-entropy
        for chunk in softmax.chunks:
            grad, scale = softmax.gradient(chunk, hidden, weight)
            slopes[chunk] = head.matmul_fn(grad, weight) * scale
            del grad  # or two chunks would be alive at once
        ids, is_local = softmax.columns(slice(None), weight.T)
        ctx.save_for_backward(slopes, weight, ids[:, 0], is_local, softmax.has_label)
        return softmax.results()

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor, grad_logsumexp: Tensor) -> tuple:
        slopes, weight, ids, is_local, has_label = ctx.saved_tensors
        # The log-sum-exp is the cross-entropy plus the label's logit.
        of_label = weight[ids] * grad_logsumexp[:, None].where(is_local, 0)
        of_all = slopes * (grad_logsumexp - grad_log_probs)[:, None].where(has_label, 0)
        return (of_all + of_label).type_as(slopes), None, None


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, softmax: _Softmax, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.softmax, ctx.parameters, head = softmax, parameters, softmax.head
        ctx.save_for_backward(hidden)
        names, extras = list(softmax.request.extras), []
        for chunk in softmax.chunks:
            logits = softmax.logits(hidden[chunk])
            log_probs = logits.to(torch.float32, copy=True) if names else None  # [chunk, V]
            softmax.add_(chunk, logits)
            del logits  # or two chunks would be alive at once
            if log_probs is not None:
                log_probs -= softmax.logsumexp[chunk]
                given = (softmax.tempered(name, log_probs) for name in names)
                extras.append([softmax.extra(name, chunk, x) for name, x in zip(names, given)])
                del log_probs
        sums = (head.over_vocabulary(torch.cat(chunks), "sum") for chunks in zip(*extras))
        return *softmax.results(), *sums

    @staticmethod
    def backward(
        ctx: Any, grad_log_probs: Tensor, grad_logsumexp: Tensor, *grad_extras: Tensor
    ) -> tuple:
        (hidden,), softmax = ctx.saved_tensors, ctx.softmax
        trained = [parameter for parameter in ctx.parameters if parameter.requires_grad]
        # Chunks are added in float32, whatever the compute dtype.
        sums: dict[Tensor, Tensor] = {}
        grad_hidden = torch.empty_like(hidden)
        for chunk in softmax.chunks:
            with torch.enable_grad():
                logits = softmax.logits(part := hidden[chunk].detach().requires_grad_())
            ids, is_local = softmax.columns(chunk, logits)
            to_target = grad_log_probs[chunk, None]
            to_all = (grad_logsumexp[chunk, None] - to_target).where(softmax.has_label[chunk], 0)
            grad = _through_softmax(softmax, chunk, logits.detach(), to_all, grad_extras)
            grad.scatter_add_(-1, ids, to_target.where(is_local, 0))
            grad_hidden[chunk], *grads = torch.autograd.grad(
                logits, [part, *trained], grad.type_as(logits), materialize_grads=True
            )
            for parameter, addend in zip(trained, grads):
                if parameter in sums:
                    sums[parameter] += addend
                else:  # autograd may give two parameters one tensor, so later chunks need a copy
                    sums[parameter] = addend.to(torch.float32, copy=len(softmax.chunks) > 1)
            del logits, grad, grads
        by_parameter = (sums[p].to(p.dtype) if p in sums else None for p in ctx.parameters)
        return grad_hidden, None, *by_parameter


def _through_softmax(
    softmax: _Softmax, chunk: slice, logits: Tensor, to_all: Tensor, grads: tuple[Tensor, ...]
) -> Tensor:
    """The logits' gradient [chunk, V]: the probabilities times `to_all`, and each extra's."""
    log_probs, addends = logits - softmax.logsumexp[chunk], []
    for (name, extra), grad_extra in zip(softmax.request.extras.items(), grads):
        if not extra.has_gradient:
            continue
        given = softmax.tempered(name, log_probs).detach().requires_grad_()
        with torch.enable_grad():
            values = softmax.extra(name, chunk, given)
        grad = torch.zeros((), device=given.device).expand_as(given)
        if values.requires_grad:
            # A token that the loss ignores gets no gradient, and not 0 * inf.
            is_used = softmax.has_label[chunk] & grad_extra[chunk].any(-1, keepdim=True)
            grad = torch.autograd.grad(values, given, grad_extra[chunk])[0].where(is_used, 0)
        total = softmax.head.over_vocabulary(grad.sum(-1, keepdim=True), "sum")
        if extra.temperature == 1:
            to_all = to_all - total
        else:
            grad = given.detach().exp_().mul_(-total).add_(grad).div_(extra.temperature)
        addends.append(grad)
    result = log_probs.exp_().mul_(to_all)
    for addend in addends:
        result += addend
    return result


def _add_product_(total: Tensor, left: Tensor, right: Tensor, matmul: Callable) -> None:
    rows = 2048 if total.is_cpu else len(total)  # few enough for the product to stay in the cache
    for sums, factor in zip(total.split(rows), left.split(rows)):
        sums += matmul(factor, right)
