"""Quick tests of whether many tensors are as they were. None of them keeps a tensor alive."""

import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

Test = Callable[[Sequence[Any]], bool]


def alike(tensors: Sequence[Tensor | None], any_length: Container[int] = ()) -> Test:
    """The same classes, dtypes, devices, flags, shapes and strides, with None and repeats at the same places.

    `any_length`: the `id` of each vector that may have another.
    """
    count, places = len(tensors), {id(tensor): at for at, tensor in enumerate((*tensors, None))}
    distinct = [at for at in places.values() if at < count]
    chosen: list[Any] = [tensors[at] for at in distinct]
    sizes: Any = None
    strides: Any = None
    if any_length:
        sizes = [[None] if id(tensor) in any_length else list(tensor.shape) for tensor in chosen]
        strides = [list(tensor.stride()) for tensor in chosen]
    check = torch._C._dynamo.guards.TensorGuards(
        *chosen, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check
    if len(distinct) == count:
        return lambda given: len(given) == count and check(*given)
    repeated = operator.itemgetter(*(places[id(tensor)] for tensor in tensors), count)
    once = (
        operator.itemgetter(*distinct) if len(distinct) > 1 else lambda given: [given[at] for at in distinct]
    )

    def test(given: Sequence[Any]) -> bool:
        if len(given) != count:
            return False
        return all(map(operator.is_, given, repeated((*given, None)))) and check(*once(given))

    return test


def unchanged(tensors: Sequence[Tensor]) -> Test:
    """As `alike`, and they are the very same objects, or have taken their place in memory."""
    identities, are_alike = list(map(id, tensors)), alike(tensors)
    return lambda given: list(map(id, given)) == identities and are_alike(given)
