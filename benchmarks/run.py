"""Every CPU figure of docs/benchmarks.md beside its peer, as Markdown tables.

Each benchmark has a process of its own. Names choose some; all take about an hour.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

# A module's function, or a script with its arguments.
BENCHMARKS = {
    "kernels": "embeddings:kernels",
    "floor": "embeddings:floor",
    "bandwidth": "embeddings:bandwidth",
    "fixed-cost": "embeddings:fixed_cost",
    "host-time": "host_time.py",
    "small": "models:small",
    "deepfm": "deepfm:adagrad",
    "adam": "deepfm:adam",
    "lagging": "lagging:growth",
    "lagging-error": "lagging:accuracy",
    "scoring": "scoring:speed",
    "scoring-memory": "scoring:memory",
    "own-loops": "own_loops:libraries",
    "optimizers": "own_loops:optimizers",
    "readers": "own_loops:readers",
    "dlrm": "models:dlrm",
    "sharding": "distributed.py sharding",
    "light": "distributed.py light",
    "pipeline": "distributed.py pipeline",
    "first-step": "growth:first_step",
    "scaling": "growth:scaling",
    "endurance": "growth:endurance",
    "conversion": "models:conversion",
    "zoo": "models:zoo",
    "towers": "../examples/multi_tower.py",
    "shared-towers": "../examples/multi_tower.py --tables 20",
    "regroup": "regroup.py",
    "pruning": "pruning.py",
    "dynamic": "dynamic:speed",
    "dynamic-growth": "dynamic:growth",
    "offloading": "offloading:cached",
    "beyond-ram": "offloading:beyond_ram",
    "serving": "serving.py",
    "planner": "planner.py",
    "large-plans": "planner.py 1000x128 1000x1024 --planners fxembed",
    "memory": "memory.py",
}


def command(name: str) -> list[str]:
    module, _, function = BENCHMARKS[name].partition(":")
    if function:
        return ["-c", f"import torch, {module}; torch.manual_seed(0); {module}.{function}()"]
    return module.split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    failed = []
    for name in names or BENCHMARKS:
        if name == "pipeline" and not names and os.geteuid() != 0:
            print("\nSkipped `pipeline`, which needs root to make a delayed link.", flush=True)
        elif subprocess.run([sys.executable, *command(name)], cwd=Path(__file__).parent).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"error: these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
