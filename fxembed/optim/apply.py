"""Handing a step's row updates to the kernels, for torch's optimizers and our own."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from .. import torch_internals
from ..kernels.interface import Rule, Settings, Target
from ..tables.lazy_gradient import LazyGradient

Group = dict[str, Any]
Update = tuple[LazyGradient, Target]


class UpdatesRowsItself(Optimizer):
    """An optimizer whose own `step` takes row gradients, so the hooks leave it alone."""


@torch_internals.outside_dynamo
def run_updates(rule: Rule, updates: Iterable[Update], all_rows: bool = False) -> None:
    """Apply the updates, in as few kernel calls as their devices and dtypes allow.

    `all_rows`: as torch's Adam does, also to the rows that do not occur. Only the CPU kernel can.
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
                backend.sweep_adam(targets)
            else:
                backend.update(rule, targets)
    torch.autograd.graph.increment_version(written)


def adam_settings(group: Group, step: float, eps_first: bool) -> Settings:
    """`eps_first`: whether eps is added before the second moment's bias is corrected."""
    beta1, beta2 = map(float, group["betas"])
    root = math.sqrt(1 - beta2**step)
    eps = group["eps"] * (1 if eps_first else root)
    return Settings(float(group["lr"]) * root / (1 - beta1**step), eps, 1 - beta1, 1 - beta2)
