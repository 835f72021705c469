"""`changed_rows`.

It compares checksums of the rows, so it misses no kind of write, and no step pays for it.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import torch_internals
from ..kernels.hashing import mixed
from ..tables.memory import in_reach
from ..tables.modules import own_weights
from ..tables.table import Table, check_ids, register, table_of
from ..tables.weight import is_wrapped, local_of
from .rows import CHUNK, held_ids, read_chunks, require_no_fsdp, restored_tables

_seen: weakref.WeakKeyDictionary[Table, tuple[Tensor | None, Tensor]] = weakref.WeakKeyDictionary()


class ChangedRows(NamedTuple):
    """One table's, on the CPU."""

    ids: Tensor  # ascending
    rows: Tensor  # their vectors now
    removed: Tensor  # the ids that had a row, and now read the fallback
    fallback: Tensor | None  # None where every id has a row


@torch_internals.outside_dynamo
@torch.no_grad()
def changed_rows(model: nn.Module) -> dict[str, ChangedRows]:
    """What has changed in each table since the last call. The first gives all rows.

        for name, (ids, rows, removed, fallback) in fxembed.changed_rows(model).items(): ...

    With sharded tables every rank must call it, and gets all the changes. It reads each table once.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"changed_rows takes an nn.Module, but got {type(model).__name__}.")
    require_no_fsdp(model := torch_internals.unwrap(model), "changed_rows")
    if restored_tables(model):
        raise ValueError(
            "changed_rows cannot read a table that `restore` has replaced. Call it before `restore`."
        )
    weights = {register(w, name): (name, w) for name, w in reversed(own_weights(model).items())}
    weights = dict(reversed(weights.items()))
    for name, p in model.named_parameters():
        if (table := table_of(p)) is not None:
            weights.setdefault(table, (name, p))
    check_ids(table.status for table in weights)
    changes, seen = {}, {}
    for table, (name, weight) in weights.items():
        seen[table], changes[name] = _compare(weight, table)
    _seen.update(seen)  # only now, so that an error loses no change
    return changes


def _compare(weight: Any, table: Table) -> tuple[tuple[Tensor | None, Tensor], ChangedRows]:
    store, local = table.store, in_reach(local_of(weight)).detach()
    ids, rows = held_ids(weight)
    sums = _checksums(local[: store.in_use().stop])
    if ids is None:
        before = _seen.get(table, (None, None))[1]
        differs = torch.ones_like(sums) if before is None or before.shape != sums.shape else sums != before
        found = differs.nonzero()[:, 0] + store.block.rows.start, torch.arange(0)
    else:
        sums, (old_ids, old_sums) = sums[rows], _seen.get(table, (ids[:0], sums[:0]))
        assert old_ids is not None
        stays, was_there = torch.isin(old_ids, ids), torch.isin(ids, old_ids)
        differs = (~was_there).masked_scatter(was_there, sums[was_there] != old_sums[stays])
        found = ids[differs], old_ids[~stays]
    changed, removed = (
        torch.cat(each).unique() for each in zip(*(store.group.gather(found) if store.group else [found]))
    )
    wanted = (
        store.rows_of(weight, changed.to(weight.device)) if is_wrapped(weight) and len(changed) else changed
    )
    values = torch.empty(len(changed), weight.shape[1], dtype=weight.dtype, device="cpu")
    for start, chunk in read_chunks(weight, wanted):
        values[start : start + len(chunk)] = chunk
    last = torch.tensor([0 if store.takes_any_id else store.placement.shape[0] - 1])
    fallback = next(read_chunks(weight, last))[1][0].cpu() if store.maps_ids else None
    return (ids, sums), ChangedRows(changed, values, removed[~torch.isin(removed, changed)], fallback)


def _checksums(matrix: Tensor) -> Tensor:
    """Of each row's bits, on the host."""
    bits = {2: torch.int16}.get(matrix.itemsize, torch.int32)
    factors = torch.from_numpy(mixed(np.arange(matrix.shape[1] * 2) + 1) | 1).to(matrix.device)
    sums = torch.empty(len(matrix), dtype=torch.int64, device=matrix.device)
    for start in range(0, len(matrix), height := CHUNK // (2 * matrix.shape[1]) + 1):
        words = matrix[start : start + height].contiguous().view(bits)
        torch.sum(words * factors[: words.shape[1]], 1, out=sums[start : start + height])
    return sums.cpu()
