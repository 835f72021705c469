"""Choosing where each table lives. Nothing here needs a process group."""

from .planning import plan
from .plans import Plan

__all__ = ["Plan", "plan"]
