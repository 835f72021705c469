"""Hashes of 64-bit ids. They work alike on tensors, on NumPy's arrays and in kernels.

Checkpoints and fresh rows rest on them, so they must never change.
"""

from typing import Any

MOST_PARTITIONS = 256
_FIRST, _SECOND = -0x61C8864680B583EB, -0x2917014799A6026D  # odd


def mixed(ids: Any) -> Any:
    """Its high bits depend on all of an id's."""
    product = ids * _FIRST
    return (product ^ (product >> 32 & 0xFFFFFFFF)) * _SECOND


def partition_of(ids: Any, partitions: int) -> Any:
    """`partitions` is a power of two. Consecutive ids fill them evenly, and any others at random."""
    return (ids + (mixed(ids >> 8) >> 56)) & (partitions - 1)
