"""The plan file. People edit it, so everything in it is checked.

It holds the placements and the cost model's inputs, but no predictions, which an edit would outdate.
"""

from __future__ import annotations

import json
import math
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import MISSING, asdict, dataclass, fields
from itertools import pairwise
from typing import Any

import torch

from ..tables.placement import KINDS, Placement
from ..utils.format import near
from .costs import Cluster, Demand
from .search import even_cuts

FORMAT = 1
MOST_RANKS = 2**20
MOST_BYTES = 64 << 20  # of a file
_DTYPES = {None: None, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Basis:
    """What a plan was chosen from."""

    cluster: Cluster
    demands: dict[str, Demand]
    reasons: dict[str, tuple[str, int]]  # each with the checksum of the placement that it explains

    @classmethod
    def of(
        cls, cluster: Cluster, demands: dict[str, Demand], reasons: Mapping[str, tuple[str, Placement]]
    ) -> Basis:
        return cls(cluster, demands, {path: (why, _checksum(p)) for path, (why, p) in reasons.items()})

    def reason(self, path: str, placement: Placement) -> str:
        why, checksum = self.reasons[path]
        return why if checksum == _checksum(placement) else "edited"


def describe(
    world_size: int,
    placements: Mapping[str, Placement],
    dtype: torch.dtype | None,
    offloaded: Collection[str],
) -> dict[str, Any]:
    tables: dict[str, dict[str, Any]] = {
        path: {"kind": p.kind, "shape": list(p.shape), "ranks": list(p.ranks), "cuts": list(p.cuts)}
        for path, p in placements.items()
    }
    for path in tables.keys() & offloaded:
        tables[path]["offload"] = "cpu"
    name = str(dtype).removeprefix("torch.") if dtype else None
    return {"format": FORMAT, "world_size": world_size, "exchange_dtype": name, "tables": tables}


def dumps(
    world_size: int,
    placements: Mapping[str, Placement],
    dtype: torch.dtype | None,
    basis: Basis | None,
    offloaded: Collection[str],
) -> str:
    data = describe(world_size, placements, dtype, offloaded)
    if basis:
        data["cluster"] = asdict(basis.cluster)
        del data["cluster"]["world_size"]
        data["demands"] = {
            path: {**vars(basis.demands[path]), **dict(zip(("reason", "checksum"), basis.reasons[path]))}
            for path in placements
        }

    def entry(key: str, value: Any) -> str:
        if key not in ("tables", "demands"):
            return f'  "{key}": {json.dumps(value)}'
        lines = ",\n".join(f"    {json.dumps(path)}: {json.dumps(table)}" for path, table in value.items())
        return f'  "{key}": {{\n{lines}\n  }}'  # one line to a table

    return "{\n" + ",\n".join(entry(*item) for item in data.items()) + "\n}\n"


def loads(
    text: str | bytes,
) -> tuple[int, dict[str, Placement], torch.dtype | None, Basis | None, frozenset[str]]:
    data = _parse(text)
    if not isinstance(data, dict) or "format" not in data:
        raise ValueError('This is no fxembed plan: that is a JSON object with a "format".')
    if _integer(data["format"], "The format", 1) > FORMAT:
        raise ValueError(
            f"This plan has format {data['format']}, and this fxembed reads {FORMAT}. Upgrade fxembed."
        )
    _keys(data, "The plan", ("format", "world_size", "tables"), ("exchange_dtype", "cluster", "demands"))
    world_size, dtype = _integer(data["world_size"], "world_size", 1), data.get("exchange_dtype")
    check_world_size(world_size)
    if dtype not in list(_DTYPES):
        raise ValueError(f'exchange_dtype must be "bfloat16", "float16" or null, but is {_shown(dtype)}.')
    tables = _object(data["tables"], '"tables"')
    placements = {path: _placement(path, entry, world_size) for path, entry in tables.items()}
    basis = _basis(data) if {"cluster", "demands"} <= data.keys() else None
    return (
        world_size,
        placements,
        _DTYPES[dtype],
        basis,
        frozenset(p for p in tables if tables[p].get("offload")),
    )


def check_world_size(world_size: int) -> None:
    if world_size > MOST_RANKS:
        raise ValueError(f"A plan can be for at most {MOST_RANKS:,} ranks, but world_size is {world_size:,}.")


def check_size(data: bytes) -> None:
    if len(data) > MOST_BYTES:
        raise ValueError(f"A plan file can have at most {MOST_BYTES >> 20} MiB, and this one is larger.")


def check_exchange_dtype(dtype: object) -> None:
    if dtype not in _DTYPES.values():
        raise ValueError(f"exchange_dtype must be torch.bfloat16, torch.float16 or None, but got {dtype!r}.")


def check_placement(path: str, placement: Placement, world_size: int) -> None:
    if problem := _problem(placement, world_size):
        raise ValueError(f"Table {path!r} {problem}")


def _problem(placement: Placement, world_size: int) -> str | None:
    kind, ranks, cuts = placement.kind, list(placement.ranks), list(placement.cuts)
    if kind not in KINDS:
        return f"has the unknown kind {kind!r}. {near(kind, KINDS)}"
    if kind == "replicated":
        return "is replicated, so its ranks and cuts must be empty." if ranks or cuts else None
    if not ranks or (kind == "table_wise" and len(ranks) > 1):
        how_many = "exactly" if kind == "table_wise" else "at least"
        return f"is {kind}, so it needs {how_many} one rank, but has {len(ranks)}."
    if outside := [rank for rank in ranks if not 0 <= rank < world_size]:
        return (
            f"is on rank {outside[0]}, but with world_size {world_size} the ranks are 0 to {world_size - 1}."
        )
    if any(a >= b for a, b in pairwise(ranks)):
        return f"has the ranks {_shown(ranks)}, which must ascend, with none twice."
    length, side = (placement.shape[1], "columns") if kind == "column_wise" else (placement.shape[0], "rows")
    if len(ranks) > length:
        return f"has {length} {side}, too few for {len(ranks)} ranks."
    if (
        len(cuts) != len(ranks) + 1
        or (cuts[0], cuts[-1]) != (0, length)
        or any(a >= b for a, b in pairwise(cuts))
    ):
        return (
            f"has the cuts {_shown(cuts)}, but needs {len(ranks) + 1}, one more than its ranks, "
            f'that ascend from 0 to its {length} {side}. For equal parts, leave "cuts" out of the file.'
        )
    return None


def _parse(text: str | bytes) -> Any:
    try:
        data = text.encode() if isinstance(text, str) else text  # only from bytes may it start with a BOM
        return json.loads(data, object_pairs_hook=_without_repeats, parse_float=_number)
    except UnicodeError as error:
        raise ValueError(
            f"The plan is cut short or is not Unicode text ({error}). Save it as UTF-8."
        ) from None
    except RecursionError:
        raise ValueError("This is no fxembed plan: its brackets are nested too deeply.") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ValueError("The plan is empty.") from None
        cut = error.doc.lstrip().startswith("{") and error.doc.count("{") > error.doc.count("}")
        cause = "is cut short, or lacks a closing brace" if cut else "is not valid JSON"
        found = error.doc[error.pos :].partition("\n")[0][:30].rstrip()
        where = f"line {error.lineno}, column {error.colno}" + f", at {found!r}" * bool(found)
        raise ValueError(f"The plan {cause}: {error.msg.removesuffix(' at')} ({where}).") from None


def _number(text: str) -> float:
    """A count may be written 5e7 or 64.0."""
    return int(value) if (value := float(text)).is_integer() and value < 2**53 else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(data := dict(pairs)) < len(pairs):
        raise ValueError(f"The plan gives {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice.")
    return data


def _placement(path: str, entry: Any, world_size: int) -> Placement:
    _keys(entry, f"Table {path!r}", ("kind", "shape"), ("ranks", "cuts", "offload"))
    if entry.get("offload") not in (None, "cpu"):
        raise ValueError(f'The offload of {path!r} must be "cpu" or null, but is {_shown(entry["offload"])}.')
    shape, ranks, cuts = (
        _integers(entry.get(key, []), f"The {key} of {path!r}") for key in ("shape", "ranks", "cuts")
    )
    if len(shape) != 2:
        raise ValueError(f"The shape of {path!r} must be [rows, columns], but is {_shown(shape)}.")
    if ranks and not cuts:
        cuts = even_cuts(shape[entry["kind"] == "column_wise"], len(ranks))
    placement = Placement(entry["kind"], (shape[0], shape[1]), ranks, cuts)
    check_placement(path, placement, world_size)
    return placement


def _basis(data: dict[str, Any]) -> Basis:
    try:
        given = _object(data["cluster"], '"cluster"')
        cluster = _record(Cluster, {**given, "world_size": data["world_size"]}, '"cluster"')
        if zeros := [
            key for key, value in vars(cluster).items() if not value and key not in ("memory", "latency")
        ]:
            raise ValueError(f'{zeros[0]} in "cluster" must be more than 0.')
        demands, reasons = {}, {}
        for path, entry in _object(data["demands"], '"demands"').items():
            demands[path] = _record(Demand, entry, f"The demand of {path!r}", ("reason", "checksum"))
            reasons[path] = str(entry["reason"]), _integer(entry["checksum"], f"The checksum of {path!r}")
    except ValueError as error:
        raise ValueError(
            f'{error} "cluster" and "demands" only serve predictions, and may be left out.'
        ) from None
    return Basis(cluster, demands, reasons)


def _record(kind: type, entry: Any, what: str, others: tuple[str, ...] = ()) -> Any:
    types = {field.name: field.type for field in fields(kind)}
    defaults = {field.name: field.default for field in fields(kind) if field.default is not MISSING}
    _keys(entry, what, [key for key in (*types, *others) if key not in defaults], defaults)
    entry = defaults | entry
    for key, name in types.items():
        value = entry[key]
        if name == "int":
            _integer(value, f"{what}: {key}")
        elif type(value) not in ((bool,) if name == "bool" else (int, float)) or not 0 <= value < math.inf:
            wanted = "true or false" if name == "bool" else "a number, 0 or more"
            raise ValueError(f"{what}: {key} must be {wanted}, but is {_shown(value)}.")
    return kind(**{key: float(entry[key]) if name == "float" else entry[key] for key, name in types.items()})


def _keys(entry: Any, what: str, required: Collection[str], optional: Collection[str] = ()) -> None:
    for key in _object(entry, what):
        if key not in required and key not in optional:
            raise ValueError(f"{what} has the unknown key {key!r}. {near(key, (*required, *optional))}")
    if missing := [key for key in required if key not in entry]:
        raise ValueError(f"{what} lacks {missing[0]!r}.")


def _object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object, but is {_shown(value)}.")
    return value


def _integers(value: Any, what: str) -> tuple[int, ...]:
    if not isinstance(value, list) or not all(type(item) is int and 0 <= item < 2**63 for item in value):
        raise ValueError(f"{what} must be a list of whole numbers, 0 or more, but got {_shown(value)}.")
    return tuple(value)


def _integer(value: Any, what: str, least: int = 0) -> int:
    if type(value) is not int or not least <= value < 2**63:
        raise ValueError(f"{what} must be a whole number, {least} or more, but is {_shown(value)}.")
    return value


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:40]} ... {text[-15:]}"


def _checksum(p: Placement) -> int:
    return zlib.crc32(json.dumps([p.kind, p.shape, p.ranks, p.cuts]).encode())
