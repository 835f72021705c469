"""`transform` and `restore`: putting capture in front of a model's methods, and taking it away."""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import fx, nn

from . import kernels, torch_internals
from .compiler import NotFusedError, Options, compile_graph
from .dynamo import Captured
from .passes import Pass
from .tables import TableModule, own_weight, record_of, register, table_modules

Model = TypeVar("Model", bound=nn.Module)
PICKLE_FORMAT = 1
_FALLBACK = "Some code runs eagerly"


class _Running(threading.local):
    # While an entry runs: the tables that were looked up eagerly.
    uncaptured: list[TableModule] | None = None


_running = _Running()


def transform(
    model: Model,
    *,
    methods: Sequence[str] = ("forward",),
    kernel: str = "auto",
    passes: Sequence[Pass] | None = None,
    strict: bool = False,
) -> Model:
    """Fuse the model's embedding lookups and their updates, in place, and return it.

        model = fxembed.transform(model)

    The model keeps its class, parameters and `state_dict` keys, and computes what it did before.
    Graphs are captured on the first calls. Transforming again replaces the options.

    methods: the entry points to capture.
    kernel: "auto", "cpu", "triton", "fbgemm" or "reference". One asked for by name runs or raises.
    passes: the graph passes to run, in place of `fxembed.passes.DEFAULT`.
    strict: raise when a lookup is left alone, where `explain` would give the reason.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"transform takes an nn.Module, but got {type(model).__name__}.")
    if kernel not in kernels.NAMES:
        raise ValueError(f"kernel={kernel!r} is not one of {', '.join(map(repr, kernels.NAMES))}.")
    methods = [methods] if isinstance(methods, str) else list(dict.fromkeys(methods))
    for name in methods:
        if not callable(method := getattr(model, name, None)) or isinstance(method, nn.Module):
            raise ValueError(f"{type(model).__name__} has no method {name!r} to capture.")
    if kernel != "auto":
        kernels.load(kernel)

    restore(model)
    options = Options(kernel, None if passes is None else tuple(passes), strict)
    for name in methods:
        vars(model)[name] = Entry(model, name, options, vars(model).get(name))
    for _, table in table_modules(model):
        if "forward" not in vars(table):
            vars(table)["forward"] = functools.partial(_table_forward, table)
    return model


def restore(model: Model) -> Model:
    """Undo `transform`, in place, and return the plain PyTorch model with its trained weights."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, Entry) and value.previous is not None:
                vars(module)[name] = value.previous
            elif isinstance(value, Entry) or (
                isinstance(value, functools.partial) and value.func is _table_forward
            ):
                del vars(module)[name]
    return model


def entries(model: nn.Module) -> list[Entry]:
    return [
        value for module in model.modules() for value in vars(module).values() if isinstance(value, Entry)
    ]


class Entry:
    """Stands in for one method, as an attribute of the model. Copies and pickles stay fused."""

    def __init__(
        self, model: nn.Module, name: str, options: Options, previous: Callable[..., Any] | None
    ) -> None:
        self.model, self.name, self.options = model, name, options
        self.previous = previous  # the instance's own attribute of that name, if it had one
        self.notes: dict[str, None] = {}  # for the report, as an ordered set
        self._captured: Captured | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = {"model": self.model, "name": self.name, "previous": self.previous}
        return {**state, "options": vars(self.options), "format": PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > PICKLE_FORMAT:
            raise ValueError("This model was pickled with a later fxembed. Upgrade fxembed to load it.")
        Entry.__init__(self, state["model"], state["name"], Options(**state["options"]), state["previous"])

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method as it was. `inspect.signature` looks here, too."""
        return self.previous or getattr(type(self.model), self.name).__get__(self.model)

    def __getattr__(self, name: str) -> Any:
        if name in ("__code__", "__name__", "__qualname__"):  # `torch.export` and others expect a function
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or _running.uncaptured is not None
            or torch_internals.under_another_tracer()
        ):
            if self.previous is not None:
                return self.previous(*args, **kwargs)
            return getattr(type(self.model), self.name)(self.model, *args, **kwargs)
        self._captured = self._captured or self._capture()
        uncaptured: list[TableModule] = []
        _running.uncaptured = uncaptured
        try:
            result = self._captured(*args, **kwargs)
        finally:
            _running.uncaptured = None
        if uncaptured:
            self._note_uncaptured(uncaptured)
        return result

    def _note_uncaptured(self, tables: list[TableModule]) -> None:
        reasons = {}
        for weight in map(own_weight, tables):
            if weight is not None and (record := record_of(weight)):
                reasons[record.name] = "it was looked up outside the captured graphs"
                record.left_alone[weight.device, weight.dtype] = reasons[record.name]
        if self.options.strict:
            raise NotFusedError(reasons)

    def _capture(self) -> Captured:
        for path, table in table_modules(self.model):
            if (weight := own_weight(table)) is not None:
                register(weight, path or type(table).__name__)
        model, options, notes = (
            weakref.ref(self.model),
            self.options,
            self.notes,
        )  # Dynamo keeps backends for good

        def fxembed(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return compile_graph(gm, inputs, model(), options, notes)

        return Captured(self.__wrapped__, fxembed, self._fell_back)

    def _fell_back(self, reason: str) -> None:
        if not any(note.startswith(_FALLBACK) for note in self.notes):
            method = f"{type(self.model).__name__}.{self.name}"
            warnings.warn(
                f"fxembed: part of {method} runs eagerly, which may be slower: {reason}", stacklevel=2
            )
        self.notes[f"{_FALLBACK}: {reason}"] = None


def _table_forward(table: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A table's own forward. Where Dynamo has given up on the caller, it can still capture this."""
    if not torch.compiler.is_compiling() and _running.uncaptured is not None:
        _running.uncaptured.append(table)
    return type(table).forward(table, *args, **kwargs)
