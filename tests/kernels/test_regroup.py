"""The four regroup kernels, forward and backward, against indexing in float64."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from fxembed.kernels import UnsupportedError
from fxembed.kernels.regroup import RegroupJob, RegroupPlan, choose
from fxembed.ops.regroup import Regroup

F32, BF16 = torch.float32, torch.bfloat16
GPU = torch.cuda.is_available()
WIDTHS = [40, 1, 300]
# Columns 20 to 23 are used three times, and 36 to 39 never.
SPANS = [[(41, 340), (3, 24)], [(40, 41)], [(20, 36), (20, 27), (0, 4)]]


@pytest.fixture(
    params=[
        "index_select",
        "split_cat",
        "cpu",
        pytest.param(
            "triton",
            marks=[
                *[pytest.mark.gpu] * GPU,
                pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs triton"),
            ],
        ),
    ]
)
def kernel(request):
    return request.param


def case(kernel, rows, source=F32, dtype=F32, spans=SPANS):
    """A node, its inputs, and a function that does the same by indexing."""
    device = "cuda" if kernel == "triton" and GPU else "cpu"
    columns = [np.concatenate([np.arange(*span) for span in group]) for group in spans]
    plan, reach = RegroupPlan.of(WIDTHS, columns), [range(len(WIDTHS))] * len(spans)
    node = Regroup(plan, [(1, len(c)) for c in columns], dtype, reach, kernel=kernel)
    inputs = [torch.randn(rows, width, device=device).to(source).requires_grad_() for width in WIDTHS]

    def indexed(*inputs):
        joined = torch.cat(inputs, 1).double()
        return [joined[:, None, torch.from_numpy(c)].to(dtype) for c in columns]

    return node, inputs, indexed


def whole_numbers(like):
    """Gradients whose sums are exact."""
    return torch.randint_like(like, -9, 9)


def assert_agree(node, indexed, inputs, make_gradient=whole_numbers, used=slice(None), **options):
    actual, expected = node(*inputs), indexed(*inputs)
    gradients = [make_gradient(y) for y in expected[used]]
    results = [
        (list(ys), torch.autograd.grad(ys[used], inputs, gradients, **options)) for ys in (actual, expected)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_columns_and_gradients(kernel, rows):
    node, inputs, indexed = case(kernel, rows)
    assert_agree(node, indexed, inputs)
    assert node.outcome.kernel == kernel and not any(y._is_view() for y in node(*inputs))


@pytest.mark.parametrize(("source", "dtype"), [(F32, BF16), (BF16, F32)], ids=str)
def test_a_cast(kernel, source, dtype):
    node, inputs, indexed = case(kernel, 5, source, dtype, SPANS[:2])
    assert_agree(node, indexed, inputs)


def test_any_strides_and_missing_gradients(kernel):
    node, (a, b, c), indexed = case(kernel, 6)
    inputs = [a.t().contiguous().t(), b[:1].expand(6, 1), torch.cat([c, c], 1)[:, 1:301]]
    assert_agree(node, indexed, inputs, lambda y: y.new_ones(()).expand_as(y), slice(1, 3))


def test_a_gradient_of_zeros_that_has_no_memory():
    node, inputs, _ = case("cpu", 3)
    assert not any(g.any() for g in torch.autograd.grad(node(*inputs)[0].sgn().sum(), inputs))


def test_batched_gradients():
    node, inputs, indexed = case("cpu", 3)
    assert_agree(
        node, indexed, inputs, lambda y: whole_numbers(y.expand(2, -1, -1, -1)), is_grads_batched=True
    )


def test_several_threads():
    node, inputs, indexed = case("cpu", 1001)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_agree(node, indexed, inputs)
    finally:
        torch.set_num_threads(before)


def test_a_tensor_subclass_is_not_read_by_address():
    node, inputs, indexed = case("auto", 3)
    with torch.no_grad():
        outputs = node(*(TwoTensor(x.detach(), -x) for x in inputs))
        torch.testing.assert_close([-y.b for y in outputs], indexed(*inputs))


def test_the_choice():
    def job(rows, dtype):
        return RegroupJob(
            RegroupPlan.of([32], [np.r_[16:32, 0:16]]), [(rows, 32)], torch.device("cpu"), dtype, dtype
        )

    assert choose("auto", job(1, F32))[0] == "cpu"
    small, large = (choose("auto", job(rows, torch.float64)) for rows in (1, 4096))
    assert (small[0], large[0]) == ("index_select", "split_cat") and "needs float32" in small[1]
    with pytest.raises(UnsupportedError, match="'cpu' regroup kernel needs float32"):
        choose("cpu", job(1, torch.float64))
    with pytest.raises(ValueError, match="from 0 to 31"):
        RegroupPlan.of([32], [np.arange(33)])


def test_the_triton_kernel_compiles_to_wide_accesses():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("compiled") == 2, result.stderr


def compile_for_sm_90():
    """Run the host code on CPU tensors, with each launch turned into a compilation."""
    from types import SimpleNamespace

    import triton
    from triton.backends.compiler import GPUTarget

    from fxembed.kernels.regroup.triton import prepare

    from .test_triton_compile import describe

    target, launch = GPUTarget("cuda", 90, 32), triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def compile_only(self, *args, grid, warmup, **arguments):
        found = describe(launch(self, *args, grid=grid, warmup=True, **arguments))
        assert not found["stack"] + found["atomics"], found
        assert (found["wide_loads"] > 0 and found["wide_stores"] > 0) == (width == 128), found
        print("compiled")

    triton.JITFunction.run = compile_only
    for width, dtype in ((128, F32), (10, BF16)):
        plan = RegroupPlan.of([2 * width], [np.roll(np.arange(2 * width), width)])
        prepare(RegroupJob(plan, [(4, 2 * width)], torch.device("cpu"), F32, dtype))(
            [torch.zeros(4, 2 * width)]
        )


if __name__ == "__main__":
    compile_for_sm_90()
