"""`save(..., background=True)` writes the values at the call, while training goes on."""

import contextlib
import errno
import threading
from unittest import mock

import pytest

import fxembed
from fxembed.checkpoint import chunks

from ..ranks import on_ranks
from .test_checkpoint import assert_equal, current
from .test_dcp import train, trained, values


@contextlib.contextmanager
def held_back():
    """Nothing is written until the block ends."""
    go, write = threading.Event(), chunks.Writer.write

    def late(*args):
        assert go.wait(60)
        return write(*args)

    with mock.patch.object(chunks.Writer, "write", late):
        yield
        go.set()


def trains_meanwhile(rank, path):
    for pruned in (False, True):
        model, optimizer = trained(1, shift=0, pruned=pruned)
        expected, extra = values(model, optimizer), {"seen": [1]}
        with held_back() if rank else contextlib.nullcontext():  # rank 0's thread waits in a collective
            future = fxembed.save(path, model, optimizer, extra=extra, background=True)
            train(model, optimizer, [1, 2])
            extra["seen"].append(2)
            assert not future.cancel() and not future.done()
        other = trained(0, shift=1, pruned=pruned, seed=1)
        assert fxembed.load(path, *other) == {"seen": [1]}  # which waits
        assert future.result(0) is None
        assert_equal(values(*other), expected)

    kept, full = current(path), OSError(errno.ENOSPC, "No space left")
    with mock.patch.object(chunks.Writer, "write", side_effect=full) if rank else contextlib.nullcontext():
        future = fxembed.save(path, model, background=True)
        with pytest.raises(OSError, match="No space left"):
            future.result()
    assert rank or list(path.glob("save-*")) == [kept]
    with pytest.raises(TypeError, match="takes a dict"):  # at the call
        fxembed.save(path, model, extra=3 if rank else None, background=True)


def test_on_two_ranks(tmp_path):
    on_ranks(2, trains_meanwhile, tmp_path, timeout=120)


def test_saves_land_in_order_and_a_failure_is_logged(tmp_path, caplog):
    model, optimizer = trained(0)
    futures = [fxembed.save(tmp_path, model, extra={"at": at}, background=True) for at in range(3)]
    assert fxembed.load(tmp_path, model) == {"at": 2} and all(future.done() for future in futures)
    with mock.patch.object(chunks.Writer, "write", side_effect=OSError("No space left")):
        assert isinstance(fxembed.save(tmp_path, model, optimizer, background=True).exception(), OSError)
    assert "No space left" in caplog.text and fxembed.load(tmp_path, model) == {"at": 2}
