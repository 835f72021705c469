"""The private parts of torch that fxembed leans on. No other package touches them, since they may move."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.utils import _pytree
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

CONVERSION = "_apply"  # the method of a module behind `to()` and the like, which takes `function, recurse`
without_torch_function = torch._C.DisableTorchFunctionSubclass
without_autocast = torch._C._DisableAutocast
assert_on_device = torch._assert_async
no_torch_function = torch._C._disabled_torch_function_impl

# As `data_ptr`, which counts as a write and so ends a `copy_on_write`.
address_to_read: Callable[[Tensor], int] = getattr(
    Tensor,
    "const_data_ptr",
    lambda t: torch._C._data_address(t) + t.storage_offset() * t.itemsize,  # type: ignore[attr-defined]
)
PLAIN_TYPES = {Tensor, torch.nn.Parameter}
_is_cpu = operator.attrgetter("is_cpu")
GROUP_STEP = "_init_group"  # the method by which torch's optimizers collect a group's gradients and state


def outside_dynamo(function: Callable[..., Any]) -> Any:
    """As `torch.compiler.disable`, but quick to import, and to call where Dynamo is not at work."""
    disabled, eval_frame = torch._disable_dynamo(function), torch._C._dynamo.eval_frame

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return (function if eval_frame.get_eval_frame_callback() is None else disabled)(*args, **kwargs)

    vars(run)["_torchdynamo_disable"] = True
    skip_frames_of(run)
    return run


def skip_frames_of(function: Any) -> None:
    """Dynamo is not to trace them, though it may trace what they call."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def add_one_to_each(counters: list[Tensor]) -> None:
    if all(map(_is_cpu, counters)):  # given a number, torch would wrap it in a new tensor for each of them
        torch._foreach_add_(counters, _one(), alpha=1)
    else:
        torch._foreach_add_(counters, 1)


@functools.cache
def _one() -> Tensor:
    with torch.inference_mode(False), torch.utils._python_dispatch._disable_current_modes():
        return torch.ones((), dtype=torch.float32, device="cpu")


def applier(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, without its loop over the arguments where that would do nothing."""
    directly = super(torch.autograd.Function, function).apply
    return lambda *args: (function.apply if torch._C._are_functorch_transforms_active() else directly)(*args)


def backward_fills_every_grad() -> bool:
    """Whether the running backward pass is a plain one, with no `inputs=` and not `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def backward_keeps_the_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_number() -> int:
    """Tells the running backward pass from others."""
    return torch._C._current_graph_task_id()


def in_reentrant_checkpoint() -> bool:
    """Whether it is computing its forward pass again."""
    return type(torch._C._current_autograd_node()).__name__ == "CheckpointFunctionBackward"


def groups_joined() -> int:
    """How many process groups this rank is in, which is part of a new sub-group's name."""
    return len(torch.distributed.distributed_c10d._world.pg_names)


def run_after_backward(function: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)


def writes_to_arguments(operator: Any) -> bool:
    return operator._schema.is_mutable


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """The tensors that the call writes to."""
    given = dict(zip(argument_names(operator), args)) | kwargs
    names = [a.name for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]
    return tree_leaves([given.get(name) for name in names])


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def storage_at(address: int, size: int, device: torch.device) -> Any:
    """One that owns nothing."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)


def in_memory(tensor: Tensor) -> Tensor:
    """With its values where a kernel looks for them. Autograd's zeros may have no memory at all."""
    if tensor._is_zerotensor():
        return torch.zeros_like(tensor)
    if tensor.numel() and not address_to_read(tensor) and not address_to_read(tensor.data):  # see `traps`
        raise RuntimeError(f"A tensor of shape {list(tensor.shape)} is used after its memory was freed.")
    return tensor.resolve_neg()


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values, even if it is not coalesced."""
    return tensor._indices(), tensor._values()


def memory_of(tensor: Tensor) -> list[Tensor]:
    """The strided tensors that a sparse or nested one is made of; or itself."""
    if tensor.layout == torch.strided:
        return [tensor.values() if tensor.is_nested else tensor]
    if tensor.is_sparse:
        return list(sparse_parts(tensor))
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def use_count(tensor: Tensor) -> int:
    """How many references to it there are below Python."""
    return tensor._use_count()  # type: ignore[attr-defined]


def copy_on_write(tensor: Tensor) -> Tensor | None:
    """A copy that shares its memory until either is written to. None if a write might go unnoticed.

    That is so if anything else holds the memory, since it may be NumPy or another process.
    """
    storage = tensor.untyped_storage()
    if torch._C._storage_Use_Count(storage._cdata) > 2 or storage.nbytes() != tensor.nbytes:
        return None
    # Memory from `torch.load` has no allocator, so a write after the lazy copy would crash.
    moved = None if storage.resizable() else tensor.detach().clone()
    try:
        shared = tensor.detach()._lazy_clone()
    except RuntimeError:  # the memory is not torch's own
        return None
    if moved is not None:
        tensor.data, shared = moved, moved._lazy_clone()
    return shared


def become(tensor: Tensor, other: Tensor) -> None:
    """As `torch.utils.swap_tensors`, which would refuse a tensor that has weak references."""
    tensor.__class__, other.__class__ = type(other), type(tensor)
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
    torch._C._swap_tensor_impl(tensor, other)


def timeout_of(group: Any) -> Any:
    return group._get_backend(group._device_types[0]).options._timeout


def own_parameters(module: Any) -> dict[str, Any]:
    """By name. The dict stays current."""
    return module._parameters


def own_weight(module: Any) -> Any:
    """Its own parameter of that name, or None. A computed weight is not computed."""
    return module._parameters.get("weight")


def own_modules(module: Any) -> dict[str, Any]:
    return module._modules


def own_buffers(module: Any) -> dict[str, Any]:
    return module._buffers


def has_hooks(module: Any) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def copy_hooks(module: Any, to: Any) -> None:
    vars(to).update(item for item in vars(module).items() if item[0].startswith(("_forward_", "_backward_")))


def reset_method(module: Any) -> Callable[[], Any] | None:
    """That of `nn.MultiheadAttention` and `nn.Transformer` is private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def is_extra_state(key: str) -> bool:
    """Whether this entry of a `state_dict` comes from a module's `get_extra_state`."""
    return key.rpartition(".")[2] == torch.nn.modules.module._EXTRA_STATE_KEY_SUFFIX


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Those that it was given in Python, but for the mark that makes a subclass a parameter."""
    return {name: value for name, value in vars(tensor).items() if name != "_is_param"}


def global_hooks() -> tuple[bool, ...]:
    """Which kinds of hook are registered for all modules. Dynamo does not notice a kind's first."""
    return (
        bool(torch.nn.modules.module._global_forward_hooks),
        bool(torch.nn.modules.module._global_forward_pre_hooks),
        bool(torch.nn.modules.module._global_backward_hooks),
        bool(torch.nn.modules.module._global_backward_pre_hooks),
    )


def child(module: Any, name: str) -> Any:
    """The submodule of that name, or None. Unlike `getattr`, it runs none of the user's code."""
    return None if module is None else module._modules.get(name)


def wrapped_as(module: Any) -> str | None:
    """For a wrapper made by `torch.compile` or for data parallelism, its name for the module inside."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return "module"
    return None if child(module, "_orig_mod") is None else "_orig_mod"


def unwrap(model: Any) -> torch.nn.Module:
    """The module inside any such wrappers."""
    return model if (name := wrapped_as(model)) is None else unwrap(child(model, name))


def compiled_wrapper(model: Any) -> torch.nn.Module | None:
    """Of the wrappers around a model, the one that `torch.compile` made."""
    name = wrapped_as(model)
    return model if name == "_orig_mod" else compiled_wrapper(child(model, name)) if name else None


def has_memory(tensor: Tensor) -> bool:
    """False of a subclass, a sparse tensor, and the gradients under `is_grads_batched`."""
    return type(tensor) in PLAIN_TYPES and torch._C._has_storage(tensor)


def version(tensor: Tensor) -> int:
    """How often it was written to."""
    return tensor._version


def set_version(tensor: Tensor, count: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def gradient_hooks(tensor: Tensor) -> list[Any]:
    """The dicts that hold its hooks."""
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def dynamo_is_imported() -> bool:
    return "torch._dynamo" in sys.modules


def dynamo_is_tracing() -> bool:
    """It looks over each parameter's `.grad` then, which must not count as a use of that gradient."""
    return torch._guards.CompileContext.try_get() is not None


def is_exporting() -> bool:
    """In torch 2.11 the public function also says yes under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def under_another_tracer() -> bool:
    """Whether TorchScript, fx, a compiler's backend, a functorch transform or forward-mode AD is watching."""
    return (
        torch.jit.is_tracing()
        or dynamo_is_tracing()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def runs_for_real() -> bool:
    """Whether gradients are being recorded for operators that no tracer or mode wants to see."""
    return torch.is_grad_enabled() and not is_watched() and not torch.is_inference_mode_enabled()


def is_watched() -> bool:
    return bool(torch._C._len_torch_dispatch_stack() or is_exporting() or under_another_tracer())


def saved_tensors_are_hooked() -> bool:
    """As under a checkpoint, whose second run must save just what its first did."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def run_first_after_step(optimizer: torch.optim.Optimizer, hook: Callable[..., None]) -> None:
    hooks: Any = optimizer._optimizer_step_post_hooks
    if next(iter(hooks.values()), None) is not hook:
        hooks.move_to_end(optimizer.register_step_post_hook(hook).id, last=False)


def profiled(name: str) -> AbstractContextManager[Any]:
    """As `torch.profiler.record_function`, at a twentieth of the cost."""
    return torch._C._profiler._RecordFunctionFast(name)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is no subclass, or is the fake of a tensor that is none."""
    return type(tensor) in PLAIN_TYPES or is_fake(tensor)


def storage_of(fake: Tensor) -> int:
    """A number that a fake tensor shares with its views alone."""
    if fake.is_nested:
        fake = fake._values  # type: ignore[assignment]
    return fake.untyped_storage()._cdata if fake.layout == torch.strided else id(fake)


def was_written(fake: Tensor) -> bool:
    """Whether tracing saw a write to this fake tensor or a view of it."""
    return not fake.is_inference() and fake._version > 0


def is_operator(name: str) -> bool:
    """Whether ATen has one of that name. Its namespace has Python's own attributes, too."""
    return isinstance(getattr(torch.ops.aten, name, None), torch._ops.OpOverloadPacket)


@functools.cache
def is_random(operator_name: str) -> bool:
    packet = getattr(torch.ops.aten, operator_name)
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, name).tags for name in packet.overloads())


def operator_name(target: Any) -> str | None:
    """Such as "aten::cat", for an operator or one of its overloads."""
    return getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", None)


def size_hint(size: Any) -> int | None:
    """What a size was while tracing, without a guard on it. None if only the data decides."""
    return size if isinstance(size, int) else size.node.hint


def unsafe_view(fresh: Tensor, shape: Sequence[int]) -> Tensor:
    """As `view`, but to autograd the result is no view."""
    return torch.ops.aten._unsafe_view(fresh, shape)


def unknown_size(fake: Any) -> Any:
    """A size that only the data decides. The public way needs a Dynamo setting that is the user's."""
    size = fake.fake_mode.shape_env.create_unbacked_symint()
    torch.fx.experimental.symbolic_shapes._constrain_range_for_size(size, min=0)
    return size


def jagged_parts(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """A jagged nested tensor's detached values, offsets and lengths. Its public methods take 10 µs each."""
    return (tensor._values, tensor._offsets, tensor._lengths) if isinstance(tensor, NestedTensor) else None


def register_tree(
    kind: type,
    flatten: Callable[..., Any],
    unflatten: Callable[..., Any],
    attributes: Callable[[Any], list[str]],
) -> None:
    """Make a class a pytree. `attributes` names its leaves, given the context that `flatten` returns."""

    def flatten_with_keys(tree: Any) -> Any:
        leaves, context = flatten(tree)
        return list(zip(map(_pytree.GetAttrKey, attributes(context)), leaves)), context

    name = f"fxembed.{kind.__name__}"
    _pytree.register_pytree_node(
        kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )


def global_module_hooks() -> list[Any]:
    """The dicts that hold the hooks of all modules."""
    found = vars(torch.nn.modules.module).items()
    return [hooks for name, hooks in found if name.startswith("_global_") and isinstance(hooks, dict)]


def without_step_hooks(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Its attributes, with no hooks and without the `step` that a scheduler binds to it."""
    kept = {name: value for name, value in vars(optimizer).items() if name != "step"}
    return kept | {name: type(kept[name])() for name in kept if name.startswith("_optimizer_step_")}
