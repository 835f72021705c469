"""The errors for bad ids, offsets and tables. Kernels only notice that something is wrong, then come here."""

from collections.abc import Iterable
from contextvars import ContextVar
from itertools import pairwise

from torch import Tensor

from ..torch_internals import address_to_read
from .interface import ANY_ID, Bags

# Names work beside the program's own, such as that on a later batch. On a device that runs ahead of the host,
# its bad ids are raised only within it, and stop no update.
lane: ContextVar[str | None] = ContextVar("lane", default=None)


def validate(bags: Bags) -> None:
    """Raise for the first bad offset or id, with its value and its table's name."""
    for index, feature in enumerate(bags.layout.features):
        name = bags.layout.names[feature.table]
        ids, offsets, _ = bags.of(index)
        if offsets[0] != 0 or offsets[-1] != len(ids) or (offsets[1:] < offsets[:-1]).any():
            problem = _offsets_problem(offsets.tolist(), len(ids))
            raise BadOffsetsError(f"Malformed offsets for table {name!r}: {problem}.")
        if feature.rows != ANY_ID and len(bad := ids[(ids < 0) | (ids >= feature.rows)]):
            raise IndexError(
                f"Id {int(bad[0])} is out of range for table {name!r}, which has {feature.rows} rows."
            )


def require_memory(names: Iterable[str], tensors: Iterable[Tensor]) -> None:
    """For tables, or their optimizer state."""
    for name, tensor in zip(names, tensors):
        if tensor.numel() and not address_to_read(tensor):
            raise RuntimeError(f"The memory of table {name!r}, or of its optimizer state, has been freed.")


class BadOffsetsError(ValueError, RuntimeError):
    """Also a RuntimeError, since that is what torch raises and callers may already catch."""


def _offsets_problem(offsets: list[int], count: int) -> str:
    if len(offsets) == 1 and offsets[0] != 0:
        return f"they describe no bag, yet end at {offsets[0]}"
    if offsets[0] != 0:
        return f"the first is {offsets[0]}, not 0"
    for position, (before, offset) in enumerate(pairwise(offsets), 1):
        if offset > count:
            return f"offsets[{position}] is {offset}, but there are only {count} ids"
        if offset < before:
            return f"offsets[{position}] is {offset}, less than the {before} before it"
    return f"the last is {offsets[-1]}, but include_last_offset needs the number of ids, {count}"
