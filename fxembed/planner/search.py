"""Choosing the placements: which tables to shard, in how many parts, and on which ranks."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..tables.placement import KINDS, Kind, Placement
from .costs import Cluster, Costs, Ledger

SMALL = 2**18  # bytes of weights, up to which a predicted saving is within the model's error
BALANCE = 1.1  # a rank may hold this much of the mean,
SLACK = 4e6  # or this many bytes more than it,
FINEST = 16  # or one part in so many of the largest table
PRICE = 1.1  # balance may make a step take this many times as long as the fastest found
_SPLITS: tuple[Kind, ...] = ("row_wise", "column_wise")


class Sharding(NamedTuple):
    kind: Kind
    parts: int
    reason: str
    fixed: bool = False


class Candidate(NamedTuple):
    placements: dict[str, Placement]
    reasons: dict[str, str]
    memory: int  # of the fullest rank
    seconds: float  # of the slowest


def search(tables: Mapping[str, Costs], fixed: Mapping[str, tuple[Kind, str]], cluster: Cluster) -> Candidate:
    """The preferred outcome, unless another is much faster. If none fits, the one that needs least memory."""
    outcomes = _outcomes(tables, fixed, cluster)
    free = {name: costs for name, costs in tables.items() if name not in fixed}
    for kind in KINDS if free and cluster.world_size > 1 else ():
        fastest = min((each.seconds for each in outcomes if each.memory <= cluster.memory), default=math.inf)
        if sum(_mean_seconds(costs, _as_given(costs, kind, "")) for costs in free.values()) < fastest:
            alike = dict.fromkeys(free, (kind, "faster with all tables alike"))
            found = _outcomes(tables, {**fixed, **alike}, cluster)
            outcomes += [each for each in found if each.memory <= cluster.memory]
    if not (fitting := [outcome for outcome in outcomes if outcome.memory <= cluster.memory]):
        return min(outcomes, key=lambda outcome: (outcome.memory, outcome.seconds))
    fastest = min(outcome.seconds for outcome in fitting)
    near = [outcome for outcome in fitting if outcome.seconds <= PRICE * fastest]
    return near[0] if near[0] is fitting[0] else min(near, key=lambda outcome: outcome.memory)


def _outcomes(
    tables: Mapping[str, Costs], fixed: Mapping[str, tuple[Kind, str]], cluster: Cluster
) -> list[Candidate]:
    """The preferred come first."""
    given = {name: _as_given(tables[name], kind, reason) for name, (kind, reason) in fixed.items()}
    free = {name: costs for name, costs in tables.items() if name not in fixed}
    if cluster.world_size == 1:
        alone = dict.fromkeys(free, Sharding("replicated", 1, "there is one rank"))
        return [_pack(tables, given | alone, cluster, cluster.memory)]

    choices = given | _choose(free, cluster)
    short = Sharding("table_wise", 1, "no room to replicate")
    needed = sum(_mean_memory(tables[name], choice, BALANCE) for name, choice in choices.items())
    needed += sum(costs.demand.map_bytes for costs in tables.values())
    for name in sorted(free, key=lambda name: -free[name].replicated_memory):
        if needed > cluster.memory and choices[name].kind == "replicated":
            needed += _mean_memory(free[name], short, BALANCE) - free[name].replicated_memory
            choices[name] = short
    limit = min(cluster.memory, _balanced_limit(tables, choices))
    outcomes = [_pack(tables, choices, cluster, limit)]
    looser = [_pack(tables, choices, cluster, cluster.memory)]
    if looser[0].seconds < outcomes[0].seconds / PRICE:  # less balance is faster: how much less will do?
        limits = (limit * factor for factor in (1.1, 1.25, 1.5, 2, 3, 5))
        looser += [_pack(tables, choices, cluster, each) for each in limits if each < looser[0].memory]
    looser = [outcome for outcome in looser if outcome.memory <= cluster.memory]

    if any(choices[name].kind != "replicated" for name in free):
        spare = Sharding("replicated", 1, "no gain after latency")
        spared = {name: spare for name in free if choices[name].kind != "replicated"}
        outcomes.append(_pack(tables, choices | spared, cluster, cluster.memory))
    outcomes.sort(key=lambda outcome: outcome.seconds)
    if any(outcome.memory <= cluster.memory for outcome in outcomes):
        return outcomes + looser

    # These do not depend on `cluster.memory`, so what the smaller needs is enough for a second try.
    choices = given | dict.fromkeys(free, short)
    mean = sum(_mean_memory(tables[n], choice) + tables[n].demand.map_bytes for n, choice in choices.items())
    tight = [_pack(tables, choices, cluster, limit) for limit in (_balanced_limit(tables, choices), mean)]
    return sorted(tight, key=lambda outcome: outcome.seconds) + looser


def _as_given(costs: Costs, kind: Kind, reason: str) -> Sharding:
    parts = min(costs.cluster.world_size, costs.length(kind)) if kind in _SPLITS else 1
    return Sharding(kind, parts, reason, True)


def _choose(tables: Mapping[str, Costs], cluster: Cluster) -> dict[str, Sharding]:
    """By time alone. A part costs its share of the mean load, and all that it stands out above that mean."""
    world_size = cluster.world_size
    whole = {name: costs.load(*costs.shape) / world_size for name, costs in tables.items()}
    mean = sum(
        s for name, s in whole.items() if s + tables[name].shared_seconds(1) < tables[name].replicated_seconds
    )
    counts = np.unique(np.geomspace(1, world_size, 24).round())
    choices = {}
    for name, costs in tables.items():
        if math.prod(costs.shape) * costs.demand.value_bytes <= SMALL:
            choices[name] = Sharding("replicated", 1, "too small to gain")
            continue
        best, choices[name] = costs.replicated_seconds, Sharding("replicated", 1, "cheaper than sharding")
        for kind in _SPLITS:
            parts = counts[counts <= costs.length(kind)]
            load = costs.load(*costs.part(kind, np.ceil(costs.length(kind) / parts)))
            seconds = costs.shared_seconds(parts) + load * parts / world_size + np.maximum(load - mean, 0)
            if seconds.min() < best:
                best, count = seconds.min(), int(parts[seconds.argmin()])
                choices[name] = (
                    Sharding(kind, count, "split to spread its load")
                    if count > 1
                    else Sharding("table_wise", 1, "cheaper than replicating")
                )
    return choices


def _mean_seconds(costs: Costs, choice: Sharding) -> float:
    if choice.kind == "replicated":
        return costs.replicated_seconds
    load = costs.load(*costs.part(choice.kind, costs.length(choice.kind) / choice.parts))
    return costs.shared_seconds(choice.parts) + load * choice.parts / costs.cluster.world_size


def _mean_memory(costs: Costs, choice: Sharding, factor: float = 1) -> float:
    if choice.kind == "replicated":
        return costs.replicated_memory
    part = costs.part(choice.kind, costs.length(choice.kind) / choice.parts)
    return factor * choice.parts * costs.memory(*part) / costs.cluster.world_size


def _balanced_limit(tables: Mapping[str, Costs], choices: Mapping[str, Sharding]) -> float:
    replicated = mean = finest = 0.0
    for name, choice in choices.items():
        costs = tables[name]
        replicated += costs.demand.map_bytes
        if choice.kind == "replicated":
            replicated += costs.replicated_memory
        else:
            mean += _mean_memory(costs, choice)
            finest = max(finest, costs.memory(*costs.shape) / FINEST)
    return replicated + max(BALANCE * mean, mean + SLACK, BALANCE * finest)


def _pack(
    tables: Mapping[str, Costs], choices: Mapping[str, Sharding], cluster: Cluster, limit: float
) -> Candidate:
    """Largest first, give each table to the least loaded ranks that stay under the limit, or split it."""
    ledger = Ledger(cluster, (costs.demand for costs in tables.values()))
    placements, reasons = {}, {name: choice.reason for name, choice in choices.items()}
    sizes = {}
    for name, costs in tables.items():
        kind, count, *_ = choices[name]
        if kind == "replicated":
            placements[name] = Placement(kind, costs.shape)
            ledger.add(costs, placements[name])
        else:
            part = costs.part(kind, costs.length(kind) / count)
            sizes[name] = np.array([costs.memory(*part), costs.load(*part)])
    total = sum(size * choices[name].parts for name, size in sizes.items()) + 1e-30
    # Those that are split for their load go early, while all ranks still have room for a part.
    turns = {name: (not choices[name].fixed, choices[name].parts == 1) for name in sizes}
    for name in sorted(sizes, key=lambda name: (turns[name], -(sizes[name] / total).max())):
        costs, choice = tables[name], choices[name]
        placement = _evenly(costs, choice, ledger, limit)
        if placement is None:
            options = [_by_room(costs, kind, ledger.memory, limit) for kind in _SPLITS]
            placement = min(options, key=lambda option: _rate(costs, option, ledger, limit))
            if placement.kind != "table_wise":
                reasons[name] = "split to balance memory"
        placements[name] = placement
        ledger.add(costs, placement)
    in_order = {name: placements[name] for name in tables}
    return Candidate(in_order, reasons, int(ledger.memory.max()), ledger.seconds.max())


def even_cuts(length: int, parts: int) -> tuple[int, ...]:
    return tuple(length * i // parts for i in range(parts + 1))


def _evenly(costs: Costs, choice: Sharding, ledger: Ledger, limit: float) -> Placement | None:
    kind, parts, length = choice.kind, choice.parts, costs.length(choice.kind)
    over = np.maximum(ledger.memory + costs.memory(*costs.part(kind, -(-length // parts))) - limit, 0)
    ranks = np.lexsort((ledger.memory, ledger.seconds, over))[:parts]
    if over[ranks].any() and not choice.fixed:
        return None
    return Placement(kind, costs.shape, tuple(np.sort(ranks).tolist()), even_cuts(length, parts))


def _by_room(costs: Costs, kind: Kind, used: Any, limit: float) -> Placement:
    """On the fewest ranks that have room for it, or else on any, so that those end up equally full."""
    length, base = costs.length(kind), costs.memory(*costs.part(kind, 0))
    unit = costs.memory(*costs.part(kind, 1)) - base
    ranks = np.argsort(used, kind="stable")[:length]
    floors = (used[ranks] + base) / unit  # all in rows, or in columns
    room = np.floor(np.maximum(limit / unit - floors, 0)).cumsum()
    floors = floors[: np.searchsorted(room, length) + 1]
    level = ((floors.cumsum() + length) / np.arange(1, len(floors) + 1)).min()
    lengths = np.floor(np.maximum(level - floors, 0)).astype(np.int64)
    lengths[np.argsort(floors + lengths, kind="stable")[: length - lengths.sum()]] += 1
    held = sorted((rank, part) for rank, part in zip(ranks.tolist(), lengths.tolist()) if part)
    if len(held) == 1:
        return Placement("table_wise", costs.shape, (held[0][0],), (0, costs.shape[0]))
    holders, parts = zip(*held)
    return Placement(kind, costs.shape, holders, (0, *np.cumsum(parts).tolist()))


def _rate(costs: Costs, placement: Placement, ledger: Ledger, limit: float) -> tuple[float, float]:
    """How far it goes over the limit, and then its seconds."""
    parts = costs.parts(placement)
    fullest = (ledger.memory[list(placement.ranks)] + costs.memory(*parts)).max()
    return max(fullest - limit, 0), costs.shared_seconds(len(placement.ranks)) + costs.load(*parts).max()
