"""A view of a `TableWeight`, such as `weight.data[0]`. A use reads it, and a write goes back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import torch_internals
from ...torch_internals import dynamo, tree_leaves, tree_map_only
from ...torch_internals.wrappers import wrapper
from ..weight import TableWeight
from .rows import multiply, read_rows, read_whole, write_rows

aten = torch.ops.aten
OVERWRITES = {aten.normal_, aten.uniform_, aten.bernoulli_, aten.random_, aten.exponential_, aten.log_normal_}
NEED_MEMORY = {
    "numpy",
    "tolist",
    "__array__",
    "__dlpack__",
    "__reduce_ex__",
    "__deepcopy__",
    "__repr__",
    "__format__",
}
TRANSPOSES = {aten.t, aten.transpose, aten.permute}
_REORDERING = {*TRANSPOSES, aten.alias, aten.detach}
_Step = tuple[Any, Any, Any, int | None]  # an operator, its further arguments, and which of its results


class WeightView(Tensor):
    source: TableWeight
    ids: Tensor | None  # of the rows that it is a view of, if not all
    steps: Sequence[_Step]

    @classmethod
    def of(
        cls,
        source: TableWeight,
        ids: Tensor | None,
        steps: Sequence[_Step],
        func: Any,
        args: Any,
        kwargs: Any,
    ) -> Any:
        if (
            ids is None
            and not steps
            and func.overloadpacket in (aten.select, aten.slice)
            and not kwargs
            and args[0] == 0
        ):
            func(torch.empty(source.shape, device="meta"), *args)  # for torch's own errors
            chosen = range(len(source))[
                slice(*args[1:], *[None] * (len(args) < 3))
                if func is aten.slice.Tensor
                else slice(args[1], args[1] + 1 or None)
            ]
            if source.store.takes_any_id:
                chosen = range(args[1], args[1] + 1)
            ids = torch.arange(
                chosen.start, max(chosen.stop, chosen.start), chosen.step, device=source.device
            )
            func, args = (aten.alias.default, ()) if func is aten.slice.Tensor else (func, (0, 0))
        shape = source.shape if ids is None else (len(ids), *source.shape[1:])
        results = func(_follow(torch.empty(shape, dtype=source.dtype, device="meta"), steps), *args, **kwargs)

        def make(like: Tensor, at: int | None) -> WeightView:
            with torch.inference_mode(False):  # it shares its source's version counter
                view = wrapper(cls, like.shape, like.dtype, source.device, like.stride())
            view.source, view.ids, view.steps = source, ids, (*steps, (func, args, kwargs, at))
            return view

        return (
            make(results, None)
            if isinstance(results, Tensor)
            else [make(r, at) for at, r in enumerate(results)]
        )

    def values_for(self, use: str) -> Tensor:
        return _follow(self._read(use), self.steps)

    def _read(self, use: str, blank: bool = False) -> Tensor:
        source: Any = self.source.detach()
        return read_whole(source, use) if self.ids is None else read_rows(source, self.ids, blank)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if TableWeight in types:
            return NotImplemented
        with torch_internals.without_torch_function():
            if (name := getattr(func, "__name__", "")) in NEED_MEMORY:
                return read_only(func(args[0].values_for(f"`{name.strip('_')}`"), *args[1:], **kwargs or {}))
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, packet, first = kwargs or {}, func.overloadpacket, args[0]
        if func.is_view:
            return cls.of(first.source, first.ids, first.steps, func, args[1:], kwargs)
        if packet in (aten.matmul, aten.linear):  # under `inference_mode`
            return func.decompose(*args, **kwargs)
        if func in (aten.mm.default, aten.addmm.default) and not kwargs and _is_scored(*args):
            logits = multiply(args[-2].detach(), args[-1].source.detach(), args[-1].ids)
            if logits is not None:
                return logits if len(args) == 2 else logits.add_(first)
        targets = [t for t in torch_internals.written_by(func, args, kwargs) if isinstance(t, cls)]
        overwrites = packet in (aten.zero_, aten.fill_, aten.copy_, *OVERWRITES)
        matrices, values = {}, {}
        for view in (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)):
            covers = view.ids is not None and view.numel() == len(view.ids) * view.source.shape[1:].numel()
            matrices[id(view)] = view._read(f"`{packet.__name__}`", overwrites and covers and view is first)
            values[id(view)] = _follow(matrices[id(view)], view.steps)
        given, named = tree_map_only(cls, lambda view: values[id(view)], (args, kwargs))
        result = func(*given, **named)
        for view in targets:
            if view.ids is None:
                view.source.detach().copy_(matrices[id(view)])
            else:
                write_rows(view.source, view.ids, matrices[id(view)])
            result = view if result is values[id(view)] else result
        return result


dynamo.EAGER_TYPES.append(WeightView)


def _is_scored(*operands: Any) -> bool:
    """Whether the last is some of a table's rows, transposed, and the others are plain tensors like it."""
    *others, view = operands
    return (
        all(torch_internals.is_plain(t) and (t.dtype, t.device) == (view.dtype, view.device) for t in others)
        and not any(other.is_sparse for other in others)
        and all(step[0].overloadpacket in _REORDERING for step in view.steps)
        and view.stride() == (1, view.source.shape[1]) != (1, 1)
    )


def read_only(result: Any) -> Any:
    """An array is of a copy, where a write would be lost."""
    if hasattr(result, "setflags"):
        result.setflags(write=False)
    return result


def _follow(matrix: Tensor, steps: Sequence[_Step]) -> Tensor:
    for func, args, kwargs, at in steps:
        matrix = func(matrix, *args, **kwargs) if at is None else func(matrix, *args, **kwargs)[at]
    return matrix
