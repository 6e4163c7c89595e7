"""Does this model, on this mesh, compute what one process computes?"""

from minitrain.cli.verify.command import main

__all__ = ["main"]
