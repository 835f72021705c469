"""The ids whose rows have the highest products with some queries."""

import functools
import numbers
from collections.abc import Sequence, Set
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import torch_internals
from ..kernels import scoring
from ..tables.operators.rows import read_stored_rows
from ..tables.table import store_of
from ..tables.weight import is_wrapped, local_of, stored_shape
from ..torch_internals.graphs import GraphCall
from . import holders
from .tally import count_logits

_VALUES_TO_A_READ = 2**22  # of a table whose columns lie on several ranks


@torch_internals.outside_dynamo
@torch.no_grad()
def topk(table: nn.Module, queries: Tensor, k: int, *, exclude: Any = None) -> tuple[Tensor, Tensor]:
    """`(queries @ table.weight.T).topk(k)`, in bounded memory and without a gradient.

        scores, ids = fxembed.topk(model.item, users, 10, exclude=seen)

    table: an `nn.Embedding` or `nn.EmbeddingBag`, of any kind. One rank may call this alone.
    queries: a tensor whose last axis is as long as a row.
    exclude: each query's ids to leave out. It is a tensor with one more axis than `queries[..., 0]`, padded
        with negative numbers; or a list of lists, or a jagged tensor. Where fewer than `k` ids are left,
        the rest are -1, with scores of -inf.
    """
    if not (isinstance(table, nn.Module) and hasattr(table, "num_embeddings")):
        raise TypeError(
            f"topk takes a table's module, such as an nn.Embedding, but got {type(table).__name__}."
        )
    weight: Any = table.rows if hasattr(table, "row_of_id") else table.weight  # the first if it is restored
    if torch_internals.is_exporting() or not isinstance(weight, Tensor):  # `export` has replaced the weight
        return _best_of_all(queries @ table.weight.T, k, exclude)  # type: ignore[operator]
    is_raw = store_of(weight).takes_any_id or getattr(table, "sorted_ids", None) is not None
    row_of_id = None if is_raw else getattr(table, "row_of_id", store_of(weight).row_of_each_id())
    count, width = 2**63 - 1 if is_raw else len(weight if row_of_id is None else row_of_id), weight.shape[1]
    if not isinstance(queries, Tensor) or queries.shape[-1:] != (width,):
        got = list(queries.shape) if isinstance(queries, Tensor) else type(queries).__name__
        raise ValueError(f"topk needs queries of shape [..., {width}] for this table, but got {got}.")
    if isinstance(k, bool) or not isinstance(k, numbers.Integral) or not 0 <= int(k) <= count:
        raise ValueError(f"k must be an integer from 0 to the table's {count:,} ids, but got {k!r}.")
    left_out = _pairs(exclude, queries.shape[:-1], None if is_raw else count).to(weight.device)
    dtype = (queries.new_empty(0, width) @ local_of(weight).new_empty(width, 0)).dtype  # as autocast has it
    if is_raw:
        scores, ids = _best_raw_ids(table, weight, queries.to(dtype), int(k), left_out)
        return scores.to(dtype), ids.masked_fill(scores == -torch.inf, -1)
    scores, ids = _best(weight, row_of_id, range(count), queries.to(dtype), None, int(k), left_out)
    return scores.to(dtype), ids if exclude is None else ids.masked_fill(scores == -torch.inf, -1)


class TopK(GraphCall):
    """`(queries @ weight[ids].T + bias).topk(k)`. `dtypes`: of the product and of the scores."""

    def __init__(self, ids: range, dtypes: tuple[torch.dtype, torch.dtype], has_gradient: bool) -> None:
        super().__init__()
        self.ids, self.dtypes, self.has_gradient = ids, dtypes, has_gradient

    def forward(self, weight: Tensor, queries: Tensor, bias: Tensor | None, k: int) -> Any:
        queries, nothing = queries.to(self.dtypes[0]), queries.new_empty(2, 0, dtype=torch.int64)
        count_logits(queries.shape[:-1].numel() * len(self.ids))
        with torch.no_grad():
            scores, ids = _best(
                weight, store_of(weight).row_of_each_id(), self.ids, queries, bias, k, nothing
            )
        ids = ids.clamp(min=0)
        if self.has_gradient:
            rows = F.embedding(ids + self.ids.start, weight)
            scores = (rows * queries.unsqueeze(-2)).sum(-1) + (0 if bias is None else bias[ids])
        return torch.return_types.topk((scores.to(self.dtypes[1]), ids))


def _best_of_all(scores: Tensor, k: int, exclude: Any) -> tuple[Tensor, Tensor]:
    """In torch's own operators, with all the scores at once."""
    if exclude is None:
        return tuple(scores.topk(k))  # type: ignore[return-value]
    if not isinstance(exclude, Tensor):
        raise TypeError("In an exported program, topk takes `exclude` as a padded tensor.")
    places = exclude.long().clamp(min=-1) + 1  # padding goes to a column of its own
    scores, ids = F.pad(scores, (1, 0)).scatter(-1, places, -torch.inf)[..., 1:].topk(k)
    return scores, ids.masked_fill(scores == -torch.inf, -1)


def _best(
    weight: Tensor,
    row_of_id: Tensor | None,
    ids: range,
    queries: Tensor,
    bias: Tensor | None,
    k: int,
    left_out: Tensor,
) -> tuple[Tensor, ...]:
    """Ids are counted from the first of `ids`. `left_out` has a query and an id in each column."""
    with torch_internals.profiled("fxembed::topk"), torch_internals.without_autocast():
        vectors = queries.reshape(-1, weight.shape[1])
        if row_of_id is None:
            found = _best_rows(weight, ids, vectors, bias, k, left_out)
        else:
            found = _best_ids(weight, row_of_id[ids.start : ids.stop], vectors, bias, k, left_out)
    return tuple(each.view(*queries.shape[:-1], k) for each in found)


def _best_rows(
    weight: Any, rows: range, vectors: Tensor, bias: Tensor | None, k: int, left_out: Tensor
) -> tuple[Tensor, Tensor]:
    left_out = left_out[:, left_out[1].argsort()]

    def request(part: range) -> tuple[range, Any]:
        shifted = torch.stack([left_out[0], left_out[1] - (part.start - rows.start)])
        return part, (vectors, holders.among(bias, rows, part), k, shifted)

    if store_of(weight).is_column_sharded:
        step, found = max(_VALUES_TO_A_READ // weight.shape[1], 1), list[Any]()
        for part in (rows[start : start + step] for start in range(0, len(rows), step)):
            table = read_stored_rows(weight, torch.arange(part.start, part.stop, device=weight.device))
            scores, places = scoring.best(table, *request(part)[1])
            found = [scoring.best_of([*found, (scores, places + part.start - rows.start)], k)]
        return found[0]
    parts = holders.owner_ranks(weight, rows)
    answers = holders.ask(weight, scoring.best, {rank: request(part) for rank, part in parts.items()})
    starts = (part.start - rows.start for part in parts.values())
    return scoring.best_of([(scores, places + start) for (scores, places), start in zip(answers, starts)], k)


def _best_ids(
    weight: Any, row_of_id: Tensor, vectors: Tensor, bias: Tensor | None, k: int, left_out: Tensor
) -> tuple[Tensor, Tensor]:
    """Where some rows have no id, and the last has any number."""
    count = stored_shape(weight)[0]
    least = torch.finfo(torch.float32).min
    bias = None if bias is None else bias.clamp(min=least)  # any id must beat a row that has none
    shares = row_of_id == count - 1
    owners = (~shares).nonzero()[:, 0]
    id_of_row = owners.new_full((count,), -1).index_put_((row_of_id[owners],), owners)
    row_bias = vectors.new_zeros(count, dtype=torch.float32) if bias is None else bias[id_of_row]
    by_row = torch.stack([left_out[0], row_of_id[left_out[1]].long()])
    scores, rows = _best_rows(
        weight, range(count), vectors, row_bias.where(id_of_row >= 0, -torch.inf), k, by_row
    )

    enough = k + (int(left_out[0].bincount().max()) if left_out.numel() else 0)
    if bias is None:  # they tie, and so many ids must hold enough of them
        others = shares[: enough + len(owners)].nonzero()[:enough, 0]
    else:
        others = shares.nonzero()[:, 0]
        others = others[bias[others].topk(min(enough, len(others))).indices].sort().values
    last = owners.new_tensor([count - 1])
    table = (read_stored_rows(weight, last) if is_wrapped(weight) else weight[last]).expand(len(others), -1)
    queries, ids = left_out[:, torch.isin(left_out[1], others)]
    by_place = torch.stack([queries, torch.searchsorted(others, ids)])
    more, places = _best_rows(
        table, range(len(others)), vectors, None if bias is None else bias[others], k, by_place
    )
    scores, ids = scoring.best_of([(scores, id_of_row[rows]), (more, others[places])], k)
    return scores.masked_fill_(scores == least, -torch.inf), ids


def _best_raw_ids(table: Any, weight: Any, queries: Tensor, k: int, left_out: Tensor) -> tuple[Tensor, ...]:
    """Among those that have rows."""
    store, vectors = store_of(weight), queries.reshape(-1, weight.shape[1])
    if store.is_column_sharded:
        weight.refuse("`topk` needs whole rows, so shard it row-wise")
    with torch_internals.profiled("fxembed::topk"), torch_internals.without_autocast():
        if is_wrapped(weight):
            by_row = torch.stack([left_out[0], store.rows_of(weight, left_out[1])])
            found = store.collect(weight, functools.partial(_best_in_use, vectors, k, by_row)).values()
        else:
            ids = torch.empty_like(table.sorted_ids).index_put_((table.row_of_id - 1,), table.sorted_ids)
            by_row = torch.stack([left_out[0], table.rows_of(left_out[1]) - 1])
            found = [_best_among(weight[1:], ids, vectors, k, by_row)]  # type: ignore[assignment]
    nothing = (
        vectors.new_full((len(vectors), k), -torch.inf).float(),
        left_out.new_full((len(vectors), k), -1),
    )
    parts: Any = torch_internals.tree_map_only(Tensor, lambda t: t.to(weight.device), [*found, nothing])
    return tuple(each.view(*queries.shape[:-1], k) for each in scoring.best_of(parts, k))


def _best_in_use(vectors: Tensor, k: int, left_out: Tensor, part: Any) -> Any:
    ids, device = part.store.ids_in_use().to(part.device), part.device
    first = (end := part.store.in_use().stop) - len(ids)
    left_out = torch.stack([left_out[0], left_out[1] - part.store.block.rows.start - first]).to(device)
    return _best_among(part.local.detach()[first:end], ids, vectors.to(device), k, left_out)


def _best_among(
    rows: Tensor, ids: Tensor, vectors: Tensor, k: int, left_out: Tensor
) -> tuple[Tensor, Tensor]:
    scores, places = scoring.best(rows, vectors, None, k, left_out[:, left_out[1].argsort()])
    return scores, ids[places]


def _pairs(exclude: Any, queries: torch.Size, count: int | None) -> Tensor:
    """A query's number and an id in each column. With no `count`, any number is an id."""
    if exclude is None:
        return torch.empty(2, 0, dtype=torch.int64)
    if isinstance(exclude, Tensor) and exclude.is_nested:
        exclude = exclude.unbind()
    if hasattr(exclude, "lengths") and not isinstance(exclude, Tensor):
        ids, lengths = exclude.values(), exclude.lengths()
    elif (
        isinstance(exclude, Sequence) and queries and not any(isinstance(x, numbers.Number) for x in exclude)
    ):
        lists = [each if hasattr(each, "shape") else list(each) for each in exclude]
        tensors = [torch.as_tensor(each) for each in lists if len(each)]
        ids, lengths = torch.cat(tensors or [torch.arange(0)]), torch.tensor(list(map(len, lists))).long()
    else:
        padded = torch.as_tensor(list(exclude) if isinstance(exclude, Set) else exclude)
        if padded.shape[:-1] != queries or not padded.dim():
            shape = ", ".join(map(str, [*queries, "n"]))
            raise ValueError(
                f"exclude= needs the shape [{shape}] for these queries, but has {list(padded.shape)}."
            )
        ids, lengths = padded.flatten(), torch.full((queries.numel(),), padded.shape[-1])
    if len(lengths) != queries.numel():
        raise ValueError(
            f"exclude= has {len(lengths)} lists of ids, but there are {queries.numel()} queries."
        )
    if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise TypeError(f"exclude= takes integer ids, but got {ids.dtype}.")
    pairs = torch.stack([torch.repeat_interleave(lengths.long()).to(ids.device), ids := ids.long()])
    if count is not None and len(bad := ids[ids >= count]):
        raise IndexError(f"exclude= has the id {int(bad[0])}, but the table has {count:,} ids.")
    return pairs if count is None else pairs[:, ids >= 0]
