"""Maps from a position in an epoch to a sample id, in constant time.

Checkpoints store positions, so these maps never change between releases.
"""

import numpy as np
from numba import int64, uint64

from ocldata.core.jit import kernel, readonly
from ocldata.core.seeding import compute_sample_seeds, compute_splitmix64


class Permutation:
    """The identity, which is the stored order.

    Attributes:
        lane_count: Position p is in lane `p % lane_count`. Each lane reads its own blocks, so ranks divide by lane.
        lookahead: How many positions ahead of the current one to prefetch.
    """

    lane_count = 1
    lookahead = 0

    def get_sample_ids(self, positions: np.ndarray) -> np.ndarray:
        return positions


class ArrayPermutation(Permutation):
    """An explicit order: the int64 `sample_ids` at positions 0, 1, ..."""

    def __init__(self, sample_ids: np.ndarray) -> None:
        self.sample_ids = np.asarray(sample_ids, np.int64)

    def get_sample_ids(self, positions: np.ndarray) -> np.ndarray:
        return self.sample_ids[positions]


class FeistelPermutation(Permutation):
    """A uniform shuffle of `size` ids that is computed from `key` and never stored."""

    def __init__(self, size: int, key: np.uint64) -> None:
        self.size, self.key = size, key

    def get_sample_ids(self, positions: np.ndarray) -> np.ndarray:
        return _permute_positions(self.key, self.size, positions)


class WindowedPermutation(Permutation):
    """A shuffle that needs only a few blocks (shards, or clips) at a time.

    The blocks are concatenated in `block_order`, and that sequence is cut into equal lanes. Each lane is shuffled
    within windows of whole blocks, and the lanes are interleaved. It does not depend on ranks or batch sizes.
    """

    def __init__(
        self, block_sizes: np.ndarray, block_order: np.ndarray, lane_count: int, window_size: int, key: np.uint64
    ) -> None:
        self.key, self.lane_count = key, lane_count
        self._edges = np.append(0, np.cumsum(block_sizes[block_order]))
        self._shifts = (np.cumsum(block_sizes) - block_sizes)[block_order] - self._edges[:-1]
        size = int(self._edges[-1])
        self._lane_starts = np.append(0, np.cumsum((size - np.arange(lane_count) + lane_count - 1) // lane_count))
        self._windows = _find_window_edges(self._edges, self._lane_starts, max(-(-window_size // lane_count), 1))
        self.lookahead = lane_count * size // (len(self._windows) - 1)

    def get_sample_ids(self, positions: np.ndarray) -> np.ndarray:
        return self.get_ids_by_offset(self._lane_starts[positions % self.lane_count] + positions // self.lane_count)

    def get_ids_by_offset(self, offsets: np.ndarray) -> np.ndarray:
        """Return the ids at `offsets` in the concatenation of the lanes."""
        offsets = permute_in_windows(self.key, self._windows, offsets)
        return offsets + self._shifts[np.searchsorted(self._edges, offsets, "right") - 1]


def draw_uniform(key: np.uint64, counters: np.ndarray) -> np.ndarray:
    """Return a number in [0, 1) for each of the int64 `counters`."""
    return (compute_sample_seeds(np.array([key], np.uint64), counters.astype(np.uint64))[0] >> np.uint64(11)) * 2.0**-53


def choose_lane_count(block_count: int) -> int:
    """More lanes let more nodes read disjoint blocks, but a single node needs one block of each lane at once."""
    return 1 if block_count < 4 else min(max(2 ** (block_count.bit_length() - 4), 2), 16)


@kernel(int64(uint64, int64, int64))
def _permute_index(key: np.uint64, size: int, index: int) -> int:
    # A Feistel network permutes a power of four; cycle walking restricts it to any size.
    half = uint64(3)
    while uint64(1) << (half + half) < uint64(size):
        half += uint64(1)
    mask = (uint64(1) << half) - uint64(1)
    value = uint64(index)
    while True:
        left, right = value >> half, value & mask
        for round_index in range(10):
            left, right = right, left ^ (compute_splitmix64(key, right << uint64(4) | uint64(round_index)) & mask)
        value = left << half | right
        if value < uint64(size):
            return int(int64(value))


@kernel(int64[::1](uint64, int64, readonly(int64)), holds_gil=True)
def _permute_positions(key: np.uint64, size: int, positions: np.ndarray) -> np.ndarray:
    sample_ids = np.empty(len(positions), np.int64)
    for index in range(len(positions)):
        sample_ids[index] = _permute_index(key, size, positions[index])
    return sample_ids


@kernel(int64[::1](uint64, readonly(int64), readonly(int64)), holds_gil=True)
def permute_in_windows(key: np.uint64, window_edges: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    permuted = np.empty(len(offsets), np.int64)
    for index, window in enumerate(np.searchsorted(window_edges, offsets, "right") - 1):
        start, stop = window_edges[window], window_edges[window + 1]
        window_key = compute_splitmix64(key, uint64(window))
        permuted[index] = start + _permute_index(window_key, stop - start, offsets[index] - start)
    return permuted


@kernel(int64[::1](readonly(int64), readonly(int64), int64))
def _find_window_edges(block_edges: np.ndarray, lane_starts: np.ndarray, min_size: int) -> np.ndarray:
    edges = [0]
    for stop in lane_starts[1:]:
        while edges[-1] < stop:
            edge = block_edges[np.searchsorted(block_edges, min(edges[-1] + min_size, stop))]
            edges.append(edge if edge + min_size <= stop else stop)
    return np.array(edges)
