"""Checking many seeds, in this process or in one set of ranks."""

import faulthandler
import gc
import pickle
import tempfile
from collections import Counter
from pathlib import Path

from ..ranks import on_ranks
from .cases import check

PATIENCE = 120  # seconds for a case on ranks, after which they show where they hang, and end


def sweep(seeds, ranks=1):
    """Yields each seed's failure or None, and its tally."""
    if ranks == 1:
        yield from _checks(seeds, 1)
        return
    while seeds:
        with tempfile.TemporaryDirectory() as folder:
            try:
                on_ranks(ranks, _on_rank, seeds, ranks, folder, timeout=120 + 10 * len(seeds))
                crash = None
            except AssertionError as error:
                crash = str(error)
            files = ([Path(folder, f"{seed} {rank}") for rank in range(ranks)] for seed in seeds)
            done = [
                [pickle.loads(f.read_bytes()) for f in each] for each in files if all(map(Path.exists, each))
            ]
        for results in done:
            yield next((result for result in results if result[0]), results[0])
        if crash and len(done) < len(seeds):
            yield f"Seed {seeds[len(done)]} ended the ranks. {crash}", Counter()
        seeds = seeds[len(done) + 1 :]


def _on_rank(rank, seeds, ranks, folder):
    results = _checks(seeds, ranks)
    for seed in seeds:
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        Path(folder, f"{seed} {rank}").write_bytes(pickle.dumps(next(results)))
    faulthandler.cancel_dump_traceback_later()


def _checks(seeds, ranks):
    gc.set_threshold(
        100_000, 20, 50
    )  # the compilers make many objects, which the default would keep scanning
    for seed in seeds:
        yield check(seed, ranks)
