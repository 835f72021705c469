"""`ShardedStore`: a table whose rows lie on several ranks."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .. import torch_internals
from ..tables.recipes import Recipe
from ..tables.store import Store
from ..tables.weight import ShardedReadError, TableWeight, wrap_like
from ..utils.traverse import live_objects
from .collectives import AllToAll, MetadataAllToAll, Phase
from .column_update import update_across_columns
from .ddp import retire_wrappers
from .group import ShardGroup
from .history import BLANK, GRADIENT, WEIGHT, ShardHistories, ShardHistory, Stored, checksum, unshared
from .peers import from_bytes, to_bytes

_CLONE_FIRST = "To keep such a tensor and read it later, copy it into a plain one at once, with `copy_`"


class ShardedStore(Store):
    """`number` is the same on every rank, and `siblings` are those of all the model's sharded tables."""

    group: ShardGroup
    update_split_rows = staticmethod(update_across_columns)

    def __init__(
        self,
        shard: Store,
        group: ShardGroup,
        number: int,
        siblings: range,
        exchange_dtype: torch.dtype | None,
    ) -> None:
        for name in {*vars(Store), "name", "placement", "block", "shape"} - {*vars(ShardedStore)}:
            if not name.startswith("_"):  # the store of this rank's shard answers all that this does not
                setattr(self, name, getattr(shard, name))
        self.shard, self.group, self.exchange_dtype = shard, group, exchange_dtype
        self.number, self.siblings = number, siblings
        kind, holders = self.placement.kind, self.placement.ranks
        self.is_column_sharded = kind == "column_wise" and len(holders) > 1
        to_all = (
            kind == "replicated" or self.maps_ids > self.takes_any_id
        )  # each rank has a pruned table's map
        self.splits_ids = kind == "row_wise" and len(holders) > 1 and not to_all
        self.destinations: Sequence[int] = range(group.size) if to_all else holders
        self.kind = shard.kind or f"sharded ({kind})"
        self.remedy = shard.remedy or (
            "To have a plain weight, pass "
            f"`plan=fxembed.plan(model, sharding={{{self.name!r}: 'replicated'}})` to `transform`"
        )
        self.history: ShardHistory | None = None  # None on one rank

    def attach(self, module: Any, tied: list[Any]) -> None:
        self.group.weights[self.number] = module.weight
        if self.group.size > 1:
            self.history = self.group.track(module.weight, self.number)
        self.shard.attach(module, tied)

    def detach(self) -> None:
        del self.group.weights[self.number]
        self.group.histories.settle()
        retire_wrappers(self)
        self.shard.detach()

    def before_update(self, weight: Any, optimizer: Optimizer, is_first: bool) -> None:
        if self.history is not None and not self.is_updating:
            self.group.histories.begin_step(self.history, is_first)

    def after_step(self, weight: Any) -> None:
        """The shard's store has had its turn in `after_update`."""

    def after_update(self, weight: Any, optimizer: Optimizer) -> None:
        self.shard.after_step(weight)
        if self.history is not None and self.is_updating:
            self.history.note_optimizer(optimizer, weight)
            self.history.is_stepping = False
            self.group.histories.end(self.history, WEIGHT)

    @property
    def is_updating(self) -> bool:  # type: ignore[override]
        return self.history is not None and self.history.is_stepping

    def meet_to_score(self, error: Exception | None) -> None:
        if (forward := self.group.open_forward()) is not None:  # others may still need this rank's rows
            forward.close()
        if any(failed for (failed,) in self._meet(Phase.SCORES, [], [[error is not None]] * self.group.size)):
            self.group.raise_together(error)

    def exchange(self, values: Mapping[int, Any]) -> dict[int, Any]:
        """By way of the host, since in backward the ranks may be at different places among DDP's buckets."""
        group, nothing = self.group, torch.empty(0, dtype=torch.uint8, device="cpu")
        sent = [
            to_bytes(values[r]) if r in values and r != group.rank else nothing for r in range(group.size)
        ]
        tag = 4 * group.metadata_sent  # the rounds of lookups have the three that follow
        sizes = [size for (size,) in self._meet(Phase.SCORES, [], [[len(each)] for each in sent])]
        transfer = AllToAll(group, tag, sizes, nothing.dtype, nothing.device)
        parts = transfer.send(torch.cat(sent), list(map(len, sent))).result().split(sizes)
        received = {rank: from_bytes(part) for rank, part in enumerate(parts) if len(part)}
        return dict(sorted((received | {r: values[r] for r in values if r == group.rank}).items()))

    def meet_in_backward(self, alike: Sequence[int], own: Sequence[int] = ()) -> list[Sequence[int]]:
        return self._meet(Phase.WEIGHT, alike, [own] * self.group.size)

    def _meet(self, phase: Phase, alike: Sequence[int], each: Sequence[Sequence[int]]) -> list[Sequence[int]]:
        head = [self.number, *alike]
        ranks = MetadataAllToAll(self.group, phase, [[*head, *own] for own in each]).result()
        if any(each[: len(head)] != head for each in ranks):
            raise RuntimeError(
                f"The ranks' losses read the weight of table {self.name!r} in different ways. It is sharded, "
                "so each must read the same weights in the same order. In a regulariser, apply a factor that "
                "differs between ranks after the sum."
            )
        return [each[len(head) :] for each in ranks]

    def collect(self, tensor: Any, task: Callable[[Any], Tensor]) -> dict[int, Tensor]:
        holders = self.placement.ranks or [self.group.rank]
        if not self.is_updating:
            return self.ask([tensor], dict.fromkeys(holders, task))
        results = self.group.gather(task(tensor).cpu() if self.group.rank in holders else None)
        return {rank: results[rank] for rank in holders}

    def ask(self, tensors: Sequence[Any], tasks: Mapping[int, Callable[..., Any]]) -> dict[int, Any]:
        group, results = self.group, {}
        if others := [rank for rank in tasks if rank != group.rank]:
            recipes: list[Any] = [tensor.store.recipe_of(tensor, searches=True) for tensor in tensors]
            if not all(recipes):
                tensors[0].refuse(f"this tensor was computed from it part by part. {_CLONE_FIRST}")
            leaves, histories = [leaf for recipe in recipes for leaf in recipe.leaves()], group.histories
            histories.note_read(leaves)
            try:
                results = histories.peers.ask(
                    {
                        rank: functools.partial(_answer, recipes, leaves, group.metadata_sent, tasks[rank])
                        for rank in others
                    }
                )
            except ShardedReadError as error:
                tensors[0].refuse(str(error))
            if any(is_stale for _, is_stale in results.values()):
                self._note_stale(tensors[0], leaves)
        if group.rank in tasks:
            own = [wrap_like(tensor, unshared(tensor.local)) for tensor in tensors]
            with torch.no_grad(), torch_internals.without_torch_function():
                results[group.rank] = tasks[group.rank](*own), False
        return {rank: results[rank][0] for rank in tasks}

    def _note_stale(self, tensor: Any, leaves: Sequence[Stored]) -> None:
        if not self._are_current(leaves):
            tensor.refuse(
                f"this tensor was computed from it part by part, and it has changed since. {_CLONE_FIRST}"
            )
        warnings.warn(
            f"fxembed: table {self.name!r} was read on this rank when another had already changed its part, "
            "so this once those values are the later ones. From now on the ranks wait for each other before "
            "a step.",
            stacklevel=2,
        )

    def recipe_of(self, tensor: Any, blank: bool = False, searches: bool = False) -> Recipe | None:
        if (history := self.history) is None or history.table is None:
            return None
        origin = tensor.origin
        what = BLANK if blank and tensor.dim() == 2 else self._role_of(tensor)
        searches = searches and origin.recipe is None and not tensor.is_gradient
        what = what or self.find_state(lambda _, value: getattr(value, "origin", None) is origin, searches)[0]
        if what is None:
            return origin.recipe
        return Stored(self.number, what, 0 if what == BLANK else history.version_of(what).count, tensor.dtype)

    def is_readable(self, tensor: Any) -> bool:
        return (recipe := self.recipe_of(tensor)) is not None and self._are_current(recipe.leaves())

    def _are_current(self, leaves: Sequence[Stored]) -> bool:
        tables = self.group.histories.tables
        return all(x.what == BLANK or x.version == tables[x.table].version_of(x.what).count for x in leaves)

    def checksum_of(self, tensor: Any) -> int:
        return 0 if tensor.origin.recipe is None else checksum(tensor.origin.recipe, 0)

    def find_state(self, is_it: Callable[[Any, Any], bool], searches: bool = True) -> tuple[Any, Any]:
        """A tensor of optimizer state, after what names it. `searches`: for optimizers that took no step."""
        assert self.history is not None
        weight = self.group.weights.get(self.number)
        for item in self.history.state(weight).items():
            if is_it(*item):
                return item
        if not searches or weight is None:
            return None, None
        for each in live_objects():
            if issubclass(type(each), Optimizer) and weight in vars(each).get("state", ()):
                self.history.note_optimizer(each, weight)
        return self.find_state(is_it, False)

    def writing(self, tensor: Any, rows: Tensor | None, redo: Any) -> AbstractContextManager[None]:
        if self.history is None or self.is_updating:
            return nullcontext()
        if (role := self._role_of(tensor)) is None:
            is_state = self.find_state(
                lambda _, value: getattr(value, "origin", None) is tensor.origin, False
            )[0]
            return self.group.histories.writing_state(self.history) if is_state else nullcontext()
        if role == GRADIENT and torch_internals.backward_number() >= 0:
            return nullcontext()
        return self.group.histories.writing(self.history, role, rows, redo)

    def note_gradient(self) -> None:
        if self.history is not None and (weight := self.group.weights.get(self.number)) is not None:
            self.group.histories.note_gradient(self.history, weight.grad)

    def note_new_memory(self) -> None:
        if (history := self.history) is not None and (
            weight := self.group.weights.get(self.number)
        ) is not None:
            history.unconverted = (
                history.local if history.local.dtype != weight.dtype else history.unconverted
            )
            history.local, history.origin = weight.local, weight.origin
            self.group.histories.mark_streams(weight.device)

    def _role_of(self, tensor: Any) -> str | None:
        assert self.history is not None
        if (weight := self.group.weights.get(self.number)) is None:
            return WEIGHT if tensor.origin is self.history.origin else None
        if tensor.origin is weight.origin:
            return WEIGHT
        return GRADIENT if tensor.origin is getattr(weight.grad, "origin", None) else None

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        self.group.all_reduce(tensor, op)

    def gather(self, local: Tensor, device: torch.device) -> Tensor:
        whole = torch.empty(self.placement.shape[: local.dim()], dtype=local.dtype, device=device)
        if self.placement.kind == "replicated":
            whole.copy_(local)
        for rank, block in self.placement.blocks.items():
            place = block.of(whole)
            direct = place.is_contiguous() and place.device == local.device
            part = place if direct else local.new_empty(place.shape)
            self.group.broadcast(part.copy_(local) if rank == self.group.rank else part, rank)
            place.copy_(part)
        return whole

    def norm(self, gradient: TableWeight, order: float) -> Tensor:
        """Clipping asks table by table, so the first question gets the answers for all in one collective."""
        group, key = self.group, (gradient.writes[0], order)
        if gradient.known_norm is None or gradient.known_norm[:2] != key:
            others = (group.weights[n].grad for n in self.siblings if n in group.weights)
            gradients: Sequence[TableWeight] = [other for other in others if other is not None]
            if not any(other is gradient for other in gradients):
                gradients = [gradient]
            norms = torch.stack([self._local_norm(other, order) for other in gradients])
            if order == math.inf:
                both = torch.stack([norms.nan_to_num(0, math.inf), norms.isnan()])  # a maximum may drop a NaN
                group.all_reduce(both, dist.ReduceOp.MAX)
                norms = both[0].masked_fill(both[1] > 0, math.nan)
            else:
                group.all_reduce(powers := norms**order)
                norms = powers ** (1 / order)
            for other, norm in zip(gradients, norms):
                other.known_norm = (*key, norm)
        assert gradient.known_norm is not None
        return gradient.known_norm[2]

    def _local_norm(self, gradient: TableWeight, order: float) -> Tensor:
        if not gradient.local.numel() or (gradient.store.placement.kind == "replicated" and self.group.rank):
            return torch.zeros((), dtype=torch.float64, device=gradient.device)
        return super().norm(gradient, order).double()


def _answer(recipes: Any, leaves: Any, exchanges: int, task: Any, histories: ShardHistories) -> Any:
    with torch_internals.without_torch_function():
        return histories.answer(recipes, leaves, exchanges, task)


def shard_stores(
    shards: Mapping[str, Store], group: ShardGroup, exchange_dtype: torch.dtype | None
) -> dict[str, Store]:
    """Share a model's stores, by path, with the other ranks. Each must do the same."""
    numbers = range(group.tables_numbered, group.tables_numbered + len(shards))
    group.tables_numbered = numbers.stop
    if any(shard.takes_any_id or shard.shape[0] >= 2**31 for shard in shards.values()):
        group.id_dtype = torch.int64
    return {
        path: ShardedStore(shards[path], group, number, numbers, exchange_dtype)
        for path, number in zip(sorted(shards), numbers)
    }
