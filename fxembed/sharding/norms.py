"""The norm of a gradient whose parts lie on several ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from ..tables.weight import TableWeight


def whole_norm(gradient: TableWeight, order: float) -> Tensor:
    """Clipping asks table by table, so the first question gets the answers for all in one collective."""
    group, key = gradient.table.group, (gradient.writes[0], order)
    if gradient.known_norm is None or gradient.known_norm[:2] != key:
        others = (group.weights[n].grad for n in gradient.table.siblings if n in group.weights)
        gradients: Sequence[TableWeight] = [other for other in others if other is not None]
        if not any(other is gradient for other in gradients):
            gradients = [gradient]
        norms = torch.stack([_local_norm(other, order) for other in gradients])
        if order == math.inf:
            both = torch.stack([norms.nan_to_num(0, math.inf), norms.isnan()])  # a maximum may drop a NaN
            group.all_reduce(both, dist.ReduceOp.MAX)
            norms = both[0].masked_fill(both[1] > 0, math.nan)
        else:
            group.all_reduce(powers := norms**order)
            norms = powers ** (1 / order)
        for other, norm in zip(gradients, norms):
            other.known_norm = (*key, norm)
    assert gradient.known_norm is not None
    return gradient.known_norm[2]


def _local_norm(gradient: TableWeight, order: float) -> Tensor:
    local, table = gradient.local, gradient.table
    if not local.numel() or (table.placement.kind == "replicated" and table.group.rank):
        return torch.zeros((), dtype=torch.float64, device=local.device)
    return torch.linalg.vector_norm(local, order, dtype=torch.float32).double()
