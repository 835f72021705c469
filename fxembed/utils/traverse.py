"""Finding what a batch, an output or a model holds, whatever its class."""

import gc
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MemberDescriptorType
from typing import Any

from torch import Tensor, nn

KeyPath = tuple[Any, ...]
Parts = Iterable[tuple[Any, Any]]


class Attribute(str):
    """In a path, the name of an attribute and not a key."""


def parts_of(value: Any) -> Parts:
    """A container's items, or an object's attributes."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, str | int | float | type | nn.Module | nn.Parameter):
        return ()
    slots = [(name, getattr(value, name, None)) for name in slots_of(type(value))]
    attributes = vars(value) if type(value).__dictoffset__ else {}
    return [(Attribute(name), part) for name, part in (*attributes.items(), *slots)]


def slots_of(kind: type) -> list[str]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for base in bases for name, v in vars(base).items() if isinstance(v, MemberDescriptorType)]


def walk(
    value: Any, parts: Callable[[Any], Parts] = parts_of, depth: int = 8, once: bool = True
) -> Iterator[tuple[KeyPath, Any]]:
    """The value and all within it, each with its path, the nearest first. `once`: open nothing twice."""
    level: list[tuple[KeyPath, Any]] = [((), value)]
    opened: dict[int, Any] = {}
    while level:
        yield from level
        inner = []
        for path, each in level if len(level[0][0]) < depth else ():
            if not (once and id(each) in opened):
                opened[id(each)] = each
                inner += [((*path, key), part) for key, part in parts(each)]
        level = inner


def tensors_in(value: Any) -> list[tuple[KeyPath, Tensor]]:
    return [(path, part) for path, part in walk(value) if isinstance(part, Tensor)]


def follow(value: Any, path: KeyPath) -> Any:
    for key in path:
        value = getattr(value, key) if isinstance(key, Attribute) else value[key]
    return value


def live_objects() -> Iterable[Any]:
    """As `gc.get_objects()`, with those that `gc.freeze()` hides from it."""
    if not gc.get_freeze_count():
        return gc.get_objects()
    frames = [frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]
    found, level = {}, [*gc.get_objects(), sys.modules, *(v for f in frames for v in f.f_locals.values())]
    while level := [thing for thing in level if gc.is_tracked(thing) and id(thing) not in found]:
        found.update(fresh := {id(thing): thing for thing in level})
        level = gc.get_referents(*fresh.values())
    return found.values()


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """As `operator.itemgetter`, but it gives a sequence however few the places are."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
