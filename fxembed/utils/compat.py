"""The names in the pickles of earlier releases, and where those things are now."""

from __future__ import annotations

import functools
import pkgutil
import sys
from types import ModuleType

# By former module, below `fxembed`. A module that is still there keeps such names itself.
_MOVED = {
    "call": {"Axis": "ops.spec:Axis", "Lookup": "ops.spec:Lookup", "Output": "ops.spec:Output"},
    "capture": {
        "Entry": "compiler.capture:CapturedMethod",
        "_table_forward": "compiler.capture:_table_forward",
    },
    "convert": {"td_to_kjt": "jagged:td_to_kjt"},
    "lookup": {"TableBatchedLookup": "ops.lookup:TableBatchedLookup"},
    "pruning": {},
    "pruning.options": {"Prune": "stores.pruned.options:Prune"},
    "regrouping": {
        "Outcome": "ops.regroup:RegroupOutcome",
        "Permute": "ops.regroup:Permute",
        "Regroup": "ops.regroup:Regroup",
    },
    "sharding.placement": {"Block": "tables.placement:Block", "Placement": "tables.placement:Placement"},
    "torchrec_modules": {
        "collection_forward": "compiler.torchrec:collection_forward",
        "regroup_forward": "compiler.torchrec:regroup_forward",
    },
}


def install_aliases() -> None:
    """Put a stub for each former module where `pickle` looks first. It imports only what is asked of it."""
    for former in _MOVED:
        stub = sys.modules[f"fxembed.{former}"] = ModuleType(f"fxembed.{former}")
        vars(stub)["__getattr__"] = functools.partial(_find, former)


def _find(former: str, name: str) -> object:
    if name not in _MOVED[former]:
        raise AttributeError(f"module 'fxembed.{former}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"fxembed.{_MOVED[former][name]}")
