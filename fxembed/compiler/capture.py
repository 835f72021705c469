"""Putting capture in front of a model's methods, and taking it away."""

from __future__ import annotations

import copyreg
import functools
import inspect
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import fx, nn

from .. import torch_internals
from ..ops import as_written, eager
from ..ops.input_stage import Prefetcher
from ..optim.hooks import install_hooks
from ..sharding.group import ShardGroup
from ..sharding.lookup import sharded_forward, traced_forward
from ..sharding.schedule import forward_pass, reads_alone
from ..tables import watch
from ..tables.modules import TableModule, own_weights, table_modules, why_not_module
from ..tables.table import group_of, register, table_of, tables_of
from ..tables.weight import is_wrapped
from ..torch_internals import own_weight, tracing
from ..torch_internals.dynamo import Captured
from ..torch_internals.graphs import Interruption
from ..torch_internals.traps import TRAPPED, materialize
from ..utils.methods import InstanceMethod
from ..utils.reasons import Reason
from ..utils.source import caller, is_within
from . import torchrec
from .backend import NotFusedError, Options, compile_graph, reason_for
from .history import CompileLog
from .payoff import Payoff, is_an_ordinary_call
from .weights import Weights

Model = TypeVar("Model", bound=nn.Module)
PICKLE_FORMAT = 1  # pickles also name `CapturedMethod`, `Options`' fields and each `_forward_for`
UNCAPTURED = Reason(
    "it is looked up outside the captured graphs, one call at a time",
    "Look it up in a method of the model that Dynamo can trace, and that is among any methods= given",
    cost_ms=0.05,
)
_logger = logging.getLogger(__name__)


class _Running(threading.local):
    def __init__(self) -> None:  # given defaults on the class, Dynamo in torch 2.11 would read those
        self.active = False  # whether a captured method is running
        self.uncaptured: list[TableModule] = []  # the tables that it has looked up eagerly
        self.as_written: Container[int] = ()  # the `id`s of those that torch is to look up


_running = _Running()


def is_running() -> bool:
    return _running.active


def capture(model: Model, methods: Sequence[str], options: Options, group: ShardGroup | None = None) -> Model:
    """The part of `transform` that leaves the tables where they are. `release` undoes it."""
    release(model)
    install_hooks()
    for name in methods:
        takes_no_model = isinstance(inspect.getattr_static(model, name), classmethod | staticmethod)
        previous = getattr(model, name) if takes_no_model else vars(model).get(name)
        vars(model)[name] = method = CapturedMethod(model, name, options, previous)
        method.group = group
    for name, weight in own_weights(model).items():
        register(weight, name).kernel = options.kernel
    for module in model.modules():
        if "forward" not in vars(module) and (forward := _forward_for(module)):
            vars(module)["forward"] = InstanceMethod(forward, module)
    return model


def _forward_for(module: nn.Module) -> Callable[..., Any] | None:
    if isinstance(module, TableModule):
        return _table_forward
    if torchrec.is_collection(module):
        return torchrec.collection_forward
    return torchrec.regroup_forward if torchrec.is_regroup(module) else None


def release(model: Model) -> Model:
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, CapturedMethod) and (value.owner is not module or value.name != name):
                continue  # the user keeps it there
            if isinstance(value, CapturedMethod) and value.previous is not None:
                vars(module)[name] = value.previous
            elif isinstance(value, CapturedMethod) or _is_our_forward(value):
                del vars(module)[name]
    watch.stop(model.parameters())
    for table in tables_of(model):
        status = table.status
        status.call = status.eager_at = status.log = status.read_whole = None
        status.trains_as_written = False
        status.left_alone.clear()
        table.calls.clear()
    return model


def captured_methods(model: nn.Module, found: bool = False) -> list[CapturedMethod]:
    """`found`: also those that nobody named."""
    methods = (
        v for module in model.modules() for v in vars(module).values() if isinstance(v, CapturedMethod)
    )
    return [method for method in methods if found or not method.log.is_found]


def method_names(model: nn.Module) -> list[str]:
    """Those of the model's own that are captured, or would be."""
    return sorted(method.name for method in captured_methods(model) if method.owner is model) or ["forward"]


class CapturedMethod(InstanceMethod):
    """Stands in for one method, as an attribute of the model. Copies and pickles stay fused."""

    # `functools.wraps` copies a `__dict__`, and the wrapper's copies would then copy all this.
    __slots__ = (
        "_captured",
        "_exchanges_with",
        "_in_its_place",
        "_payoffs",
        "_weights",
        "group",
        "log",
        "name",
        "options",
        "prefetcher",
        "previous",
    )

    def __init__(
        self, model: nn.Module, name: str, options: Options, previous: Callable[..., Any] | None
    ) -> None:
        super().__init__(functools.partial(_call_original, name, previous), model)
        self.name, self.options = name, options
        self.previous = previous  # the instance's own attribute of that name, if it had one
        self.log = CompileLog(f"{type(model).__name__}.{name}")  # for the report
        # By whether the caller is under `torch.compile`, and by the global hooks.
        self._captured: dict[Any, Captured] = {}
        self.group: ShardGroup | None = None  # that shares the model
        self.prefetcher: Prefetcher | None = None  # once a pipeline has been made for it
        self._has_collections = self._has_warned = self._hides_a_reader = False
        self._exchanges_with: ShardGroup | None = None
        self._weights, self._collisions = Weights(), dict[str, nn.Module]()
        self._payoffs = Payoff(False), Payoff(True)
        self._in_its_place: Callable[..., Any] | None = None  # what is captured, if not the class's function
        self.__doc__ = getattr(previous or getattr(type(model), name, None), "__doc__", None)

    def __reduce__(self) -> Any:
        state = {"model": self.owner, "name": self.name, "previous": self.previous, "format": PICKLE_FORMAT}
        return copyreg.__newobj__, (type(self),), {**state, "options": vars(self.options)}  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > PICKLE_FORMAT:
            raise ValueError("This model was pickled with a later fxembed. Upgrade fxembed to load it.")
        options = Options(**state["options"])
        type(self).__init__(self, state["model"], state["name"], options, state["previous"])

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method as it was. `inspect.signature` looks here, too."""
        return self.previous or getattr(type(self.owner), self.name).__get__(self.owner)

    @property
    def __func__(self) -> Callable[..., Any]:
        """Libraries such as Accelerate wrap this and bind it again, so that it then serves copies too."""

        def function(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            known = (value for value in (self, *vars(model).values()) if isinstance(value, CapturedMethod))
            if method := next((m for m in known if m.owner is model and m.name == self.name), None):
                return method(*args, **kwargs)
            return original(model, *args, **kwargs)

        original = self.__wrapped__.__func__  # type: ignore[attr-defined]
        functools.update_wrapper(function, original)
        del vars(function)["__wrapped__"]  # or unwrapping would pass the capture by
        vars(function)["__signature__"] = inspect.signature(original)
        return function

    def __getattr__(self, name: str) -> Any:
        """Those that `torch.export` and others expect, and the marks that decorators leave on a function."""
        is_expected = name in ("__code__", "__name__", "__qualname__", "__self__", "__annotations__")
        if is_expected or not (name.startswith("_") or name in CapturedMethod.__slots__):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_dynamo_compiling()  # `is_compiling` also speaks of other threads
        if (
            _running.active
            or torch_internals.is_exporting()
            or (not compiling and torch_internals.under_another_tracer())
        ):
            return self.func(self.owner, *args, **kwargs)
        if compiling:
            return self._run_outside_dynamo(args, kwargs)
        return self._run_as_pays(args, kwargs)

    def _run_as_pays(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        payoff, model = self._payoffs[torch.is_grad_enabled()], self.owner
        if not is_an_ordinary_call():
            return self._run_fused(args, kwargs)
        if payoff.is_due(model, self.log):
            run = functools.partial(self._run_on, payoff.tables, args, kwargs)
            return payoff.review(model, self.log, self._may_run_as_written(), run)
        return self._run_on(payoff.tables, args, kwargs)

    def _may_run_as_written(self) -> bool:
        if self.options != Options() or self.group or self._exchanges_with or self.prefetcher:
            return False
        forwards = (vars(table).get("forward") for _, table in table_modules(self.owner))
        return all(_is_our_forward(each) or (each is self and not self.previous) for each in forwards)

    def _run_on(self, small: Container[int], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`small`: the tables that torch is to look up, if the method is to run as written."""
        if not small or self.prefetcher:
            return self._run_fused(args, kwargs)
        model, _running.active, _running.as_written = self.owner, True, small
        try:
            is_lookup = id(model) in small and self.name == "forward"
            return (_table_forward if is_lookup else self.func)(model, *args, **kwargs)
        finally:
            _running.active, _running.as_written, _running.uncaptured = False, (), []

    def _run_fused(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._run_eagerly(args, kwargs) if self._trains_eagerly() else self._run(False, args, kwargs)

    def _trains_eagerly(self) -> bool:
        """Weights are not watched under Dynamo, even in the code that it leaves out of the graphs."""
        if self.log.notes and not (
            self._weights.is_idle() or self.options.strict or self.group or self.prefetcher
        ):
            self._hides_a_reader = self._hides_a_reader or self._weights.have_an_unseen_reader(self.owner)
        return self._hides_a_reader and torch.is_grad_enabled()

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.log.ran:  # its graphs have served until now
            for table in tables_of(self.owner):
                if any(table.status.call in history.calls for history in self.log.histories):
                    table.status.call = None
        self.log.ran = []
        self._weights.watch(self.owner)
        return self.func(self.owner, *args, **kwargs)

    @torch_internals.outside_dynamo
    def _run_outside_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An outer `torch.compile` would hand the lookups to Inductor, so it has to stop here."""
        return self._run(True, args, kwargs)

    def _run(self, compiling: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (captured := self._captured.get(key := (compiling, torch_internals.global_hooks()))) is None:
            captured = self._captured[key] = self._capture(compiling)
        captured.follow(type(self.owner), self.name, self._function)
        if self._collisions:
            torchrec.require_fixed_mappings(self._collisions)
        if self._has_collections:
            torchrec.note_key_orders([*args, *kwargs.values()])
        uncaptured: list[TableModule] = []
        self._weights.stop_watching(self.owner)
        _running.active, _running.uncaptured, self.log.ran = True, uncaptured, []
        try:
            if self._exchanges_with is None and self.prefetcher is None:
                result, interruption = captured(self.owner, args, kwargs)
            else:
                result, interruption = self._run_staged(captured, args, kwargs)
        finally:
            _running.active, _running.uncaptured = False, []
            self._weights.watch(self.owner)
        if counting := eager.probe.get():
            counting.batched += sum(len(history.calls) for history in self.log.ran or ())
        if interruption:
            self._fell_back(interruption)
        self.log.eager_lookups = len(uncaptured)
        if uncaptured:
            self._note_uncaptured(uncaptured)
        return result

    def _run_staged(self, captured: Captured, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        feeding = self.prefetcher.running(args, self.owner.training) if self.prefetcher else nullcontext()
        group, is_fed = self._exchanges_with, self.prefetcher and self.prefetcher.is_expecting()
        is_shared = group and (is_fed or not reads_alone(group))
        exchanging = forward_pass(group, self.log.is_found) if group and is_shared else nullcontext()
        with feeding, exchanging as forward:
            result, interruption = captured(self.owner, args, kwargs)
        if forward is not None:
            forward.watch(result)
            self.log.exchanged = forward.exchanged()
        return result, interruption

    def prefetch_with(self, prefetcher: Prefetcher) -> None:
        if self.prefetcher is None and self._exchanges_with is None:
            self._captured.clear()  # its graphs have no input stage
        self.prefetcher = prefetcher

    def _note_uncaptured(self, tables: list[TableModule]) -> None:
        reasons = {}
        for weight in map(own_weight, tables):
            if weight is not None and (table := table_of(weight)):
                reasons[table.name] = table.status.left_alone[weight.device, weight.dtype] = UNCAPTURED
        if self.options.strict:
            raise NotFusedError.of(reasons)

    def _capture(self, compiling: bool) -> Captured:
        torchrec.recognise_functions()
        tracing.install(_passes_through)
        for module in self.owner.modules():
            if isinstance(forward := vars(module).get("forward"), functools.partial) and _is_our_forward(
                forward
            ):
                vars(module)["forward"] = InstanceMethod(forward.func, module)
        self._collisions = torchrec.managed_collisions(self.owner, self.group)
        self._has_collections = any(map(torchrec.is_collection, self.owner.modules()))
        self._exchanges_with = None if self.log.is_simulated else group_of(self.owner)
        for name, weight in own_weights(self.owner).items():
            register(weight, name).kernel = self.options.kernel
        compile_own = weakref.WeakMethod(self._compile)  # Dynamo keeps backends for good

        def fxembed(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return compile_own()(gm, inputs, compiling)  # type: ignore[misc]

        is_forward = self.name == "forward" and not isinstance(self.owner, TableModule)
        self._in_its_place = self.func if self.previous else _forward_for(self.owner) if is_forward else None
        if inspect.ismethod(bound := self.__wrapped__) and (code := getattr(bound, "__code__", None)):
            self.log.arguments = code.co_varnames[1 : code.co_argcount]
        return Captured(self._function(), fxembed)

    def _function(self) -> Callable[..., Any]:
        return self._in_its_place or getattr(type(self.owner), self.name)

    def _compile(self, gm: fx.GraphModule, inputs: Sequence[Any], compiling: bool) -> Callable[..., Any]:
        options = replace(self.options, inductor={}) if compiling else self.options
        return compile_graph(
            gm,
            inputs,
            self.owner,
            options,
            self.log,
            self.prefetcher is not None,
            # Lookups in a named method keep their meaning where another inlines that.
            is_implicit=lambda lookup: self.log.is_found and not is_within(_call_original, lookup),
            is_in_table_forward=functools.partial(is_within, _table_forward),
        )

    def _fell_back(self, interruption: Interruption) -> None:
        if not self._has_warned:
            self._has_warned, what = True, f"part of {self.log.method} runs eagerly, which may be slower"
            warnings.warn(f"fxembed: {reason_for(what, interruption)}", stacklevel=2)
        self.log.notes[reason := reason_for("Some code runs eagerly", interruption)] = None
        _logger.info("%s", reason)


def _call_original(name: str, previous: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return previous(*args, **kwargs) if previous else getattr(type(model), name)(model, *args, **kwargs)


def _table_forward(table: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A table's own forward. Where Dynamo has given up on the caller, it can still capture this."""
    if not (compiling := torch.compiler.is_dynamo_compiling()) and id(table) in _running.as_written:
        if not (torch_internals.saved_tensors_are_hooked() or type(own_weight(table)) in TRAPPED):
            return as_written.look_up(table, *args, **kwargs)
        return _eager_forward(table, args, kwargs)
    captured = compiling and _running.active
    if _running.active and not captured:
        _note_eager(table)
    if is_wrapped(own_weight(table)):
        return (traced_forward if captured else sharded_forward)(table, *args, **kwargs)
    if compiling:
        return type(table).forward(table, *args, **kwargs)
    return _eager_forward(table, args, kwargs)


@torch_internals.outside_dynamo
def _eager_forward(table: Any, args: Any, kwargs: Any) -> Any:
    forward, weight = type(table).forward, own_weight(table)
    lags = type(weight) in TRAPPED and not torch_internals.is_watched()  # torch's lookup would end that
    if weight is None or not (lags or torch_internals.runs_for_real()):
        materialize(weight)  # before a tracer sees the lookup
        return forward(table, *args, **kwargs)
    status = register(weight, type(table).__name__).status  # a copy of the model has yet to be registered
    if status.trains_as_written and is_an_ordinary_call():
        return as_written.look_up(table, *args, **kwargs)
    try:
        if forward in as_written.TORCHS_OWN:
            watch.stop([weight])
            if (rows := eager.table_forward(table, weight, *args, **kwargs)) is not None:
                return rows
            status.read_whole = why_not_module(table, hooks_count=False) or status.read_whole
        else:
            watch.start([weight])  # for the lookup within a subclass's own forward
        return forward(table, *args, **kwargs)
    finally:
        watch.stop([weight])
        if not _running.active:
            watch.after_forward([weight], table.training and torch.is_grad_enabled())


def _is_our_forward(value: Any) -> bool:
    """Pickles of earlier releases hold a `partial`."""
    is_bound = isinstance(value, InstanceMethod | functools.partial)
    return is_bound and value.func in (_table_forward, torchrec.collection_forward, torchrec.regroup_forward)


def _passes_through(table: Any) -> bool:
    forward = vars(table).get("forward")
    if type(forward) is not InstanceMethod or is_wrapped(own_weight(table)):
        return False
    return forward.func is _table_forward and forward.owner is table


@torch_internals.outside_dynamo
def _note_eager(table: TableModule) -> None:
    _running.uncaptured.append(table)
    if (weight := own_weight(table)) is not None and (known := table_of(weight)):
        known.status.eager_at = known.status.eager_at or caller()
