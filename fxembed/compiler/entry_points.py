"""Finding the methods besides `forward` that a library trains through, such as `calculate_loss`.

A method that mentions a table gets a stand-in. Its first call in training runs eagerly and counts the
lookups. If it has any of its own, or several batched calls, it is captured for as long as that goes well.
One that seems to multiply by a table is captured at once, and stays so if that was fused. With sharded or
pruned tables, only those are.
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
from ..tables.modules import table_modules
from ..tables.store import PLAIN
from ..tables.table import table_of, tables_of
from ..torch_internals import own_parameters, own_weight
from ..torch_internals.eager_types import TRANSPOSES
from ..torch_internals.graphs import Interruption
from .backend import Options, reason_for
from .capture import CapturedMethod, captured_methods, is_running
from .weights import possible_tables

_MOST_GRAPHS = 24  # more than its graph breaks and a few shapes would need
_MOST_CALLS = 16  # for each table. More come from a loop, which Dynamo would unroll
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def find_methods(model: nn.Module, options: Options) -> None:
    for name in sorted(_that_may_score(model) if _has_stores(model) else _that_may_look_up(model)):
        vars(model)[name] = FoundMethod(model, name, replace(options, strict=False), None)


def _has_stores(model: nn.Module) -> bool:
    return any(table.store is not PLAIN or table.status.sharding for table in tables_of(model))


def _that_may_look_up(model: nn.Module) -> set[str]:
    owners = dict(model.named_modules())
    paths = [
        path
        for path in possible_tables(model)
        if not _is_layers(owners.get(path.rpartition(".")[0]), path in owners)
    ]
    return _reaching(model, {"forward", *(path.partition(".")[0] for path in paths)}) if paths else set()


def _that_may_score(model: nn.Module) -> set[str]:
    names = set()
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear) and (weight := own_weight(module)) is not None and table_of(weight):
            names.add(path.partition(".")[0])
        elif heads := {name.partition(".")[0] for name, _ in table_modules(module)}:
            for name, mentioned in _mentions(module).items():
                if "weight" in mentioned and mentioned & heads and mentioned & {*TRANSPOSES, "linear"}:
                    names.add(path.partition(".")[0] or name)
    calls_itself = {"forward"} if names & {"forward", *_mentions(model).get("forward", ())} else set()
    return _reaching(model, names | calls_itself) if names else set()


def _mentions(module: nn.Module) -> dict[str, set[str]]:
    """By each of its own methods: the names in it."""
    own = set(dir(type(module))) - set(dir(nn.Module)) | {"forward"}
    functions = {name: inspect.getattr_static(type(module), name) for name in own}
    return {
        name: set(_names_in(inspect.unwrap(function).__code__))
        for name, function in functions.items()
        if type(function) is FunctionType and not name.startswith("__")
        if hasattr(inspect.unwrap(function), "__code__") and not function.__code__.co_flags & _SUSPENDS
    }


def _reaching(model: nn.Module, names: set[str]) -> set[str]:
    """The methods that mention one of the names, or another of them; but for those that run backward."""
    mentions = {
        name: mentioned
        for name, mentioned in _mentions(model).items()
        if name != "forward" and (name not in vars(model) or isinstance(vars(model)[name], FoundMethod))
    }

    def closure(names: set[str]) -> set[str]:
        more = {name for name, mentioned in mentions.items() if mentioned & names} - names
        return closure(names | more) if more else names

    training = closure({name for names in mentions.values() for name in names if "backward" in name})
    return mentions.keys() & closure(names) - training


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
    __slots__ = ("_named", "_scores", "eager_calls")

    def __init__(self, model: nn.Module, name: str, options: Options, previous: None) -> None:
        super().__init__(model, name, options, previous)
        self.func, self.log.is_found = functools.partial(_call_found, name), True
        self.eager_calls: int | None = None  # its lookups without capture; None until they are counted
        self._is_captured = False
        self._scores: bool | None = None  # whether it has a fused product; None until that is tried
        self._named: list[CapturedMethod] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_running() or not self._can_capture_now():
            return self.func(self.owner, *args, **kwargs)
        if self._scores is None and self.name in _that_may_score(self.owner):
            return self._try_scoring(args, kwargs)
        if self._scores:
            return self._run_as_pays(args, kwargs)
        self._scores = False
        if self.eager_calls is None:
            return self._probe(args, kwargs)
        return self._run_as_pays(args, kwargs) if self.eager_calls else self._run_fused(args, kwargs)

    def _may_run_as_written(self) -> bool:
        return super()._may_run_as_written() and all(method._may_run_as_written() for method in self._named)

    def _run_fused(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(method.prefetcher for method in self._named):
            return self._run_eagerly(args, kwargs)
        if self._scores:
            return self._run(False, args, kwargs)
        if not self._is_captured or self._trains_eagerly():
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

    def _try_scoring(self, args: Any, kwargs: Any) -> Any:
        """An eager call might not fit in memory."""
        self._scores, self._named = True, captured_methods(self.owner)
        try:
            result = self._run_fused(args, kwargs)
        finally:
            self._scores = None
        self._scores = any(history.scores for history in self.log.histories)
        if not self._scores:
            self.log.ran, self.eager_calls = [], 0 if _has_stores(self.owner) else None
        return result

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
        if not self._scores:
            self.log.notes.clear()
        self.log.notes[
            reason_for(f"{'Part of ' * bool(self._scores)}{self.log.method} runs eagerly", interruption)
        ] = None


def _call_found(name: str, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(model), name)(model, *args, **kwargs)
