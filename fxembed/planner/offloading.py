"""Making room on GPUs, by leaving to the host the tables that are read least for their size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..tables.memory import cached_rows
from ..tables.placement import Kind
from . import hardware
from .costs import Costs
from .search import Candidate

Fixed = Mapping[str, tuple[Kind, str]]


def offloaded(costs: Costs, device: torch.device, to: Any) -> Costs:
    """On the CPU, files take none of the process's own memory."""
    (rows, width), ranks = costs.shape, costs.cluster.world_size
    on_a_gpu = min(cached_rows(rows // ranks, width) * ranks / max(rows, 1), 1.0)
    share = on_a_gpu if device.type != "cpu" else float(to == "cpu")
    return replace(costs, demand=replace(costs.demand, cached=share))


def offload_the_coldest(
    costs: Mapping[str, Costs],
    fixed: Fixed,
    movable: Sequence[str],
    device: torch.device,
    outcome: Candidate,
    choose: Callable[[Mapping[str, Costs], Fixed], Candidate],
) -> tuple[Candidate, dict[str, Costs], list[str]] | None:
    """An outcome that fits, with its costs and the tables that it moves.

    None if hosts like this lack room.
    """
    if device.type == "cpu" or not movable:
        return None
    costs, cluster, moved = dict(costs), costs[movable[0]].cluster, list[str]()
    sizes = {name: costs[name].memory(*costs[name].shape) for name in movable}
    waiting = sorted(
        movable, key=lambda name: (costs[name].demand.ids / sizes[name], -sizes[name]), reverse=True
    )
    room = hardware.usable_memory(torch.device("cpu"), cluster.ranks_per_host) * cluster.world_size
    while (excess := (outcome.memory - cluster.memory) * cluster.world_size) > 0:
        if not waiting:
            return None
        while waiting and excess > 0:
            moved.append(name := waiting.pop())
            costs[name] = offloaded(costs[name], device, "cpu")
            excess -= sizes[name] * (1 - costs[name].demand.cached)
        if sum(map(sizes.__getitem__, moved)) > room:
            return None
        kind: Kind = "row_wise" if cluster.world_size > 1 else "replicated"
        outcome = choose(costs, {**dict.fromkeys(moved, (kind, "no room on the devices")), **fixed})
    return outcome, costs, moved
