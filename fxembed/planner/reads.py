"""Telling, as an example batch runs, a table's products with queries from other reads of its weight."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..passes.scoring.logits import ENDS, PRODUCTS, STEPS, TRANSPOSES
from ..torch_internals import tree_leaves


class Reads:
    """It goes by the functions' names, so it only foresees what the `scoring` pass will do."""

    def __init__(self, weights: Mapping[str, Tensor], traffic: dict[str, Counter[str]]) -> None:
        self.direct: set[str] = set()
        self._traffic = traffic
        self._views = WeakIdKeyDictionary({weight: name for name, weight in weights.items()})
        self._logits = WeakIdKeyDictionary()

    def follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, first = _name(func), args[0] if args and isinstance(args[0], Tensor) else None
        is_view = name in TRANSPOSES or (name == "getitem" and isinstance(args[1], slice))
        if is_view and first is not None and first in self._views:
            self._views[result] = self._views[first]
        elif self.is_a_product(func, args):
            self._logits[result] = table = self._views[args[1]]
            self._traffic.setdefault(table, Counter())["queries"] += result.shape[:-1].numel()
            self.note((args[0], args[2:], kwargs))
        elif name in ENDS or name in STEPS:
            for table in self.note((args, kwargs), False) if isinstance(result, Tensor) else ():
                if name in STEPS:
                    self._logits[result] = table
        else:
            self.note((args, kwargs))

    def note(self, values: Any, needs_them_whole: bool = True) -> list[str]:
        """Something uses these. Returns the tables whose logits are among them."""
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
        self.direct.update(self._views[tensor] for tensor in tensors if tensor in self._views)
        tables = [self._logits[tensor] for tensor in tensors if tensor in self._logits]
        for table in tables if needs_them_whole else ():
            self._traffic[table]["gathered"] = 1
        return tables

    def is_a_product(self, func: Any, args: Any) -> bool:
        if (name := _name(func)) not in (*PRODUCTS, "linear") or len(args) < 2 or args[1] not in self._views:
            return False
        return args[1].dim() == 2 and (name == "linear" or args[1].stride(0) == 1)


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return (func.__self__.__name__ if name == "__get__" else name).strip("_")
