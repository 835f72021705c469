"""The steps of a regulariser, such as `c * w.square()`, put off until it is known that they are only summed.

A `Term` is a function of a table's weight, element by element, that has no memory. Its sum is taken a few
rows at a time, and leaves a `Penalty` for a gradient. Any other use makes it the tensor that it stands for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import torch_internals
from ..tables import watch
from ..tables.modules import why_not_weight
from ..tables.penalty import rows_to_a_chunk
from ..tables.snapshot import WeightSnapshot
from ..tables.table import table_of
from ..torch_internals.wrappers import wrapper
from ..utils.devices import is_capturing
from .penalty import Compute, of_weight

# The coefficient of each `|w|**k`, and with True, of each `sign(w) * |w|**k`.
Polynomial = dict[tuple[int, bool], float]
_WEIGHT: Polynomial = {(1, True): 1.0}
_HIGHEST = 4  # power

_SYNONYMS = {"absolute": "abs", "multiply": "mul", "rmul": "mul", "radd": "add"}
_SYNONYMS |= dict.fromkeys(["divide", "true_divide", "truediv"], "div")
STEPS = {"abs", "square", "pow", "mul", "div", "add"}
TOTALS = {"sum", "mean", "norm", "linalg_norm", "linalg_vector_norm"}
_FACTS = {"shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "size", "dim", "numel", "__len__"}


class _Formula(NamedTuple):
    weight: Tensor
    polynomial: Polynomial
    compute: Compute
    snapshot: WeightSnapshot | None = None  # None for the weight itself


class Term(Tensor):
    formula: _Formula
    computed: Tensor | None = None

    @classmethod
    @torch_internals.outside_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (func.__self__.__name__ if name == "__get__" else name) in _FACTS:
            with torch_internals.without_torch_function():
                return func(*args, **kwargs)
        if torch_internals.runs_for_real() and (result := defer(func, args, kwargs)) is not None:
            return result
        for leaf in torch_internals.tree_leaves((args, kwargs)):
            if type(leaf) is cls:
                leaf._materialize(name)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what passes the above by. Autograd then goes through the term's own node."""
        args, kwargs = torch_internals.tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def values_for(self, use: str) -> Tensor:
        return self._values()

    def _values(self) -> Tensor:
        if self.computed is None:
            assert self.formula.snapshot is not None
            self.computed = self.formula.compute(self.formula.snapshot.values)
        return self.computed

    def _materialize(self, use: str) -> None:
        weight, _, compute, snapshot = self.formula
        with torch.inference_mode(False), torch.enable_grad(), torch_internals.without_torch_function():
            if self.computed is None and snapshot is not None and snapshot.is_still(weight):
                real = compute(weight)
            else:
                real = of_weight(weight, compute, self._values, snapshot)
        torch_internals.become(self, real)
        watch.note_whole_read(weight, use)


def step_name(name: str) -> str:
    name = name[2:-2] if name.startswith("__") else name
    return _SYNONYMS.get(name, name)


def defer(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The result of a step or a total, on terms and tables' weights. None if it is neither."""
    name = step_name(getattr(func, "__name__", ""))
    if name not in STEPS and name not in TOTALS:
        return None
    with torch_internals.without_torch_function():
        operands = list(map(_operand, args))
        formulas = [operand for operand in operands if isinstance(operand, _Formula)]
        if not formulas or None in operands or any(isinstance(v, Tensor) for v in kwargs.values()):
            return None
        if is_capturing((weight := formulas[0].weight).device):  # its backward reads values on the host
            return None
        if any(f.weight is not weight or (f.snapshot and not f.snapshot.is_still(weight)) for f in formulas):
            return None
        if name in TOTALS:
            return _total(name, func, formulas[0], operands[1:], kwargs)
        return None if kwargs else _step(name, func, weight, operands, args)


def _operand(value: Any) -> _Formula | float | str | None:
    if type(value) is Term:
        return value.formula if value.computed is None else None
    if isinstance(value, nn.Parameter):
        if type(value) not in torch_internals.PLAIN_TYPES or not (value.requires_grad and table_of(value)):
            return None
        recast = value.dtype != torch.float32 and torch.is_autocast_enabled(value.device.type)
        return None if recast or why_not_weight(value) else _Formula(value, _WEIGHT, _itself)
    if isinstance(value, np.number) or (
        type(value) is Tensor and not value.dim() and not value.requires_grad
    ):
        value = value.item()
    return value if isinstance(value, int | float | str) else None


def _kept(scalar: Any) -> Any:
    return scalar.clone() if isinstance(scalar, Tensor) else scalar


def _itself(weight: Tensor) -> Tensor:
    return weight


def _step(name: str, func: Any, weight: Tensor, operands: list[Any], args: Any) -> Tensor | None:
    polynomial = _combine(name, *(o.polynomial if isinstance(o, _Formula) else o for o in operands))
    if not polynomial or max(polynomial)[0] > _HIGHEST:
        return None
    parts = [o.compute if isinstance(o, _Formula) else _kept(arg) for o, arg in zip(operands, args)]

    def compute(w: Tensor) -> Tensor:
        return func(*[part(w) if callable(part) else part for part in parts])

    def blank() -> Tensor:
        return wrapper(Term, weight.shape, weight.dtype, weight.device)

    snapshot = WeightSnapshot.of(weight, table_of(weight))  # type: ignore[arg-type]
    term: Any = of_weight(weight, compute, blank, snapshot)
    term.formula = _Formula(weight, polynomial, compute, snapshot)
    return term


def _combine(name: str, left: Any, right: Any = None, *more: Any) -> Polynomial | None:
    if name == "mul" and not isinstance(left, dict):
        left, right = right, left
    if not isinstance(left, dict) or more or isinstance(right, str):
        return None
    if name == "abs" and len(left) == 1:
        return {(power, False): abs(c) for (power, _), c in left.items()}
    if name == "square" or (name == "pow" and not isinstance(right, dict) and right in (1, 2, 3, 4)):
        result = left
        for _ in range(1, 2 if name == "square" else int(right)):
            result = _product(result, left)
        return result
    if isinstance(right, dict):
        if name == "add":
            return {key: left.get(key, 0) + right.get(key, 0) for key in left | right}
        return _product(left, right) if name == "mul" else None
    if name == "mul" or (name == "div" and right):
        return {key: c * right if name == "mul" else c / right for key, c in left.items()}
    return None


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for (j, odd), a in left.items():
        for (k, other_odd), b in right.items():
            result[j + k, odd != other_odd] += a * b
    return result


def _total(name: str, func: Any, formula: _Formula, rest: list[Any], kwargs: Any) -> Tensor | None:
    weight, polynomial, compute, snapshot = formula
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}

    def whole(w: Tensor) -> Tensor:
        return func(compute(w), *rest, **kwargs)

    if name in ("sum", "mean"):
        if rest or options or any(odd for _, odd in polynomial):
            return None
        share = 1 / weight.numel() if name == "mean" else 1
        slopes = [share * k * polynomial.get((k, False), 0) for k in range(1, _HIGHEST + 1)]
        return of_weight(
            weight, whole, lambda: _in_chunks(weight, whole, compute, share), snapshot, lambda _: slopes
        )
    orders = [*rest, *(options.pop(key) for key in ("p", "ord") if key in options)] or ["fro"]
    if len(orders) > 1 or options or compute is not _itself or (name == "linalg_norm" and orders != ["fro"]):
        return None  # with an order, `linalg.norm` of a matrix is another thing
    if (order := 2 if orders == ["fro"] else orders[0]) not in (1, 2, 3, 4):
        return None
    return of_weight(weight, whole, lambda: whole(weight), None, _slopes_of_norm(int(order)))


def _in_chunks(weight: Tensor, whole: Compute, compute: Compute, share: float) -> Tensor:
    if len(weight) <= (rows := rows_to_a_chunk(weight)):
        return whole(weight)
    total = weight.new_zeros((), dtype=torch.float64)  # a list of sums would keep the heap from being reused
    for chunk in weight.detach().split(rows):
        total += compute(chunk).sum(dtype=torch.float32)
    return (total * share).to(weight.dtype)


def _slopes_of_norm(order: int) -> Callable[[float], list[float]]:
    return lambda norm: [norm ** (1 - order) if norm and k == order else 0 for k in range(1, _HIGHEST + 1)]


_NAMES = {*STEPS, *TOTALS, *_SYNONYMS}
watch.READERS.update(dict.fromkeys([*_NAMES, *(f"__{name}__" for name in _NAMES)], defer))
