import numpy as np
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from ocldata.kernels.random_windows import draw_fixed_size_windows


@given(st.integers(0, 2**64 - 1))
def test_offsets_follow_xxh64_of_the_seed(seed):
    draws = [(xxhash.xxh64_intdigest(bytes([draw]), seed) >> 11) / 2**53 for draw in range(2)]
    windows = draw_fixed_size_windows(np.array([[2**30, 2**20]]), np.array([seed], np.uint64), 1, 1)
    assert windows.tolist() == [[int(draws[0] * 2**30), int(draws[1] * 2**20), 1, 1]]
