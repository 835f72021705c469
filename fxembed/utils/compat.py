"""The modules that the pickles of earlier releases name, and where their contents are now."""

import functools
import pkgutil
import sys
from types import ModuleType

_MOVED = {
    "call": "ops.spec",
    "capture": "compiler.capture",
    "convert": "jagged.convert",
    "lookup": "ops.lookup",
    "pruning": "stores.pruned",
    "pruning.options": "stores.pruned.options",
    "regrouping": "ops.regroup",
    "sharding.placement": "tables.placement",
    "torchrec_modules": "compiler.torchrec",
}
# Classes that are still pickled as they were, since `torch.load`'s lists of safe ones go by that name.
_PINNED = {
    "jagged": ("Jagged", "KeyedJagged"),
    "pruning.options": ("Prune",),
    "sharding.placement": ("Placement",),
}
_RENAMED = {"Entry": "CapturedMethod", "Outcome": "RegroupOutcome"}


def install_aliases() -> None:
    """Put a stub for each former module where `pickle` looks first."""
    for former, present in _MOVED.items():
        stub = sys.modules[f"fxembed.{former}"] = ModuleType(f"fxembed.{former}")
        vars(stub)["__getattr__"] = functools.partial(_find, present)
    for former, names in _PINNED.items():
        for name in names:
            getattr(sys.modules[f"fxembed.{former}"], name).__module__ = f"fxembed.{former}"


def _find(module: str, name: str) -> object:
    if name.startswith("__"):  # as when a tool looks through all modules for a file
        raise AttributeError(name)
    return pkgutil.resolve_name(f"fxembed.{module}:{_RENAMED.get(name, name)}")
