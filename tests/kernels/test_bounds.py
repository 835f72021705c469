"""The CPU kernels use raw pointers, which Numba's own bounds checks do not see. So the processor checks:
every tensor here lies against a page that may not be touched, and one element too far ends the process.
"""

import contextlib
import ctypes
import math
import mmap
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxembed.kernels import buffers
from fxembed.kernels.cpu import BACKEND
from fxembed.kernels.interface import ROW_RULES, TABLE_DTYPES, Rule, Settings, Target
from fxembed.kernels.reference import BACKEND as REFERENCE

from .cases import Case
from .test_conformance import check, make_state, specs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
CPU, PAGE = torch.device("cpu"), mmap.PAGESIZE
HOSTILE = [-1, -2, 2**31 - 1, -(2**31), 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]


class Fence:
    def __init__(self, at_end):
        self.at_end = at_end

    def empty(self, shape, dtype, device=CPU):
        size = math.prod(shape) * dtype.itemsize
        room = -(-size // PAGE) * PAGE
        memory = torch.frombuffer(mmap.mmap(-1, room + 2 * PAGE), dtype=torch.uint8).fill_(0xFF)
        for page in (0, PAGE + room):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + page), PAGE, 0) == 0
        start = PAGE + (room - size if self.at_end else 0)
        return memory[start : start + size].view(dtype).view(shape)

    def copy(self, tensor, gap=0):
        """`gap` elements lie between neighbours, and the axes are in reverse order if it is odd."""
        if tensor is None:
            return None
        flat = self.empty((max(tensor.numel() * (1 + gap) - gap, 0),), tensor.dtype)[:: 1 + gap]
        axes = list(range(tensor.dim()))[:: -1 if gap % 2 else 1]
        return flat.view(tensor.permute(axes).shape).permute(axes).copy_(tensor)


@st.composite
def cases(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    dtype, fence = draw(st.sampled_from(TABLE_DTYPES)), Fence(draw(st.booleans()))
    widths = st.sampled_from([1, 3, 8, 9, 16, 17, 100, 128, 131] if dtype == torch.float32 else [1, 5, 7])
    shapes = draw(st.lists(st.tuples(st.sampled_from([2, 3, 16, 2049]), widths), min_size=2, max_size=2))
    features = draw(st.lists(specs(), min_size=1, max_size=3))
    for spec in features:
        spec.id_dtype = draw(st.sampled_from([torch.int32, torch.int64]))
    case = Case(shapes, features, CPU, draw(st.integers(0, 9)), dtype, joined=draw(st.booleans()))
    for spec, ids in zip(features, case.inputs.ids):
        ids.view(-1)[:1], ids.view(-1)[-1:] = 0, shapes[spec.table][0] - 1
    case.tables = [fence.copy(table) for table in case.tables]
    for tensors in (*case.inputs, case.output_gradients):
        tensors[:] = [fence.copy(tensor, draw(st.integers(0, 2))) for tensor in tensors]
    return case, fence


@contextlib.contextmanager
def fenced(fence):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buffers, "empty", fence.empty)
        yield


@settings(max_examples=120)
@given(cases(), st.sampled_from(ROW_RULES))
def test_good_batches_stay_in_bounds(drawn, rule):
    case, fence = drawn
    with fenced(fence):
        check(BACKEND, case, scale=10)
        states = [tuple(map(fence.copy, make_state(rule, t, torch.float32))) for t in case.tables]
        pieces, numbers = case.backward(BACKEND), Settings(0.1, 0.05, 0.1, 0.3, l2=0.1)
        BACKEND.update(rule, [Target(t, p, numbers, s, 1) for t, p, s in zip(case.tables, pieces, states)])
        assert all(table.isfinite().all() for table in case.tables)  # unwritten memory holds NaN


@settings(max_examples=60)
@given(cases())
def test_a_sweep_stays_in_bounds(drawn):
    case, fence = drawn
    with fenced(fence):
        numbers = Settings(0.1, 0.05, 0.1, 0.3, l2=0.1)
        for table, its_pieces in zip(case.tables, case.backward(BACKEND)):
            state, dense = (
                tuple(map(fence.copy, make_state(Rule.AMSGRAD, table, table.dtype))),
                fence.copy(table),
            )
            BACKEND.sweep(Rule.AMSGRAD, [Target(table, its_pieces, numbers, state, dense=dense)])
        assert all(table.isfinite().all() for table in case.tables)  # unwritten memory holds NaN


@settings(max_examples=200)
@given(cases(), st.data())
def test_hostile_ids_and_offsets_stay_in_bounds_and_raise_as_the_reference_does(drawn, data):
    case, fence = drawn
    victims = [t for t in (*case.inputs.ids, *case.inputs.offsets) if t is not None and t.numel()]
    for victim in data.draw(st.lists(st.sampled_from(victims), min_size=1, max_size=2)) if victims else ():
        place = tuple(torch.randint(size, ()) for size in victim.shape)
        victim[place] = torch.tensor(data.draw(st.sampled_from(HOSTILE) | st.integers(0, 50))).to(
            victim.dtype
        )

    def outcome(backend):
        try:
            return [
                output.float()
                for output in backend.lookup(backend.pack(case.layout, case.inputs), case.tables)
            ]
        except (IndexError, ValueError) as error:
            return repr(error)

    expected = outcome(REFERENCE)
    with fenced(fence):
        actual = outcome(BACKEND)
    if isinstance(expected, str):
        assert actual == expected
    else:
        torch.testing.assert_close(actual, expected, rtol=torch.finfo(case.layout.dtype).eps * 2, atol=1e-4)
