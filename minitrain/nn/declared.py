"""How a layer says that it can be cut over ranks.

A cut is right only for the `forward` that it was declared for. So a subclass with a `forward` of
its own runs whole, which is right for any computation, until it repeats the declaration.
"""

from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

Dims = Mapping[str, int | Literal["once"]]
"""For each parameter, the dimension to cut. `once` is a bias on an output that ranks sum, which
only one of them may add. Every rank holds all of a parameter that is not listed."""


def declared(module: nn.Module, attribute: str, method: str = "forward") -> Any:
    """That attribute of `module`, or None if `method` has been overridden since it was set."""
    for owner in (module, *type(module).__mro__):
        if attribute in vars(owner):
            return getattr(module, attribute)
        if method in vars(owner):
            break
    return None
