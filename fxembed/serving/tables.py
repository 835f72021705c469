"""The tables of an exported program: whole on one rank, with their mappings, and perhaps in fewer bits."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import torch_internals
from ..compiler.saved_state import keep_container
from ..stores.compact import CompactRows, WeightById
from ..stores.restored import note_padding
from ..tables.discovery import TableSpec, by_table, find_tables
from ..tables.store import StoreState
from ..tables.table import store_of
from ..tables.weight import is_wrapped, stored_shape
from .rows import held_ids, read_chunks, restored_tables

Format = torch.dtype | str | None
_BITS = {"int8": 8, "int4": 4}
_FORMATS = None, torch.float32, torch.float16, torch.bfloat16, *_BITS
_RANGE = 8  # bytes at the end of a quantised row: its step and its least value, in float32


class ExportedRows(CompactRows):
    """Its vectors have the dtype that the table had. A quantised row has two values to a byte, or one."""

    bytes_before: int

    def __init__(self, name: str, weight: Any, form: Format, padding: int | None) -> None:
        rows, row_of_id, sorted_ids = _mapping(weight)
        bits, width = _BITS.get(form), weight.shape[1]  # type: ignore[arg-type]
        columns = width if bits is None else -(-width * bits // 8) + _RANGE
        dtype: Any = torch.uint8 if bits else form or weight.dtype
        stored = torch.empty(len(rows), columns, dtype=dtype, device=weight.device)
        for start, chunk in read_chunks(weight, rows):
            stored[start : start + len(chunk)] = _quantised(chunk.float(), bits) if bits else chunk
            if form and not (chunk if bits else stored[start : start + len(chunk)]).isfinite().all():
                raise ValueError(f"Table {name!r} has values that {form} cannot hold.")
        super().__init__(stored, row_of_id, sorted_ids)
        self.embedding_dim, self.bits, self.dtype = width, bits, weight.dtype
        self.title = f"Table {name!r}"
        self.bytes_before = len(rows) * width * weight.itemsize + self.mapping_bytes()
        note_padding(self, padding)

    def mapping_bytes(self) -> int:
        return sum(each.nbytes for each in (self.row_of_id, self.sorted_ids) if each is not None)

    def like(self) -> Tensor:
        return self.rows.new_empty(0, 0, dtype=self.dtype)

    def vectors(self, rows: Tensor, padding: int | None = None) -> Tensor:
        found = F.embedding(rows, self.rows)
        if self.bits is None:
            return found.to(self.dtype)
        codes, ends = found[..., :-_RANGE], found[..., -_RANGE:].flatten().clone()
        ends = ends.view(torch.float32).view(*rows.shape, 2)
        if self.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], -1)[..., : self.embedding_dim]
        return torch.addcmul(ends[..., 1:], codes.float(), ends[..., :1]).to(self.dtype)

    def pool(
        self,
        rows: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        mode: str,
        has_last: bool,
        padding: int | None,
    ) -> Tensor:
        if self.rows.dtype == self.dtype:
            return super().pool(rows, offsets, weights, mode, has_last, padding)
        if offsets is None:
            offsets, has_last = torch.arange(rows.shape[0], device=rows.device) * rows.shape[1], False
        rows, offsets = rows.reshape(-1).long(), offsets.long()
        kept = torch.ones_like(rows) if padding is None else (rows != padding).long()
        places = torch.arange(rows.shape[0], device=rows.device)
        if mode == "max":
            vectors = self.vectors(rows).masked_fill(kept[:, None] == 0, -torch.inf)
            tops = F.embedding_bag(places, vectors, offsets, mode=mode, include_last_offset=has_last)
            return tops.nan_to_num(torch.nan, torch.inf, 0)
        # torch's operator for bytes takes sums alone; with a padding_idx, the other fixes the batch's size.
        if weights is not None or padding is not None:
            weights = kept.float() if weights is None else weights.reshape(-1).float() * kept
        options: dict[str, Any] = {"per_sample_weights": weights, "include_last_offset": has_last}
        if self.bits == 8 and rows.is_cpu:
            sums = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
                self.rows,
                *(t.clone(memory_format=torch.contiguous_format) for t in (rows, offsets)),
                **options,
            )
        else:
            sums = F.embedding_bag(places, self.vectors(rows).float(), offsets, mode="sum", **options)
        if mode == "mean":
            before = F.pad(kept.cumsum(0), (1, 0))
            ends = before[offsets] if has_last else torch.cat([before[offsets], before[-1:]])
            sums = sums / (ends[1:] - ends[:-1]).clamp(min=1)[:, None]
        return sums.to(self.dtype)


def _quantised(chunk: Tensor, bits: int) -> Tensor:
    least, most = chunk.aminmax(dim=1, keepdim=True)
    step = (most - least) / (2**bits - 1)
    codes = ((chunk - least) / step).nan_to_num(0).round().clamp(0, 2**bits - 1).to(torch.uint8)
    if bits == 4:  # the first half of a row is in the low bits
        low, high = F.pad(codes, (0, codes.shape[1] % 2)).chunk(2, 1)
        codes = low | high << 4
    return torch.cat([codes, torch.cat([step, least], 1).view(torch.uint8)], 1)


def _mapping(weight: Any) -> tuple[Tensor | range, Tensor | None, Tensor | None]:
    """The stored rows to take, and `CompactRows`' mapping to those."""
    if not (store := store_of(weight)).takes_any_id:
        return range(stored_shape(weight)[0]), store.row_of_each_id(), None
    found = list(store.collect(weight, _ids_and_rows).values())
    ids, rows = torch.cat(found[: 1 if store.is_column_sharded else None], 1).to(weight.device)
    ids, order = ids.sort()
    return (
        F.pad(rows[order], (1, 0)),
        torch.arange(1, len(ids) + 1, dtype=torch.int32, device=ids.device),
        ids,
    )


def _ids_and_rows(part: Any) -> Tensor:
    ids, rows = held_ids(part)
    return torch.stack([ids, rows + part.store.block.rows.start])  # type: ignore[list-item]


def formats_of(model: nn.Module, dtype: Format | Mapping[str, Format]) -> dict[str, tuple[TableSpec, Format]]:
    """By each table's path."""
    tables = find_tables(model)
    given = dict.fromkeys(tables, dtype) if not isinstance(dtype, Mapping) else dtype
    given = by_table(tables, "dtype", given, object, "dtypes")
    for form in given.values() if isinstance(dtype, Mapping) else [dtype]:
        if form not in _FORMATS:
            raise ValueError(
                f'dtype= takes torch.float16, "int8", "int4" or None, or a dict of those, but got {form!r}.'
            )
    for path, spec in tables.items():
        has_own = all(
            torch_internals.own_weight(m) is not None and m.max_norm is None for m in spec.modules.values()
        )
        if given.get(path) is not None and not has_own:
            raise ValueError(
                f"Table {path!r} cannot be exported in {given[path]}: {spec.refusal}. Give dtype= a dict "
                "without it."
            )
    if dtype is not None and restored_tables(model):
        raise ValueError(
            "dtype= cannot convert a table that `restore` has replaced. Export before `restore`."
        )
    return {path: (spec, given.get(path)) for path, spec in tables.items()}


@contextmanager
def exported_tables(
    model: nn.Module, formats: Mapping[str, tuple[TableSpec, Format]]
) -> Iterator[tuple[int, int]]:
    """For a while, the modules read those in place of their weights. Gives the bytes before and after."""
    kept = {id(t): t for table in restored_tables(model) for t in (table.rows, *table.buffers())}
    before = after = sum(tensor.nbytes for tensor in kept.values())
    with ExitStack() as stack:
        for path, (spec, form) in formats.items():
            if form in (None, spec.weight.dtype) and not is_wrapped(spec.weight):
                before, after = before + spec.weight.nbytes, after + spec.weight.nbytes
                continue
            table = ExportedRows(path, spec.weight, form, min(spec.paddings, default=None))
            before, after = before + table.bytes_before, after + table.rows.nbytes + table.mapping_bytes()
            for module in list(model.modules()):
                parameters = torch_internals.own_parameters(module)
                if not (names := [name for name, p in parameters.items() if p is spec.weight]):
                    continue
                for held in (parameters, torch_internals.own_modules(module)):
                    stack.callback(keep_container(held))
                for name in [*names, *(n for n, m in module.named_children() if isinstance(m, StoreState))]:
                    delattr(module, name)
                for name in names:
                    vars(module)[name] = WeightById(table)
                    stack.callback(vars(module).pop, name)
            spec.modules[path].add_module("exported", table)
        yield before, after
