"""Values that change from call to call, for each of which Dynamo would compile another graph."""

import collections
from typing import Any

from torch import Tensor

from . import size_hint
from .dynamo import running
from .graph_breaks import break_graph

# How many values one place may have in all graphs: as a constant; as a symbol, which `math.exp` or formatting
# would fix again; and if it cannot be one.
_MOST_CONSTANTS, _MOST_SYMBOLS, _MOST_OTHERS = 2, 12, 5
_SIZED = (list, set, dict, collections.deque, collections.defaultdict, collections.Counter)


def install() -> None:
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables.builder import VariableBuilder
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    wrap, create_proxy = VariableBuilder._wrap, OutputGraph.create_proxy

    def wrap_or_generalise(self: Any, value: Any) -> Any:
        """A counter becomes a symbol. Code that reads a growing list, or ever new text, runs eagerly."""
        if (captured := running()) and type(value) in (int, float, str, *_SIZED):
            seen = captured.values_seen[self.source.name]
            seen.add(len(value) if type(value) in _SIZED else value)
            if len(seen) > (_MOST_SYMBOLS if type(value) in (int, float) else _MOST_OTHERS):
                break_graph(f"it reads a Python {type(value).__name__} that keeps changing")
            is_option = self.source.guard_source.is_unspecialized_builtin_nn_module()
            if type(value) is int and len(seen) > _MOST_CONSTANTS and not is_option:
                return self.wrap_symint(value, dynamism=DimDynamic.DYNAMIC)
        return wrap(self, value)

    def create_guarded_proxy(self: Any, kind: str, target: Any, args: Any, *more: Any, **options: Any) -> Any:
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

    VariableBuilder._wrap = wrap_or_generalise  # type: ignore[method-assign]
    OutputGraph.create_proxy = create_guarded_proxy  # type: ignore[method-assign]
