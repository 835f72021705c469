"""Train random models beside their untransformed twins, and print each one that differs."""

import argparse
import sys
from collections import Counter

import torch

from .sweep import sweep


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 100), metavar=("FIRST", "END"))
    parser.add_argument("--ranks", type=int, default=1, help="above 1, tables are sharded by a random plan")
    options = parser.parse_args()
    torch.set_num_threads(1)

    seeds, failed, total = range(*options.seeds), [], Counter()
    for seed, (failure, tally) in zip(seeds, sweep(seeds, options.ranks)):
        total += tally
        if failure:
            failed.append(seed)
            print(failure, end="\n\n", flush=True)
    print(f"{len(seeds) - len(failed)} of {len(seeds)} cases agree or are refused. Those with each feature:")
    print(*(f"{count:7} {what}" for what, count in sorted(total.items())), sep="\n")
    return f"Seeds that differ: {failed}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
