"""Fast embeddings for any PyTorch recommender, in one line and with the same numbers."""

from . import optim, passes
from .capture import restore, transform
from .report import Report, explain

__all__ = ["Report", "explain", "optim", "passes", "restore", "transform"]
