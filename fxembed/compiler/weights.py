"""Having a model's tables watched between the calls that Dynamo runs, which must see plain parameters."""

import weakref
from typing import Any

import torch
from torch import nn

from ..tables import watch
from ..tables.modules import TableModule
from ..tables.table import DENSE_ELSEWHERE, dry_run, table_of
from ..torch_internals import own_parameters


def possible_tables(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """By the name that it would have: where each matrix is kept that could be looked up."""
    places: dict[str, tuple[nn.Module, str]] = {}
    for path, module in model.named_modules():
        for name, p in own_parameters(module).items():
            if isinstance(module, TableModule) and name == "weight":
                places[path or type(module).__name__] = module, name
            elif p is not None and not nn.parameter.is_lazy(p) and p.dim() == 2:
                places[f"{path}.{name}".lstrip(".")] = module, name
    return places


class Weights:
    """One captured method's way to them. It costs next to nothing once none is to be watched."""

    def __init__(self) -> None:
        self._places: list[tuple[weakref.ref[nn.Module], str]] | None = None
        self._idle_at: tuple[int, bool] | None = None  # `watch.starts` and the mode, when that was last so

    def is_idle(self) -> bool:
        return self._idle_at is not None and self._idle_at[0] == watch.starts[0]

    def stop_watching(self, model: nn.Module) -> None:
        if not self.is_idle():
            watch.stop(self._of(model))

    def watch(self, model: nn.Module) -> None:
        now = watch.starts[0], model.training and torch.is_grad_enabled()
        if now != self._idle_at and not dry_run.get():
            self._idle_at = None if watch.after_forward(self._of(model), now[1]) else now

    def have_an_unseen_reader(self, model: nn.Module) -> bool:
        """Whether something makes a gradient dense that watching at all times did not find."""
        tables = filter(None, (table_of(weight) for weight in self._of(model) if weight is not None))
        return any(t.status.dense_steps > 1 and t.status.update_reason is DENSE_ELSEWHERE for t in tables)

    def _of(self, model: nn.Module) -> list[Any]:
        if self._places is None or not all(module() is not None for module, _ in self._places):
            self._places = [(weakref.ref(module), name) for module, name in possible_tables(model).values()]
        return [own_parameters(module()).get(name) for module, name in self._places]
