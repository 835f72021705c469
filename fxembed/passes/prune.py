from __future__ import annotations

from torch import fx

from ..ops.lookup import CheckIds
from ..stores.pruned import lookup as steps
from .context import context_of
from .shard import expand, sharded_calls


def prune(gm: fx.GraphModule) -> fx.GraphModule:
    """Map ids to rows before each batched call that has pruned tables.

    Before:  outputs = batched_lookup(tables, ids, offsets, weights)
    After:   outputs = look_up_rows(map_ids(check_ids(tables, ids, offsets, weights)))

    Left to the `shard` pass: tables that ranks share, whose ids are mapped where they arrive. It always runs.
    """
    for node, weights in sharded_calls(gm, context_of(gm)):
        if not any(weight.table.is_shared for weight in weights):
            expand(gm, node, "check_ids", CheckIds, [(steps.map_ids,), (steps.look_up_rows,)])
    gm.recompile()
    return gm
