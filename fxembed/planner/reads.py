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
        name = getattr(func, "__name__", "")
        name = (func.__self__.__name__ if name == "__get__" else name).strip("_")
        first, second = (arg if isinstance(arg, Tensor) else None for arg in (*args, None, None)[:2])
        is_view = name in TRANSPOSES or (name == "getitem" and isinstance(args[1], slice))
        if is_view and first is not None and first in self._views:
            self._views[result] = self._views[first]
        elif name in (*PRODUCTS, "linear") and second is not None and self._are_rows(second, name):
            self._logits[result] = table = self._views[second]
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

    def _are_rows(self, operand: Tensor, product: str) -> bool:
        return (
            operand in self._views and operand.dim() == 2 and (product == "linear" or operand.stride(0) == 1)
        )
