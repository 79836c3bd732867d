"""Draws with replacement."""

import numpy as np
import xxhash

from ocldata.core.seeding import derive_stream_key
from ocldata.sampling.batch_sampler import BatchSampler, register_sampler
from ocldata.sampling.order import SourceOrder
from ocldata.sampling.permutations import Permutation, draw_uniform


class WeightedOrder(SourceOrder):
    """Each position of an epoch is an independent draw. Its id includes the position, so that repeats differ.

    Args:
        order: The order without weights.
        weights: A finite number of at least 0 for each sample. One is above 0.
    """

    def __init__(self, order: SourceOrder, weights: np.ndarray) -> None:
        super().__init__(order.source, order.index, order.seed, order.window_size)
        self._cumulative = np.cumsum(weights / weights.max())
        self._cumulative /= self._cumulative[-1]
        self._digest = xxhash.xxh64_hexdigest(self._cumulative)

    def get_sampling_signature(self) -> dict[str, object]:
        return {"the sampling weights": self._digest}

    def find_independence_violation(self) -> str | None:
        return "weighted or balanced sampling repeats samples"

    def create_permutation(self, epoch: int, shuffle: bool) -> Permutation:
        epoch = epoch if shuffle else 0
        draws = _Draws(self._cumulative, derive_stream_key(self.seed, epoch, "draws"))
        if not self.needs_prefetch and not self.index.parts:
            return draws
        # The same draws, shuffled in windows as if they were the stored samples.
        sample_ids = np.sort(draws.get_sample_ids(np.arange(self.size)) % self.size)
        order = SourceOrder(self.source, self.index.select(sample_ids), self.seed, self.window_size)
        return _WindowedDraws(sample_ids, order.create_permutation(epoch, True))


class _Draws(Permutation):
    def __init__(self, cumulative: np.ndarray, key: np.uint64) -> None:
        self._cumulative, self._key = cumulative, key

    def get_sample_ids(self, positions: np.ndarray) -> np.ndarray:
        sample_ids = self._cumulative.searchsorted(draw_uniform(self._key, positions), "right")
        return sample_ids + len(self._cumulative) * (positions + 1)


class _WindowedDraws(Permutation):
    def __init__(self, sample_ids: np.ndarray, permutation: Permutation) -> None:
        self._sample_ids, self._permutation = sample_ids, permutation
        self.lane_count, self.lookahead = permutation.lane_count, permutation.lookahead

    def get_sample_ids(self, positions: np.ndarray) -> np.ndarray:
        return self._sample_ids[self._permutation.get_sample_ids(positions)] + len(self._sample_ids) * (positions + 1)


@register_sampler
class WeightedBatchSampler(BatchSampler):
    """Batches of a `WeightedOrder` whose weights are the values of `sampling_field`."""

    name = "weighted"


@register_sampler
class BalancedBatchSampler(BatchSampler):
    """Batches of a `WeightedOrder` in which all values of `sampling_field` have the same total weight."""

    name = "balanced"
