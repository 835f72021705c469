"""The functions that graphs were traced from. Dynamo does not notice if a method is patched or reloaded."""

import gc
import operator
import types
from collections.abc import Mapping
from itertools import chain
from typing import Any

_parts = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


class TracedCode:
    def __init__(self, entry: Any) -> None:
        self._functions: dict[types.FunctionType, Any] = {}  # each with its parts
        self._classes: set[type] = set()
        self._entry_class: type | None = None
        # What each class had under a name, or None; with what it has now.
        self._methods: dict[tuple[type, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._all: tuple[list[Any], ...] | None = None  # both of those, as `is_current` reads them
        self.add(entry, None)

    def add(self, function: Any, first_argument: Any) -> None:
        if type(function) is types.FunctionType:
            self._functions.setdefault(function, _parts(function))
        if first_argument is not None:
            self._classes.add(
                first_argument if issubclass(type(first_argument), type) else type(first_argument)
            )

    def find_methods(self) -> None:
        """Call it after tracing."""
        for kind in self._classes:
            self._watch(kind, "__call__")
            for name, value in chain.from_iterable(vars(base).items() for base in kind.__mro__):
                if type(value) in (staticmethod, classmethod, property):
                    value = value.fget if type(value) is property else value.__func__
                if type(value) is types.FunctionType and value in self._functions:
                    self._watch(kind, name)
        self._all = None

    def is_current(self, kind: type, name: str) -> bool:
        """Given the model's class, and the method that is called."""
        if (known := self._all) is None:
            if self._entry_class is None:
                self._entry_class = kind
                self._watch(kind, name)
            traced, methods = self._functions.copy(), list(self._methods.values())  # another thread may trace
            known = self._all = list(traced), list(traced.values()), *map(list, zip(*methods))
        functions, parts, classes, names, values = known
        try:
            is_same = list(map(_parts, functions)) == parts and list(map(dict.get, classes, names)) == values
        except Exception:  # a default is another tensor or array now
            return False
        return is_same and kind is self._entry_class

    def _watch(self, kind: type, name: str) -> None:
        for base in kind.__mro__[:-1]:
            [attributes] = gc.get_referents(vars(base))  # the dict itself is quicker to read than its view
            self._methods.setdefault((base, name), (attributes, name, attributes.get(name)))
