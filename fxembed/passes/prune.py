from torch import fx

from ..ops import resolve as steps
from ..ops.lookup import CheckIds
from .context import context_of
from .shard import calls_with_stores, expand


def prune(gm: fx.GraphModule) -> fx.GraphModule:
    """Map ids to rows before each batched call whose stores need that, as those of pruned tables do.

    Before:  outputs = batched_lookup(tables, ids, offsets, weights)
    After:   outputs = look_up_rows(map_ids(check_ids(tables, ids, offsets, weights)))

    Left to the `shard` pass: tables that ranks share, whose ids are mapped where they arrive. It always runs.
    """
    for node, stores in calls_with_stores(gm, context_of(gm)):
        if not any(store.group for store in stores):
            expand(gm, node, "check_ids", CheckIds, [(steps.map_ids,), (steps.look_up_rows,)])
    gm.recompile()
    return gm
