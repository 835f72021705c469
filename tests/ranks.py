"""Running a function on several ranks, over loopback and under a timeout."""

import datetime
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks are forked from a server that has done the slow imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.warm"])


def _on_gloo(*args, **kwargs):
    dist.init_process_group("gloo", *args, **kwargs)


def on_ranks(count, function, *args, timeout=240, killed=(), start=_on_gloo, context=_CONTEXT):
    """Call `function(rank, *args)` in `count` processes. `killed`: the ranks that are meant to die."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_run, args=(rank, count, folder, timeout, start, function, args))
            for rank in range(count)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        errors = sorted(Path(folder).glob("error*"), key=lambda path: path.stat().st_mtime_ns)
        assert not errors, errors[0].read_text()
        assert [code != 0 for code in codes] == [rank in killed for rank in range(count)], codes


def _run(rank, count, folder, timeout, start, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    faulthandler.enable()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("error", "fxembed")
    try:
        wait = datetime.timedelta(seconds=timeout * 0.8)
        start(f"file://{folder}/store", wait, world_size=count, rank=rank)
        function(rank, *args)
    except BaseException:
        Path(folder, f"error{rank}").write_text(f"On rank {rank}:\n{traceback.format_exc()}")
        raise SystemExit(1) from None
