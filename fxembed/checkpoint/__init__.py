"""Checkpoints that depend on neither the plan nor the number of ranks."""

from .saving import load, save
from .weights import full_state_dict

__all__ = ["full_state_dict", "load", "save"]
