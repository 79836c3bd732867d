"""Batches of samples with similar sizes."""

from typing import Any

import numpy as np
import xxhash

from ocldata.core.seeding import derive_stream_key
from ocldata.sampling.batch_sampler import BatchSampler, register_sampler
from ocldata.sampling.order import SourceOrder
from ocldata.sampling.permutations import ArrayPermutation, Permutation, draw_uniform, permute_in_windows

_BATCH_SIZE_KEY = "bucket_size"  # Stored in checkpoints.
_MIN_JITTER, _JITTER_FRACTION = 8, 1 / 1024  # In ranks, and as a fraction of the samples.
_MIN_WINDOW_BATCHES = 64


class BucketedOrder(SourceOrder):
    """An order that also knows a size for each sample.

    Args:
        order: The order without sizes.
        sizes: Any numbers. Only their ranking counts.
    """

    def __init__(self, order: SourceOrder, sizes: np.ndarray) -> None:
        super().__init__(order.source, order.index, order.seed, order.window_size)
        _, inverse, counts = np.unique(sizes, return_inverse=True, return_counts=True)
        # Equal sizes share their mean rank, so jitter shuffles them and does not mix two large groups.
        self._ranks = (counts.cumsum() - counts / 2)[inverse]

    def get_sampling_signature(self) -> dict[str, object]:
        return {"the sizes in sampling_field": xxhash.xxh64_hexdigest(self._ranks)}

    def create_buckets(self, epoch: int, batch_size: int) -> Permutation:
        """Return a permutation in which each run of `batch_size` has similar sizes. The remainder is arbitrary."""
        shuffled = self.create_permutation(epoch, True)
        sample_ids, batch_count = shuffled.get_sample_ids(np.arange(self.size)), self.size // batch_size
        # Sorting stays within the windows of a windowed shuffle.
        window = max(shuffled.lookahead // batch_size, _MIN_WINDOW_BATCHES) if shuffled.lookahead else self.size
        edges = np.append(np.arange(0, max(batch_count - window // 2, 1), window), batch_count)
        bucketed = sample_ids[: batch_count * batch_size]
        jitter = max(batch_size, _MIN_JITTER, self.size * _JITTER_FRACTION)
        keys = self._ranks[bucketed] + jitter * draw_uniform(derive_stream_key(self.seed, epoch, "jitter"), bucketed)
        keys += np.repeat(np.arange(len(edges) - 1), np.diff(edges) * batch_size) * (self.size + jitter)
        batches = permute_in_windows(derive_stream_key(self.seed, epoch, "buckets"), edges, np.arange(batch_count))
        bucketed[:] = bucketed[keys.argsort(kind="stable")].reshape(-1, batch_size)[batches].ravel()
        permutation = ArrayPermutation(sample_ids)
        permutation.lookahead = shuffled.lookahead
        return permutation


@register_sampler
class BucketedBatchSampler(BatchSampler):
    """An epoch's order depends on the global batch size that it began with, so a resume restores that."""

    name = "bucketed"

    def create_permutation(self, epoch: int) -> Permutation:
        assert isinstance(self.order, BucketedOrder)
        return self.order.create_buckets(epoch if self.shuffle else 0, self.get_state(epoch)[_BATCH_SIZE_KEY])

    def get_state(self, epoch: int) -> dict[str, Any]:
        is_resumed = self.restored_state.get("epoch") == epoch
        return {_BATCH_SIZE_KEY: self.restored_state[_BATCH_SIZE_KEY] if is_resumed else self.global_batch_size}
