"""The only state of a split's loaders: an epoch and a position in it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class EpochPosition(NamedTuple):
    epoch: int = 0
    position: int = 0


_START = EpochPosition()


@dataclass
class LoaderState:
    """Loaders of one split can share it.

    Args:
        delivered: Just after the last delivered batch.
        upcoming: Where the next iterator starts.
        resumed: Where a checkpoint resumed, until that epoch ends.
        steps_taken: The batches delivered in all epochs.
        restored_state: The loader state that resumed within an epoch, for the batch sampler.
    """

    delivered: EpochPosition = _START
    upcoming: EpochPosition = _START
    resumed: EpochPosition | None = None
    steps_taken: int = 0
    restored_state: dict[str, Any] = field(default_factory=dict)

    def restore_position(self, position: EpochPosition) -> None:
        self.delivered = self.upcoming = self.resumed = position

    def discard_resumed(self) -> None:
        """Make every epoch start at 0 again, unless the restored position has not been used yet."""
        if self.resumed is not self.upcoming:
            self.resumed = None

    def start_epoch(self) -> EpochPosition:
        self.delivered, self.upcoming = self.upcoming, EpochPosition(self.upcoming.epoch + 1)
        return self.delivered

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iterator's epoch, as with a `DistributedSampler`. A restored position takes precedence."""
        if self.resumed is not None and (self.resumed is self.upcoming or self.resumed.epoch == epoch):
            self.upcoming = self.resumed
        else:
            self.upcoming, self.resumed = EpochPosition(epoch), None
