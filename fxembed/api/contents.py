"""Giving a parameter other contents, while all that the user has tied to it stays in force."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from ..optim.rules import parameters_of
from ..optim.state import fit_state
from ..tables.store import Store
from ..tables.weight import is_wrapped, replace
from ..torch_internals.hooks import hooks_on_accumulator, keeping_hooks
from ..utils.traverse import live_objects


def refill(tensor: Tensor, value: Tensor) -> None:
    """As `replace`, but it keeps its hooks, its `grad_dtype` and, unless it is wrapped, its class."""
    kind, dtype = type(tensor), tensor.dtype
    grad_dtype = tensor.grad_dtype if tensor.is_leaf else dtype
    with keeping_hooks(tensor):
        replace(tensor, value)
        if issubclass(kind, nn.Parameter) and not is_wrapped(tensor):
            tensor.__class__ = kind
        if grad_dtype != dtype:
            tensor.grad_dtype = grad_dtype


def require_no_step_in_backward(weight: Tensor, store: Store) -> None:
    """Such a table's gradient does not pass through its accumulator node, and may be whole only later."""
    if hooks_on_accumulator(weight):
        raise ValueError(
            f"Table {store.name!r} is to be {store.kind}, so the hook on its gradient accumulator, such as "
            "`apply_optimizer_in_backward` puts there, would not see its gradient. Leave that call out, and "
            "give the table to an ordinary optimizer: its update is fused all the same."
        )


def fit_optimizers(parameters: Iterable[Tensor]) -> None:
    """Optimizers that were made while these were on `meta` may have state there, as Adagrad does."""
    filled = set(parameters)
    for each in live_objects():
        is_whole = issubclass(type(each), Optimizer) and {"state", "param_groups"} <= set(vars(each))
        if is_whole and not filled.isdisjoint(parameters_of(each)):
            fit_state(each)
