"""The map from raw ids, against a dict."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fxembed.kernels.cpu.hash_map import HashMap
from fxembed.kernels.hashing import mixed, partition_of

ids = (
    st.integers(-40, 40) | st.sampled_from([-(2**63), 2**63 - 1]) | st.integers(0, 40).map(lambda n: n << 32)
)


@settings(max_examples=150)
@given(st.sampled_from([1, 4]), st.lists(st.dictionaries(ids, st.integers(-2, 2), max_size=40), max_size=12))
def test_it_is_a_dict_in_which_zero_removes(partitions, writes):
    found, expected = HashMap(range(partitions), partitions), {}
    for write in writes:
        found.put(np.array(list(write), np.int64), np.array(list(write.values()), np.int64))
        expected |= write
        assert found.get(np.array(list(expected), np.int64)).tolist() == list(expected.values())
    present = {id_: value for id_, value in expected.items() if value}
    assert dict(zip(*(each.tolist() for each in found.items()))) == present
    assert found.sizes.sum() == len(present)
    found.put(np.array(list(expected), np.int64), 0)
    assert not found.buckets["passed"].any()


@pytest.mark.parametrize("step", [1, 256, 2**32, 2**44, -(10**9)])
def test_regular_ids_spread_evenly(step):
    found = HashMap(range(256), 256)
    found.put(np.arange(2**19) * step, 1)
    assert found.sizes.max() < 1.1 * found.sizes.mean() and found.buckets.nbytes <= 26 * 2**19
    assert found.buckets["passed"].sum() < 0.2 * 2**19  # the further buckets that lookups of all would read


def test_the_hashes_that_checkpoints_rest_on():
    some = np.array([0, 1, -1, 2**32, 1234567890123456789])
    assert partition_of(some, 256).tolist() == [0, 1, 30, 82, 61]
    assert mixed(some[3:]).tolist() == [-3583331956211646193, 2971109690296655080]
