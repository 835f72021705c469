"""Small messages within a host go over Unix sockets, and over gloo where those cannot be had."""

import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

from fxembed.sharding import sockets
from fxembed.tables.table import group_of

from ..ranks import on_ranks
from ..sharded import assert_trains_alike, mixed, pair


@pytest.fixture
def ends():
    first, second = socket.socketpair()
    both = sockets.Sockets({1: first}, 0.5), sockets.Sockets({0: second}, 0.5)
    yield both
    for end in both:
        end.close()


def test_messages_are_found_by_tag_and_keep_their_order(ends):
    for tag, message in [(1, b"a"), (2, b""), (1, b"bc")]:
        ends[0].send(1, tag, message)
    assert [ends[1].receive(0, tag) for tag in (2, 1, 1)] == [b"", b"a", b"bc"]


def test_both_may_send_more_than_the_kernel_holds(ends):
    def swap(rank):
        for tag in range(40):
            ends[rank].send(1 - rank, tag, bytes([rank + tag]) * 200_000)
        return [set(ends[rank].receive(1 - rank, tag)) for tag in range(40)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(swap, (0, 1))) == [[{other + tag} for tag in range(40)] for other in (1, 0)]


def test_a_silent_rank_times_out_and_a_dead_one_is_noticed(ends):
    with pytest.raises(RuntimeError, match="Timed out"):
        ends[0].receive(1, 0)
    ends[1].send(0, 0, b"last")
    ends[1].close()
    assert ends[0].receive(1, 0) == b"last"
    with pytest.raises(RuntimeError, match="Rank 1 has closed"):
        ends[0].receive(1, 0)


def _train(rank, way):
    if way == "gloo" and rank == 1:  # as on another host
        mock.patch.object(socket.socket, "connect", side_effect=ConnectionRefusedError).start()
    if way == "both":
        sockets._LARGEST = 128
    plain, model = pair(mixed())
    assert (group_of(model).sockets is None) == (way == "gloo")
    assert_trains_alike(plain, model, sizes=[6, 0, 9][: dist.get_world_size()])


@pytest.mark.skipif(not hasattr(socket, "AF_NETLINK"), reason="needs Linux")
@pytest.mark.parametrize("way", ["gloo", "both"])
@pytest.mark.sampled(every=2)
def test_training_is_the_same_either_way(way):
    on_ranks(3, _train, way)
