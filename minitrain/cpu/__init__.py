"""Optional tuning for CPUs. The rest of minitrain computes the same without it."""

from minitrain.cpu.tuning import tune_process

__all__ = ["tune_process"]
