from __future__ import annotations

from torch import fx

from ..pruning import lookup as steps
from ..sharding.tensor import Sharded
from .context import context_of
from .shard import batched_calls, expand


def prune(gm: fx.GraphModule) -> fx.GraphModule:
    """Map ids to rows before each batched call that has pruned tables.

    Before:  outputs = batched_lookup(tables, ids, offsets, weights)
    After:   outputs = look_up_rows(map_ids(check_ids(tables, ids, offsets, weights)))

    Left to the `shard` pass: tables that ranks share, whose ids are mapped where they arrive. It always runs.
    """
    context = context_of(gm)
    for node in batched_calls(gm):
        weights = [weight for weight in map(context.tensors.get, node.args[0]) if isinstance(weight, Sharded)]
        if weights and not any(weight.table.is_shared for weight in weights):
            expand(gm, node, "check_ids", steps.CheckIds, [(steps.map_ids,), (steps.look_up_rows,)])
    gm.recompile()
    return gm
