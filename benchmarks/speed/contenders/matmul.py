"""The yardstick: large `torch.mm` calls, on the same ranks and threads as the trainers."""

import torch

from benchmarks.speed.contenders import Loop
from benchmarks.speed.workloads import Case


def build(case: Case, compiled: bool) -> Loop:
    side, dtype = case.matmul_size, getattr(torch, case.dtype)
    left, right, out = torch.randn(3, side, side, device=case.device, dtype=dtype)
    return Loop(lambda: torch.mm(left, right, out=out))
