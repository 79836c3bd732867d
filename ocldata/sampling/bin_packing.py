"""The assignment of samples to packed rows. Checkpoints store positions among the rows, so it never changes."""

from itertools import pairwise

import numpy as np

from ocldata.core.jit import kernel
from ocldata.core.seeding import derive_stream_key
from ocldata.sampling.permutations import FeistelPermutation


def pack_lengths(lengths: np.ndarray, capacity: int, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pack each group of samples between two `edges` by first-fit decreasing. Samples of length 0 are left out.

    Returns the sample ids row by row, the bounds of each row among them, and the number of rows of each group.
    """
    sample_ids, counts = [], []
    for start, stop in pairwise(edges.tolist()):
        # Shuffled, so that a row does not hold neighbors from the stored order, and is not sorted by length.
        permutation = FeistelPermutation(stop - start, derive_stream_key(0, 0, "packing"))
        ids = start + permutation.get_sample_ids(np.arange(stop - start))
        ids = ids[lengths[ids] > 0]
        descending, rows = np.argsort(-lengths[ids], kind="stable"), np.empty(len(ids), np.int64)
        leaf_count = 1 << (2 * int(lengths[ids].sum()) // capacity + 1).bit_length()  # At most one row is half empty.
        rows[descending] = _fit_first(lengths[ids[descending]], np.full(2 * leaf_count, capacity))
        sample_ids.append(ids[rows.argsort(kind="stable")])
        counts.append(np.bincount(rows))
    return np.concatenate(sample_ids), np.append(0, np.concatenate(counts).cumsum()), np.array(list(map(len, counts)))


@kernel()
def _fit_first(lengths: np.ndarray, tree: np.ndarray) -> np.ndarray:
    """Replace each length by its row. `tree` is a binary heap: a node holds the maximum free space of its leaves."""
    leaf_count = len(tree) // 2
    for index in range(len(lengths)):
        node = 1
        while node < leaf_count:
            node = 2 * node + (tree[2 * node] < lengths[index])
        tree[node] -= lengths[index]
        lengths[index] = node - leaf_count
        while node > 1:
            node //= 2
            tree[node] = max(tree[2 * node], tree[2 * node + 1])
    return lengths
