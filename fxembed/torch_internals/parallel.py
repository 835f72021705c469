"""What `DistributedDataParallel` and FSDP2 are told, for which neither has a hook."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def call_around(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """`function` is called in its place, with the original before the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return function(original, *args, **kwargs)

    setattr(owner, name, replacement)


def listen_to_ddp(listener: Any) -> None:
    """From now on, call the listener's methods with each wrapper that is told something."""

    def hook(original: Any, ddp: Any, state: object, hook: Any) -> None:
        ddp._check_comm_hook(hook)
        is_only_for_optimizers = hook.__qualname__.startswith("_apply_optim_in_backward_hook.")
        original(ddp, state, hook if is_only_for_optimizers else listener.on_hook(ddp, state, hook))

    def builtin_hook(original: Any, ddp: Any, comm_hook_type: Any) -> None:
        original(ddp, comm_hook_type)
        listener.on_builtin_hook(ddp, comm_hook_type.name)

    def optimizer(original: Any, ddp: Any, *args: Any, optim_params: Any = None, **kwargs: Any) -> None:
        optim_params = None if optim_params is None else list(optim_params)
        listener.on_optimizer(ddp.parameters() if optim_params is None else optim_params)
        original(ddp, *args, optim_params=optim_params, **kwargs)

    def delay(original: Any, ddp: Any, **options: Any) -> None:
        listener.on_delay(options["param_to_hook_all_reduce"])
        original(ddp, **options)

    def build(original: Any, ddp: Any, *args: Any, **kwargs: Any) -> None:
        if ddp.mixed_precision is not None:
            listener.on_mixed_precision(p for p in ddp.parameters() if not getattr(p, "_ddp_ignored", False))
        original(ddp, *args, **kwargs)

    def regroup(original: Any, ddp: Any, new_process_group: Any) -> None:
        listener.on_process_group(ddp, new_process_group)
        original(ddp, new_process_group)

    def join(original: Any, ddp: Any, **kwargs: Any) -> Any:
        listener.on_join(ddp)
        return original(ddp, **kwargs)

    def shadow(original: Any, ddp: Any, is_joined_rank: bool) -> Any:
        result = original(ddp, is_joined_rank)  # DDP's last collective before the others call the model
        if is_joined_rank:
            listener.on_running_out(ddp)
        return result

    for name, function in {
        "register_comm_hook": hook,
        "_register_builtin_comm_hook": builtin_hook,
        "_register_fused_optim": optimizer,
        "_register_delay_all_reduce_hook": delay,
        "_ddp_init_helper": build,
        "_update_process_group": regroup,
        "join_hook": join,
        "_check_global_requires_backward_grad_sync": shadow,
    }.items():
        call_around(DistributedDataParallel, name, function)  # type: ignore[arg-type]


def names_to_ignore(module: nn.Module) -> set[str]:
    """Those that the user has told DDP to leave to each rank."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def keep_from_reducer(ddp: Any, names: set[str]) -> None:
    """Have a `DistributedDataParallel` that is being built ignore these parameters, even if they are all."""
    ddp.parameters_to_ignore |= names | {f".{name}" for name in names}  # as it names the root's own

    def parameters() -> Any:
        del ddp._build_params_for_reducer
        found, sparse = ddp._build_params_for_reducer()
        if found:
            return found, sparse
        ddp._build_debug_param_to_name_mapping = lambda _: {}
        unused = nn.Parameter(torch.zeros(1, device=ddp.device))  # the reducer must have one
        return [unused], [False]

    ddp._build_params_for_reducer = parameters


def count_buckets(parameters: Sequence[Tensor]) -> int:
    """How many all-reduces DDP makes of these, with its default sizes and gradients that come last first."""
    blanks = [torch.empty(p.shape, dtype=p.dtype, device="meta") for p in reversed(parameters)]
    limits = [torch.distributed._DEFAULT_FIRST_BUCKET_BYTES, 25 << 20]
    return len(torch.distributed._compute_bucket_assignment_by_size(blanks, limits)[0]) if blanks else 0


def keep_from_delay(ddp: Any, leave_out: Callable[[Tensor], bool]) -> None:
    """Take parameters off the `delay_all_reduce_named_params` of a wrapper that is being built."""
    ddp._delay_all_reduce_params = [p for p in ddp._delay_all_reduce_params if not leave_out(p)]


def listen_to_fsdp(
    leave_out: Callable[[Tensor], bool], on_sharding: Callable[[Iterable[nn.Module], list[Any], Any], None]
) -> None:
    """Add to each `fully_shard`'s `ignored_params`.

    `on_sharding` is given its modules, the parameters that were added, and its policy's `param_dtype`.
    """
    from torch.distributed.fsdp._fully_shard import _fsdp_init, _fsdp_state

    added: list[Any] = []

    def find_modules(original: Any, roots: Any, ignored: Any = None, *rest: Any, **kwargs: Any) -> Any:
        own = (p for module in original(roots, ignored, *rest, **kwargs) for p in module.parameters(False))
        added[:] = [p for p in own if leave_out(p) and p not in (ignored or ())]
        return original(roots, {*added, *(ignored or ())} or ignored, *rest, **kwargs)

    def find_states(original: Any, modules: Any, ignored: Any = None) -> Any:
        return original(modules, {*added, *(ignored or ())} or ignored)

    def init(original: Any, state: Any, modules: Any, device: Any, policy: Any, *rest: Any) -> None:
        left, added[:] = list(added), []
        on_sharding(modules, left, policy.param_dtype)
        original(state, modules, device, policy, *rest)

    call_around(_fsdp_init, "_get_managed_modules", find_modules)
    call_around(_fsdp_init, "_get_managed_states", find_states)
    call_around(_fsdp_state.FSDPState, "init", init)


def is_fsdps(module: nn.Module) -> bool:
    """Whether `fully_shard` has taken its parameters, by itself or with a module around it."""
    return vars(module).get("_is_fsdp_managed_module", False)


def is_dtensor(value: Any) -> bool:
    """Without the slow import."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def plain_scalar(scalar: Any) -> Tensor:
    """Beside FSDP's parameters, the factor that `clip_grad_norm_` scales by is a `DTensor`."""
    return scalar.full_tensor() if is_dtensor(scalar) else scalar
