"""Optimizers that leave the step to another: subclasses that call `super().step()`, and wrappers."""

import functools
import inspect
from typing import Any

from torch.optim import Optimizer

from ..torch_internals import GROUP_STEP
from ..utils.traverse import Parts, parts_of, walk


@functools.cache
def own_steps(kind: type, base: Any) -> list[Any]:
    """The functions `step` that come before the base's. torch puts a wrapper of that in each subclass."""
    steps = (vars(each).get("step") for each in kind.__mro__[: kind.__mro__.index(base)])
    return [
        step for step in map(inspect.unwrap, filter(None, steps)) if step is not inspect.unwrap(base.step)
    ]


@functools.cache
def steps_as(kind: type, base: type) -> bool:
    """Whether a subclass's step is its base's, perhaps with code of its own around that."""
    bases = {"super", *(each.__name__ for each in kind.__mro__[1:])}
    names = [set(getattr(getattr(step, "__code__", None), "co_names", ())) for step in own_steps(kind, base)]
    same_groups = getattr(kind, GROUP_STEP, None) is getattr(base, GROUP_STEP, None)
    return same_groups and all("step" in each and each & bases for each in names)


def inner_optimizers(wrapper: Optimizer) -> list[Optimizer]:
    """Those that it holds, but not those that they hold."""

    def parts(value: Any) -> Parts:
        if value is wrapper:
            return [item for item in vars(value).items() if item[0] not in ("state", "param_groups")]
        return parts_of(value) if isinstance(value, dict | list | tuple) else ()

    found = (value for _, value in walk(wrapper, parts, 3) if isinstance(value, Optimizer))
    return [inner for inner in dict.fromkeys(found) if inner is not wrapper]
