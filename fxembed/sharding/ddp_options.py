"""What `DistributedDataParallel` is told reaches the tables that have stores, or is refused by name."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..tables.store import Store
from ..tables.weight import is_wrapped
from ..torch_internals.parallel import listen_to_ddp
from .ddp import refuse, require_same_ranks, send_gradients_as, stores_of
from .replicas import expect_drift
from .schedule import forward_pass

Hook = Callable[[Any, Any], Any]
_CHECKED_PASSES = 3
_ROUNDING = 0.01  # of a hook that averages in 16 bits, as a share of a gradient's norm


@functools.cache
def watch_ddp_options() -> None:
    listen_to_ddp(_DdpListener())


class _DdpListener:
    """Is told of every wrapper in the process, and does nothing for those without such tables."""

    def on_hook(self, ddp: DistributedDataParallel, state: Any, hook: Hook) -> Hook:
        """The communication hook to register in its place."""
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
        from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
        from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

        if not (stores := stores_of(ddp.parameters(), trained=True)):
            return hook
        averaging: dict[Any, torch.dtype | None] = {
            default_hooks.allreduce_hook: None,
            default_hooks.fp16_compress_hook: torch.float16,
            default_hooks.bf16_compress_hook: torch.bfloat16,
        }
        if hook in averaging:
            require_same_ranks(stores, state or dist.group.WORLD)
            send_gradients_as(averaging[hook], ddp)
            return hook
        # Those two average only at first. And a hook that DDP has no bucket for cannot be checked.
        has_bucket = any(p.requires_grad and not is_wrapped(p) for p in ddp.parameters())
        if isinstance(state, PowerSGDState | PostLocalSGDState) or not has_bucket:
            _refuse_hook(stores, hook)
        warnings.warn(
            f"fxembed: the communication hook `{hook.__name__}` does not see the gradients of tables "
            f"{[store.name for store in stores]}, which are averaged. It will be refused if it does anything "
            f"else in the first {_CHECKED_PASSES} backward passes.",
            stacklevel=4,
        )
        return _checked(hook, stores, ddp.process_group)

    def on_builtin_hook(self, ddp: DistributedDataParallel, name: str) -> None:
        send_gradients_as(torch.float16 if name == "FP16_COMPRESS" else None, ddp)

    def on_optimizer(self, parameters: Iterable[Tensor]) -> None:
        why = "an optimizer that is fused into DistributedDataParallel would never update it"
        refuse(stores_of(parameters, trained=True), why, "Step an optimizer after backward")

    def on_delay(self, hooked: Tensor) -> None:
        why = "it cannot be DistributedDataParallel's `param_to_hook_all_reduce`"
        refuse(stores_of([hooked]), why, "Name a dense parameter")

    def on_mixed_precision(self, parameters: Iterable[Tensor]) -> None:
        why = "DistributedDataParallel's `mixed_precision` cannot convert it"
        refuse(stores_of(parameters), why, "Use `torch.autocast`")

    def on_process_group(self, ddp: DistributedDataParallel, process_group: Any) -> None:
        require_same_ranks(stores_of(ddp.parameters()), process_group)

    def on_join(self, ddp: nn.Module) -> None:
        expect_drift(ddp.parameters())  # the ranks' n-th steps need no longer be the same step

    def on_running_out(self, ddp: nn.Module) -> None:
        """This rank has left the loop of a `join()`, and others are about to call the model."""
        if stores := [store for store in stores_of(ddp.parameters()) if store.group]:
            with forward_pass(stores[0].group):
                refuse(
                    stores,
                    f"`join()` cannot stand in for rank {dist.get_rank()}, which has run out of batches",
                    "Loop over `fxembed.pipeline`, which stops all ranks together",
                )


def _refuse_hook(stores: list[Store], hook: Hook) -> None:
    why = f"its gradient is averaged, and cannot go through the communication hook `{hook.__name__}`"
    refuse(stores, why, "Use a hook that averages, such as `fp16_compress_hook`")


def _checked(hook: Hook, stores: list[Store], process_group: Any) -> Hook:
    """All ranks raise from one of the first backward passes, unless the hook gives the mean."""
    passes = 0

    @functools.wraps(hook)
    def checking(state: Any, bucket: Any) -> Any:
        nonlocal passes
        if passes >= _CHECKED_PASSES or not isinstance(bucket, dist.GradBucket):
            return hook(state, bucket)
        mean = bucket.buffer().to_dense().float() / process_group.size()
        size = torch.linalg.vector_norm(mean)
        dist.all_reduce(mean, group=process_group)
        future = hook(state, bucket)
        totals = torch.stack(
            [torch.dist(future.wait().to_dense().float(), mean) / process_group.size(), size]
        )
        dist.all_reduce(totals, group=process_group)
        if totals.isfinite().all() and totals[0] > _ROUNDING * totals[1]:
            _refuse_hook(stores, hook)
        passes += bucket.is_last()
        return future

    return checking
