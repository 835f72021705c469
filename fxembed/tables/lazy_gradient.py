"""A table's gradient as backward leaves it, in pieces; and materializing a real tensor from those."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .. import torch_internals
from ..kernels.interface import ADD, NO_PADDING, Backend, BagGradients, Piece, Rule, Target, sum_of_bags
from ..kernels.reference import occurrences
from ..utils.devices import is_capturing, refuse_capture
from ..utils.reasons import Reason
from . import graphed
from .penalty import Penalty
from .table import TableStatus

adding = threading.RLock()  # backward may run in several threads
_FEW_PASSES, _FEW_VALUES, _VALUES_TO_A_PASS = 4, 2**20, 2**15  # the last stands for Python's objects


class Rows(NamedTuple):
    """A matrix whose rows are all alike, but for a few."""

    ids: Tensor  # of those few, ascending
    values: Tensor  # theirs, and then one row that stands for all the others


@dataclass(eq=False, slots=True)
class LazyGradient:
    """What all aliases of one gradient share. It is the sum of its pieces and its penalty."""

    status: TableStatus
    backend: Backend
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    sparse: bool  # torch would have made a COO tensor
    pieces: list[Piece]
    # The pieces whose rows count as looked up even where their gradient is zero, unless that is all.
    listed: list[Piece] | None = None
    materialized: Tensor | None = None  # once it is set, it is the gradient and `pieces` only lists the ids
    penalty: Penalty | None = None
    summed: Rows | None = None  # the memory of its only piece, once an edit has needed that
    # For what is computed from a gradient, such as `isfinite`: it has no pieces, and `summed` is all of it.
    is_filled: bool = False
    # Since its pieces were last summed: how many gradients were added, and how many values those keep alive.
    passes: int = 0
    kept: int = 0
    dropped: int = 0  # ids that summing has taken out of its pieces
    is_graphed: bool = False  # see `graphed`

    def is_lazy(self) -> bool:
        return self.materialized is None and not self.is_filled

    def materialize(self, why: Reason | None = None) -> Tensor:
        with adding:
            if self.materialized is None:
                materialize_all([self], why)
        assert self.materialized is not None
        return self.materialized

    def can_take(self, other: LazyGradient) -> bool:
        alike = (self.shape, self.dtype, self.device) == (other.shape, other.dtype, other.device)
        return alike and self.is_lazy()

    def add(self, other: LazyGradient) -> bool:
        """Take over another's pieces. Returns whether all were then summed, to keep the memory bounded."""
        if self.listed is not None or other.listed is not None:
            self.listed = [*self.listed_pieces(), *other.listed_pieces()]
        self.pieces, self.sparse, self.summed = self.pieces + other.pieces, self.sparse and other.sparse, None
        self.passes, self.dropped = self.passes + 1, self.dropped + other.dropped
        self.kept += _VALUES_TO_A_PASS + sum(
            g.bags.layout.sizes[1] + 2 * g.bags.ids.numel() for g in dict(other.pieces)
        )
        if self.passes < _FEW_PASSES or self.kept < max(self.shape.numel(), _FEW_VALUES):
            return False
        if is_capturing(self.device):
            return False
        if self.listed is not None:  # only its ids are read
            ids = self.ids(only_listed=True).unique()
            self.listed = [self.piece(ids, torch.zeros(len(ids), 1, device=self.device))]
        self.rows()
        self.summed, self.passes, self.kept = None, 0, 0
        return True

    def listed_pieces(self) -> list[Piece]:
        return self.pieces if self.listed is None else self.listed

    def clear(self) -> None:
        self.pieces, self.listed, self.penalty, self.summed = [], None, None, None
        self.passes = self.kept = self.dropped = 0
        if is_capturing(self.device):
            graphed.note(self)

    def fits(self, tensor: Tensor) -> bool:
        """Whether a kernel may write to the tensor as to one like this gradient."""
        alike = tensor.shape == self.shape and tensor.dtype is self.dtype and tensor.device == self.device
        return alike and tensor.is_contiguous() and not tensor.is_neg()

    def values(self) -> list[Tensor]:
        """Scaling these scales the gradient."""
        values = [gradients.of(index) for gradients, index in self.pieces]
        return values if self.penalty is None else [*values, self.penalty.slopes]

    def live_pieces(self, as_sparse: bool = False) -> list[Piece] | None:
        """The gradient as pieces for an update kernel, or None if it has become a dense matrix.

        `as_sparse`: of such a matrix, take the rows that were looked up.
        """
        if self.materialized is None and not self.is_filled:
            return self.pieces
        if not (matrix := self.materialize()).is_sparse:
            return [self.piece(ids := self.ids().unique(), matrix[ids])] if as_sparse else None
        if matrix.sparse_dim() != 1:
            return None
        (ids,), values = torch_internals.sparse_parts(matrix)
        return [self.piece(ids, values)]

    def piece(self, ids: Tensor, values: Tensor) -> Piece:
        """One for this table, from a row of values for each id."""
        offsets = torch.arange(len(ids) + 1, device=self.device)
        return sum_of_bags(self.shape[0], ids.contiguous(), offsets, None, values.float().contiguous())

    def ids(self, only_listed: bool = False) -> Tensor:
        """Those that its lookups had, but for padding."""
        ids = self.ids_in_place(only_listed)
        return ids[ids != NO_PADDING]

    def ids_in_place(self, only_listed: bool = False) -> Tensor:
        """The same with NO_PADDING for padding, so that the host knows their number without a wait."""
        parts = [torch.empty(0, dtype=torch.int64, device=self.device)]
        for gradients, index in self.listed_pieces() if only_listed else self.pieces:
            ids, padding = gradients.bags.of(index)[0], gradients.bags.layout.features[index].padding
            parts.append(ids if padding == NO_PADDING else ids.masked_fill(ids == padding, NO_PADDING))
        return torch.cat(parts)

    @torch_internals.outside_dynamo
    def rows(self) -> Rows:
        """The sum of its pieces, which from now on is its only piece."""
        if self.summed is None:
            self.backend.check()
            refuse_capture(self.device, "editing a table's gradient needs its number of rows. Clip by norm")
            ids = (given := self.ids_in_place())[given != NO_PADDING].unique()
            self.dropped += len(given) - len(ids)
            values = self.at_rows(torch.cat([ids, ids.new_full((1,), self.shape[0])]))
            self.summed, self.pieces = Rows(ids, values), [self.piece(ids, values[:-1])]
        return self.summed

    def chunks(self, weights: Tensor | None = None) -> Iterator[tuple[int, Tensor]]:
        """For one with a penalty: as `Penalty.chunks`, with the pieces added."""
        assert self.penalty is not None
        ids, values = self.rows()
        on_host = ids.cpu().numpy()
        for start, chunk in self.penalty.chunks(weights):
            within = slice(*on_host.searchsorted([start, start + len(chunk)]))
            yield start, chunk.index_add_(0, ids[within] - start, values[within])

    def norm(self, order: float, dtype: torch.dtype) -> Tensor:
        working = torch.promote_types(dtype, torch.float32)
        if self.penalty is None:
            return vector_norm(self._nonzero_rows(), order, dtype=working).to(dtype)
        both = torch.zeros(2, dtype=torch.float64, device=self.device)  # the norm so far, and a chunk's
        for _, chunk in self.chunks():
            both[1] = vector_norm(chunk, order, dtype=working)
            both[0] = vector_norm(both, order)
        return both[0].to(dtype)

    @torch_internals.outside_dynamo
    def _nonzero_rows(self) -> Tensor:
        """A matrix that has the gradient's nonzero rows, in some order, and no more rows than ids."""
        if len(ids := self.ids_in_place()) < self.shape[0]:
            return self.at_rows(ids.sort().values) if len(ids) else self._sum(1, [])
        return self._sum(self.shape[0], self.pieces)

    def at_rows(self, rows: Tensor) -> Tensor:
        """The gradient at `rows`, which ascend and include all of `ids()`. A repeat gets zeros."""
        pieces = []
        for gradients, index in self.pieces if len(rows) else ():
            ids, offsets, weights = gradients.bags.of(index)
            padding = gradients.bags.layout.features[index].padding
            renumbered = torch.searchsorted(rows, ids).masked_fill_(ids == padding, NO_PADDING)
            pieces.append(sum_of_bags(len(rows), renumbered, offsets, weights, gradients.of(index)))
        return self._sum(len(rows), pieces)

    def _sum(self, rows: int, pieces: Sequence[Piece]) -> Tensor:
        matrix = torch.zeros(rows, self.shape[1], dtype=torch.float32, device=self.device)
        if pieces:
            self.backend.update(Rule.SGD, [Target(matrix, pieces, ADD)])
        return matrix


class CallGradient:
    """The gradients of all of a batched call's tables, from one backward pass.

    `blanks` are those without their values: in place of a piece, each has the index of its feature.
    """

    def __init__(self, blanks: Sequence[Any], gradients: BagGradients) -> None:
        self.blanks, self.gradients = blanks, gradients
        # Gives what holds its tensors for the next backward pass to use again, for as long as that may.
        self.spares: Callable[[], Any] = lambda: None

    def lazy_at(self, place: int) -> LazyGradient:
        b, gradients = self.blanks[place], self.gradients
        pieces = [(gradients, index) for index in b.pieces]
        listed = None if b.listed is None else [(gradients, index) for index in b.listed]
        return LazyGradient(b.status, b.backend, b.shape, b.dtype, b.device, b.sparse, pieces, listed)

    def stop_reuse(self) -> None:
        if (spares := self.spares()) is not None:
            self.spares = lambda: None
            spares.release()


@torch_internals.outside_dynamo
def materialize_all(gradients: Iterable[LazyGradient], why: Reason | None = None) -> None:
    """Give each gradient the tensor that torch's own backward would have made."""
    dense: dict[tuple[Backend, torch.device], list[LazyGradient]] = defaultdict(list)
    for lazy in gradients:
        if lazy.sparse or torch_internals.backward_number() < 0:  # after a bad id, the kernel adds nothing
            lazy.backend.check()
        lazy.status.dense_because = why or lazy.status.dense_because
        if lazy.is_filled:
            ids, values = lazy.rows()
            lazy.materialized = values[-1].repeat(lazy.shape[0], 1).index_copy_(0, ids, values[:-1])
        elif lazy.sparse:
            empty = torch.zeros(0, lazy.shape[1], device=lazy.device)
            ids, values = occurrences(lazy.pieces) if lazy.pieces else (empty[:, 0].long(), empty)
            lazy.materialized = torch.sparse_coo_tensor(
                ids[None], values.to(lazy.dtype), lazy.shape, check_invariants=False
            )
        else:
            dense[lazy.backend, lazy.device].append(lazy)
    for (backend, _), group in dense.items():
        sums = [_before_pieces(lazy) for lazy in group]
        backend.update(Rule.SGD, [Target(total, lazy.pieces, ADD) for total, lazy in zip(sums, group)])
        for total, lazy in zip(sums, group):
            lazy.materialized, lazy.penalty = total.to(lazy.dtype), None


def _before_pieces(lazy: LazyGradient) -> Tensor:
    if lazy.penalty is None:
        return torch.zeros(lazy.shape, dtype=torch.float32, device=lazy.device)
    matrix = torch.empty(lazy.shape, dtype=torch.float32, device=lazy.device)
    for start, chunk in lazy.penalty.chunks():
        matrix[start : start + len(chunk)] = chunk
    return matrix
