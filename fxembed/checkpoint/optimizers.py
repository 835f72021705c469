"""An optimizer's state and settings by its parameters' names, and back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..optim.delegation import inner_optimizers
from ..optim.rules import parameters_of, rule_of
from ..optim.state import fit_state
from ..tables.memory import HostRows
from ..tables.table import store_of
from ..tables.weight import is_wrapped, local_of, stored_shape, wrap_like
from ..torch_internals.traps import materialize
from ..utils.format import differences
from .own_state import OwnState
from .weights import has_parts, is_chunked

SavedOptimizer = dict[str, Any]  # all of an optimizer but its state's tensors, which it names


class NamedOptimizer:
    def __init__(self, optimizer: Optimizer, number: int, names: Mapping[int, str]) -> None:
        self._optimizer, self._number = optimizer, number
        self._kind = type(optimizer).__name__
        self._parameters = named_parameters(optimizer, names)
        self._own = OwnState(f"optimizer{number}/own", self._parameters)
        self._groups = [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]

    def take_apart(self) -> tuple[SavedOptimizer, dict[str, Tensor]]:
        fit_state(self._optimizer)
        whole, tensors = self._optimizer.state_dict(), {}
        groups = list(zip(whole["param_groups"], self._groups))
        names = {key: name for group, its_names in groups for key, name in zip(group["params"], its_names)}
        record: SavedOptimizer = {
            "kind": self._kind,
            "groups": [{**group, "params": its_names} for group, its_names in groups],
            "state": {names[key]: dict(state) for key, state in whole["state"].items() if key in names},
            "tensors": {},
            "shared": {key: state for key, state in whole["state"].items() if key not in names},
            "other": {key: value for key, value in whole.items() if key not in ("state", "param_groups")},
        }
        for name, state in record["state"].items():
            for key, value in state.items():
                if (
                    type(materialize(value)) is Tensor and value.is_sparse
                ):  # as momentum, which another plan may shard
                    value = value.to_dense()
                if is_chunked(stored := f"optimizer{self._number}/{name}/{key}", value):
                    tensors[stored], record["tensors"][stored], state[key] = value, (name, key), None
        own, record["places"], more = self._own.take_apart(
            {k: record[k] for k in ("shared", "other")}, tensors
        )
        return record | own, tensors | more

    def why_unfit(self, record: SavedOptimizer) -> str:
        if record["kind"] != self._kind:
            return f"it holds the state of {record['kind']}, but the optimizer is {self._kind}"
        if len(record["groups"]) != len(self._groups):
            return (
                f"it has {len(record['groups'])} parameter groups, but {self._kind} has {len(self._groups)}"
            )
        ours, theirs = (
            {name: f"in group {at}" for at, names in enumerate(groups) for name in names}
            for groups in (self._groups, [group["params"] for group in record["groups"]])
        )
        return differences(ours, f"in {self._kind}", theirs, "in the checkpoint")

    def allocate(self, record: SavedOptimizer, outlines: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Tensors to read the state into: the optimizer's own where it has them, so none is held twice."""
        room = self._own.allocate(record.get("places", {}), outlines)
        for stored, (name, key) in record["tensors"].items():
            p, wanted = self._parameters[name], outlines[stored]
            device = p.device if wanted.dim() or not (p.dim() or key == "step") else torch.device("cpu")
            cut = wanted.shape in (stored_shape(p), stored_shape(p)[:1])
            shape = local_of(p).shape[: wanted.dim()] if cut else wanted.shape
            local = materialize(local_of(self._optimizer.state.get(p, {}).get(key)))
            facts = (shape, wanted.dtype, device, torch.strided)
            usable = type(local) is Tensor or has_parts(local) or isinstance(local, HostRows)
            if not usable or (local.shape, local.dtype, local.device, local.layout) != facts:
                local = _empty(shape, wanted.dtype, device, p if cut else local_of(p), self._optimizer)
            room[stored] = wrap_like(p, local) if cut else local
        return room

    def load(self, record: SavedOptimizer, tensors: Mapping[str, Tensor]) -> None:
        optimizer, state = self._optimizer, record["state"]
        for stored, (name, key) in record["tensors"].items():
            state[name][key] = tensors[stored]
        numbers = {name: number for number, name in enumerate(self._parameters)}
        groups = []
        for saved, group, names in zip(record["groups"], optimizer.param_groups, self._groups):
            groups.append({key: _beside(value, group.get(key)) for key, value in saved.items()})
            groups[-1]["params"] = [numbers[name] for name in names]
            groups[-1].pop("param_names", None)  # they follow the wrappers, so the optimizer keeps its own
        ours = rule_of(type(optimizer)).updates_rows  # its `load_state_dict` would copy the state
        given = {} if ours else {numbers[name]: values for name, values in state.items()}
        shared, other = self._own.put_together([record["shared"], record["other"]], tensors)
        with _in_place(optimizer):
            optimizer.load_state_dict({**other, "state": given | shared, "param_groups": groups})
        if ours:
            optimizer.state.update({self._parameters[name]: values for name, values in state.items()})
        for stored, (name, key) in record["tensors"].items():  # torch casts state to its parameter's dtype
            values, read = optimizer.state.get(self._parameters[name], {}), tensors[stored]
            if key != "step" and isinstance(values.get(key), Tensor) and values[key].dtype != read.dtype:
                values[key] = _beside(read, values[key])


def named_parameters(optimizer: Optimizer, names: Mapping[int, str]) -> dict[str, Tensor]:
    """`names`: those of the model's parameters, by their `id`."""
    parameters = parameters_of(optimizer)
    if strays := [p for p in parameters if id(p) not in names]:
        raise ValueError(
            f"{type(optimizer).__name__} has a {list(strays[0].shape)} parameter that is not the model's, "
            "and so has no name. Pass a module that holds them all, such as an nn.ModuleDict."
        )
    return {names[id(p)]: p for p in parameters}


@contextmanager
def _in_place(optimizer: Optimizer) -> Iterator[None]:
    """`load_state_dict` makes new containers, while a wrapper may hold the old ones."""
    state, groups = optimizer.state, optimizer.param_groups
    yield
    if vars(optimizer).get("state", state) is not state and not inner_optimizers(optimizer):
        state.clear()
        state.update(optimizer.state)
        for group, loaded in zip(groups, optimizer.param_groups):
            group.clear()
            group.update(loaded)
        optimizer.state, optimizer.param_groups = state, groups


def _empty(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, p: Tensor, optimizer: Optimizer
) -> Tensor:
    """torch's fused steps need state with its parameter's strides."""
    if is_wrapped(p):
        return store_of(p).memory.full(shape, None, dtype, device)
    if shape == p.shape and (has_parts(p) or not rule_of(type(optimizer)).updates_rows):
        return torch.empty_like(p, dtype=dtype, device=device)
    if shape and has_parts(p):  # as Adafactor's, which must be of its parameter's kind
        return p.new_empty(shape, dtype=dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def _beside(value: Any, other: Any) -> Any:
    return value.to(other.device) if isinstance(value, Tensor) and isinstance(other, Tensor) else value
