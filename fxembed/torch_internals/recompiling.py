"""Values that change from call to call, for each of which Dynamo would compile another graph."""

import collections
import re
from typing import Any

from torch import Tensor

from . import size_hint
from .dynamo import running
from .graph_breaks import break_graph
from .parallel import call_around

# How many values one place may have in all graphs: as a constant; as a symbol, which `math.exp` or formatting
# would fix again; as the length of a container that only grows; and otherwise.
_MOST_CONSTANTS, _MOST_SYMBOLS, _MOST_GROWTH, _MOST_OTHERS = 2, 12, 5, 24
_SIZED = (list, set, dict, collections.deque, collections.defaultdict, collections.Counter)


def install() -> None:
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables.builder import VariableBuilder
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    def wrap_or_generalise(wrap: Any, self: Any, value: Any) -> Any:
        """A counter becomes a symbol. Code that reads a growing list, or ever new text, runs eagerly."""
        if (captured := running()) and type(value) in (int, float, str, *_SIZED):
            seen = captured.values_seen[self.source.name]
            seen[len(value) if type(value) in _SIZED else value] = None
            most = _MOST_SYMBOLS if type(value) in (int, float) else _MOST_OTHERS
            if len(seen) > (_MOST_GROWTH if _grows(value, seen, self.source) else most):
                break_graph(f"it reads a Python {type(value).__name__} that keeps changing")
            is_option = self.source.guard_source.is_unspecialized_builtin_nn_module()
            if type(value) is int and len(seen) > _MOST_CONSTANTS and not is_option:
                return self.wrap_symint(value, dynamism=DimDynamic.DYNAMIC)
        return wrap(self, value)

    def create_guarded_proxy(
        create_proxy: Any, self: Any, kind: str, target: Any, args: Any, *more: Any, **options: Any
    ) -> Any:
        """Where a size of 1 is no case of its own, `squeeze` has to make it one."""
        if running() and args and str(getattr(target, "__name__", target)).startswith("squeeze"):
            tensor = args[0].node.meta.get("example_value")
            dims = [*args[1:], *(more[0] if more else options.get("kwargs", {})).values()]
            if isinstance(tensor, Tensor):
                is_named = len(dims) == 1 and type(dims[0]) is int and -tensor.dim() <= dims[0] < tensor.dim()
                for size in [tensor.shape[dims[0]]] if is_named else tensor.shape:
                    if size_hint(size) is not None:
                        bool(size == 1)
        return create_proxy(self, kind, target, args, *more, **options)

    def create_symbol_above_zero(create_symbol: Any, self: Any, val: Any, *args: Any, **options: Any) -> Any:
        """Such a symbol is taken to be positive, yet nothing would keep a size of 0 from its graph."""
        if not (running() and options.get("do_not_specialize_zero_one") and options.get("positive", True)):
            return create_symbol(self, val, *args, **options)
        symbol = create_symbol(self, val, *args, **{**options, "do_not_specialize_zero_one": val != 0})
        if (bounds := self.var_to_range.get(symbol)) is not None and symbol.is_positive and bounds.lower < 1:
            self.var_to_range[symbol] = type(bounds)(1, bounds.upper)
        return symbol

    call_around(ShapeEnv, "create_symbol", create_symbol_above_zero)
    call_around(VariableBuilder, "_wrap", wrap_or_generalise)
    call_around(OutputGraph, "create_proxy", create_guarded_proxy)


def _grows(value: Any, lengths: dict[Any, None], source: Any) -> bool:
    """Whether it is a container that is no argument, and has only ever become longer."""
    is_kept = type(value) in _SIZED and not re.fullmatch(r"L\['\w+'\](\[[^]]*\])*", source.name)
    return is_kept and all(type(length) is int for length in lengths) and list(lengths) == sorted(lengths)
