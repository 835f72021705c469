"""All that `save` and `load` are given as `optimizer`.

A wrapper whose `state_dict` has a form of its own is saved as the optimizers within it, by their parameters'
names, and as that `state_dict` if it holds anything more.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..optim.delegation import inner_optimizers
from ..optim.rules import parameters_of
from ..optim.state import fit_state
from ..torch_internals import tree_leaves
from .optimizers import NamedOptimizer, SavedOptimizer, named_parameters
from .own_state import OwnState
from .weights import original_name

Optimizers = Optimizer | Sequence[Optimizer] | None


class NamedOptimizers:
    def __init__(self, model: nn.Module, given: Optimizers) -> None:
        optimizers: Any = [] if given is None else given if isinstance(given, list | tuple) else [given]
        names = {id(p): original_name(model, name) for name, p in model.named_parameters()}
        self._plain: list[NamedOptimizer] = []
        self._wrappers: dict[int, _Wrapper] = {}
        self.names: set[str] = set()  # of their parameters
        for number, optimizer in enumerate(optimizers):
            if not isinstance(optimizer, Optimizer):
                raise TypeError(
                    "optimizer= takes a torch Optimizer or a list of them, but got "
                    f"{type(optimizer).__name__}. Other state goes in `extra=`."
                )
            inner, parameters = _unwrapped(optimizer), dict[str, Tensor]()
            self._plain += [
                NamedOptimizer(each, at, names) for at, each in enumerate(inner, len(self._plain))
            ]
            for each in [optimizer, *inner] if hasattr(optimizer, "param_groups") else inner:
                parameters |= named_parameters(each, names)
            self.names.update(parameters)
            if inner != [optimizer]:
                self._wrappers[number] = _Wrapper(optimizer, number, inner, parameters)

    def take_apart(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Their entries in the checkpoint's values, and their tensors."""
        values: dict[str, Any] = {"optimizers": [], "wrappers": {}}
        tensors: dict[str, Tensor] = {}
        for optimizer in self._plain:
            record, its_tensors = optimizer.take_apart()
            values["optimizers"].append(record)
            tensors |= its_tensors
        for number, wrapper in self._wrappers.items():
            if wrapper.has_own_state():
                values["wrappers"][number], its_tensors = wrapper.take_apart(tensors)
                tensors |= its_tensors
        return values, tensors

    def why_unfit(self, values: dict[str, Any]) -> str:
        if not (self._plain or self._wrappers):
            return ""
        for number, record in values.get("wrappers", {}).items():
            if number not in self._wrappers:
                return f"it holds the state of {record['kind']}, but `load` was given no such optimizer"
        if len(self._plain) != len(records := values["optimizers"]):
            kinds = " and ".join(record["kind"] for record in records) or "no optimizer"
            return (
                f"it was saved with {kinds}, but `load` was given {len(self._plain) or len(self._wrappers)}"
            )
        return "; ".join(filter(None, (each.why_unfit(record) for each, record in self._pairs(values))))

    def allocate(self, values: dict[str, Any], outlines: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rooms = (each.allocate(record, outlines) for each, record in self._pairs(values))
        return {name: tensor for room in rooms for name, tensor in room.items()}

    def load(self, values: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        for each, record in self._pairs(values):
            each.load(record, tensors)
        for number, wrapper in self._wrappers.items():
            if number not in values.get("wrappers", {}) and wrapper.has_own_state():
                warnings.warn(
                    f"fxembed: the checkpoint has none of {wrapper.kind}'s own state, which stays as it is.",
                    stacklevel=3,
                )

    def _pairs(self, values: dict[str, Any]) -> list[tuple[Any, SavedOptimizer]]:
        """Wrappers come last, since they may look at the optimizers within."""
        saved = values.get("wrappers", {})
        wrappers = [(wrapper, saved[number]) for number, wrapper in self._wrappers.items() if number in saved]
        return [*zip(self._plain, values["optimizers"]), *wrappers]


class _Wrapper:
    """Or a subclass that changes the form of its `state_dict`, which then has no `inner` optimizers."""

    def __init__(
        self, optimizer: Optimizer, number: int, inner: list[Optimizer], parameters: dict[str, Tensor]
    ) -> None:
        self._optimizer, self._inner, self._names = optimizer, inner, list(parameters)
        self._own, self.kind = OwnState(f"wrapper{number}", parameters), type(optimizer).__name__

    def has_own_state(self) -> bool:
        theirs = tree_leaves([list(inner.state.values()) for inner in self._inner])
        known = {id(leaf) for leaf in theirs if isinstance(leaf, Tensor)}
        return any(id(leaf) not in known for leaf in tree_leaves(self._optimizer.state_dict()))

    def take_apart(self, stored: Mapping[str, Tensor]) -> tuple[SavedOptimizer, dict[str, Tensor]]:
        if not self._inner:
            fit_state(self._optimizer)
        state, places, tensors = self._own.take_apart(self._optimizer.state_dict(), stored)
        return {"kind": self.kind, "params": self._names, "state": state, "places": places}, tensors

    def why_unfit(self, record: SavedOptimizer) -> str:
        if record["kind"] != self.kind:
            return f"it holds the state of {record['kind']}, but the optimizer is {self.kind}"
        if record["params"] != self._names:
            return f"{self.kind} was saved with other parameters, or with them in another order"
        return ""

    def allocate(self, record: SavedOptimizer, outlines: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._own.allocate(record["places"], outlines)

    def load(self, record: SavedOptimizer, tensors: Mapping[str, Tensor]) -> None:
        with _loaded_already(self._inner):
            self._optimizer.load_state_dict(self._own.put_together(record["state"], tensors))


def _unwrapped(optimizer: Optimizer) -> list[Optimizer]:
    """Itself if its `state_dict` has torch's form, or else those within it."""
    state = optimizer.state_dict()
    is_usual = hasattr(optimizer, "state") and isinstance(state, Mapping) and "state" in state
    groups = state.get("param_groups") if is_usual else None
    if groups is not None and all(isinstance(key, int) for group in groups for key in group["params"]):
        return [optimizer]
    if inner := inner_optimizers(optimizer):
        keys = [key for key in getattr(optimizer, "state", ()) if isinstance(key, Tensor)]
        if keys and not set(parameters_of(optimizer)).issuperset(keys):
            raise ValueError(
                f"{type(optimizer).__name__} keeps state of its own among that of the optimizer which it "
                "wraps. Save and load it with its own `state_dict`."
            )
    return [each for wrapped in inner for each in _unwrapped(wrapped)]


@contextmanager
def _loaded_already(optimizers: list[Optimizer]) -> Iterator[None]:
    """A second `load_state_dict` would copy their state, and part them from the groups that others hold."""
    key = "load_state_dict"
    before = {optimizer: vars(optimizer).get(key) for optimizer in optimizers}
    for optimizer in before:
        vars(optimizer)[key] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        for optimizer, own in before.items():
            vars(optimizer).pop(key)
            vars(optimizer).update({key: own} if own else {})
