#!/usr/bin/env bash
# All GPU tests and benchmarks, on the python3 that is on the PATH. It installs nothing.
#
#     benchmarks/gpu.sh [FOLDER]    writes FOLDER/gpu.md (the figures) and FOLDER/gpu-tests.log
set -uo pipefail

mkdir -p "${1:-build}" && folder=$(cd "${1:-build}" && pwd) || exit
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
unset TRITON_INTERPRET

python3 -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no CUDA device.")' || exit

# Most of the tests' time is Triton's compiler, so they run on many cores where pytest-xdist is there.
parallel=()
python3 -c 'import xdist' 2>/dev/null && parallel=(--numprocesses auto --maxprocesses 12)

status=0
# The examples have no GPU tests, and need more packages even to be imported.
OMP_NUM_THREADS=1 python3 -m pytest -m gpu --ignore tests/project/test_examples.py -q --tb=short "${parallel[@]}" 2>&1 |
    tee "$folder/gpu-tests.log" || status=1
python3 benchmarks/gpu.py --output "$folder/gpu.md" || status=1
exit $status
