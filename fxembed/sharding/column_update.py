"""Row-wise rules for tables that are sharded by column."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_internals
from ..kernels.interface import NO_PADDING, Rule, Target
from ..kernels.reference import apply_rule
from ..tables.gradient import RowGradient
from ..tables.lazy_gradient import LazyGradient
from ..tables.weight import TableWeight, local_of
from .collectives import AllToAll


def update_across_columns(rule: Rule, updates: Sequence[tuple[TableWeight, Target]]) -> None:
    """A row-wise rule needs `mean(g**2)` of whole rows, so a table's holders share their sums of squares.

    They were sent the same ids, and so list the same rows. One all-to-all serves all tables.
    """
    with torch_internals.profiled("fxembed::update"):
        group, found = updates[0][0].store.group, []
        shares: list[list[Tensor]] = [[] for _ in range(group.size)]
        for weight, target in updates:
            if group.rank in weight.store.placement.blocks:
                rows, values, occurring = _rows(local_of(weight.grad))
                decayed = values + l2 * target.weight[rows] if (l2 := target.settings.l2) else values
                share = decayed.square().sum(1)
                if occurring is not None:
                    share = torch.cat([share, occurring.float()])
                found.append((weight, target, rows, values))
                for rank in weight.store.placement.ranks:
                    shares[rank].append(share)
        sizes = [[len(share) for share in its_shares] for its_shares in shares]
        sent = torch.cat([torch.empty(0, device=updates[0][0].device), *(s for each in shares for s in each)])
        totals = list(map(sum, sizes))
        received = AllToAll(group, 0, totals, sent.dtype, sent.device).send(sent, totals).result()
        streams = [iter(part.split(its_sizes)) for part, its_sizes in zip(received.split(totals), sizes)]
        for weight, target, rows, values in found:
            total = torch.stack([next(streams[rank]) for rank in weight.store.placement.ranks]).sum(0)
            square, occurs = total[: len(rows)] / weight.shape[1], total[len(rows) :] > 0
            apply_rule(rule, target, rows, values, square, occurs if len(occurs) else rows != NO_PADDING)


def _rows(gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Rows and their gradients. Of a full gradient, all rows, and which of them this part would move."""
    lazy = gradient.lazy if isinstance(gradient, RowGradient) else None
    if lazy and lazy.is_lazy():
        if gradient.is_cpu:
            return (rows := lazy.ids().unique()), lazy.at_rows(rows), None
        rows = _with_repeats(lazy)
        return rows, lazy.at_rows(rows)[torch.searchsorted(rows, rows)], None
    occurring = gradient.ne(0).any(1)
    if lazy:
        occurring[lazy.ids()] = True
    return torch.arange(len(gradient), device=gradient.device), gradient.float(), occurring


def _with_repeats(lazy: LazyGradient) -> Tensor:
    """Its distinct rows, then repeats of the last, up to a number that all holders know with no wait."""
    ids = F.pad(lazy.ids_in_place(), (0, 1), value=NO_PADDING)
    ordered = torch.where(ids == NO_PADDING, ids.max(), ids).sort().values
    places = (ordered.diff(prepend=ordered[:1]) != 0).cumsum(0).clamp_(max=lazy.shape[0] - 1)
    return ordered[-1].repeat(min(len(ids) + lazy.dropped, lazy.shape[0])).scatter_(0, places, ordered)
