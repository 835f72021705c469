"""A batched call that has sharded tables, as the steps that a graph shows; and a lookup outside any graph."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_internals
from ..kernels.interface import Pooling
from ..ops import resolve
from ..ops.eager import POOLINGS
from ..ops.lookup import CheckIds, TableBatchedLookup
from ..ops.spec import Lookup, Output
from ..tables.table import store_of
from ..tables.weight import ShardedReadError, TableWeight
from ..utils.devices import refuse_capture
from .exchange import ExchangeRound
from .input_dist import InputDist
from .lone_pass import LoneLookup
from .raw_ids import RawIdDist
from .schedule import ForwardPass, forward_pass, reads_alone


class RouteIds(CheckIds):
    """Also splits the ids by rank."""

    def forward(self, tables: Sequence[Tensor], *given: Any) -> InputDist:
        refuse_capture(tables[0].device, "its tables are sharded, and the host sizes their all-to-alls")
        with torch_internals.profiled("fxembed::route_ids"):
            kind = RawIdDist if any(store_of(table).takes_any_id for table in tables) else InputDist
            return kind(super().forward(tables, *given), self.call.lookups)


class Exchange(NamedTuple):
    forward: ForwardPass | LoneLookup
    round: ExchangeRound | LoneLookup


def send_ids(request: InputDist, last: bool) -> Exchange:
    """`last`: no later lookup follows in this forward pass."""
    forward = request.group.open_forward()
    if forward is None and reads_alone(request.group):
        return Exchange(lone := LoneLookup(request), lone)
    alone, forward = forward is None, forward or ForwardPass(request.group)  # as when a checkpoint recomputes
    return Exchange(forward, forward.start(request, last or alone))


def wait_ids(exchange: Exchange) -> Exchange:
    exchange.round.wait_ids()
    return exchange


def map_ids(exchange: Exchange) -> Exchange:
    exchange.round.map_ids()
    return exchange


def look_up_shards(exchange: Exchange) -> Exchange:
    exchange.round.look_up()
    return exchange


def send_rows(exchange: Exchange) -> Exchange:
    exchange.round.send_rows()
    return exchange


def wait_rows(exchange: Exchange, tables: Sequence[Tensor]) -> Sequence[Tensor]:
    """The call's outputs. Their backward starts the exchange of gradients, which the pass's end waits for."""
    return exchange.forward.finish(tables)


def look_up_alone(
    lookup: Sequence[Any], weight: TableWeight, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
) -> Tensor:
    """All the steps for one `Lookup`."""
    table, group, lookup = weight.table, weight.store.group, Lookup(0, Pooling(lookup[1]), *lookup[2:])
    if (jagged := torch_internals.jagged_parts(ids)) and jagged[2] is None:
        if lookup.pooling == Pooling.NONE:
            rows = look_up_alone(lookup, weight, jagged[0], None, None)
            return torch.nested.nested_tensor_from_jagged(rows, jagged[1])
        lookup, ids, offsets = lookup._replace(include_last_offset=True), *jagged[:2]
        weights = None if weights is None else weights.values()
    if lookup not in table.calls:
        call = TableBatchedLookup([table.name], [lookup], [Output((0,))], table.kernel)
        table.calls[lookup] = (RouteIds if group else CheckIds)(call, [0])
    if weights is not None and lookup.pooling == Pooling.MEAN:
        raise NotImplementedError(f"Table {table.name!r} takes per-sample weights only with mode='sum'.")
    first_step = functools.partial(table.calls[lookup], [weight], [ids], [offsets], [weights])
    if group is None:
        return resolve.look_up_rows(resolve.map_ids(first_step()))[0]
    alone = group.open_forward() is None
    with forward_pass(group) if alone and not reads_alone(group) else nullcontext():
        return wait_rows(send_ids(first_step(), alone), [weight])[0]


@torch_internals.outside_dynamo
def sharded_forward(
    module: Any, /, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
) -> Tensor:
    """The forward of a sharded `nn.Embedding` or `nn.EmbeddingBag`."""
    pooling = POOLINGS[getattr(module, "mode", None)]
    lookup = Lookup(0, pooling, module.padding_idx, offsets is not None and module.include_last_offset)
    return look_up_alone(lookup, module.weight, input, offsets, per_sample_weights)


def traced_forward(module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """The same under Dynamo, where the `shard` pass replaces torch's lookup."""
    try:
        return type(module).forward(module, *args, **kwargs)
    except ShardedReadError:  # the graph broke at the lookup itself, which was then run for real
        return sharded_forward(module, *args, **kwargs)
