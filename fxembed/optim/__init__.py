"""Row updates: under torch's optimizers, and under these for the rules that torch lacks."""

from .optimizers import LazyAdam, PartialRowWiseAdam, RowWiseAdagrad

__all__ = ["LazyAdam", "PartialRowWiseAdam", "RowWiseAdagrad"]
