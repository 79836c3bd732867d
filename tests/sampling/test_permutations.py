import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from ocldata.core.seeding import derive_stream_key
from ocldata.sampling.permutations import FeistelPermutation, WindowedPermutation


@given(st.integers(1, 3000), st.integers(0, 2**40))
def test_a_shuffle_is_a_permutation(size, seed):
    assert sorted(
        FeistelPermutation(size, derive_stream_key(seed, 0, "order")).get_sample_ids(np.arange(size))
    ) == list(range(size))


@pytest.mark.parametrize("size", [3, 10, 70])
def test_every_ordered_pair_is_equally_likely_to_come_first(size):
    firsts = np.array(
        [
            FeistelPermutation(size, derive_stream_key(0, epoch, "order")).get_sample_ids(np.arange(2))
            for epoch in range(30_000)
        ]
    )
    counts = np.bincount(firsts @ [size, 1], minlength=size * size)[~np.eye(size, dtype=bool).ravel()]
    assert chisquare(counts).pvalue > 1e-3


def test_seeds_and_epochs_give_distinct_keys():
    assert len({derive_stream_key(seed, epoch, "order") for seed in (0, 1, 2**32) for epoch in (0, 1, 2)}) == 9


def test_a_billion_samples_need_no_table():
    sample_ids = FeistelPermutation(10**9, derive_stream_key(0, 0, "order")).get_sample_ids(
        np.arange(10**9 - 1000, 10**9)
    )
    assert len(set(sample_ids)) == 1000 and sample_ids.min() < 10**7 and sample_ids.max() > 99 * 10**7


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(1, 8), st.integers(0, 200), st.randoms())
def test_a_windowed_order_is_a_permutation_that_finishes_blocks_as_it_goes(sizes, lanes, window, random):
    sizes, block_order = np.array(sizes), np.array(random.sample(range(len(sizes)), len(sizes)))
    sample_ids = WindowedPermutation(
        sizes, block_order, lanes, window, derive_stream_key(0, 0, "order")
    ).get_sample_ids(np.arange(sizes.sum()))
    assert sorted(sample_ids) == list(range(sizes.sum()))
    blocks = np.repeat(np.arange(len(sizes)), sizes)[sample_ids]
    for lane in range(lanes):
        for block in set(lane_blocks := blocks[lane::lanes]):
            assert np.ptp(np.flatnonzero(lane_blocks == block)) < 2 * (window // lanes + 1) + sizes.max()


def test_the_windowed_order_of_state_version_1_is_unchanged():
    order = WindowedPermutation(np.array([3, 5, 4, 4]), np.array([2, 0, 3, 1]), 2, 6, derive_stream_key(1, 2, "order"))
    assert order.get_sample_ids(np.arange(16)).tolist() == [11, 13, 9, 15, 8, 14, 10, 6, 0, 4, 2, 5, 1, 7, 12, 3]
