"""What optimizers need beyond a table's own part: state cut to fit it, and row statistics across columns."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import torch_internals
from ..gradient import RowGradient
from ..kernels.interface import Rule, Target
from ..kernels.reference import apply_rule
from .messages import Transfer
from .tensor import Sharded, cut, local_of


def fit_state(optimizer: Optimizer) -> None:
    """Fit state that was made before `transform`, or loaded whole, to the parameters as they are now."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            for key, value in optimizer.state.get(p, {}).items():
                if not isinstance(value, Tensor) or type(value) is Sharded:
                    continue
                if value.is_meta and not p.is_meta:  # as Adagrad's, which is made in its `__init__`
                    start = group.get("initial_accumulator_value", 0) if value.dim() else 0
                    like = p.detach() if value.dim() else torch.empty((), dtype=value.dtype, device=p.device)
                    optimizer.state[p][key] = torch.full_like(like, start)
                elif type(p) is Sharded and value.dim() and value.shape in shapes_of(p, value.dim()):
                    optimizer.state[p][key] = cut(value, p.table)


def shapes_of(weight: Tensor, dims: int) -> list[tuple[int, ...]]:
    """The shapes that a whole matrix or vector of its state may have. A pruned table's is saved by row."""
    shapes = [weight.shape, weight.table.placement.shape] if isinstance(weight, Sharded) else [weight.shape]
    return [tuple(shape[:dims]) for shape in shapes]


def is_split_by_column(weight: Tensor) -> bool:
    placement = weight.table.placement if isinstance(weight, Sharded) else None
    return placement is not None and placement.kind == "column_wise" and len(placement.ranks) > 1


def update_across_columns(rule: Rule, updates: Sequence[tuple[Sharded, Target]]) -> None:
    """A row-wise rule needs `mean(g**2)` of whole rows, so a table's holders share their sums of squares.

    They were sent the same ids, and so list the same rows. One transfer serves all tables.
    """
    with torch_internals.profiled("fxembed::update"):
        ranks, found = updates[0][0].table.ranks, []
        shares: list[list[Tensor]] = [[] for _ in range(ranks.size)]
        for weight, target in updates:
            if ranks.rank in weight.table.placement.blocks:
                rows, values, occurring = _rows(local_of(weight.grad))
                decayed = values + l2 * target.weight[rows] if (l2 := target.settings.l2) else values
                share = decayed.square().sum(1)
                if occurring is not None:
                    share = torch.cat([share, occurring.float()])
                found.append((weight, target, rows, values))
                for rank in weight.table.placement.ranks:
                    shares[rank].append(share)
        sizes = [[len(share) for share in its_shares] for its_shares in shares]
        sent = torch.cat([torch.empty(0, device=updates[0][0].device), *(s for each in shares for s in each)])
        totals = list(map(sum, sizes))
        received = (
            Transfer(ranks, 0, totals, sent.dtype, sent.device).send(sent, totals).result().split(totals)
        )
        streams = [iter(part.split(its_sizes)) for part, its_sizes in zip(received, sizes)]
        for weight, target, rows, values in found:
            total = torch.stack([next(streams[rank]) for rank in weight.table.placement.ranks]).sum(0)
            square, kept = total[: len(rows)] / weight.shape[1], total[len(rows) :] > 0
            if len(kept):
                rows, values, square = rows[kept], values[kept], square[kept]
            apply_rule(rule, target, rows, values, square)


def _rows(gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Rows and their gradients. Of a full gradient, all rows, and which of them this part would move."""
    held = gradient.held if isinstance(gradient, RowGradient) else None
    if held and held.formed is None:
        return (rows := held.ids().unique()), held.at_rows(rows), None
    occurring = gradient.ne(0).any(1)
    if held:
        occurring[held.ids()] = True
    return torch.arange(len(gradient), device=gradient.device), gradient.float(), occurring
