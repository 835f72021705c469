"""The report's data as sentences and cells, which the terminal and the page both show."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..ops.regroup import RegroupOutcome
from ..tables.table import NO_PIPELINE
from ..utils.format import GroupKey, counted, grouped, in_bytes, in_ms, in_shape, named

Data = dict[str, Any]
COLUMNS = ("table", "shape", "lookup", "kernel", "update", "sharding", "overlap", "pruning")
RANK_FIGURES = (
    ("table weights", "weights", in_bytes),
    ("memory, predicted", "memory", in_bytes),
    ("load, predicted", "ms", in_ms),
    ("sent, predicted", "bytes_sent", in_bytes),
)
_MOST_REMARKS = 4  # of one sort


class Line(NamedTuple):
    paths: list[str]
    cells: list[str]
    fused: bool


def headline(data: Data) -> str:
    tables = data["tables"].values()
    batched, updated = (sum(bool(table[key]) for table in tables) for key in ("fused", "update_fused"))
    text = f"{batched:,} of {len(tables):,} tables have batched lookups, in {counted(data['calls'], 'call')}"
    if data["plan"]:
        text += f", {'if run ' * data['what_if']}on {counted(data['world_size'], 'rank')}"
    if not data.get("stepped"):  # which the pickled reports of earlier releases lack
        return f"{text}; no step yet"
    return f"{text}; {updated:,} of {len(tables):,} have row updates"


def table_lines(data: Data, most: float) -> list[Line]:
    """As finely as fits in `most` lines: singly, by shape, by order of magnitude, or whatever their call."""
    tables = data["tables"]
    cells = {path: _cells(table, data.get("stepped", False)) for path, table in tables.items()}
    keys: list[GroupKey] = [
        lambda path: (tuple(tables[path]["shape"]), cells[path][0], cells[path][-1]),
        lambda path: (len(str(math.prod(tables[path]["shape"]))), cells[path][0]),
        lambda path: cells[path][0],
    ]

    def alike(path: str) -> tuple[object, ...]:
        return tables[path]["fused"], bool(tables[path]["pruning"]), *cells[path][1:-1]

    lines = []
    for paths in grouped(tables, alike, keys, most):
        shapes = {tuple(tables[path]["shape"]) for path in paths}
        shape = "up to " * (len(shapes) > 1) + in_shape(max(shapes, key=math.prod))
        rest = [set(column) for column in zip(*(cells[path] for path in paths))]
        row = [named(paths), shape, *(texts.pop() if len(texts) == 1 else "various" for texts in rest)]
        lines.append(Line(paths, row, tables[paths[0]]["fused"]))
    if len(lines) < len(tables):
        lines.sort(key=lambda line: (line.fused, -max(math.prod(tables[p]["shape"]) for p in line.paths)))
    return lines


def _cells(table: Data, stepped: bool) -> list[str]:
    update = {True: "fused", False: "as before", None: "none" if stepped else "no step yet"}[
        table["update_fused"]
    ]
    pruning = table["pruning"]
    return [
        f"call {table['call']}" if table["fused"] else "one by one" if table["kernel"] else "as before",
        table["kernel"] or "-",
        update if table["trained"] else "frozen",
        table["sharding"] or "-",
        "yes" if table["overlapped"] else "no",
        f"{pruning['rows']:,} rows" if pruning else "-",
    ]


def step_lines(data: Data) -> list[tuple[str, str, str]]:
    """A title, and the figures before and after."""
    step, count = data["step"], "{:,}".format
    shown: list[tuple[str, str, Callable[[int], str]]]
    shown = [("lookup calls", "lookups", count), ("operator calls in forward", "operator_calls", count)]
    shown += [("collectives", "collectives", count), ("bytes exchanged", "bytes_exchanged", in_bytes)]
    if data["world_size"] > 1:
        shown.append(("bytes all-reduced", "bytes_all_reduced", in_bytes))
    return [(title, show(step[key]["before"]), show(step[key]["after"])) for title, key, show in shown]


def remarks(data: Data) -> Iterator[str]:
    tables, step = data["tables"], data["step"]
    if data["caveat"]:
        yield f"{data['caveat']}."
    if step and data["world_size"] > 1:
        how = "measured on this rank" if step["measured"] else "predicted for the busiest rank"
        yield (
            f"The exchange takes {counted(step['exchange_collectives']['after'], 'collective')}, and its "
            f"bytes are {how}. The rest are DDP's all-reduces, worked out from the dense gradients' sizes."
        )
    for kernel, why in {t["kernel"]: t["kernel_reason"] for t in tables.values() if t["kernel"]}.items():
        yield f"Kernel {kernel!r}: {why}."
    passes = defaultdict(list)
    for path, table in tables.items():
        if table.get("lags") or table.get("lag_reason"):  # which the pickled reports of earlier releases lack
            passes[table["lag_reason"]].append(path)
    for why, paths in passes.items():
        how = (
            f"each step passes over all rows, since {why}"
            if why
            else "rows that a batch lacks catch up later"
        )
        yield f"{named(paths)}: {how}."
    late = defaultdict(list)  # of sharded tables, a finding tells
    for path, table in tables.items():
        if table["fused"] and table["sharding"] in (None, "replicated"):
            late[table["overlap_reason"]].append(path)
    for why, paths in late.items():
        if why not in (None, NO_PIPELINE.text):
            yield f"{named(paths)}: not overlapped, since {why}."
    pruned = [_pruning(path, table["pruning"]) for path, table in tables.items() if table["pruning"]]
    regroups = [f"{RegroupOutcome(**regroup)}." for regroup in data["regroups"]]
    dynamic = [
        _dynamic(path, t["dynamic"], data["world_size"]) for path, t in tables.items() if t.get("dynamic")
    ]
    offloaded = [_offload(path, table["offload"]) for path, table in tables.items() if table.get("offload")]
    kinds = {
        "pruned table": pruned,
        "dynamic table": dynamic,
        "offloaded table": offloaded,
        "regroup": regroups,
    }
    for noun, sentences in kinds.items():
        yield from sentences[:_MOST_REMARKS]
        if rest := len(sentences[_MOST_REMARKS:]):
            yield f"And {counted(rest, f'more {noun}')}, which to_dict() lists."


def _pruning(path: str, figures: Data) -> str:
    sizes = f"{in_bytes(figures['bytes_before'])} to {in_bytes(figures['bytes_after'])}"
    text = f"{named([path])} is pruned: {figures['ids']:,} ids share {figures['rows']:,} rows, from {sizes}"
    if figures["hit_rate"] is None:
        return f"{text}."
    return f"{text}. Hit rate {figures['hit_rate']:.1%}, {counted(figures['reassigned'], 'row')} reassigned."


def _dynamic(path: str, figures: Data, world_size: int) -> str:
    text = (
        f"{named([path])} is dynamic: {counted(figures['ids'], 'id')} with "
        f"rows{' on this rank' * (world_size > 1)}, "
        f"{figures['waiting']:,} waiting, room for {figures['capacity']:,}, "
        f"and {in_bytes(figures['bookkeeping'])} of bookkeeping."
    )
    if figures["hit_rate"] is None:
        return text
    return f"{text} Hit rate {figures['hit_rate']:.1%}, {counted(figures['reassigned'], 'row')} reassigned."


def _offload(path: str, figures: Data) -> str:
    place = "the host's memory" if figures["to"] == "cpu" else f"scratch files in {figures['to']}"
    cache = f", with {counted(rows, 'row')} cached on its device" if (rows := figures["cached_rows"]) else ""
    rate = "" if figures["hit_rate"] is None else f" Hit rate {figures['hit_rate']:.1%}."
    return f"{named([path])} is offloaded to {place}{cache}.{rate}"
