"""Changing what a batched call writes."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from ..ops.lookup import TableBatchedLookup
from ..ops.spec import Output


def module_of(call: Any) -> TableBatchedLookup:
    return call.graph.owning_module.get_submodule(call.target)


def lookup_behind(result: Any) -> int | None:
    """Its position in its batched call, if the node is one lookup's result just as it is."""
    call = result.args[0] if result.target is operator.getitem else None
    if getattr(call, "op", None) != "call_module" or not isinstance(module_of(call), TableBatchedLookup):
        return None
    output = module_of(call).outputs[result.args[1]]
    return output.lookups[0] if output.shape is None else None


def add_output(call: Any, output: Output) -> fx.Node:
    module = module_of(call)
    module.outputs = [*module.outputs, output]  # not in place: the report keeps the earlier stages' lists
    with call.graph.inserting_after(call):
        return call.graph.call_function(operator.getitem, (call, len(module.outputs) - 1))


def repeat_lookups(call: Any, chosen: Sequence[Any]) -> tuple[int, ...]:
    """Have the call do these of its lookups once more. Returns the positions of the repeats."""
    module, count = module_of(call), len(module_of(call).lookups)
    _keep_lookups(call, [*range(count), *chosen])
    return tuple(range(count, len(module.lookups)))


def drop_unread_outputs(call: Any) -> None:
    """Those whose nodes have been erased, and the lookups that no other output holds."""
    module = module_of(call)
    read = sorted({user.args[1] for user in call.users})
    outputs = [module.outputs[at] for at in read]
    kept = sorted(at for output in outputs for at in output.lookups)
    lookup_at, output_at = ({old: new for new, old in enumerate(olds)} for olds in (kept, read))
    _keep_lookups(call, kept)
    module.outputs = [o._replace(lookups=tuple(lookup_at[at] for at in o.lookups)) for o in outputs]
    for user in list(call.users):
        user.update_arg(1, output_at[user.args[1]])


def _keep_lookups(call: Any, positions: Sequence[int]) -> None:
    module, (tables, *inputs) = module_of(call), call.args
    module.lookups = [module.lookups[at] for at in positions]
    call.args = (tables, *([given[at] for at in positions] for given in inputs))
