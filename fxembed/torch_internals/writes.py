"""Noticing which memory some code writes to, whichever alias it goes through."""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import storage_of, written_by


class Writes(TorchDispatchMode):
    """While it is entered, it collects the `storage_of` each tensor that is written to."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        targets = written_by(func, args, kwargs or {})
        self.storages.update(storage_of(target) for target in targets if isinstance(target, Tensor))
        return func(*args, **kwargs or {})
