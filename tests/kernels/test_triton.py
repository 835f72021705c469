"""What the Triton back end does in its own way. It runs on a GPU if there is one, else in the interpreter."""

import pytest
import torch

from fxembed import kernels
from fxembed.kernels.interface import Pooling, Rule, Settings, Target

from .cases import Case, Spec
from .test_conformance import EVERYTHING, SHAPES, check

pytest.importorskip("triton")

from fxembed.kernels import triton as triton_backend
from fxembed.kernels.triton import BACKEND, faults, launch, runs, updates

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")
pytestmark = [pytest.mark.gpu] if GPU else []


def add_gradients(totals, pieces):
    BACKEND.update(Rule.SGD, [Target(t, p, Settings(lr=-1)) for t, p in zip(totals, pieces)])


def test_the_cpu_is_refused_outside_the_interpreter(monkeypatch):
    monkeypatch.setattr(triton_backend, "INTERPRETED", False)
    with pytest.raises(kernels.UnsupportedError, match=r"needs a CUDA device.*TRITON_INTERPRET=1"):
        kernels.choose("triton", torch.device("cpu"), torch.float32)
    with pytest.raises(kernels.UnsupportedError, match=r"not torch\.float64"):
        kernels.choose("triton", torch.device("cuda"), torch.float64)


def test_with_the_tiles_of_a_gpu(monkeypatch):
    monkeypatch.setattr(launch, "MIN_ROWS", 1)
    check(BACKEND, Case(SHAPES, EVERYTHING, DEVICE, joined=True))


@pytest.mark.parametrize("first", [0, 1, 16, 255, 256])
def test_runs_that_start_and_end_around_the_edges_of_chunks(monkeypatch, first):
    monkeypatch.setattr(runs, "MAX_CHUNKS", 2)  # three sizes of chunk
    lengths = torch.tensor([first, 15, 1, 16, 17, 207, 256, 257, 4200 - first, 33, 600])
    ids = torch.arange(len(lengths)).repeat_interleave(lengths)
    specs = [Spec(0, Pooling.SUM, size=1, weighted=True, padding=len(lengths) - 1), Spec(1, Pooling.NONE)]
    case = Case([(len(lengths), 4), (2, 4)], specs, DEVICE, batch=len(ids))
    case.inputs.ids[0] = ids[torch.randperm(len(ids)), None].to(DEVICE)
    for tensor in (case.inputs.weights[0], *case.output_gradients):
        tensor.mul_(4).round_()  # so that any order of summing gives the same bits
    totals = [torch.zeros_like(table) for table in case.tables]
    add_gradients(totals, case.backward(BACKEND))
    assert all(torch.equal(total.cpu(), wanted) for total, wanted in zip(totals, case.expected()[1]))


def test_ids_outside_the_target_are_skipped():
    case = Case([(9, 4)], [Spec(0, Pooling.NONE)], DEVICE, batch=5)
    pieces = case.backward(BACKEND)
    pieces[0][0][0].bags.ids.copy_(torch.tensor([-1, 2, 3, 8, 2**32 + 1]))
    memory = torch.zeros(20, 4, device=DEVICE)
    add_gradients([memory[5:8]], pieces)
    assert memory.any(1).nonzero().tolist() == [[7]]


def test_rows_beyond_32_bits():
    rows = 2**31 + 8
    tables = [torch.empty(rows, 1, dtype=torch.float16, device=DEVICE)]  # the CPU maps only what is touched
    case = Case([(rows, 1)], [Spec(0, Pooling.NONE)], DEVICE, batch=3, dtype=torch.float16, tables=tables)
    case.inputs.ids[0] = ids = torch.tensor([rows - 1, 7, rows - 1], device=DEVICE)
    case.output_gradients[0].fill_(1)
    tables[0][ids] = 1
    add_gradients(tables, case.backward(BACKEND))
    assert BACKEND.lookup(BACKEND.pack(case.layout, case.inputs), tables)[0].tolist() == [[3], [2], [3]]


def test_launches_depend_on_the_widths_and_not_on_the_number_of_tables(monkeypatch):
    def count(self, *args, **arguments):
        launched.append(arguments.get("BLOCK"))

    monkeypatch.setattr(type(updates._apply_kernel), "run", count)
    counts = []
    for tables in (2, 200):
        launched = []
        shapes = [(5, 1), (5, 128 - 4 * (tables > 2))] + [(5, 128)] * (tables - 2)
        case = Case(shapes, [Spec(table) for table in range(tables)], DEVICE)
        add_gradients(case.tables, case.backward(BACKEND))
        counts.append(launched)
    assert counts[0] == counts[1] == [None, 1, 128, 1, 128, None, 1, 1, 128, 128]


class LateCheck:
    """Stands for an event on a device that is far behind: the host's flag is set once it is waited for."""

    def __init__(self, monitor):
        self.monitor, self.done = monitor, False
        self.found, monitor.host_flag[0] = int(monitor.host_flag.item() | monitor.flag.item()), 0

    def query(self):
        return self.done

    def synchronize(self):
        self.done = True
        self.monitor.host_flag |= self.found


@pytest.fixture
def late_checks(monkeypatch):
    made = []

    def record_event(monitor):
        if GPU:
            torch.cuda.synchronize()
        made.append(LateCheck(monitor))
        return made[-1]

    BACKEND.check()
    monkeypatch.setattr(faults, "_monitors", {})
    monkeypatch.setattr(faults.Monitor, "_record_event", record_event)
    return made


def good_and_bad():
    good = Case([(7, 4)], [Spec(0, Pooling.MEAN, size=2)], DEVICE)
    bad = Case([(7, 4)], good.specs, DEVICE, tables=good.tables)
    bad.inputs.ids[0][3, 1] = 2**40
    return good, bad


def test_a_late_fault_stops_updates_and_raises_at_the_next_step(late_checks):
    good, bad = good_and_bad()
    before = good.tables[0].clone()
    bad.backward(BACKEND)
    add_gradients(good.tables, good.backward(BACKEND))
    assert not any(event.done for event in late_checks)
    with pytest.raises(IndexError, match=f"{2**40} is out of range for table 'table0'"):
        good.backward(BACKEND)
    assert torch.equal(good.tables[0], before)
    check(BACKEND, good)
    BACKEND.check()


def test_a_step_waits_only_for_the_checks_of_earlier_steps(late_checks):
    good, _ = good_and_bad()
    for _ in range(2):
        good.backward(BACKEND)
        add_gradients(good.tables, good.backward(BACKEND))
    assert [event.done for event in late_checks] == [True, True, False, False]


@pytest.mark.parametrize("device_catches_up", [False, True])
def test_a_fault_raises_without_any_update(late_checks, device_catches_up):
    good, bad = good_and_bad()
    BACKEND.pack(bad.layout, bad.inputs)
    if device_catches_up:
        late_checks[0].synchronize()
    with pytest.raises(IndexError):
        for _ in range(1 if device_catches_up else faults.MAX_PENDING):
            BACKEND.pack(good.layout, good.inputs)


def test_a_fault_is_raised_even_if_its_ids_are_gone(late_checks):
    _, bad = good_and_bad()
    BACKEND.pack(bad.layout, bad.inputs).ids.zero_()
    with pytest.raises(IndexError, match="overwritten"):
        BACKEND.check()


@pytest.mark.parametrize("offsets", [[0, 2**40, 3], [-(2**40), 1, 2], [5, 3, 0], [2**63 - 1, -(2**63), 1]])
def test_bad_offsets_are_harmless_until_they_are_raised(late_checks, offsets):
    specs = [Spec(0, Pooling.MEAN, padding=1), Spec(0, Pooling.SUM, weighted=True)]
    case = Case([(7, 4)], specs, DEVICE, batch=3)
    case.inputs.offsets[:] = [torch.tensor(offsets, device=DEVICE)] * 2
    case.inputs.ids[1][0] = -(2**40)
    before, pieces = case.tables[0].clone(), case.backward(BACKEND)
    BACKEND.weight_gradients(pieces[0][0][0], case.tables)
    add_gradients(case.tables, pieces)
    with pytest.raises(ValueError, match="Malformed offsets"):
        BACKEND.check()
    assert torch.equal(case.tables[0], before)
