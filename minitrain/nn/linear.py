"""`nn.Linear`, on the faster kernel where a CPU has two."""

from typing import ClassVar

from torch import Tensor, nn

from minitrain.cpu.matmul import linear
from minitrain.nn.declared import Dims


class Linear(nn.Linear):
    column_dims: ClassVar[Dims] = {"weight": 0, "bias": 0}
    row_dims: ClassVar[Dims] = {"weight": 1, "bias": "once"}

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
