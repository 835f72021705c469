"""The kernels that copy columns from many matrices to many others, and the choice among them.

Each is a module with `why_unsupported(job)` and `prepare(job)`, and is imported on first use.
"""

import functools
import importlib
from typing import Any

from .. import UnsupportedError
from .plan import RegroupJob, RegroupPlan, Run

__all__ = ["NAMES", "RegroupJob", "RegroupPlan", "Run", "choose", "load"]

NAMES = ("auto", "index_select", "split_cat", "cpu", "triton")
_SEGMENT_COPY = {"cpu": "cpu", "cuda": "triton"}
_GATHERED_PER_PIECE = 512  # elements that `index_select` moves in the time that a piece costs `split_cat`


@functools.cache
def load(name: str) -> Any:
    return importlib.import_module(f".{name}", __name__)


def choose(kernel: str, job: RegroupJob) -> tuple[str, str]:
    """A kernel's name, and why. One asked for by name is returned or raises."""
    if kernel != "auto":
        if refusal := _why_unsupported(kernel, job):
            raise UnsupportedError(f"The {kernel!r} regroup kernel {refusal}.")
        return kernel, "asked for by name"
    if (name := _SEGMENT_COPY.get(job.device.type)) is None:
        why = f"no segment copy runs on {job.device.type}"
    elif refusal := _why_unsupported(name, job):
        why = f"the {name!r} kernel {refusal}"
    else:
        return name, f"one segment copy moves all the pieces on {job.device.type}"
    if job.elements < _GATHERED_PER_PIECE * len(job.plan.terms):
        return "index_select", f"the pieces are small, and {why}"
    return "split_cat", f"the pieces are large, and {why}"


def _why_unsupported(name: str, job: RegroupJob) -> str | None:
    try:
        return load(name).why_unsupported(job)
    except Exception as error:  # a library built for another torch fails in all sorts of ways
        return f"cannot be loaded ({error})"
