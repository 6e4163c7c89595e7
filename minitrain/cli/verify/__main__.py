"""One rank of the mesh under test."""

import sys

from minitrain.cli.verify.steps import run_on_mesh
from minitrain.train import run_rank

run_rank(run_on_mesh, sys.argv[1:])
