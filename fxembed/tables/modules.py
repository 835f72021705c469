"""torch's modules for tables, and which of their options and weights the kernels cover."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.interface import TABLE_DTYPES
from ..torch_internals import has_hooks, is_plain, own_weight
from ..utils.reasons import Reason
from ..utils.traverse import live_objects
from .weight import is_wrapped

TableModule = nn.Embedding | nn.EmbeddingBag
COMPUTED = Reason(
    "its weight is computed, not a parameter",
    "Look up the parameter itself, and apply the computation to the rows that you get",
)


def table_modules(model: nn.Module) -> Iterator[tuple[str, TableModule]]:
    return ((path, module) for path, module in model.named_modules() if isinstance(module, TableModule))


def own_weights(model: nn.Module) -> dict[str, Any]:
    """The weights of its table modules, but for computed ones, by the names that errors give them."""
    weights = {path or type(module).__name__: own_weight(module) for path, module in table_modules(model)}
    return {name: weight for name, weight in weights.items() if weight is not None}


def weights_of_all_table_modules() -> set[int]:
    """Their ids, in the whole process. A parameter does not know its module, and no hook sees all copies."""
    return {id(own_weight(thing)) for thing in live_objects() if issubclass(type(thing), TableModule)}


def why_not_module(module: TableModule, hooks_count: bool = True) -> Reason | None:
    if type(module).forward not in (nn.Embedding.forward, nn.EmbeddingBag.forward):
        return Reason(
            f"{type(module).__name__} is a subclass with its own forward",
            "Keep a plain table as a submodule, and do the extra work around it",
        )
    if hooks_count and has_hooks(module):
        return Reason("it has a hook", "Remove the hook, or move it to the module that calls the table")
    if (weight := own_weight(module)) is None:
        return COMPUTED
    mode = getattr(module, "mode", None)
    return why_not_options(module.max_norm, module.scale_grad_by_freq, mode) or why_not_weight(weight)


def why_not_options(max_norm: float | None, scale_grad_by_freq: bool, mode: str | None) -> Reason | None:
    if max_norm is not None:
        advice = "Drop max_norm, and renormalise the rows after optimizer.step() if you need to"
        return Reason("max_norm rescales rows at every lookup", advice)
    if scale_grad_by_freq:
        advice = "Drop scale_grad_by_freq; Adagrad also slows down frequent rows"
        return Reason("scale_grad_by_freq is not covered", advice)
    if mode not in (None, "sum", "mean"):
        advice = "Use mode='sum' or 'mean', or look rows up with nn.Embedding and take amax of those"
        return Reason(f"mode={mode!r} is not covered, only sum and mean", advice)
    return None


def why_not_weight(weight: Tensor) -> Reason | None:
    if not (is_plain(weight) or is_wrapped(weight)):
        text = f"its weight is a tensor subclass, {type(weight).__name__}"
        return Reason(text, "Give the table a plain nn.Parameter")
    if weight.dtype not in TABLE_DTYPES:
        text = f"its dtype, {weight.dtype}, is not float32, bfloat16 or float16"
        return Reason(text, "Convert the table with .float(), .bfloat16() or .half()")
    if weight.layout != torch.strided or weight.dim() != 2 or not weight.is_contiguous() or weight.is_neg():
        return Reason("its weight is not a contiguous matrix", "Set weight.data = weight.data.contiguous()")
    return None if weight.numel() else Reason("it is empty", "Remove the table, or give it rows and columns")
