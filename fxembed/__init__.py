"""Fast embeddings for any PyTorch recommender, in one line and with the same numbers."""

from . import optim, passes
from .api.transform import restore, transform
from .checkpoint import full_state_dict, load, save
from .inspection.explaining import explain
from .inspection.report import Report
from .inspection.verification import MismatchError, verify
from .jagged import KeyedJagged, td_to_kjt
from .ops.topk import topk
from .pipelining.loop import pipeline
from .planner import Plan, plan
from .serving.changes import changed_rows
from .serving.exporting import export
from .stores.dynamic.options import Dynamic
from .stores.pruned.options import Prune
from .utils.compat import install_aliases

__all__ = [
    "Dynamic", "KeyedJagged", "MismatchError", "Plan", "Prune", "Report", "changed_rows", "explain", "export",
    "full_state_dict", "load", "optim", "passes", "pipeline", "plan", "restore", "save", "td_to_kjt", "topk",
    "transform", "verify",
]  # fmt: skip

install_aliases()
