"""Handing a step's row updates to the kernels, for torch's optimizers and our own."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from .. import torch_internals
from ..kernels.interface import Rule, Target
from ..tables.lazy_gradient import LazyGradient

Update = tuple[LazyGradient, Target]


@torch_internals.outside_dynamo
def run_updates(rule: Rule, updates: Iterable[Update], all_rows: bool = False) -> None:
    """Apply the updates, in as few kernel calls as their devices and dtypes allow.

    `all_rows`: also to the rows that do not occur.
    """
    batches: dict[tuple[Any, ...], list[Target]] = defaultdict(list)
    written: list[torch.Tensor] = []
    for lazy, target in updates:
        state, status = target.state, lazy.status
        batches[lazy.backend, lazy.device, lazy.dtype, state and state[0].dtype].append(target)
        status.update_fused, status.update_reason = True, None
        written += target.weight, *state
    for (backend, *_), targets in batches.items():
        with torch_internals.profiled("fxembed::update"):
            if all_rows:
                backend.sweep(rule, targets)
            else:
                backend.update(rule, targets)
    torch.autograd.graph.increment_version(written)
