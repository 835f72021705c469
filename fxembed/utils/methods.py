"""Methods that are attributes of one object, yet do not keep it alive."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from .traverse import slots_of


class InstanceMethod:
    """Calls `func(owner, ...)`. It is meant for the owner's `__dict__`.

    A bound method would make a cycle there, and a dropped model's tables would wait for the garbage
    collector. This holds the owner weakly and its attributes strongly, and leaves those when the owner dies.
    So the attributes go at once, unless someone has kept the method, which then gives them a new owner.
    An owner that is more than its attributes is held strongly.
    """

    __slots__ = ("__dict__", "__weakref__", "_attributes", "_kind", "_owner", "func")

    def __init__(self, func: Callable[..., Any], owner: Any) -> None:
        self.func, self._kind, self._attributes = func, type(owner), vars(owner)
        self._owner: Callable[[], Any] = weakref.ref(owner, functools.partial(_leave, vars(owner)))
        if hasattr(self._kind, "__del__") or slots_of(self._kind):
            self._owner = lambda: owner

    @property
    def owner(self) -> Any:
        if (owner := self._owner()) is None:
            owner = object.__new__(self._kind)
            object.__setattr__(owner, "__dict__", self._attributes)
            self._owner = lambda: owner
        return owner

    @property
    def __code__(self) -> Any:  # `torch.export` expects a function
        return self.func.__code__

    @property
    def __func__(self) -> Callable[..., Any]:
        return self.func

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(self.owner, *args, **kwargs)

    def __reduce__(self) -> Any:
        return InstanceMethod, (self.func, self.owner)


def _leave(attributes: dict[str, Any], _: object) -> None:
    for name, value in list(attributes.items()):
        if isinstance(value, InstanceMethod):
            del attributes[name]
