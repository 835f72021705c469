"""A table's gradient as backward leaves it, in pieces; and materializing a real tensor from those."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import torch_internals
from ..kernels.interface import ADD, NO_PADDING, Backend, Piece, Rule, Target, sum_of_bags
from ..kernels.reference import occurrences
from ..utils.reasons import Reason
from .table import TableStatus


@dataclass(eq=False, slots=True)
class LazyGradient:
    """What all aliases of one gradient share."""

    status: TableStatus
    backend: Backend
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    sparse: bool  # torch would have made a COO tensor
    pieces: list[Piece]
    materialized: Tensor | None = None  # once it is set, it is the gradient and `pieces` only lists the ids

    def materialize(self, why: Reason | None = None) -> Tensor:
        if self.materialized is None:
            materialize_all([self], why)
        assert self.materialized is not None
        return self.materialized

    def fits(self, tensor: Tensor) -> bool:
        """Whether a kernel may write to the tensor as to one like this gradient."""
        alike = tensor.shape == self.shape and tensor.dtype is self.dtype and tensor.device == self.device
        return alike and tensor.is_contiguous()

    def values(self) -> list[Tensor]:
        return [gradients.of(index) for gradients, index in self.pieces]

    def live_pieces(self, as_sparse: bool = False) -> list[Piece] | None:
        """The gradient as pieces for an update kernel, or None if it has become a dense matrix.

        `as_sparse`: of such a matrix, take the rows that were looked up.
        """
        if self.materialized is None:
            return self.pieces
        if as_sparse and not self.materialized.is_sparse:
            offsets = torch.arange(len(ids := self.ids().unique()) + 1, device=self.device)
            return [sum_of_bags(self.shape[0], ids, offsets, None, self.materialized[ids].float())]
        if not self.materialized.is_sparse or self.materialized.sparse_dim() != 1:
            return None
        (ids,), values = torch_internals.sparse_parts(self.materialized)
        offsets = torch.arange(len(ids) + 1, device=self.device)
        return [sum_of_bags(self.shape[0], ids.contiguous(), offsets, None, values.float().contiguous())]

    def ids(self) -> Tensor:
        """Those that its lookups had, but for padding."""
        parts = [torch.empty(0, dtype=torch.int64, device=self.device)]
        for gradients, index in self.pieces:
            ids = gradients.bags.of(index)[0]
            parts.append(ids[ids != gradients.bags.layout.features[index].padding])
        return torch.cat(parts)

    @torch_internals.outside_dynamo
    def nonzero_rows(self) -> Tensor:
        """A matrix that has the gradient's nonzero rows, in some order, and no more rows than ids."""
        if sum(len(gradients.bags.of(index)[0]) for gradients, index in self.pieces) < self.shape[0]:
            return self.at_rows(ordered) if len(ordered := self.ids().sort().values) else self._sum(1, [])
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


@torch_internals.outside_dynamo
def materialize_all(gradients: Iterable[LazyGradient], why: Reason | None = None) -> None:
    """Give each gradient the tensor that torch's own backward would have made."""
    dense: dict[tuple[Backend, torch.device], list[LazyGradient]] = defaultdict(list)
    for lazy in gradients:
        lazy.backend.check()
        lazy.status.dense_because = why or lazy.status.dense_because
        if lazy.sparse:
            empty = torch.zeros(0, lazy.shape[1], device=lazy.device)
            ids, values = occurrences(lazy.pieces) if lazy.pieces else (empty[:, 0].long(), empty)
            lazy.materialized = torch.sparse_coo_tensor(
                ids[None], values.to(lazy.dtype), lazy.shape, check_invariants=False
            )
        else:
            dense[lazy.backend, lazy.device].append(lazy)
    for (backend, device), group in dense.items():
        sums = [torch.zeros(lazy.shape, dtype=torch.float32, device=device) for lazy in group]
        backend.update(Rule.SGD, [Target(total, lazy.pieces, ADD) for total, lazy in zip(sums, group)])
        for total, lazy in zip(sums, group):
            lazy.materialized = total.to(lazy.dtype)
