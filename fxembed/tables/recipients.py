"""Giving all of a batched call's tables their `.grad` at once, with no Python code for each of them."""

import operator
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import repeat
from typing import Any

from torch import Tensor

from ..kernels.interface import BagGradients
from ..torch_internals.ownership import references
from ..torch_internals.wrappers import wrapper
from ..utils.traverse import picker
from .gradient import RowGradient, gradients_of, set_gradients
from .lazy_gradient import CallGradient, LazyGradient, adding
from .table import Table
from .watch import UNWATCHED

_MOST_KEPT = 1 << 21  # values of a call's gradient, which spare tensors keep alive after `zero_grad`
_requires_grad = operator.attrgetter("requires_grad")


class Recipients:
    """The trained tables of a call, which are at these `places` among all. `blanks`: see `CallGradient`.

    Making and freeing a tensor costs more than all else that a step does for a table. So those of one step
    serve the next, if nothing has used them or still refers to them. The `first` table keeps them.
    """

    def __init__(self, places: Sequence[int], blanks: Sequence[LazyGradient], first: Table) -> None:
        self.among, self.blanks, self._first = picker(places), blanks, weakref.ref(first)
        self.has_sparse = any(blank.sparse for blank in blanks)
        self.unhooked_at = -1  # `hooks_registered` when none of them last had a hook

    def take(self, weights: Sequence[Tensor], gradients: BagGradients) -> bool:
        """False, with nothing changed, unless they are plain parameters that have no gradient yet."""
        if not UNWATCHED.keys() >= set(map(type, weights)) or not all(map(_requires_grad, weights)):
            return False
        with adding:
            if (first := self._first()) is None or any(
                map(operator.is_not, gradients_of(weights), repeat(None))
            ):
                return False
            try:
                set_gradients(weights, self._tensors(first, gradients))
            except RuntimeError:  # one has been converted since its lookup
                set_gradients(weights, repeat(None))
                return False
        return True

    def _tensors(self, first: Table, gradients: BagGradients) -> list[RowGradient]:
        spares, bags = first.spares, gradients.bags
        is_small = bags.layout.sizes[1] + 2 * bags.ids.numel() <= _MOST_KEPT
        if is_small and spares and spares.shared.blanks is self.blanks and spares.are_idle():
            spares.shared.gradients = gradients
            return spares.tensors
        shared = CallGradient(self.blanks, gradients)
        tensors = [wrapper(RowGradient, blank.shape, blank.dtype, blank.device) for blank in self.blanks]
        deque(map(_set_shared, tensors, repeat(shared)), 0)
        deque(map(_set_place, tensors, range(len(tensors))), 0)
        first.spares = _Spares(shared, tensors, first) if is_small else None
        return tensors


class _Spares:
    def __init__(self, shared: CallGradient, tensors: list[RowGradient], keeper: Table) -> None:
        self.shared, self.tensors, self._keeper = shared, tensors, weakref.ref(keeper)
        self._idle, shared.spares = references(tensors), weakref.ref(self)

    def are_idle(self) -> bool:
        return references(self.tensors) == self._idle

    def release(self) -> None:
        if (keeper := self._keeper()) is not None and keeper.spares is self:
            keeper.spares = None


_slots: Any = vars(RowGradient)
_set_shared, _set_place = _slots["shared"].__set__, _slots["place"].__set__
