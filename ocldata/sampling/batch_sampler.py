"""Position arithmetic: each step's global batch is formed first, and then divided among the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ocldata.options import DatasetConfig
from ocldata.sampling.distributed import DistributedContext
from ocldata.sampling.order import SampleOrder
from ocldata.sampling.permutations import Permutation

_MAX_BLOCK_STEPS, _MAX_BLOCK_SAMPLES = 16, 2048  # Computed at once: after a training step the CPU caches are cold.


class BatchRequest(NamedTuple):
    """All that is needed to compute one rank's batch.

    Args:
        epoch: The epoch from which seeds are derived.
        sample_ids: The samples, as int64.
        batch_counter: What the seeds of batch transforms are derived from. Defaults to the first sample's id.
        upcoming_ids: Samples of a later batch, whose shards should be fetched now.
    """

    epoch: int
    sample_ids: np.ndarray
    batch_counter: int | None = None
    upcoming_ids: np.ndarray | None = None


@dataclass
class BatchSampler:
    """Cuts an epoch's permutation into global batches. A position counts the samples given to all ranks in the epoch.

    A subclass overrides `create_permutation` to change the order, or the other methods too to change the batches.
    What it returns must depend on its arguments and attributes alone, and not on the rank.

    Args:
        order: The number of samples, the seed, and the default shuffle.
        global_batch_size: The number of samples per step over all ranks.
        context: This process's rank.
        options: The dataset's options.
        shuffle: False for evaluation and for `shuffle_train: false`.
        drop_last: Whether a last partial batch is omitted.
        fills_ranks: If the last global batch has fewer than `world_size` samples, move samples into it from the
            previous batch.
        restored_state: The loader state that resumed within an epoch, if any. The loaders of a split share it.
    """

    name: ClassVar[str] = "shuffle"
    may_change_between_epochs: ClassVar[bool] = True

    order: SampleOrder
    global_batch_size: int
    context: DistributedContext
    options: DatasetConfig
    shuffle: bool = True
    drop_last: bool = False
    fills_ranks: bool = False
    restored_state: dict[str, Any] = field(default_factory=dict)

    def create_permutation(self, epoch: int) -> Permutation:
        return self.order.create_permutation(epoch, self.shuffle)

    def get_signature(self) -> dict[str, object]:
        """Return the settings that must be unchanged to resume within an epoch. They are stored in checkpoints."""
        signature = {"the sampling": self.name if self.shuffle else "stored", "the seed": self.order.seed}
        return signature | self.order.get_sampling_signature()

    def get_state(self, epoch: int) -> dict[str, Any]:
        """Return entries to add to the loader state. After a resume within `epoch` they are in `restored_state`."""
        return {}

    def count_steps(self, position: int = 0) -> int:
        """Return the number of steps from `position` to the end of the epoch."""
        steps, remainder = divmod(max(self.order.size - position, 0), self.global_batch_size)
        return steps + (remainder > 0 and not self.drop_last)

    def advance(self, position: int, step_count: int) -> int:
        """Return the position after `step_count` more steps."""
        return position + step_count * self.global_batch_size

    def iterate_requests(self, epoch: int, position: int) -> Iterator[BatchRequest]:
        """Yield this rank's request for each remaining step."""
        permutation, batch_size = self.create_permutation(epoch), self.global_batch_size
        # A whole number of batches ahead, so that this rank sees its own lanes there.
        lookahead = -(-permutation.lookahead // batch_size) * batch_size

        def create_request(start: int, stop: int) -> BatchRequest:
            request = BatchRequest(epoch, self._get_rank_ids(permutation, start, stop))
            if not self.order.needs_prefetch:
                return request
            stop = min(stop + lookahead, self.order.size)
            return request._replace(upcoming_ids=self._get_rank_ids(permutation, start + lookahead, stop))

        block_size = min(_MAX_BLOCK_STEPS, -(-_MAX_BLOCK_SAMPLES // batch_size))
        for spans in batched(self._iterate_spans(position), block_size, strict=False):
            yield from [create_request(*span) for span in spans]

    def _iterate_spans(self, position: int) -> Iterator[tuple[int, int]]:
        step_count, size, world_size = self.count_steps(position), self.order.size, self.context.world_size
        for step in range(step_count):
            stop = min(self.advance(position, 1), size)
            if self.fills_ranks and step == step_count - 2 and self.global_batch_size >= 2 * world_size:
                stop = min(stop, size - world_size)
            yield position, stop
            position = stop

    def _get_rank_ids(self, permutation: Permutation, start: int, stop: int) -> np.ndarray:
        positions = np.arange(start, stop)
        if permutation.lane_count > 1:
            positions = positions[np.argsort(positions % permutation.lane_count, kind="stable")]
        positions = positions[self.context.get_rank_slice(len(positions))]
        return permutation.get_sample_ids(positions) if len(positions) else positions


SAMPLERS: dict[str, type[BatchSampler]] = {BatchSampler.name: BatchSampler}


def register_sampler[Sampler: type[BatchSampler]](sampler: Sampler) -> Sampler:
    """A class decorator that makes a `BatchSampler` available for training as `sampling: NAME`, by its `name`."""
    SAMPLERS[sampler.name] = sampler
    return sampler
