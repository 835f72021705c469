"""What the conformance suite leaves open: that FBGEMM does the work, where it errs, and life without it."""

import copy
import importlib
import os
import pickle
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fxembed
from fxembed import kernels
from fxembed.kernels.interface import NO_PADDING, TABLE_DTYPES, Pooling, Rule, Settings, Target
from fxembed.kernels.reference import BACKEND as REFERENCE

from .cases import Case, Spec
from .test_conformance import DTYPES, EVERYTHING, RULES, SHAPES, check, make_state

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
SETTINGS = Settings(lr=0.1, eps=0.05, rate1=0.1, rate2=0.3)


@pytest.fixture
def fbgemm():
    pytest.importorskip("fbgemm_gpu")
    return importlib.import_module("fxembed.kernels.fbgemm")


def step(backend, case, rule, tables, states, settings=SETTINGS):
    pieces = case.backward(backend)
    backend.update(rule, [Target(t, p, settings, s) for t, p, s in zip(tables, pieces, states)])


def assert_steps_as_the_reference(backend, case, rule, settings=SETTINGS):
    states = [make_state(rule, table, torch.float32) for table in case.tables]
    expected = [table.clone() for table in case.tables], [[t.clone() for t in state] for state in states]
    step(REFERENCE, case, rule, *expected, settings)
    step(backend, case, rule, case.tables, states, settings)
    torch.testing.assert_close((case.tables, states), expected)


def profiled(function, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        function(*args)
    return run.events()


def operators(events):
    """How often each table-batched operator was called, by the middle of its name."""
    names = (event.name for event in events if event.name.endswith("_pt2_wrapper"))
    return Counter(n.removeprefix("fbgemm::split_embedding_").removesuffix("_pt2_wrapper") for n in names)


@pytest.mark.parametrize(
    ("rule", "dtype", "optimizer"),
    [
        (Rule.SGD, torch.float32, "sgd"),
        (Rule.ADAGRAD, torch.float32, "adagrad" if DEVICE.type == "cuda" else "sgd"),
        (Rule.ROW_WISE_ADAGRAD, torch.float32, "rowwise_adagrad"),
        (Rule.ROW_WISE_ADAGRAD, torch.bfloat16, "sgd"),
        (Rule.ADAM, torch.float16, "sgd"),
        (Rule.ROW_WISE_ADAM, torch.float32, "sgd"),
    ],
)
@pytest.mark.parametrize("count", [1, 30])
def test_one_operator_call_each_way_for_any_number_of_tables(fbgemm, rule, dtype, optimizer, count):
    shapes = [(20 + t, 4 + 4 * (t % 3)) for t in range(count)]
    case = Case(shapes, [Spec(t, Pooling(t % 3)) for t in range(count)], DEVICE, dtype=dtype)
    states = [make_state(rule, table, torch.float32) for table in case.tables]
    events = profiled(step, fbgemm.BACKEND, case, rule, case.tables, states)
    assert operators(events) == {
        "codegen_forward_unweighted": 1,
        f"backward_codegen_{optimizer}_unweighted": 1,
    }


def test_one_operator_call_for_the_gradients_of_all_per_sample_weights(fbgemm):
    case = Case([(9, 4)] * 5, [Spec(t, weighted=True) for t in range(5)], DEVICE)
    gradients = case.backward(fbgemm.BACKEND)[0][0][0]
    events = profiled(fbgemm.BACKEND.weight_gradients, gradients, case.tables)
    assert operators(events) == {"codegen_grad_indice_weights": 1}


def test_sequences_of_many_lengths_share_a_few_calls(fbgemm):
    case = Case([(9, 4)] * 32, [Spec(t, Pooling.NONE, run=t + 1) for t in range(32)], DEVICE, batch=4)
    assert operators(profiled(case.backward, fbgemm.BACKEND)) == {"codegen_forward_unweighted": 6}
    check(fbgemm.BACKEND, case)


@RULES
@DTYPES
@pytest.mark.parametrize("change", [{}, {"sign": -1.0}, {"l2": 0.1}, {"shrink": 0.9}], ids=str)
def test_tables_with_the_same_settings_step_together(fbgemm, rule, dtype, change):
    case = Case(SHAPES, EVERYTHING, DEVICE, dtype=dtype)
    assert_steps_as_the_reference(fbgemm.BACKEND, case, rule, SETTINGS._replace(**change))


@RULES
def test_the_rows_of_a_huge_table_are_reached_and_nothing_its_size_is_allocated(fbgemm, rule):
    """Only the pages that hold the batch's rows are ever touched."""
    shapes = [(2**23 + 9, 128), (9, 128)]  # just over 4 GiB, and far from it in memory
    tables = [torch.empty(shape) for shape in shapes]
    case = Case(shapes, [Spec(0, Pooling.NONE), Spec(1, Pooling.NONE)], CPU, batch=3, tables=tables)
    case.inputs.ids[0] = torch.tensor([1, 2**22 + 1, 2**23 + 8])
    states = [
        tuple(torch.empty(shape[: like.dim()]) for like in make_state(rule, tables[1], torch.float32))
        for shape in shapes
    ]
    used = [(t, ids) for table, state, ids in zip(tables, states, case.inputs.ids) for t in (table, *state)]
    results = []
    for backend in (REFERENCE, fbgemm.BACKEND):
        for tensor, ids in used:
            tensor[ids] = 0.5
        events = profiled(step, backend, case, rule, tables, states)
        outputs = backend.lookup(backend.pack(case.layout, case.inputs), tables)
        results.append([outputs, [tensor[ids] for tensor, ids in used]])
    torch.testing.assert_close(results[1], results[0])
    assert 0 < max(event.cpu_memory_usage for event in events) < 2**16


def test_an_id_of_no_padding_moves_no_row(fbgemm):
    """Gradient norms renumber their ids, and mark padding so."""
    memory = torch.zeros(5, 4, device=DEVICE)
    case = Case([(4, 4)], [Spec(0, Pooling.NONE)], DEVICE, batch=2, tables=[memory[1:]])
    pieces = case.backward(fbgemm.BACKEND)[0]
    pieces[0][0].bags.ids.copy_(torch.tensor([NO_PADDING, 1]))
    fbgemm.BACKEND.update(Rule.SGD, [Target(memory[1:], pieces, SETTINGS)])
    assert memory.any(1).tolist() == [False, False, True, False, False]


def test_a_table_that_is_not_contiguous(fbgemm):
    tables = [torch.randn(8, 20, device=DEVICE).t()]
    case = Case([(20, 8)], [Spec(0, weighted=True)], DEVICE, tables=tables)
    bags = REFERENCE.pack(case.layout, case.inputs)
    torch.testing.assert_close(fbgemm.BACKEND.lookup(bags, tables), REFERENCE.lookup(bags, tables))


class CudaPreconditions(TorchDispatchMode):
    """Holds each FBGEMM call to what the source of its CUDA kernels demands, which the CPU's do not."""

    calls = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fbgemm":
            self.calls += 1
            given = {argument.name: value for argument, value in zip(operator._schema.arguments, args)}
            if packed := given.get("weights"):  # from FBGEMM 1.9 on
                given.update(dev_weights=packed[0], uvm_weights=packed[0], weights_offsets=packed[2])
            flat, offsets, widths = given["dev_weights"], given["weights_offsets"], given["D_offsets"].diff()
            assert flat.dtype == given["uvm_weights"].dtype != torch.bfloat16
            assert not (widths % 4).any() and widths.max() == given["max_D"]
            assert not ((flat.data_ptr() // flat.itemsize + offsets) % 4).any()
            bags = (len(given["offsets"]) - 1) // len(widths)
            ids = given["indices"].split(given["offsets"][::bags].diff().tolist())
            ends = offsets + torch.stack([part.max() + 1 for part in ids]) * widths
            assert offsets.min() >= 0 and ends.max() <= flat.numel()
            if "info_B_num_bits" in given:
                assert bags <= given["info_B_mask_int64"] == 2 ** given["info_B_num_bits"] - 1
                assert given["hash_size_cumsum"][-1] < 2 ** given["total_hash_size_bits"]
        return operator(*args, **(kwargs or {}))


@RULES
@DTYPES
def test_the_cuda_limits_rehearsed_on_the_cpu(fbgemm, monkeypatch, rule, dtype):
    limits = fbgemm._LIMITS["cuda"]._replace(rules=fbgemm._LIMITS["cpu"].rules)
    monkeypatch.setitem(fbgemm._LIMITS, "cpu", limits)
    case = Case(SHAPES, EVERYTHING, CPU, dtype=dtype, joined=True)
    case.tables[3] = torch.randn(300 * 16 + 1).to(dtype)[1:].view(300, 16)
    with CudaPreconditions() as preconditions:
        check(fbgemm.BACKEND, case)
        assert_steps_as_the_reference(fbgemm.BACKEND, case, rule)
    assert preconditions.calls


def test_the_adagrad_operator_used_on_cuda_rehearsed_on_one_cpu_table(fbgemm, monkeypatch):
    monkeypatch.setitem(fbgemm._LIMITS, "cpu", fbgemm._LIMITS["cuda"])
    case = Case([(9, 8)], [Spec(0, weighted=True), Spec(0, Pooling.MEAN)], CPU)
    events = profiled(assert_steps_as_the_reference, fbgemm.BACKEND, case, Rule.ADAGRAD)
    assert operators(events)["backward_codegen_adagrad_weighted"] == 1


def test_a_table_too_wide_for_cuda_is_refused_by_name(fbgemm, monkeypatch):
    monkeypatch.setitem(fbgemm._LIMITS, "cpu", fbgemm._LIMITS["cuda"])
    case = Case([(3, 4), (3, 2049)], [Spec(0), Spec(1)], CPU)
    with pytest.raises(kernels.UnsupportedError, match="table 'table1' has width 2049"):
        fbgemm.BACKEND.pack(case.layout, case.inputs)


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_cuda_updates_are_deterministic_and_leave_torchs_flag_as_it_was(fbgemm, mode):
    torch.set_deterministic_debug_mode(mode)
    try:
        with pytest.raises(ZeroDivisionError), fbgemm._deterministic(torch.device("cuda")):
            assert torch.are_deterministic_algorithms_enabled()
            raise ZeroDivisionError
        assert torch.get_deterministic_debug_mode() == mode
    finally:
        torch.set_deterministic_debug_mode(0)


def test_unsupported_tables_are_refused(fbgemm):
    assert all(fbgemm.BACKEND.why_unsupported(CPU, dtype) is None for dtype in TABLE_DTYPES)
    with pytest.raises(kernels.UnsupportedError, match=r"'fbgemm' kernel takes .* not torch\.float64"):
        kernels.choose("fbgemm", CPU, torch.float64)
    with pytest.raises(kernels.UnsupportedError, match=r"'fbgemm' kernel runs .* not on mps"):
        kernels.choose("fbgemm", torch.device("mps"), torch.float32)


def test_cuda_tables_need_the_cuda_build(fbgemm):
    reason = fbgemm.BACKEND.why_unsupported(torch.device("cuda"), torch.float32)
    if sys.modules["fbgemm_gpu"].__variant__ == "cpu":
        assert "built for the CPU only" in reason and "`pip install fbgemm-gpu`" in reason
    else:
        assert reason is None


WITHOUT_FBGEMM = """
import sys
import torch
import fxembed

def trained(kernel):
    model = fxembed.transform(torch.nn.Sequential(torch.nn.EmbeddingBag(5, 4)), kernel=kernel, strict=True)
    before = model[0].weight.detach().clone()
    model(torch.tensor([[1, 2]])).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert "the fastest on cpu" in str(fxembed.explain(model))
    return (model[0].weight != before).all(1).tolist()

assert trained("auto") == [False, True, True, False, False]
assert "fbgemm_gpu" not in sys.modules
try:
    trained("fbgemm")
except fxembed.kernels.UnsupportedError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("package", "cause"),
    [
        ("raise ModuleNotFoundError(\"No module named 'fbgemm_gpu'\")", "No module named 'fbgemm_gpu'"),
        ("raise OSError('fbgemm_gpu_py.so: undefined symbol: _ZN3c106detail')", "undefined symbol"),
        ("", "split_embedding_codegen_forward"),
    ],
    ids=["absent", "built for another torch", "without its operators"],
)
@pytest.mark.sampled(every=3)
def test_only_asking_for_it_by_name_needs_a_working_fbgemm(tmp_path, package, cause):
    (tmp_path / "fbgemm_gpu.py").write_text(package)
    path = os.pathsep.join([str(tmp_path), str(Path(kernels.__file__).resolve().parents[2])])
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_FBGEMM],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert cause in result.stdout
    assert "built for your torch" in result.stdout and "pip install fbgemm-gpu" in result.stdout


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.items = torch.nn.EmbeddingBag(30, 8), torch.nn.Embedding(20, 3, padding_idx=0)

    def forward(self, ids):
        return torch.cat([self.bags(ids), self.items(ids[:, 0])], 1)


def reloaded(model):
    model.load_state_dict({key: value * 2 for key, value in model.state_dict().items()}, assign=True)
    return model


@pytest.mark.parametrize(
    "move",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), reloaded, lambda m: m.double().float()],
    ids=["deepcopy", "pickle", "load_state_dict", "to"],
)
def test_training_follows_tables_that_move_between_steps(fbgemm, move):
    def train(model):
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
        model(ids).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer.state_dict()["state"]

    plain, ids = Model().to(DEVICE), torch.randint(20, (16, 3), device=DEVICE)
    fused = fxembed.transform(copy.deepcopy(plain), kernel="fbgemm", strict=True)
    torch.testing.assert_close(train(fused), train(plain))
    plain, fused = move(plain), move(fused)
    train(plain)
    assert operators(profiled(train, fused)).total() == 2
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())
