"""`nn.Linear`, on the faster kernel where a CPU has two."""

from torch import Tensor, nn

from minitrain.cpu.matmul import linear


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
