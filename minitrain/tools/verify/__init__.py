"""Does this model, on this mesh, compute what one process computes?"""

from minitrain.tools.verify.command import main
