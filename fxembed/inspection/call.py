"""What `explain` and `verify` are given: a model or one of its methods, and a batch."""

import inspect
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from ..compiler.capture import captured_methods
from ..compiler.dry_run import preserve_state
from ..compiler.entry_points import FoundMethod
from ..torch_internals import unwrap


class ModelCall(NamedTuple):
    model: nn.Module
    method: str | None  # None for the model itself
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, given: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: str) -> "ModelCall":
        if isinstance(given, nn.Module):
            return cls(unwrap(given), None, args, kwargs)
        model = getattr(given, "__self__", None)
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"{caller} takes an nn.Module or one of its methods, but got {type(given).__name__}."
            )
        names = [getattr(given, "name", given.__name__), *dir(type(model))]  # a decorator may have renamed it
        return cls(model, next(name for name in names if getattr(model, name, None) == given), args, kwargs)

    def run(self) -> Any:
        function = self.model if self.method is None else getattr(self.model, self.method)
        return function(*self.args, **self.kwargs)

    def takes(self, name: str, value: Any) -> bool:
        """Whether the method is to be given a keyword that the caller has a use for too."""
        signature = inspect.signature(getattr(self.model, self.method or "forward"))
        try:
            signature.bind_partial(*self.args, **{name: value})
        except TypeError:
            return False
        if name in signature.parameters:
            return True
        call = self._replace(kwargs=self.kwargs | {name: value})  # only a trial tells what `**kwargs` takes
        with preserve_state(self.model, call.args, call.kwargs), suppress(Exception):
            call.run()
            return True
        return False

    def prepare(self, caller: str) -> None:
        """Refuse a call that would show nothing. Have a found method decide whether it is captured."""
        captured = captured_methods(self.model)
        if self.method is None and captured and all(method.name != "forward" for method in captured):
            raise ValueError(
                f"Given a batch, {caller} calls the model, but its forward is not among the methods= given. "
                f"To try another method, pass that: `fxembed.{caller}(model.{captured[0].name}, ...)`."
            )
        if (
            isinstance(found := vars(self.model).get(self.method or ""), FoundMethod)
            and found.eager_calls is None
        ):
            with preserve_state(self.model, self.args, self.kwargs):
                self.run()
