"""Which rank holds which part of a table."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

from torch import Tensor

Kind = Literal["replicated", "table_wise", "row_wise", "column_wise"]
KINDS: tuple[Kind, ...] = get_args(Kind)


class Block(NamedTuple):
    rows: range
    columns: range

    def of(self, whole: Tensor) -> Tensor:
        """A view of this block of a table, or of a vector with a value for each row."""
        return whole[tuple(slice(axis.start, axis.stop) for axis in self[: whole.dim()])]


@dataclass(frozen=True)
class Placement:
    """The rank `ranks[i]` holds the rows, or if column-wise the columns, from `cuts[i]` to `cuts[i + 1]`.

    Ranks ascend and no part is empty. A table-wise table has one part, and a replicated one lists none.
    """

    kind: Kind
    shape: tuple[int, int]
    ranks: tuple[int, ...] = ()
    cuts: tuple[int, ...] = ()

    @cached_property
    def blocks(self) -> dict[int, Block]:
        """By rank, for the ranks that hold a part."""
        rows, columns = map(range, self.shape)
        parts = zip(self.ranks, (range(*ends) for ends in pairwise(self.cuts)))
        by_column = self.kind == "column_wise"
        return {rank: Block(rows, part) if by_column else Block(part, columns) for rank, part in parts}

    def block(self, rank: int) -> Block:
        """What the rank holds, which may be no rows."""
        rows, columns = map(range, self.shape)
        return self.blocks.get(rank, Block(rows if self.kind == "replicated" else range(0), columns))
