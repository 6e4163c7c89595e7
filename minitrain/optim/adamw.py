"""AdamW on each rank's own shards, with moments in float32, bfloat16 or float8."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from minitrain.optim.moments import MomentOptimizer
from minitrain.shards import local


class AdamW(MomentOptimizer):
    moments = ("exp_avg", "exp_avg_sq")

    def scalars(self, group: Mapping[str, Any], step: int) -> list[float]:
        (beta1, beta2), lr = group["betas"], group["lr"]
        shrink = 1 - lr * group["weight_decay"]
        bias_corrections = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
        return [1 - beta1, 1 - beta2, shrink, *bias_corrections, group["eps"]]

    @staticmethod
    def advance(moments: Sequence[Tensor], grad: Tensor, scalars: Tensor) -> list[Tensor]:
        mean, square = moments
        return [mean.lerp(grad, scalars[0]), square.lerp(grad * grad, scalars[1])]

    @staticmethod
    def move(weights: Tensor, moments: Sequence[Tensor], grad: Tensor, scalars: Tensor) -> None:
        mean, square = moments
        shrink, step_size, correction, eps = scalars[2:].unbind()
        weights.mul_(shrink).sub_(step_size * mean / (square.sqrt() * correction + eps))

    def step_float32(self, parameters: list[Tensor], group: Mapping[str, Any]) -> None:
        """The same in PyTorch's fused kernel."""
        if (self.advance, self.move, type(self).scalars) != (
            AdamW.advance,
            AdamW.move,
            AdamW.scalars,
        ):
            return super().step_float32(parameters, group)  # a subclass with other maths
        states = [self.state[parameter] for parameter in parameters]
        steps_before = torch.stack([state["step"] for state in states]).float() - 1
        adamw(
            [local(parameter) for parameter in parameters],
            [local(parameter.grad) for parameter in parameters],  # type: ignore[arg-type]
            [local(state["exp_avg"]) for state in states],
            [local(state["exp_avg_sq"]) for state in states],
            [],
            list(steps_before.to(parameters[0].device, non_blocking=True)),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "weight_decay", "eps")},
        )
