"""From `package.module:factory` or `file.py:factory` to a model and its example arguments."""

import importlib
import importlib.util
import inspect
import operator
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from ..torch_internals import unwrap
from ..utils.format import near


class Example(NamedTuple):
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def load(where: str, name: str) -> Example:
    module = _from_file(Path(where).resolve()) if where.endswith(".py") else _from_name(where)
    try:
        factory = operator.attrgetter(name)(module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise ValueError(f"{where} has no function {name!r}. {near(name, own)}") from None
    if not callable(factory) or isinstance(factory, nn.Module) or not _takes(factory):
        raise ValueError(f"{name!r} must be a function that needs no arguments.")
    made = factory()
    if not (isinstance(made, tuple | list) and len(made) > 1 and isinstance(made[0], nn.Module)):
        raise ValueError(
            f"{name}() must return (model, example arguments), but gave a {type(made).__name__}."
        )
    model, *rest = made
    forward = unwrap(model).forward
    for args, kwargs in _readings(rest, forward):
        if (args or kwargs) and _takes(forward, *args, **kwargs):
            return Example(model, tuple(args), kwargs)
    names = ", ".join(inspect.signature(forward).parameters)
    raise ValueError(f"The arguments that {name}() returns do not fit the model's forward({names}).")


def _readings(rest: list[Any], forward: Any) -> list[tuple[Any, dict[str, Any]]]:
    """What may be meant by the values after the model, the likeliest first."""
    match rest:
        case [tuple() as args]:
            return [(args, {})]
        case [list() as args]:
            return [(args, {}), (rest, {})]
        case [dict() as kwargs] if kwargs.keys() <= inspect.signature(forward).parameters.keys():
            return [((), kwargs), (rest, {})]
        case [dict() as kwargs] if all(isinstance(key, str) for key in kwargs):
            return [(rest, {}), ((), kwargs)]
        case [tuple() as args, dict() as kwargs]:
            return [(args, kwargs), (rest, {})]
    return [(rest, {})]


def _takes(function: Any, /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _from_name(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name!r} is neither a module's name nor a .py file.")
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    return importlib.import_module(name)


def _from_file(path: Path) -> ModuleType:
    sys.path[:0] = [str(path.parent), os.getcwd()]
    name = path.stem if path.stem not in sys.modules else f"_fxembed_{path.stem}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
