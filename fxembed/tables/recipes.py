"""How a rank names a sharded tensor to another, which finds its own part of it, or computes that."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_internals import tree_leaves, tree_map_only, writes_to_arguments

_MOST_STEPS = 32


class Origin:
    """What all aliases of one sharded tensor share."""

    recipe: Recipe | None = None  # None for the weight, its gradient and its state, which the store knows


class Recipe:
    steps = 0

    def follow(self, find: Callable[[Any], Tensor]) -> Tensor:
        """`find` gives the tensor for a recipe that is no `Computed`."""
        return find(self)

    def leaves(self) -> list[Any]:
        return [self]


class OperatorCall(NamedTuple):
    """An operator with its arguments, in a form that can be pickled."""

    name: str
    args: Any
    kwargs: Any

    def run(self, kind: type, convert: Callable[[Any], Any]) -> Any:
        args, kwargs = tree_map_only(kind, convert, (self.args, self.kwargs))
        return self.operator(*args, **kwargs)

    @property
    def operator(self) -> Any:
        return operator.attrgetter(self.name)(torch.ops)


class Computed(Recipe):
    """By an operator that works element by element, among whose arguments recipes stand for tensors."""

    def __init__(self, call: OperatorCall, steps: int) -> None:
        self.call, self.steps = call, steps

    @classmethod
    def of(cls, call: OperatorCall) -> Computed | None:
        steps = 1 + sum(leaf.steps for leaf in tree_leaves(call[1:]) if isinstance(leaf, Recipe))
        call = OperatorCall(call.name, *tree_map_only(Tensor, Tensor.clone, call[1:]))  # they may be reused
        return cls(call, steps) if steps <= _MOST_STEPS else None

    def leaves(self) -> list[Any]:
        return [
            leaf for part in tree_leaves(self.call[1:]) if isinstance(part, Recipe) for leaf in part.leaves()
        ]

    def follow(self, find: Callable[[Any], Tensor]) -> Tensor:
        writes = writes_to_arguments(self.call.operator)
        return self.call.run(Recipe, lambda part: part.follow(find).clone() if writes else part.follow(find))


class ReplacedByParts:
    """Stands for a write of all values that only each part's holder can make, as in loading a checkpoint."""

    replaces_all = True


@dataclass
class Write:
    """A write to a weight, by an operator whose other arguments are plain."""

    call: OperatorCall

    @property
    def replaces_all(self) -> bool:
        return self.call.name.split(".")[1] in ("copy_", "zero_", "fill_")

    def __call__(self, weight: Tensor) -> None:
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(weight.device), self.call[1:])
        self.call.operator(weight, *args, **kwargs)
