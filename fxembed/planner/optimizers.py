"""What an optimizer keeps for a table, and whether it can update single rows."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.optim import Optimizer

from ..utils.format import near


class State(NamedTuple):
    per_value: int  # numbers kept for each of the table's
    per_row: int = 0
    fused: bool = False  # otherwise it needs a dense gradient
    float32: bool = False  # otherwise its state has the table's dtype
    sweeps: bool = False  # whether the CPU kernel moves all rows of a float32 table with no dense gradient


_STATES = {
    "SGD": State(0, fused=True),
    "Adagrad": State(1, fused=True),
    "SparseAdam": State(2, fused=True),
    "RowWiseAdagrad": State(0, 1, fused=True, float32=True),
    "LazyAdam": State(2, fused=True, float32=True),
    "PartialRowWiseAdam": State(1, 1, fused=True, float32=True),
    "RMSprop": State(1),
    **dict.fromkeys(("Adam", "AdamW"), State(2, sweeps=True)),
    **dict.fromkeys(("Adamax", "NAdam", "RAdam", "Adadelta"), State(2)),
}


def state_of(optimizer: str | type[Optimizer] | Optimizer) -> State:
    """An optimizer that is not known is taken to keep as much as Adam, and to need a dense gradient."""
    if isinstance(optimizer, str):
        for name, state in _STATES.items():
            if name.lower() == optimizer.lower().replace("_", ""):
                return state
        raise ValueError(f"optimizer={optimizer!r} is not known. {near(optimizer, _STATES)}")
    kind = optimizer if isinstance(optimizer, type) else type(optimizer)
    if not issubclass(kind, Optimizer):
        raise TypeError(f"optimizer= takes an optimizer, its class or its name, but got {kind.__name__}.")
    state = _STATES.get(kind.__name__, State(2))
    if state.float32:
        return state
    groups: list[dict[str, Any]] = getattr(optimizer, "param_groups", [])
    more = sum(any(group.get(key) for group in groups) for key in ("momentum", "amsgrad", "centered"))
    decays = any(group.get("weight_decay") for group in groups)
    return State(
        state.per_value + more,
        fused=state.fused and not more and not decays,
        sweeps=state.sweeps and not more,
    )
