"""The cost model: the bytes that a table takes and sends, and its seconds in a step.

A part's `rows` and `columns` may be arrays, for all the parts of a table at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..tables.placement import Kind, Placement

HOST_SECONDS = 30e-6  # on every rank, for each pair of a lookup and a holder
COLLECTIVES = 4  # sizes, ids, rows and gradients
ROW_PASSES = 3  # over a row that is looked up: to read it, and to read and write it in the update
STEP_PASSES = 4  # over a table with a dense gradient: to form that, and for the optimizer's step
SWEEP_PASSES = 2  # over a table whose rows all move, with no dense gradient: to read it and write it
BUCKET_PASSES = 4  # into DDP's bucket and out again
BUFFER_PASSES = 4  # over what is exchanged: into a buffer and out again
SCORING_FLOPS = 8  # for a query and a value
FLOPS_TO_A_BYTE = 10  # in the time that memory takes for a byte
SCORING_COLLECTIVES = 9
FETCH_SECONDS, HOST_BANDWIDTH = 100e-9, 10e9  # for the host to find an offloaded row, and its bytes a second


@dataclass(frozen=True)
class Cluster:
    """Bytes and seconds, for one rank."""

    world_size: int
    ranks_per_host: int
    memory: int  # for tables
    intra_host_bandwidth: float
    inter_host_bandwidth: float
    memory_bandwidth: float
    id_seconds: float  # to check, sort and find an id
    latency: float  # of a collective on two ranks

    @cached_property
    def exchange_seconds(self) -> float:
        """For one byte to each rank."""
        near = min(self.ranks_per_host, self.world_size)
        links = (near - 1) / self.intra_host_bandwidth + (self.world_size - near) / self.inter_host_bandwidth
        return links + self.world_size * BUFFER_PASSES / self.memory_bandwidth

    @property
    def ring_bandwidth(self) -> float:
        if self.world_size <= self.ranks_per_host:
            return self.intra_host_bandwidth
        return min(
            self.inter_host_bandwidth, self.intra_host_bandwidth if self.ranks_per_host > 1 else math.inf
        )

    @property
    def fixed_seconds(self) -> float:
        """Paid once if any table is sharded."""
        return COLLECTIVES * self.latency * math.log2(self.world_size)


@dataclass(frozen=True)
class Demand:
    """What a table needs. The counts are for one rank's batch."""

    value_bytes: int
    trained: bool
    fused: bool  # whether the optimizer does without a dense gradient
    state_per_value: int  # bytes
    state_per_row: int
    map_bytes: int  # for the ids of a pruned table, on every rank
    lookups: int = 0
    bags: int = 0
    offsets: int = 0
    ids: int = 0  # those in bags, and the distinct ones of each unpooled lookup
    unpooled_ids: int = 0  # the latter
    weighted_ids: int = 0
    swept: bool = False  # whether the optimizer, although fused, moves every row
    queries: int = 0  # that are multiplied by the whole table
    gathered: bool = False  # whether their logits are needed whole, so that a sharded table has to travel
    cached: float = 1.0  # the share of its rows that is in the rank's own memory, if it is offloaded
    takes_any_id: bool = False


@dataclass(frozen=True)
class Costs:
    """One table's costs on one cluster."""

    shape: tuple[int, int]
    demand: Demand
    cluster: Cluster
    exchange_bytes: int | None = None  # of a value, if rows travel in another dtype
    id_bytes: int = 4

    @property
    def to_all(self) -> bool:
        """A pruned table's ids all go to every rank, which maps them, whether or not it holds a part."""
        return self.demand.map_bytes > 0 and self.cluster.world_size > 1

    def part(self, kind: Kind, length: Any) -> tuple[Any, Any]:
        """The rows and columns of a part that lies between two cuts so far apart."""
        return (self.shape[0], length) if kind == "column_wise" else (length, self.shape[1])

    def parts(self, placement: Placement) -> tuple[Any, ...]:
        return np.broadcast_arrays(*self.part(placement.kind, np.diff(np.array(placement.cuts, dtype=float))))

    def length(self, kind: Kind) -> int:
        """Of the side that is cut."""
        return self.shape[kind == "column_wise"]

    def memory(self, rows: Any, columns: Any) -> Any:
        d = self.demand
        gradient = d.value_bytes if d.trained and not d.fused else 0
        return d.cached * rows * (columns * (d.value_bytes + gradient + d.state_per_value) + d.state_per_row)

    def bytes_in(self, rows: Any, columns: Any) -> Any:
        """From one rank to a part's holder, beyond `bytes_to_all`: ids, and gradients."""
        gradients = self.demand.trained * self._values(rows, columns) * (self.exchange_bytes or 4)
        scoring = self._scoring_bytes(rows, columns, 2)
        return scoring + (gradients if self.to_all else gradients + self._id_bytes(self._share(rows)))

    @property
    def bytes_to_all(self) -> int:
        """From one rank to each other: a pruned table's ids, and how often each distinct one occurs."""
        return self.to_all * (self._id_bytes(1) + self.demand.unpooled_ids * self.id_bytes)

    def bytes_out(self, rows: Any, columns: Any) -> Any:
        """From a part's holder to one rank."""
        looked_up = self._values(rows, columns) * (self.exchange_bytes or self.demand.value_bytes)
        return looked_up + self._scoring_bytes(rows, columns, 1)

    def load(self, rows: Any, columns: Any) -> Any:
        """A holder's seconds for serving a part to all ranks."""
        cluster = self.cluster
        wire = (self.bytes_in(rows, columns) + self.bytes_out(rows, columns)) * cluster.exchange_seconds
        lookups = cluster.world_size * self._lookup_seconds(rows, columns)
        return lookups + wire + self._update_seconds(rows, columns)

    def shared_seconds(self, holders: Any) -> Any:
        """What an exchange with so many holders costs every rank."""
        d, cluster = self.demand, self.cluster
        scoring = bool(d.queries) * SCORING_COLLECTIVES * cluster.latency
        if not self.to_all:
            return scoring + HOST_SECONDS * d.lookups * holders
        for_each_rank = HOST_SECONDS * d.lookups + d.ids * cluster.id_seconds
        return scoring + cluster.world_size * for_each_rank + self.bytes_to_all * cluster.exchange_seconds

    @property
    def is_all_reduced(self) -> bool:
        """If it is replicated. A pruned table's gradients go to every rank by row instead."""
        return self.demand.trained and self.cluster.world_size > 1 and not self.to_all

    @property
    def replicated_memory(self) -> int:
        copies = self.is_all_reduced * (1 + self.demand.fused)  # the bucket, and the gradient
        return self.memory(*self.shape) + copies * math.prod(self.shape) * self.demand.value_bytes

    @property
    def reduced_bytes(self) -> float:
        """What each rank sends in a ring all-reduce of the gradient."""
        size = self.is_all_reduced * math.prod(self.shape) * self.demand.value_bytes
        return 2 * size * (1 - 1 / self.cluster.world_size)

    @cached_property
    def replicated_seconds(self) -> float:
        cluster, lookup = self.cluster, self._lookup_seconds(*self.shape)
        if self.is_all_reduced:
            update = self._dense_seconds(math.prod(self.shape), STEP_PASSES + BUCKET_PASSES)
            return lookup + update + self.reduced_bytes / cluster.ring_bandwidth
        if self.to_all:
            wire = self.bytes_in(*self.shape) * cluster.exchange_seconds
            lookup = cluster.world_size * lookup + wire + self.shared_seconds(cluster.world_size)
        return lookup + self._update_seconds(*self.shape)

    def _id_bytes(self, share: Any) -> Any:
        """Offsets, and that share of the ids with their weights."""
        d = self.demand
        return (d.offsets + d.ids * share) * self.id_bytes + d.weighted_ids * share * 4

    def _share(self, rows: Any) -> Any:
        return rows / max(self.shape[0], 1)

    def _values(self, rows: Any, columns: Any) -> Any:
        share = 1 if self.to_all else self._share(rows)  # the asking rank cannot tell who has a pruned row
        return (self.demand.bags + self.demand.unpooled_ids * share) * columns

    def _lookup_seconds(self, rows: Any, columns: Any) -> Any:
        d, cluster = self.demand, self.cluster
        row = columns * ((ROW_PASSES if d.trained else 1) * d.value_bytes + 2 * d.fused * d.state_per_value)
        scoring = d.queries * rows * columns * SCORING_FLOPS / (FLOPS_TO_A_BYTE * cluster.memory_bandwidth)
        each = cluster.id_seconds + row / cluster.memory_bandwidth + self._fetch_seconds(columns)
        return scoring + d.ids * self._share(rows) * each

    @property
    def offload_seconds(self) -> float:
        """What offloading adds to the mean rank's step."""
        return self.demand.ids * self._fetch_seconds(self.shape[1])

    def _fetch_seconds(self, columns: Any) -> Any:
        """For a row of an offloaded table, with its state, there and back. Ids are taken to be uniform."""
        d = self.demand
        moved = (1 + d.trained) * (columns * (d.value_bytes + d.state_per_value) + d.state_per_row)
        return (1 - d.cached) * (FETCH_SECONDS + moved / HOST_BANDWIDTH)

    def _scoring_bytes(self, rows: Any, columns: Any, trips: int) -> Any:
        """Those trips of the queries. Or else the part, for forward and backward, or its gradient."""
        if not (d := self.demand).queries:
            return 0
        part_travels = d.gathered | (columns < self.shape[1])
        return columns * np.where(part_travels, 2 * rows * d.value_bytes, trips * d.queries * 4)

    def _update_seconds(self, rows: Any, columns: Any) -> Any:
        if self.demand.fused and not self.demand.swept:
            return 0
        return self._dense_seconds(rows * columns, SWEEP_PASSES if self.demand.swept else STEP_PASSES)

    def _dense_seconds(self, values: Any, passes: int) -> Any:
        d = self.demand
        moved = d.cached * values * (passes * d.value_bytes + 2 * d.state_per_value)
        return d.trained * moved / self.cluster.memory_bandwidth


class Ledger:
    """Each rank's totals over the tables added so far."""

    def __init__(self, cluster: Cluster, demands: Iterable[Demand]) -> None:
        self.cluster = cluster
        self.memory = np.full(cluster.world_size, float(sum(demand.map_bytes for demand in demands)))
        self.seconds = np.zeros(cluster.world_size)
        self.sent = np.zeros(cluster.world_size)  # to other ranks, for sharded and pruned tables
        self.reduced = 0.0
        self._exchanges = False

    def add(self, costs: Costs, placement: Placement) -> float:
        """Returns the seconds that this table adds to the mean rank's step."""
        world_size, replicated = len(self.memory), placement.kind == "replicated"
        if not self._exchanges and (costs.to_all or not replicated):
            self.seconds += self.cluster.fixed_seconds
            self._exchanges = True
        self.sent += (world_size - 1) * costs.bytes_to_all
        if replicated:
            self.memory += costs.replicated_memory
            self.seconds += costs.replicated_seconds
            self.sent += (world_size - 1) * costs.to_all * costs.bytes_in(*costs.shape)
            self.reduced += costs.reduced_bytes
            return costs.replicated_seconds
        ranks, parts = np.array(placement.ranks), costs.parts(placement)
        load, shared, incoming = costs.load(*parts), costs.shared_seconds(len(ranks)), costs.bytes_in(*parts)
        self.memory[ranks] += costs.memory(*parts)
        self.seconds += shared
        self.seconds[ranks] += load
        self.sent += incoming.sum()
        self.sent[ranks] += (world_size - 1) * costs.bytes_out(*parts) - incoming
        return shared + float(load.sum()) / world_size


def id_bytes(sharded_rows: list[int]) -> int:
    return 8 if max(sharded_rows, default=0) >= 2**31 else 4
