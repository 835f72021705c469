"""First values for tables and other tensors that were built on the `meta` device."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

Init = Callable[[str, Tensor], object]


def on_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


@contextmanager
def seeded(key: str, seed: int) -> Iterator[None]:
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(zlib.crc32(key.encode(), seed))
        yield
