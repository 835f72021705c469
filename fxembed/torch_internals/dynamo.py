"""Running a function under Dynamo, with settings, substitutes and quiet logs for our calls alone."""

import functools
import inspect
import itertools
import logging
import re
import textwrap
import threading
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import fx

from . import no_torch_function
from .graphs import Interruption, why_graph_ends
from .traced_code import TracedCode

_SETTINGS = {
    "recompile_limit": 64,  # train, eval, no_grad and batch size 1 alone reach the default of 8
    "accumulated_recompile_limit": 4096,
    "allow_rnn": True,
    "record_runtime_overhead": False,  # marks for the profiler, which cost more than what they mark
    "optimize_ddp": False,  # it would split the graph between lookups
    "skip_nnmodule_hook_guards": False,  # or a hook added after the first call would never fire
    "use_lamba_guard_for_object_aliasing": False,  # that guard is slow, and each table has one
    "skip_tensor_guards_with_matching_dict_tags": False,  # or `module.to()` may go unnoticed
    "invalidate_compile_context_weakrefs": True,  # or they would block `swap_tensors`
    "use_numpy_random_stream": True,  # or `np.random` would draw from torch's generator
    "suppress_errors": True,  # a frame that Dynamo fails on runs as before, and raises what it did before
}
# After so many, a size of 1 gets no graph of its own, or padded features would need one for each combination.
_FEW_GRAPHS = 6
# Tensor subclasses whose `__torch_function__` is not traced. See `eager_types`.
EAGER_TYPES: list[Any] = []
_MOST_CHANGES = 16  # to the code, before it runs eagerly for good


class Captured:
    """A method's function under Dynamo, with settings that hold only while its frames are compiled."""

    def __init__(self, function: Callable[..., Any], backend: Callable[..., Any]) -> None:
        self._function, self._backend = function, backend
        self._compiled, self.traced, self._changes = self._compile(), TracedCode(function), 0
        self.blind_to: set[str] = set()  # see `forget_counts`
        self.untraced: set[Any] = set()  # in the frame that is being compiled; see `eager_types`
        self.values_seen: dict[str, dict[Any, None]] = defaultdict(dict)  # by their place; see `recompiling`
        self.graphs: Counter[tuple[str, int]] = Counter()  # by the frame's file and line
        for logger in ("_dynamo.convert_frame", "_dynamo.variables.tensor", "_subclasses.fake_tensor"):
            logging.getLogger(f"torch.{logger}").addFilter(_outside_our_calls)

    def follow(self, kind: type, name: str, find: Callable[[], Callable[..., Any]]) -> None:
        """Start afresh with what `find` gives, if this method or any function that was traced has changed."""
        if not self.traced.is_current(kind, name):
            function = self._function = find()
            self.traced, self._changes = TracedCode(function), self._changes + 1
            self.traced.is_current(kind, name)
            self._compiled = self._compile() if self._changes <= _MOST_CHANGES else function

    def __call__(self, model: Any, args: Any, kwargs: Any) -> tuple[Any, Interruption | None]:
        """The result; and, if Dynamo gave up on some code in this call, which then ran eagerly, why."""
        outer, _calls.running, _calls.failure = _calls.running, self, None
        _calls.progress = Progress()
        if self._changes > _MOST_CHANGES:
            _calls.failure = Interruption("its code keeps being replaced")
        try:
            return self._compiled(model, *args, **kwargs), _calls.failure
        except BaseException:
            if (
                _calls.failure and self._changes <= _MOST_CHANGES
            ):  # Dynamo would give up for good over one bad batch
                self._compiled = self._compile()
            raise
        finally:
            _calls.running = outer

    def _compile(self) -> Callable[..., Any]:
        from torch._dynamo import eval_frame

        # Dynamo keeps its graphs and verdicts by code object, so use ones that no other model shares.
        function = self._function
        if isinstance(function, types.FunctionType):
            function = _with_own_code(function)

        # torch's own modules are traced only from outside.
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return function(self, *args, **kwargs)

        isolation: dict[str, Any] = {}
        if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
            isolation["isolate_recompiles"] = True
        # It learns which sizes vary by the code's name and place, so give it a name of its own, too.
        call.__code__ = call.__code__.replace(co_name=f"call_{next(_serial_numbers)}")
        backend = _with_own_code(self._backend)  # an earlier one's graphs would be reused
        context: Any = eval_frame.optimize(backend, **isolation)
        if convert := getattr(context, "callback", None):  # there is none if Dynamo is turned off
            context.callback = functools.update_wrapper(functools.partial(_convert_frame, convert), convert)
        return context(call)


def _convert_frame(convert: Callable[..., Any], *args: Any) -> Any:
    """Dynamo's settings and counters may be shared by all threads, so they are touched under its lock."""
    from torch._dynamo import config, convert_frame, utils

    if (skip := _skip_training(args[0])) is not None:
        return skip
    shapes: Any = torch.fx.experimental._config
    captured, frames = _calls.running, utils.counters["frames"]
    captured.untraced = set()
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
    captured.graphs[place := (args[0].f_code.co_filename, args[0].f_code.co_firstlineno)] += 1
    with (
        convert_frame.compile_lock,
        config.patch(settings),
        _blind_to(captured.blind_to),
        _without_overrides(),
    ):
        for ones_vary in [True, False] if captured.graphs[place] > _FEW_GRAPHS else [False]:
            failures, _calls.crash = frames["total"] - frames["ok"], None
            with shapes.patch(backed_size_oblivious=True) if ones_vary else nullcontext():
                result = convert(*args)
            if frames["total"] - frames["ok"] == failures:  # a size of 1 may have had to broadcast
                break
        captured.traced.find_methods()
        if frames["total"] - frames["ok"] > failures:
            crash, _calls.crash = _calls.crash, None
            failure = Interruption(textwrap.shorten(crash, 300)) if crash else _last_failure()
            _calls.failure = failure._replace(
                at_limit=result.frame_exec_strategy.cur_action.name == "RUN_ONLY"
            )
        return result


@contextmanager
def _without_overrides() -> Iterator[None]:
    overrides = {kind: vars(kind)["__torch_function__"] for kind in EAGER_TYPES}
    try:
        for kind in overrides:
            kind.__torch_function__ = no_torch_function
        yield
    finally:
        for kind, override in overrides.items():
            kind.__torch_function__ = override


def _skip_training(frame: Any) -> Any:
    """A verdict for an optimizer's frames, and for those after backward, which handle row gradients."""
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    code, values = frame.f_code, frame.f_locals
    first = values.get(code.co_varnames[0]) if code.co_varnames else None
    first = first[0] if type(first) is tuple and first else first  # as in the wrappers of `step`
    if issubclass(type(first), torch.optim.Optimizer) or any(first is kind for kind in EAGER_TYPES):
        return ConvertFrameReturn(
            FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=isinstance(first, type)
        )
    if _calls.progress.ran_backward and code.co_name != "forward":
        return ConvertFrameReturn(apply_to_code=False)
    return None


def progress() -> "Progress":
    """That of this thread's latest call."""
    return _calls.progress


def _last_failure() -> Interruption:
    from torch._dynamo import utils

    for last in reversed(utils.get_compilation_metrics()):
        if last.fail_reason:
            return Interruption.of(
                last.fail_reason, last.fail_user_frame_filename, last.fail_user_frame_lineno
            )
    return Interruption("Dynamo gave up on a frame")


def running() -> Captured | None:
    return _calls.running


def in_our_call() -> bool:
    return _calls.running is not None


def claim_compilation() -> None:
    """Our backend has the graph that is being compiled, whoever called Dynamo."""
    _calls.claimed = torch._guards.CompileContext.current_compile_id()


def is_our_compilation() -> bool:
    return in_our_call() or _calls.claimed == torch._guards.CompileContext.current_compile_id()


def is_whole_call(gm: fx.GraphModule) -> bool:
    """Whether the graph being compiled is all that a `Captured` function does."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return why_graph_ends(gm) is None and InstructionTranslator.current_tx().f_code.co_filename == __file__


def forget_counts(id_lists: list[fx.Node]) -> None:
    """Once one of these inputs holds 0 ids or 1, make later graphs blind to the sizes of them all.

    Dynamo specialises on those two sizes, so rare features would need a graph for each combination.
    """
    sizes = [node.meta["example_value"].shape[0] for node in id_lists]
    if _calls.running and any(isinstance(size, int) and size < 2 for size in sizes):
        for source in (node.meta["grapharg"].source.name for node in id_lists):
            # A nested tensor's values take their size from the tensor that it is a view of.
            _calls.running.blind_to |= {source, re.sub(r"\._values$", "._base", source)}


@functools.cache
def substitute(original: Any, replacement: Callable[..., Any]) -> None:
    """In our calls, have Dynamo trace `replacement` wherever a model calls the Python function `original`."""
    own_copy = _with_own_code(original)

    def traced(*args: Any, **kwargs: Any) -> Any:
        return (replacement if _calls.running is not None else own_copy)(*args, **kwargs)

    torch.compiler.substitute_in_graph(original, skip_signature_check=True)(traced)


def _blind_to(sources: set[str]) -> AbstractContextManager[Any]:
    if not sources:
        return nullcontext()
    patterns = ",".join(
        f"{re.escape(source)}$".replace("\\ ", "\\s").replace(",", "\\x2c") for source in sources
    )
    return torch.compiler.config.patch(unbacked_sources=patterns)  # type: ignore[attr-defined]


def _with_own_code(function: Any) -> types.FunctionType:
    parts = (function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    copy = types.FunctionType(function.__code__.replace(), *parts)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    return copy


class Progress:
    """What one call has done so far."""

    ran_backward = False


class _Calls(threading.local):
    def __init__(self) -> None:
        self.running: Any = None  # a `Captured`
        self.failure: Interruption | None = None  # why Dynamo last gave up in that call
        self.progress = Progress()
        self.claimed: object = object()
        self.crash: str | None = None  # from its log, for the frame that it is compiling


_calls = _Calls()
_serial_numbers = itertools.count()


def _outside_our_calls(record: logging.LogRecord) -> bool:
    """Dynamo's warnings run to pages and advise settings that are ours. The report has their gist."""
    if _calls.running is None or record.levelno < logging.WARNING:
        return True
    if record.exc_info and record.levelno == logging.WARNING:
        _calls.crash = f"Dynamo failed with {record.exc_info[1]!r}"
    return False
