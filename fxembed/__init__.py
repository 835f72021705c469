"""Fast embeddings for any PyTorch recommender, in one line and with the same numbers."""

from . import optim, passes
from .convert import td_to_kjt
from .jagged import KeyedJagged
from .planner import Plan, plan
from .report import Report, explain
from .transformation import restore, transform

__all__ = [
    "KeyedJagged",
    "Plan",
    "Report",
    "explain",
    "optim",
    "passes",
    "plan",
    "restore",
    "td_to_kjt",
    "transform",
]
