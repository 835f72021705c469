"""Every kernel compiles for three generations of GPU, moves rows 16 bytes at a time and spills nothing.

No GPU is needed. A subprocess, free of the interpreter, runs the real back end on CPU tensors, with each
launch turned into a compilation. So what is compiled is exactly what the host code would ask for.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fxembed import kernels
from fxembed.kernels.id_map import IdMap, Ids, Refill
from fxembed.kernels.interface import ROW_RULES, SWEEP_RULES, Pooling, Rule, Settings, Target
from fxembed.kernels.lagging import Behind, CatchUp, MissedSteps

from .cases import Case, Spec

triton = pytest.importorskip("triton")

ROW_KERNELS = {"lookup", "gather", "weight_gradients", "partials", "apply", "sweep"}
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
# Widths of the tables in one call, their dtype, and the rules to compile.
COMMON = [((128,), F32, list(Rule)), ((128,), BF16, [Rule.ROW_WISE_ADAGRAD, Rule.AMSGRAD])]
UNCOMMON = [
    ((1, 128), F32, [Rule.ADAM]),
    ((16, 50, 2048), F32, [Rule.ADAM]),
    ((24,), F16, [Rule.ADAM]),
]


def compile_for(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", __name__, target]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [SimpleNamespace(**json.loads(line)) for line in result.stdout.splitlines()]


@pytest.fixture(
    scope="module",
    params=["90", *(pytest.param(sm, marks=pytest.mark.exhaustive) for sm in ("80", "100"))],
    ids="sm_{}".format,
)
def compiled(request):
    return compile_for(request.param)


def test_the_kernels_compile_for_amd():
    assert {k.name for k in compile_for("gfx942")} >= ROW_KERNELS


def test_every_kernel_compiles(compiled):
    assert {k.name for k in compiled} == ROW_KERNELS | {
        "pack",
        "entries",
        "keys",
        "count",
        "admit",
        "map",
        "refill",
        "catch_up",
    }


def test_no_registers_spill(compiled):
    assert not [k for k in compiled if k.stack]


def test_no_atomics(compiled):
    assert not [k for k in compiled if k.atomics and k.name != "catch_up"]  # which only claims rows


def test_wide_rows_move_sixteen_bytes_at_a_time(compiled):
    wide = [k for k in compiled if k.name in ROW_KERNELS and k.arguments["BLOCK"] == 128]
    # Only an output whose columns a table of width 1 has shifted may be accessed element by element.
    assert all(k.arguments["VECTOR"] > 1 or (k.name == "gather" and 1 in k.widths) for k in wide)
    for k in wide:
        if k.arguments["VECTOR"] > 1:
            # The 16-byte accesses that a thread needs for its share of one tile.
            tile = k.arguments["ROWS"] * 128 // (32 * k.arguments["num_warps"] * k.arguments["VECTOR"])
            states = {Rule.ADAGRAD: 1, Rule.ADAM: 2, Rule.ROW_WISE_ADAM: 1}.get(k.rule, 0)
            loads, stores = {"apply": (2 + states, 1 + states), "weight_gradients": (2, 0)}.get(
                k.name, (1, 1)
            )
            assert k.wide_loads >= loads * tile, k
            assert k.wide_stores >= stores * tile or (k.name == "lookup" and 1 in k.widths), k


def describe(binary):
    name = binary.name.removeprefix("_").removesuffix("_kernel")
    if "cubin" not in binary.asm:
        return {"name": name}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    ptx = binary.asm["ptx"]
    return {
        "name": name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.[bfu]32", ptx)),
        "wide_stores": len(re.findall(r"st\.global\S*\.v4\.[bfu]32", ptx)),
    }


def compile_all(target, calls):
    """Print a line of JSON for each distinct kernel that the calls launch."""
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: (
                GPUTarget("cuda", int(target), 32) if target.isdigit() else GPUTarget("hip", target, 64)
            ),
        )
    )
    launch, seen = triton.JITFunction.run, set()

    def compile_only(self, *args, grid, warmup, **arguments):
        binary = launch(self, *args, grid=grid, warmup=True, **arguments)
        if binary.hash not in seen:
            seen.add(binary.hash)
            numbers = {name: value for name, value in arguments.items() if isinstance(value, int)}
            print(json.dumps({**describe(binary), "widths": widths, "rule": rule, "arguments": numbers}))

    triton.JITFunction.run = compile_only
    backend = kernels.load("triton")
    for widths, dtype, rules in calls:
        specs = [Spec(table, Pooling.SUM, weighted=True) for table in range(len(widths))]
        case = Case([(9, width) for width in widths], specs, torch.device("cpu"), dtype=dtype, joined=True)
        rule = None
        pieces = case.backward(backend)
        backend.weight_gradients(pieces[0][0][0], case.tables)
        for rule in rules:
            states = [(torch.zeros(table.shape),) * min((rule + 1) // 2, 3) for table in case.tables]
            targets = [Target(t, p, Settings(1), s) for t, p, s in zip(case.tables, pieces, states)]
            if rule in (*ROW_RULES, Rule.AMSGRAD) and (dtype is F32 or rule in ROW_RULES):
                backend.update(rule, targets)
            if rule in SWEEP_RULES:
                backend.sweep(rule, targets)

    from fxembed.kernels.triton import remap

    rows = [torch.zeros(9, 128) for _ in range(3)]
    table = Behind(*rows, rows[2:], torch.zeros(9, dtype=torch.int32), 0)
    backend.catch_up(
        [CatchUp(table, table.described(), MissedSteps(1, rows[0].double(), rows[0].double()), None)]
    )
    state = torch.zeros(9, dtype=torch.int32), torch.zeros(4, dtype=torch.int32), torch.zeros(8).long()
    (change,) = remap.remap([IdMap(*state, -1, True, [Ids(torch.arange(3), True)])])
    remap.refill([Refill(torch.zeros(4, 8), 0, change, torch.zeros(1, 8))])


if __name__ == "__main__":
    compile_all(sys.argv[1], {"90": COMMON + UNCOMMON, "gfx942": UNCOMMON[-1:]}.get(sys.argv[1], COMMON))
