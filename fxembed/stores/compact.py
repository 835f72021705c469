"""Modules that answer by id from just the rows that a table has kept.

They need nothing but torch. A pickle of one carries this file's text, so it must import and name nothing
else.
"""

import inspect
import sys
import zlib
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FACTS = {
    "dtype",
    "device",
    "ndim",
    "dim",
    "requires_grad",
    "is_cuda",
    "is_cpu",
    "is_floating_point",
    "is_nested",
}
_OPERATORS = "add sub mul truediv matmul pow radd rsub rmul rtruediv rmatmul neg abs eq ne lt le gt ge array"
_REBUILD = """
import linecache, sys, types
if module not in sys.modules:
    linecache.cache[module] = len(text), None, text.splitlines(True), module
    vars(sys.modules.setdefault(module, types.ModuleType(module))).update(TEXT=text)
    exec(compile(text, module, "exec"), vars(sys.modules[module]))
made = object.__new__(getattr(sys.modules[module], name))
"""


class CompactRows(nn.Module):
    """An id's vector is `rows[row_of_id[id]]`. In a `state_dict`, the rows are the "weight".

    With `sorted_ids`, `row_of_id` goes by an id's place among those, and any other id has row 0.
    """

    __jit_unused_properties__ = ["weight"]  # noqa: RUF012
    title = "This table"  # in errors
    rows: Tensor
    row_of_id: Tensor | None
    sorted_ids: Tensor | None

    def __init__(self, rows: Tensor, row_of_id: Tensor | None, sorted_ids: Tensor | None = None) -> None:
        super().__init__()
        (self.register_parameter if isinstance(rows, nn.Parameter) else self.register_buffer)("rows", rows)  # type: ignore[arg-type]
        self.register_buffer("row_of_id", row_of_id)
        self.register_buffer("sorted_ids", sorted_ids)
        self.embedding_dim, self.sparse = rows.shape[1], False

    @property
    def weight(self) -> Any:
        return WeightById(self)

    def rows_of(self, ids: Tensor) -> Tensor:
        row_of_id, sorted_ids = self.row_of_id, self.sorted_ids
        if row_of_id is None:
            return ids
        if sorted_ids is None:
            return row_of_id.index_select(0, ids.reshape(-1)).view_as(ids).long()
        if sorted_ids.shape[0] == 0:
            return torch.zeros_like(ids)
        places = torch.searchsorted(sorted_ids, ids.long().contiguous()).clamp(max=sorted_ids.shape[0] - 1)
        return row_of_id[places].long() * (sorted_ids[places] == ids)

    def vectors(self, rows: Tensor, padding: int | None = None) -> Tensor:
        return F.embedding(rows, self.rows, padding, sparse=self.sparse)

    def pool(
        self,
        rows: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        mode: str,
        has_last: bool,
        padding: int | None,
    ) -> Tensor:
        offsets = offsets if offsets is None else offsets.to(rows.dtype)
        return F.embedding_bag(
            rows, self.rows, offsets, None, 2.0, False, mode, self.sparse, weights, has_last, padding
        )

    def like(self) -> Tensor:
        """A matrix with the vectors' dtype and device."""
        return self.rows

    def __reduce_ex__(self, protocol: Any) -> Any:
        text = globals().get("TEXT") or inspect.getsource(sys.modules[__name__])
        scope = {
            "text": text,
            "module": f"compact_tables_{zlib.crc32(text.encode()):x}",
            "name": type(self).__name__,
        }
        return eval, ("exec(rebuild) or made", {**scope, "rebuild": _REBUILD}), self.__getstate__()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(own := dict[str, Any](), "", keep_vars)
        destination.update(
            (prefix + ("weight" if name == "rows" else name), value) for name, value in own.items()
        )

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        """A table of raw ids takes on the size that was saved."""
        if f"{prefix}weight" in state:
            state[f"{prefix}rows"] = state.pop(f"{prefix}weight")
        names = "rows", "row_of_id", "sorted_ids"
        if self.sorted_ids is not None and all(prefix + name in state for name in names):
            for tensor, given in ((getattr(self, name), state[prefix + name]) for name in names):
                if len(tensor) != len(given):
                    tensor.data, tensor.grad = tensor.new_empty(len(given), *tensor.shape[1:]), None
        super()._load_from_state_dict(state, prefix, *args)
        missing = args[2]
        missing[:] = [f"{prefix}weight" if key == f"{prefix}rows" else key for key in missing]


class CompactEmbedding(CompactRows):
    padding_row: int | None

    def forward(self, input: Tensor) -> Tensor:
        return self.vectors(self.rows_of(input), self.padding_row)


class CompactEmbeddingBag(CompactRows):
    mode: str
    include_last_offset: bool
    padding_row: int | None

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        rows, has_last = self.rows_of(input), self.include_last_offset
        return self.pool(rows, offsets, per_sample_weights, self.mode, has_last, self.padding_row)


class CompactLinear(CompactRows):
    """An output layer that is tied to a table."""

    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        row_of_id = self.row_of_id
        assert row_of_id is not None
        return F.linear(input, self.rows.index_select(0, row_of_id), self.bias)


class WeightById:
    """Stands for a matrix with a row for each id. Indexing reads just those rows, and any other use all."""

    def __init__(self, table: CompactRows, is_detached: bool = False) -> None:
        self._table, self._is_detached = table, is_detached

    def __len__(self) -> int:
        if self._table.sorted_ids is not None:
            self._refuse("takes any id, and cannot be used as a whole matrix. Index it by id")
        return len(self._table.rows if self._table.row_of_id is None else self._table.row_of_id)

    def __iter__(self) -> Any:
        return iter(self._whole())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._whole().detach().__reduce_ex__(protocol)

    def requires_grad_(self, requires_grad: bool = True) -> "WeightById":
        self._table.rows.requires_grad_(requires_grad)
        return self

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self._table.embedding_dim))

    def size(self, dim: int | None = None) -> Any:
        return self._table.embedding_dim if dim in (1, -1) else self.shape if dim is None else self.shape[dim]

    def detach(self) -> "WeightById":
        return WeightById(self._table, True)

    data = property(detach)

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return self._at(index) if dim in (0, -2) else self._whole().index_select(dim, index)

    def __getitem__(self, index: Any) -> Tensor:
        ids, *rest = index if isinstance(index, tuple) else (index,)
        if (
            ids is None
            or ids is ...
            or isinstance(ids, slice)
            or not all(isinstance(each, slice) for each in rest)
        ):
            return self._whole()[index]
        if (ids := torch.as_tensor(ids, device=self.device)).dtype is torch.bool:
            return self._whole()[index]
        ids = ids if ids.numel() else ids.long()
        ids = ids if self._table.sorted_ids is not None else torch.where(ids < 0, ids + len(self), ids)
        return self._at(ids)[(..., *rest)]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._refuse("is computed from the module's `rows`. Write to those")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.endswith("_") or name == "grad":
            self._refuse(f"is computed from the module's `rows`. Use `{name}` on those")
        return getattr(
            self._table.like() if name in _FACTS or name.startswith("new_") else self._whole(), name
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            self._refuse(f"is computed from the module's `rows`. Set `{name}` on those")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func in (F.embedding, F.embedding_bag):
            (bound := inspect.signature(func).bind(*args, **kwargs)).apply_defaults()
            return bound.arguments["weight"]._look_up(bound.arguments)
        if args and isinstance(args[0], cls) and (name == "index_select" or name.rstrip("_") + "_" == name):
            return getattr(args[0], name)(*args[1:], **kwargs)
        if isinstance(kwargs.get("tensor", kwargs.get("out")), cls):  # as `nn.init` passes it
            kwargs.get("tensor", kwargs.get("out"))[:] = None
        return func(*_as_tensors(args), **{key: _as_tensors(value) for key, value in kwargs.items()})

    def _look_up(self, given: dict[str, Any]) -> Tensor:
        table, ids, padding = self._table, given["input"], given["padding_idx"]
        if given["max_norm"] is not None:
            self._refuse("cannot be rescaled by max_norm")
        if padding is not None:
            padding = (
                getattr(table, "padding_row", None) if table.row_of_id is not None else padding % len(self)
            )
        if "mode" not in given:
            return self._cut(table.vectors(table.rows_of(ids), padding))
        options = given["offsets"], given["per_sample_weights"], given["mode"], given["include_last_offset"]
        return self._cut(table.pool(table.rows_of(ids), *options, padding))

    def _at(self, ids: Tensor) -> Tensor:
        return self._cut(self._table.vectors(self._table.rows_of(ids)))

    def _whole(self) -> Tensor:
        return self._at(torch.arange(len(self), device=self.device))

    def _cut(self, values: Tensor) -> Tensor:
        return values.detach() if self._is_detached else values

    def _refuse(self, why: str) -> NoReturn:
        raise RuntimeError(f"{self._table.title} keeps rows for just some ids, so its `weight` {why}.")


def _as_tensors(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_tensors, value))
    return value._whole() if isinstance(value, WeightById) else value


def _on_whole(name: str) -> Any:
    return lambda weight, *args, **kwargs: getattr(weight._whole(), name)(*_as_tensors(args), **kwargs)


for _name in _OPERATORS.split():
    setattr(WeightById, f"__{_name}__", _on_whole(f"__{_name}__"))
for _name in ("__iadd__", "__isub__", "__imul__", "__itruediv__"):
    setattr(WeightById, _name, lambda self, other: self.__setitem__(..., other))
