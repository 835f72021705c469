"""What one training step does, before and after: operator calls, collectives and bytes."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..compiler.history import CompileLog
from ..planner import Plan
from ..tables.modules import table_modules
from ..tables.store import PLAIN
from ..tables.table import store_of, tables_of
from ..torch_internals import own_weight
from ..torch_internals.parallel import count_buckets
from .flow import Op

_FORWARD, _BACKWARD = 3, 2  # the collectives of one exchange


def count_step(
    model: nn.Module,
    graphs: Sequence[tuple[list[Op], list[Op]]],
    logs: Sequence[CompileLog],
    plan: Plan | None,
    ranks: Sequence[dict[str, Any]],
) -> dict[str, Any]:
    """`graphs`: those of the last call, as captured and after the passes."""
    eager = sum(log.eager_lookups for log in logs)
    sides = [[op for pair in graphs for op in pair[side] if op.kind == "call"] for side in (0, 1)]
    size = plan.world_size if plan else 1
    measured = [log.exchanged for log in logs if log.exchanged]
    trained = [p for p in model.parameters() if p.requires_grad]
    whole = [p for p in trained if store_of(p) is PLAIN]
    if size == 1:
        exchanges, sent = 0, 0
    elif measured:
        exchanges, sent = map(sum, zip(*measured))
    else:
        alone = sum(bool(t.status.eager_at) and t.store is not PLAIN for t in tables_of(model))
        exchanges = _exchanges(sides[1], alone, len(whole) < len(trained))
        sent = max(rank.get("bytes_sent", 0) for rank in ranks)
    sparse = {id(own_weight(module)) for _, module in table_modules(model) if module.sparse}
    buckets, reduced = zip(*(_all_reduces(parameters, sparse, size) for parameters in (trained, whole)))
    counts = {
        "lookups": [eager + sum(op.is_lookup for op in side) for side in sides],
        "operator_calls": [eager + len(side) for side in sides],
        "collectives": [buckets[0], buckets[1] + exchanges],
        "exchange_collectives": [0, exchanges],
        "bytes_exchanged": [0, sent],
        "bytes_all_reduced": reduced,
    }
    step = {key: dict(zip(("before", "after"), pair)) for key, pair in counts.items()}
    return {**step, "measured": bool(measured) or size == 1}


def _exchanges(calls: Sequence[Op], alone: int, trained: bool) -> int:
    """`alone`: the sharded tables that are looked up outside the graphs."""
    starts = [op for op in calls if op.name in ("send_ids", "look_up_alone")]
    # Unless the last one is known to be so, the ranks need one more all-to-all to agree on that.
    closing = bool(alone or (starts and starts[-1].row.arguments[0][-1] is not True))
    return (len(starts) + alone) * (_FORWARD + _BACKWARD * trained) + closing


def _all_reduces(parameters: Sequence[nn.Parameter], sparse: set[int], size: int) -> tuple[int, int]:
    """DDP's, and a rank's bytes in them on a ring. A sparse gradient has its own, of a size that varies."""
    if size == 1:
        return 0, 0
    dense = [p for p in parameters if id(p) not in sparse]
    count = count_buckets(dense) + len(parameters) - len(dense)
    return count, round(sum(p.numel() * p.itemsize for p in dense) * 2 * (size - 1) / size)
