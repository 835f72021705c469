"""The functions that graphs were traced from. Dynamo does not notice if a method is patched or reloaded."""

import operator
import types
from itertools import chain
from typing import Any

_parts = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


class TracedCode:
    def __init__(self, entry: Any) -> None:
        self._entry = entry
        self._functions: dict[types.FunctionType, Any] = {}  # each with its parts
        self._classes: set[type] = set()
        self._methods: dict[tuple[type, str], Any] = {}
        self.add(entry, None)

    def add(self, function: Any, first_argument: type | None) -> None:
        if type(function) is types.FunctionType:
            self._functions.setdefault(function, _parts(function))
        if first_argument is not None:
            self._classes.add(first_argument)

    def find_methods(self) -> None:
        """Call it after tracing."""
        for kind in self._classes:
            for base in kind.__mro__:
                for name, value in vars(base).items():
                    if type(value) in (staticmethod, classmethod, property):
                        value = value.fget if type(value) is property else value.__func__
                    if type(value) is types.FunctionType and value in self._functions:
                        self._methods.update({(owner, name): getattr(owner, name) for owner in (kind, base)})

    def is_current(self, entry: Any) -> bool:
        functions, methods = self._functions.copy(), self._methods.copy()  # another thread may be tracing
        return (
            entry == self._entry
            and all(map(operator.is_, chain(*map(_parts, functions)), chain(*functions.values())))
            and [getattr(kind, name, None) for kind, name in methods] == list(methods.values())
        )
