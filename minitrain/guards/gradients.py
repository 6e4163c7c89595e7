"""Keep account of each gradient, by name: produced, reduced once over each axis, consumed.

A misuse of the step's calls raises at once. A fault that one rank may have alone is noted and made
harmless, so that all ranks reach the update and raise it there together.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from minitrain.data.batch import Batch
from minitrain.errors import ReductionError, listed
from minitrain.shards import local
from minitrain.torch_private import Gathered, before_fsdp_reduces
from minitrain.training import Objective
from minitrain.training.engine import Engine
from minitrain.training.step import Guard, StepResult

logger = logging.getLogger(__name__)


class GradientGuard(Guard):
    def __init__(self, engine: Engine) -> None:
        self.engine, self.parameters = engine, engine.usage.parameters
        self.fault: ReductionError | None = None
        self._inside_fsdp: set[str] = set()  # produced, but not yet summed over shards and replicas
        self._reduced = False
        self._names = {parameter: name for name, parameter in self.parameters.items()}
        self._forms: dict[int, tuple] = {}  # by id; parameters live as long as the model
        self._reported: set[str] = set()

        engine.usage.listeners.append(self._on_gradient)
        for name, parameter in self.parameters.items():
            if not parameter.is_floating_point():  # packed bytes
                continue
            trainable = parameter.requires_grad  # a frozen one is hooked too: it may be unfrozen
            parameter.requires_grad_()
            parameter.register_post_accumulate_grad_hook(partial(self._on_fsdp_sum, name))
            parameter.requires_grad_(trainable)
        for unit in engine.reducer.units:
            before_fsdp_reduces(unit, self._check_unit)

    def before_forward(self, batch: Batch, objective: Objective) -> None:
        if self._reduced:
            raise self._already_reduced(self._first_name(), "forward_backward() was called again")

    @torch.no_grad()
    def before_reduce(self) -> None:
        if self._reduced:
            raise self._already_reduced(self._first_name(), "reduce_gradients() was called again")
        if not (self.engine.state.batches or self.engine.usage.used):
            raise self._error(
                self._first_name(),
                "has no gradient to reduce in step {step}. Call forward_backward() first.",
            )
        self._reduced = True
        for name, parameter in self.parameters.items():
            if name in self._inside_fsdp:
                self._note(
                    name,
                    "has a gradient on rank {rank} in step {step} that was not reduced over the "
                    "fsdp and replicate axes. FSDP's gradient sync was probably left off.",
                )
            self._check(name, parameter)

    @torch.no_grad()
    def before_update(self) -> Mapping[str, Sequence[float]]:
        if not self._reduced:
            raise self._error(
                self._first_name(),
                "has not been reduced in step {step} (rank {rank}). "
                "Call reduce_gradients() between forward_backward() and update().",
            )
        for name, parameter in self.parameters.items():
            self._check(name, parameter)
        # None for another pipeline rank's parameter.
        lacks = {name: parameter.grad is None for name, parameter in self.parameters.items()}
        states = [lacks.get(name) for name in self.engine.usage.names]
        return {
            "fault": [self.fault is not None],
            "present": [state is False for state in states],
            "absent": [state is True for state in states],
        }

    def check_result(self, result: StepResult, totals: Mapping[str, Tensor]) -> None:
        names, is_partly = self.engine.usage.names, totals["present"] * totals["absent"]
        partly = [name for name, differs in zip(names, is_partly.tolist()) if differs]
        if partly and partly[0] in self.parameters and self.parameters[partly[0]].grad is None:
            self._note(
                partly[0],
                "has no gradient on rank {rank} in step {step}, though other ranks have one. "
                "The loop has probably set its .grad to None on some ranks only.",
            )
        if totals["fault"] or partly:
            self.engine.world.control.raise_if_any(self.fault)
        self._warn_once(
            self.engine.usage.unused(totals["used"], result.grad_norms),
            f"No rank used {{}} in step {result.step}. If that is intended, freeze it.",
        )
        self._warn_once(
            [f"model.layers.{layer}" for layer, load in result.loads.items() if not load.any()],
            "{} reported no routing, so its experts are not balanced. A block must return the "
            "Routing that its MoE gives.",
        )

    def reset(self) -> None:
        self.fault, self._reduced = None, False
        self._inside_fsdp.clear()

    def _on_gradient(self, name: str, through_model: bool) -> None:
        if self._reduced:
            raise self._already_reduced(name, "another backward pass reached it")
        if through_model and not self.engine.passes.is_running:
            raise self._error(
                name,
                "got a gradient from a backward pass through trainer.model in step {step}. Ranks "
                "sum such gradients, so the result would depend on the mesh. Put your loss in a "
                "minitrain.training.Objective, and let forward_backward() run it.",
            )
        self._inside_fsdp.add(name)

    def _on_fsdp_sum(self, name: str, _parameter: Tensor) -> None:
        self._inside_fsdp.discard(name)

    def _check_unit(self, parameters: list[Gathered]) -> None:
        for sharded, full in parameters:
            if full.requires_grad:
                self._check(self._names[sharded], full)

    def _warn_once(self, names: list[str], message: str) -> None:
        if news := [name for name in names if name not in self._reported]:
            self._reported.update(news)
            logger.warning("%s", message.format(listed(news, limit=64)))

    def _check(self, name: str, parameter: Tensor) -> None:
        if (expected_form := self._forms.get(id(parameter))) is None:
            expected_form = self._forms[id(parameter)] = _form(parameter)
        if (grad := parameter.grad) is None:
            return
        # From torch 2.16 on, FSDP2 may widen a gathered parameter's gradient early.
        widened = grad.dtype == torch.float32 and parameter.grad_dtype != parameter.dtype
        dtypes, layout = _form(grad)
        if layout != expected_form[1] or not (dtypes == expected_form[0] or widened):
            found, expected = (_describe(tensor) for tensor in (grad, parameter))
            self._note(
                name,
                f"has a malformed gradient on rank {{rank}} in step {{step}}: found {found}, "
                f"expected {expected}. A hook or the loop has probably replaced its .grad.",
            )
            parameter.grad = _zero_gradient(parameter)

    def _first_name(self) -> str:
        trainable = (name for name, parameter in self.parameters.items() if parameter.requires_grad)
        return next(trainable, next(iter(self.parameters)))

    def _already_reduced(self, name: str, action: str) -> ReductionError:
        return self._error(
            name,
            f"has already been reduced in step {{step}} (rank {{rank}}), and then {action}. "
            "A step is forward_backward(), reduce_gradients() once, then update().",
        )

    def _note(self, name: str, text: str) -> None:
        self.fault = self.fault or self._error(name, text)

    def _error(self, name: str, text: str) -> ReductionError:
        text = text.format(step=self.engine.state.number, rank=dist.get_rank())
        return ReductionError(f"The parameter {name} {text}", name)


def _form(tensor: Tensor) -> tuple:
    """Its dtypes, and its shapes and placement."""
    if not isinstance(tensor, DTensor):
        return tensor.dtype, tensor.shape
    values = tensor.to_local()
    return (tensor.dtype, values.dtype), (tensor.shape, values.shape, tensor.placements)


def _zero_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, dtype=parameter.grad_dtype)


def _describe(tensor: Tensor) -> str:
    placed = list(tensor.placements) if isinstance(tensor, DTensor) else "a plain tensor"
    values = local(tensor)
    return f"{values.dtype} of shape {list(tensor.shape)} ({list(values.shape)} here) as {placed}"
