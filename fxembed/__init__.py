"""Fast embeddings for any PyTorch recommender, in one line and with the same numbers."""

import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING

from .utils.compat import install_aliases

# Each public name, and the module that is imported for it on first use. List it for type checkers too.
_HOMES = {
    "KeyedJagged": "jagged",
    "Plan": "planner",
    "Prune": "stores.pruned.options",
    "Report": "inspection.report",
    "explain": "inspection.explaining",
    "pipeline": "pipelining.loop",
    "full_state_dict": "checkpoint",
    "load": "checkpoint",
    "plan": "planner",
    "restore": "api.transform",
    "save": "checkpoint",
    "td_to_kjt": "jagged",
    "transform": "api.transform",
    "verify": "inspection.verification",
    "MismatchError": "inspection.verification",
}

if TYPE_CHECKING:
    from .api.transform import restore as restore
    from .api.transform import transform as transform
    from .checkpoint import full_state_dict as full_state_dict
    from .checkpoint import load as load
    from .checkpoint import save as save
    from .inspection.explaining import explain as explain
    from .inspection.report import Report as Report
    from .inspection.verification import MismatchError as MismatchError
    from .inspection.verification import verify as verify
    from .jagged.convert import td_to_kjt as td_to_kjt
    from .jagged.tensor import KeyedJagged as KeyedJagged
    from .pipelining.loop import pipeline as pipeline
    from .planner import Plan as Plan
    from .planner import plan as plan
    from .stores.pruned.options import Prune as Prune
else:
    __all__ = sorted([*_HOMES, "optim", "passes"])

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
            return globals()[name]
        if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f".{name}", __name__):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


def _is_command_line() -> bool:
    script = sys.argv[0] if sys.argv else ""
    if script == "-m":  # Python is still looking for the module
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __name__
    return os.path.basename(script).removesuffix(".exe") == __name__


# `torch.export.load` needs our operators after a bare `import fxembed`. Only `--help` cannot wait for torch.
install_aliases()
if not _is_command_line():
    importlib.import_module(".jagged", __name__)
