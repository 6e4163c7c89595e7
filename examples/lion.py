"""Lion (arXiv 2302.06675). An elementwise optimizer needs to know nothing of shards.

minitrain train --config debug.toml --optimizer.name examples.lion:Lion \\
    --optimizer.lr 3e-4 --optimizer.beta2 0.99
"""

from collections.abc import Iterable

import torch


class Lion(torch.optim.Optimizer):
    def __init__(
        self, params: Iterable, lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                direction = state["momentum"].lerp(parameter.grad, 1 - beta1).sign()
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(group["lr"] * direction)
                state["momentum"].lerp_(parameter.grad, 1 - beta2)
