"""Graph to graph. A pass takes an `fx.GraphModule`, rewrites it in place, and returns it."""

from collections.abc import Callable

from torch import fx

from .deduplicate import deduplicate
from .fold_pooling import fold_pooling
from .fuse_lookups import fuse_lookups
from .join_outputs import join_outputs
from .penalties import penalties
from .prune import prune
from .read_features import read_features
from .regroup import regroup
from .schedule import schedule
from .scoring import scoring
from .shard import shard
from .stage import stage

__all__ = [
    "DEFAULT",
    "Pass",
    "deduplicate",
    "fold_pooling",
    "fuse_lookups",
    "join_outputs",
    "read_features",
    "regroup",
]

Pass = Callable[[fx.GraphModule], fx.GraphModule | None]

# Every pass that runs, in order. Each that reads lookups first has `normalize` write them in one spelling.
ALL: tuple[Pass, ...] = (
    read_features,
    fold_pooling,  # before repeats are merged, while each lookup still has its pooling as its only user
    deduplicate,
    fuse_lookups,
    regroup,  # while each of the batched calls' outputs is still one lookup
    join_outputs,
    # These follow whatever `passes=` is, and from `prune` on, do nothing to plain tables in one process.
    scoring,
    penalties,
    prune,
    shard,
    stage,  # once the ids' routing is a node that it can take along
    schedule,
)
DEFAULT, REQUIRED = ALL[: ALL.index(scoring)], ALL[ALL.index(scoring) :]
