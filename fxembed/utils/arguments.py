"""A call's arguments by name, however they were given."""

import functools
import inspect
from typing import Any

_signature = functools.cache(inspect.signature)


def bound_arguments(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """With the defaults. The function is kept alive."""
    (bound := _signature(function).bind(*args, **kwargs)).apply_defaults()
    return bound.arguments
