"""torch's operators on the simulated device: the CPU's kernels, queued, on memory known only by address."""

import weakref

import torch
from torch._prims_common import make_contiguous_strides_for
from torch.utils._pytree import tree_leaves, tree_map_only

from . import streams
from .streams import DEVICE, Block, current_stream

aten, CPU = torch.ops.aten, torch.device("cpu")
_AS_ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {aten.index, aten._index_put_impl_}


def is_there(value):
    return isinstance(value, torch.Tensor) and value.device == DEVICE


def pinned(size, dtype):
    (tensor := torch.empty(size, dtype=dtype, device=CPU)).untyped_storage().is_simulated_pinned = True
    return tensor


def alias(tensor):
    """A CPU tensor that does not keep the memory alive."""
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _allocate(tensor, size, stride):
    count = 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride))
    block = Block(count * tensor.itemsize) if count else None
    storage = torch._C._construct_storage_from_data_pointer(
        block.address if block else 0, DEVICE, count * tensor.itemsize
    )
    storage.block = block
    aten.set_.source_Storage_storage_offset.redispatch(_AS_ON_THE_CPU, tensor, storage, 0, size, stride)
    return tensor


def _empty_strided(size, stride, dtype=None, **_):
    return _allocate(
        torch._C._acc.create_empty_tensor((0,), dtype or torch.get_default_dtype()), size, stride
    )


def _empty(size, dtype=None, **_):
    return _empty_strided(size, make_contiguous_strides_for(size), dtype)


def _resize(tensor, size, **_):
    same = list(tensor.shape) == list(size)
    return tensor if same else _allocate(tensor, size, make_contiguous_strides_for(size))


def _copy(source, target, non_blocking=False):
    stream, host = current_stream(), next((t for t in (source, target) if not is_there(t)), None)
    if not source.numel():
        return target
    if host is source:
        streams.uploads.append(source.nbytes)
    to, given = alias(target), alias(source)
    if host is None:
        stream.put(lambda: to.copy_(given))
    elif non_blocking and hasattr(storage := host.untyped_storage(), "is_simulated_pinned"):
        kept = weakref.ref(storage) if streams.is_current_stream_capturing() else lambda: storage
        stream.put(lambda: (kept().nbytes(), to.copy_(given)))
    elif non_blocking and host is source and not streams.is_current_stream_capturing():
        staged = given.clone()
        stream.put(lambda: to.copy_(staged))
    else:
        stream.put(lambda: to.copy_(given))
        stream.synchronize()
    return target


def record_stream(tensor, stream):
    if block := tensor.untyped_storage().block:
        block.streams.add(stream)


def lazy_clone(tensor):
    if is_there(tensor):
        raise RuntimeError("Its memory has no allocator that could copy it on a write.")
    return torch._lazy_clone(tensor)


_OWN = {
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty_strided,
    aten.resize_.default: _resize,
    aten._copy_from.default: _copy,
}


def _waits(operator, tensors, kwargs):
    if operator.overloadpacket in _INDEXING:
        return any(t.dtype is torch.bool for t in tensors[1:-1])
    if operator is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return bool(_NEED_VALUES & set(operator.tags))


def _on_host(operator, args, kwargs, convert):
    def each(argument, value):
        if isinstance(value, int | float) and isinstance(argument.type, torch.TensorType):
            return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device=CPU)
        if isinstance(value, torch.device):
            return CPU
        return tree_map_only(torch.Tensor, lambda t: convert(t) if is_there(t) else t.clone(), value)

    schema = {argument.name: argument for argument in operator._schema.arguments}
    return list(map(each, schema.values(), args)), {name: each(schema[name], v) for name, v in kwargs.items()}


def _outline(operator, args, kwargs):
    """Results with the right sizes, from inputs that have no values yet."""

    def on(device):
        given, named = _on_host(
            operator, args, kwargs, lambda t: torch.zeros(t.shape, dtype=t.dtype, device=device)
        )
        return operator(*given, **named)

    try:
        return on(CPU)
    except (RuntimeError, IndexError):
        return on("meta")


def run(operator, *args, **kwargs):
    if operator in _OWN:
        return _OWN[operator](*args, **kwargs)
    if operator.is_view or operator.overloadpacket in (aten.set_, aten.is_set_to):
        return operator.redispatch(_AS_ON_THE_CPU, *args, **kwargs)
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    operands = [tensors[0], tensors[-1]] if operator.overloadpacket in _INDEXING else tensors
    if any(t.dim() and not is_there(t) for t in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}.")
    schema, stream = operator._schema, current_stream()
    given = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
    written = [given[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    outs = [given[a.name] for a in schema.arguments if a.is_out]
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    if (waits := _waits(operator, tensors, kwargs)) or is_random:
        stream.synchronize() if waits else stream.run()
        copies, named = _on_host(operator, args, kwargs, lambda t: alias(t).clone())
        found = operator(*copies, **named)
        results = _room_for(found, written)
        _fill(results, lambda: found)
        return results
    host_args, host_kwargs = _on_host(operator, args, kwargs, alias)
    if (written and all(out.numel() for out in outs)) or not schema.returns:
        stream.put(lambda: operator(*host_args, **host_kwargs))
        return None if not schema.returns else written[0] if len(schema.returns) == 1 else tuple(written)
    results = _room_for(_outline(operator, args, kwargs), written)
    fresh = {
        name: torch.empty(0, dtype=given[name].dtype, device=CPU) for name in given if _is_out(schema, name)
    }
    _fill(results, lambda: operator(*host_args, **host_kwargs | fresh))
    return results


def _is_out(schema, name):
    return any(argument.is_out and argument.name == name for argument in schema.arguments)


def _room_for(outlines, written):
    places = iter(written)
    return tree_map_only(
        torch.Tensor,
        lambda t: _resize(next(places), t.shape) if written else _empty(t.shape, t.dtype),
        outlines,
    )


def _fill(results, compute):
    places = [alias(result) if is_there(result) else None for result in tree_leaves(results)]

    def work():
        for place, value in zip(places, tree_leaves(compute())):
            if place is not None:
                place.copy_(value)

    if any(place is not None for place in places):
        current_stream().put(work)
