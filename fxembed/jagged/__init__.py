"""Jagged inputs. Importing this registers their operators with torch."""

from .convert import td_to_kjt
from .tensor import Jagged, KeyedJagged

__all__ = ["Jagged", "KeyedJagged", "td_to_kjt"]
