"""What the server that forks the ranks imports, so that no rank has to."""

import gc
from contextlib import suppress

import pytest  # noqa: F401

import minitrain.training.trainer  # noqa: F401

with suppress(ImportError):
    import s3fs  # noqa: F401

gc.freeze()  # or each rank's collector would walk, and so copy, all of it
