"""The order of a dataset's samples in each epoch, which is the same for any ranks and batch sizes."""

from abc import ABC, abstractmethod

import numpy as np

from ocldata.core.seeding import derive_stream_key
from ocldata.sampling.index import SampleIndex
from ocldata.sampling.permutations import FeistelPermutation, Permutation, WindowedPermutation, choose_lane_count
from ocldata.sources.base import Source

_MIN_INTERLEAVED_SHARDS = 4
WINDOW_KEY = "the shuffle window"


class SampleOrder(ABC):
    """The ids 0 to `size - 1`, and how they may be shuffled.

    Attributes:
        size: The number of samples in an epoch.
        seed: The seed of the shuffle.
        needs_prefetch: Whether shards are downloaded or unpacked before they are read.
    """

    size: int
    seed: int
    needs_prefetch: bool

    @abstractmethod
    def create_permutation(self, epoch: int, shuffle: bool) -> Permutation: ...

    @abstractmethod
    def get_signature(self) -> dict[str, object]:
        """Return what a position depends on. The keys are stored in loader state 1, so they never change."""

    def get_sampling_signature(self) -> dict[str, object]:
        """Return what only a position within an epoch depends on."""
        return {}

    @abstractmethod
    def find_independence_violation(self) -> str | None:
        """Return why the records cannot be drawn independently of each other, if they cannot."""


class SourceOrder(SampleOrder):
    """A global shuffle, or a windowed one if shards are fetched whole or rows are expanded.

    Args:
        source: The stored rows.
        index: The samples made from them.
        seed: The seed of the shuffle.
        window_size: The minimum number of samples that a windowed shuffle mixes.
    """

    def __init__(self, source: Source, index: SampleIndex, seed: int, window_size: int) -> None:
        self.source, self.index, self.seed, self.window_size = source, index, seed, window_size
        self.size, self.needs_prefetch = index.size, source.shard_sizes is not None

    def get_signature(self) -> dict[str, object]:
        is_windowed = self.needs_prefetch or self.index.parts
        return {
            "the number of stored samples": len(self.source),
            "the keys or sizes of the samples": self.source.get_signature(),
            "the samples that filters, slices and subsets leave": self.index.digest,
            WINDOW_KEY: f"{self.window_size}, {self.needs_prefetch}, {self.source.lane_count}"
            if is_windowed
            else "all",
        }

    def find_independence_violation(self) -> str | None:
        if self.index.parts:
            return "a transform makes several samples from one record"
        return "remote or compressed shards are read in windows" if self.needs_prefetch else None

    def create_permutation(self, epoch: int, shuffle: bool) -> Permutation:
        index, shard_sizes = self.index, self.source.shard_sizes
        if not shuffle:
            identity = Permutation()
            identity.lookahead = 0 if shard_sizes is None else self.size // len(shard_sizes)
            return identity
        key = derive_stream_key(self.seed, epoch, "order")
        group_sizes = np.unique(np.asarray(index.rows), return_counts=True)[1] if index.parts else None
        if shard_sizes is None:
            if group_sizes is None:
                return FeistelPermutation(self.size, key)
            groups, lane_count = self._shuffle_blocks(len(group_sizes), epoch), choose_lane_count(len(group_sizes))
            return WindowedPermutation(group_sizes, groups, lane_count, self.window_size, key)
        sizes = np.diff(index.count_before(np.append(0, np.cumsum(shard_sizes))))
        sizes = sizes[sizes > 0]
        lane_count = self.source.lane_count or choose_lane_count(len(sizes))
        window_size = self.window_size or max(_MIN_INTERLEAVED_SHARDS - lane_count, 0) * self.size // len(sizes) + 1
        by_shard = WindowedPermutation(sizes, self._shuffle_blocks(len(sizes), epoch), lane_count, window_size, key)
        if group_sizes is None:
            return by_shard
        # The expansion groups are taken in the order in which `by_shard` reaches their first samples.
        group_by_id = np.repeat(np.arange(len(group_sizes)), group_sizes)
        sample_ids = by_shard.get_ids_by_offset(np.arange(self.size))
        groups = group_by_id[sample_ids[np.diff(group_by_id, prepend=-1)[sample_ids] > 0]]
        key = derive_stream_key(self.seed, epoch, "parts")
        by_group = WindowedPermutation(group_sizes, groups, lane_count, self.window_size, key)
        by_group.lookahead = by_shard.lookahead
        return by_group

    def _shuffle_blocks(self, count: int, epoch: int) -> np.ndarray:
        return FeistelPermutation(count, derive_stream_key(self.seed, epoch, "blocks")).get_sample_ids(np.arange(count))
