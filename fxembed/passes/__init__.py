"""Graph to graph. A pass takes an `fx.GraphModule`, rewrites it in place, and returns it."""

from collections.abc import Callable

from torch import fx

from .deduplicate import deduplicate
from .fuse_lookups import fuse_lookups
from .join_outputs import join_outputs

__all__ = ["DEFAULT", "Pass", "deduplicate", "fuse_lookups", "join_outputs"]

Pass = Callable[[fx.GraphModule], fx.GraphModule | None]

DEFAULT: tuple[Pass, ...] = (
    deduplicate,  # first, so that a repeated `cat` is merged along with its lookups
    fuse_lookups,
    join_outputs,  # works on the batched calls
)
