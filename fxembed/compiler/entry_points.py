"""Finding the methods besides `forward` that a library trains through, such as `calculate_loss`.

A method that mentions a table gets a stand-in. Its first call in training runs eagerly and counts the
lookups. If it has any of its own, or several batched calls, it is captured for as long as that goes well.
"""

import functools
import inspect
from collections.abc import Iterator
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from .. import torch_internals
from ..ops import eager
from ..tables import watch
from ..tables.table import table_of, tables_of
from ..torch_internals import own_parameters
from ..torch_internals.graphs import Interruption
from .backend import Options, reason_for
from .capture import CapturedMethod, captured_methods, is_running
from .weights import possible_tables

_MOST_GRAPHS = 24  # more than its graph breaks and a few shapes would need
_MOST_CALLS = 16  # for each table. More come from a loop, which Dynamo would unroll
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def find_methods(model: nn.Module, options: Options) -> None:
    for name in _that_may_look_up(model):
        vars(model)[name] = FoundMethod(model, name, replace(options, strict=False), None)


def _that_may_look_up(model: nn.Module) -> list[str]:
    """Those that mention a part with a table, or another of them; but for those that run backward."""
    functions = {
        name: inspect.getattr_static(model, name) for name in set(dir(type(model))) - set(dir(nn.Module))
    }
    mentions = {
        name: set(_names_in(inspect.unwrap(function).__code__))
        for name, function in functions.items()
        if type(function) is FunctionType and name not in vars(model) and not name.startswith("__")
        if hasattr(inspect.unwrap(function), "__code__") and not function.__code__.co_flags & _SUSPENDS
    }

    def reaching(names: set[str]) -> set[str]:
        more = {name for name, mentioned in mentions.items() if mentioned & names} - names
        return reaching(names | more) if more else names

    owners = dict(model.named_modules())
    paths = [
        path
        for path in possible_tables(model)
        if not _is_layers(owners.get(path.rpartition(".")[0]), path in owners)
    ]
    looking_up = reaching({"forward", *(path.partition(".")[0] for path in paths)})
    training = reaching({name for names in mentions.values() for name in names if "backward" in name})
    return sorted(mentions.keys() & looking_up - training) if paths else []


def _is_layers(owner: nn.Module | None, is_table: bool) -> bool:
    """Whether a matrix belongs to one of torch's own dense layers."""
    if is_table or isinstance(owner, nn.ParameterList | nn.ParameterDict):
        return False
    return type(owner).__module__.startswith("torch.nn.") and type(owner) is not nn.Module


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


class FoundMethod(CapturedMethod):
    __slots__ = ("_named", "eager_calls")

    def __init__(self, model: nn.Module, name: str, options: Options, previous: None) -> None:
        super().__init__(model, name, options, previous)
        self.func, self.log.is_found = functools.partial(_call_found, name), True
        self.eager_calls: int | None = None  # its lookups without capture; None until they are counted
        self._is_captured = False
        self._named: list[CapturedMethod] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_running() or not self._can_capture_now():
            return self.func(self.owner, *args, **kwargs)
        if self.eager_calls is None:
            return self._probe(args, kwargs)
        return self._run_as_pays(args, kwargs) if self.eager_calls else self._run_fused(args, kwargs)

    def _may_run_as_written(self) -> bool:
        return super()._may_run_as_written() and all(method._may_run_as_written() for method in self._named)

    def _run_fused(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (
            not self._is_captured
            or self._trains_eagerly()
            or any(method.prefetcher for method in self._named)
        ):
            return self._run_eagerly(args, kwargs)
        compiled = len(self.log.histories)
        result = self._run(False, args, kwargs)
        if len(self.log.histories) > compiled or not compiled:
            self._review()
        return result

    def _can_capture_now(self) -> bool:
        if eager.probe.get() or not torch_internals.runs_for_real():
            return False
        return not torch_internals.saved_tensors_are_hooked()

    def _probe(self, args: Any, kwargs: Any) -> Any:
        places = possible_tables(self.owner)
        weights = {name: own_parameters(module)[key] for name, (module, key) in places.items()}
        probe = eager.Probe({id(weight): name for name, weight in weights.items()}, self.options.kernel)
        token = eager.probe.set(probe)
        watch.start(weights.values())
        try:
            result = self.func(self.owner, *args, **kwargs)
        finally:
            eager.probe.reset(token)
            watch.stop(weights.values())
            self._weights.watch(self.owner)
        tables = sum(table_of(weight) is not None for weight in weights.values())
        self.eager_calls, self._named = probe.eager + probe.batched, captured_methods(self.owner)
        self._is_captured = (
            probe.eager > 0 or probe.batched > 1
        ) and self.eager_calls <= _MOST_CALLS * tables
        return result

    def _review(self) -> None:
        """Once Dynamo has compiled something."""
        calls = self.log.eager_lookups + sum(len(history.calls) for history in self.log.ran or ())
        assert self.eager_calls is not None
        if len(self.log.histories) > _MOST_GRAPHS or calls > self.eager_calls:
            self._is_captured = False
        else:
            for method in self._named:  # it inlines them
                method.log.ran = []
            for table in () if self.log.eager_lookups else tables_of(self.owner):
                table.status.eager_at = None  # until it is looked up so again
                table.calls.clear()

    def _fell_back(self, interruption: Interruption) -> None:
        self._is_captured = False
        self.log.notes.clear()
        self.log.notes[reason_for(f"{self.log.method} runs eagerly", interruption)] = None


def _call_found(name: str, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(model), name)(model, *args, **kwargs)
