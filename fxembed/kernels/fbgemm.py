"""Lookups and updates on FBGEMM's table-batched operators, with the tables left where they are.

FBGEMM finds each table at an offset into one flat tensor, so it is given a view of the address range that
holds them all. A table that it cannot read, or cannot update by our rule, gets a stand-in: a small float32
table with only the batch's rows.

FBGEMM is only ever asked for sums over checked ids. Padding, means and rounding are dealt with here.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import fbgemm_gpu  # noqa: F401  (registers the operators)
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..torch_internals import argument_names, storage_at
from . import UnsupportedError
from .interface import (
    TABLE_DTYPES,
    BagGradients,
    Bags,
    Inputs,
    Layout,
    Piece,
    Pooling,
    Rule,
    Settings,
    Target,
    starts,
)
from .reference import Reference, apply_rule, columns


class _Limits(NamedTuple):
    """What FBGEMM's kernels for one kind of device can take."""

    vector: int  # widths and addresses are multiples of this many elements
    width: float
    rules: tuple[Rule, ...]  # that it may apply in place
    updated_bytes: float  # to a table smaller than this


_LIMITS = {
    "cpu": _Limits(
        vector=1,
        width=torch.inf,
        rules=(Rule.SGD, Rule.ROW_WISE_ADAGRAD),  # its Adagrad looks for the state at the table's offset
        updated_bytes=2**32,  # its row-wise Adagrad silently misses the rows beyond
    ),
    "cuda": _Limits(
        vector=4,
        width=2048 if torch.__version__ >= "2.13" else 1024,  # older releases may read wider rows as zeros
        rules=(Rule.SGD, Rule.ADAGRAD, Rule.ROW_WISE_ADAGRAD),
        updated_bytes=torch.inf,
    ),
}


def _operators(pattern: str) -> tuple[Any, ...]:
    """An operator without per-sample weights, and with. These have one schema for the CPU and CUDA."""
    names = (f"split_embedding_{pattern.format(kind)}_pt2_wrapper" for kind in ("unweighted", "weighted"))
    return tuple(getattr(torch.ops.fbgemm, name).default for name in names)


_FORWARD = _operators("codegen_forward_{}")
_WEIGHT_GRADIENTS = _operators("codegen_grad_indice_weights")
_BACKWARD = {
    Rule.SGD: _operators("backward_codegen_sgd_{}"),
    Rule.ADAGRAD: _operators("backward_codegen_adagrad_{}"),
    Rule.ROW_WISE_ADAGRAD: _operators("backward_codegen_rowwise_adagrad_{}"),
}

# Every option of those operators, so that none is left at FBGEMM's default.
_OPTIONS = {
    "pooling_mode": 0,  # sum
    "output_dtype": 0,  # float32
    "stochastic_rounding": False,
    "weight_decay": 0.0,
    "weight_decay_mode": 0,  # none
    "max_norm": 0.0,  # none
    "feature_requires_grad": None,  # all
    "mixed_D": True,
    "is_experimental": False,
    "use_uniq_cache_locations": False,
    "use_homogeneous_placements": False,
    "BT_block_size": 32,
    "max_segment_length_per_warp": 32,
}


class _Job(NamedTuple):
    """Bags of rows of one table: what FBGEMM calls a feature."""

    table: Tensor
    ids: Tensor
    sizes: Tensor  # of the bags
    weights: Tensor | None
    gradient: Tensor | None = None  # of each bag's sum; it may lack the columns that pad `table`
    state: tuple[Tensor, ...] = ()


class Fbgemm(Reference):
    name = "fbgemm"

    def why_unsupported(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if device.type not in _LIMITS:
            return f"runs on the CPU and on CUDA, not on {device.type}"
        if dtype not in TABLE_DTYPES:
            return f"takes float32, bfloat16 and float16 tables, not {dtype}"
        if device.type == "cuda" and not _FORWARD[0].has_kernel_for_dispatch_key(torch.DispatchKey.CUDA):
            return (
                "cannot run CUDA tables, since the installed FBGEMM is built for the CPU only: run "
                "`pip uninstall fbgemm-gpu-cpu`, then `pip install fbgemm-gpu`"
            )
        return None

    def pack(self, layout: Layout, inputs: Inputs) -> Bags:
        widest = _LIMITS[layout.device.type].width
        for f in layout.features:
            if f.width > widest:
                raise UnsupportedError(
                    f"The 'fbgemm' kernel takes widths up to {widest} on {layout.device.type}, but table "
                    f"{layout.names[f.table]!r} has width {f.width}. Use kernel='auto'."
                )
        return super().pack(layout, inputs)

    def lookup(self, bags: Bags, tables: Sequence[Tensor]) -> list[Tensor]:
        layout, jobs = bags.layout, {}
        outputs = layout.empty_outputs()
        for index, f in enumerate(layout.features):
            job = _job(tables[f.table], bags, index, keep_padding=f.pooling == Pooling.NONE)
            if job.ids.numel():
                jobs[index] = _readable(job)
            else:
                columns(outputs[f.output], layout, f).zero_()
        for group in _groups(jobs):
            results = _call(_FORWARD, group).split([job.table.shape[1] for job in group.values()], 1)
            for (index, job), result in zip(group.items(), results):
                f = layout.features[index]
                sums = result[: f.bags, : f.width]
                if f.pooling == Pooling.MEAN:
                    sums /= job.sizes.clamp(min=1)[:, None]
                place = columns(outputs[f.output], layout, f).unflatten(1, (f.run, f.width))
                place.copy_(sums.view(place.shape))
        return outputs

    def weight_gradients(self, gradients: BagGradients, tables: Sequence[Tensor]) -> Tensor:
        bags, jobs = gradients.bags, {}
        for index, f in enumerate(bags.layout.features):
            job = _job(tables[f.table], bags, index, keep_padding=True)
            if job.weights is not None and job.ids.numel():
                jobs[index] = _readable(job._replace(gradient=gradients.of(index)))
        result = torch.zeros_like(bags.ids, dtype=torch.float32)
        for group in _groups(jobs):
            parts = _call(_WEIGHT_GRADIENTS, group).split([job.ids.numel() for job in group.values()])
            for index, part in zip(group, parts):
                padded = bags.of(index)[0] == bags.layout.features[index].padding
                result[slice(*bags.id_starts[index : index + 2])] = part.masked_fill_(padded, 0)
        return result

    def update(self, rule: Rule, targets: Sequence[Target]) -> None:
        steps: dict[tuple[Rule, float, float], dict[int, _Job]] = defaultdict(dict)
        unfinished = []
        for index, target in enumerate(targets):
            if not target.pieces or not (job := _joined(target.weight, target.pieces)).ids.numel():
                continue
            target = target._replace(settings=Settings(*map(float, target.settings)))
            if _updates_in_place(rule, target):
                s = target.settings
                steps[rule, s.sign * s.lr, s.eps][index] = job._replace(state=target.state)
            else:
                # SGD from zero at a rate of -1 leaves each row's summed gradient.
                rows, places = job.ids.unique(return_inverse=True)
                sums = _stand_in(job.table, rows.numel())
                steps[Rule.SGD, -1.0, 0.0][index] = job._replace(table=sums, ids=places)
                unfinished.append((target, rows, sums[:, : job.table.shape[1]]))
        for (step, lr, eps), jobs in steps.items():
            rate = torch.tensor(lr, dtype=torch.float32, device="cpu")
            for group in _groups(jobs):
                with _deterministic(targets[0].weight.device):
                    _call(_BACKWARD[step], group, learning_rate_tensor=rate, eps=eps)
        for target, rows, sums in unfinished:
            apply_rule(rule, target, rows, sums)


def _job(table: Tensor, bags: Bags, index: int, keep_padding: bool) -> _Job:
    """One feature's bags. As in the reference, an id of `NO_PADDING` is padding where no other is."""
    ids, offsets, weights = bags.of(index)
    if not keep_padding and not (kept := ids != bags.layout.features[index].padding).all():
        ids, offsets = ids[kept], F.pad(kept.cumsum(0), (1, 0))[offsets]
        weights = None if weights is None else weights[kept]
    return _Job(table.detach(), ids, offsets.diff(), weights)


def _joined(table: Tensor, pieces: Sequence[Piece]) -> _Job:
    """The bags of all the pieces, end to end, so that one call sees all of a row's gradient."""
    jobs = [_job(table, g.bags, index, keep_padding=False) for g, index in pieces]
    gradients = [g.of(index) for g, index in pieces]
    if len(jobs) == 1:
        return jobs[0]._replace(gradient=gradients[0])
    ids, sizes = torch.cat([job.ids for job in jobs]), torch.cat([job.sizes for job in jobs])
    return _Job(table.detach(), ids, sizes, _weights(jobs), torch.cat(gradients))


def _weights(jobs: Sequence[_Job]) -> Tensor | None:
    """The jobs' per-sample weights end to end, if any job has them."""
    if all(job.weights is None for job in jobs):
        return None
    return torch.cat(
        [torch.ones_like(j.ids, dtype=torch.float32) if j.weights is None else j.weights for j in jobs]
    )


def _addressable(table: Tensor, *state: Tensor) -> bool:
    vector = _LIMITS[table.device.type].vector
    return table.shape[1] % vector == 0 and all(
        t.is_contiguous() and t.data_ptr() % (vector * t.itemsize) == 0 for t in (table, *state)
    )


def _updates_in_place(rule: Rule, target: Target) -> bool:
    """Whether FBGEMM's own optimizer does just what `apply_rule` would.

    It may ignore decay, and round a float16 step before subtracting it.
    """
    weight, s, limits = target.weight, target.settings, _LIMITS[target.weight.device.type]
    return (
        rule in limits.rules
        and (s.l2, s.shrink) == (0, 1)
        and all(t.dtype == torch.float32 for t in (weight, *target.state))
        and weight.nbytes < limits.updated_bytes
        and _addressable(weight, *target.state)
    )


def _stand_in(table: Tensor, rows: int) -> Tensor:
    """Zeros in float32, as wide as the table or just wider, that FBGEMM can address."""
    width = table.shape[1]
    return table.new_zeros(rows, width + -width % _LIMITS[table.device.type].vector, dtype=torch.float32)


def _readable(job: _Job) -> _Job:
    """The job itself if FBGEMM can read its table, or else the same job on a copy of the rows it needs."""
    table, count = job.table, job.ids.numel()
    if table.dtype != torch.bfloat16 and _addressable(table):
        return job
    rows = _stand_in(table, count)
    rows[:, : table.shape[1]] = table.index_select(0, job.ids)
    return job._replace(table=rows, ids=torch.arange(count, device=table.device))


def _groups(jobs: dict[int, _Job]) -> list[dict[int, _Job]]:
    """The jobs that share a call. Empty bags bring all to one length, and at most double any."""
    groups: dict[tuple[torch.dtype, int], dict[int, _Job]] = defaultdict(dict)
    for index, job in jobs.items():
        groups[job.table.dtype, (job.sizes.numel() - 1).bit_length()][index] = job
    return list(groups.values())


def _call(operators: Sequence[Any], group: dict[int, _Job], **settings: Any) -> Tensor:
    """Run an operator once over all the jobs, none of which is without ids."""
    jobs = list(group.values())
    tables = [job.table for job in jobs]
    device, (heights, widths) = tables[0].device, zip(*(table.shape for table in tables))
    sizes = pad_sequence([job.sizes for job in jobs], batch_first=True)
    bags, weights = sizes.shape[1], _weights(jobs)
    bag_bits = bags.bit_length()  # on CUDA, a job's number and a bag's share 32 bits
    nothing = torch.empty(0, dtype=torch.int32, device=device)
    arguments = _OPTIONS | settings
    arguments |= zip(
        ("host_weights", "dev_weights", "uvm_weights", "weights_placements", "weights_offsets"),
        _located(tables),
    )
    if jobs[0].state:
        names = (f"momentum1_{part}" for part in ("host", "dev", "uvm", "placements", "offsets"))
        arguments |= zip(names, _located([job.state[0] for job in jobs]))
    gradients = [_padded(j.gradient, bags, width) for j, width in zip(jobs, widths) if j.gradient is not None]
    arguments |= {
        "grad_output": torch.cat(gradients, 1) if gradients else None,
        "indices": torch.cat([job.ids for job in jobs]),
        "offsets": F.pad(sizes.flatten().cumsum(0), (1, 0)),
        "indice_weights": weights,
        "D_offsets": torch.tensor(starts(widths), dtype=torch.int32, device=device),
        "total_D": sum(widths),
        "max_D": max(widths),
        "hash_size_cumsum": torch.tensor(starts(heights), device=device),
        "total_hash_size_bits": sum(heights).bit_length(),
        "info_B_num_bits": bag_bits,
        "info_B_mask_int64": 2**bag_bits - 1,
        "lxu_cache_weights": torch.empty(0, 0, dtype=torch.float32, device=device),
        "lxu_cache_locations": nothing,
        "uvm_cache_stats": nothing,
    }
    # From FBGEMM 1.9 on, the backward operators take some of these in lists.
    packed = [
        "host_weights" if device.type == "cpu" else "dev_weights",
        "weights_placements",
        "weights_offsets",
    ]
    packed += [] if device.type == "cpu" else ["uvm_weights", "lxu_cache_weights"]
    arguments |= {"weights": [arguments[name] for name in packed], "aux_tensor_bwd": [nothing]}
    operator = operators[weights is not None]
    return operator(*(arguments[name] for name in argument_names(operator)))


def _located(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Separate tensors as FBGEMM's buffers (host, device, unified), placements and offsets.

    The host and device buffers are one view, which owns nothing. It spans whatever lies between the
    tensors, mapped or not, so it must never be read as a whole. Placement 0 is the device; the CPU
    operators ignore it.
    """
    like, start = tensors[0], min(tensor.data_ptr() for tensor in tensors)
    end = max(tensor.data_ptr() + tensor.nbytes for tensor in tensors)
    span = like.new_empty(0).set_(storage_at(start, end - start, like.device))
    offsets = torch.tensor([(t.data_ptr() - start) // like.itemsize for t in tensors], device=like.device)
    return span, span, like.new_empty(0), torch.zeros_like(offsets, dtype=torch.int32), offsets


def _padded(matrix: Tensor, height: int, width: int) -> Tensor:
    extra = (0, width - matrix.shape[1], 0, height - matrix.shape[0])
    return F.pad(matrix, extra) if any(extra) else matrix


@contextlib.contextmanager
def _deterministic(device: torch.device) -> Iterator[None]:
    """On CUDA, FBGEMM sums a row with over 1024 occurrences in any order unless torch's flag is set."""
    needed = device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
    if needed:
        torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        if needed:
            torch.set_deterministic_debug_mode("default")


BACKEND = Fbgemm()
