"""Reading and writing a `TableWeight` by id, with no matching call on the other ranks."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ...utils.format import in_bytes
from ...utils.memory import available_memory, total_memory
from ...utils.reasons import Reason
from ...utils.source import caller, source_in
from ..weight import TableWeight, stored_shape

_COPIES = 2  # the parts as they arrive, and the whole
_DRAWN_WHOLE = 1 / 8  # the most of a rank's memory


def fits(tensor: TableWeight) -> bool:
    group = tensor.store.group
    return _COPIES * tensor.nbytes <= available_memory(tensor.device, group.size if group else 1)


def is_drawn_whole(tensor: TableWeight) -> bool:
    """Whether it gets an untransformed table's random values. All ranks and runs must decide alike."""
    group = tensor.store.group
    return tensor.nbytes <= _DRAWN_WHOLE * total_memory(tensor.device, group.size if group else 1)


def read_whole(tensor: TableWeight, use: str, by_id: bool = True) -> Tensor:
    """A plain copy. Without `by_id`, a pruned table has just the rows that are stored."""
    (store := tensor.store).require_whole(use)
    if (by_id or not store.maps_ids) and not fits(tensor):
        tensor.refuse(
            f"{use} needs all of it, and its {in_bytes(tensor.nbytes)} do not fit in this rank's memory. "
            "For a checkpoint, call `fxembed.save` on every rank"
        )
    tensor.table.status.gathered = Reason(
        f"it is {store.kind}, and was gathered whole for {use}",
        "If that happens in every step, index the rows that are needed, or replicate the table",
        source_in(caller()),
    )
    whole = torch.empty(stored_shape(tensor), dtype=tensor.dtype, device=tensor.device)
    for rank, part in store.collect(tensor, _all_rows).items():
        store.placement.block(rank).of(whole).copy_(part)
    return whole if not by_id or (rows := store.row_of_each_id()) is None else whole.index_select(0, rows)


def read_rows(tensor: TableWeight, ids: Tensor, blank: bool = False) -> Tensor:
    """`blank`: they are about to be overwritten, so any values will do."""
    return read_stored_rows(tensor, ids if blank else tensor.store.rows_of(tensor, ids), blank)


def read_stored_rows(tensor: TableWeight, rows: Tensor, blank: bool = False) -> Tensor:
    store = tensor.store
    values = torch.empty((len(rows), *tensor.shape[1:]), dtype=tensor.dtype, device=tensor.device)
    for rank, part in {} if blank else store.collect(tensor, functools.partial(_some_rows, rows)).items():
        own, columns = store.placement.block(rank)
        place = values[:, columns.start : columns.stop] if values.dim() > 1 else values
        place[(rows >= own.start) & (rows < own.stop)] = part.to(tensor.device)
    return values


def multiply(queries: Tensor, tensor: TableWeight, ids: Tensor | None) -> Tensor | None:
    """`queries @ tensor[ids].T`, by the holders. None if the rows are smaller than those products."""
    store, (rows, width) = tensor.store, stored_shape(tensor)
    copies = len(store.placement.ranks) if store.is_column_sharded else 1
    if copies * len(queries) * rows >= width * len(tensor if ids is None else ids):
        return None
    logits = queries.new_zeros(len(queries), rows)
    for rank, part in store.collect(tensor, functools.partial(_products, queries)).items():
        own = store.placement.block(rank).rows
        logits[:, own.start : own.stop] += part.to(queries.device)
    chosen = store.row_of_each_id() if ids is None else store.rows_of(tensor, ids)
    return logits if chosen is None else logits.index_select(1, chosen)


def write_rows(tensor: TableWeight, ids: Tensor, values: Tensor) -> None:
    """Every rank makes the same write, and keeps its own part of it."""
    rows, part = own_part(tensor, tensor.store.rows_of(tensor, ids, True), values)
    with tensor.store.writing(tensor, rows, _RowWrite(ids, values)):
        tensor.local[rows] = part
    tensor.origin.recipe = None


def own_part(tensor: TableWeight, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Of some stored rows and their values: those that this rank holds, counted from its first."""
    (own, columns), rows, values = tensor.store.block, rows.to(tensor.device), values.to(tensor.device)
    here = (rows >= own.start) & (rows < own.stop)
    return rows[here] - own.start, values[here, columns.start : columns.stop] if values.dim() > 1 else values[
        here
    ]


@dataclass
class _RowWrite:
    ids: Tensor
    values: Tensor

    def __call__(self, tensor: TableWeight) -> None:
        write_rows(tensor, self.ids.to(tensor.device), self.values)


def _all_rows(part: TableWeight) -> Tensor:
    return part.local.clone()


def _some_rows(rows: Tensor, part: TableWeight) -> Tensor:
    own, rows = part.store.block.rows, rows.to(part.device)
    return part.local[rows[(rows >= own.start) & (rows < own.stop)] - own.start]


def _products(queries: Tensor, part: TableWeight) -> Tensor:
    columns = part.store.block.columns
    return queries[:, columns.start : columns.stop].to(part.device) @ part.local.T
