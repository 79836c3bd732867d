"""Agreement between a training loader's position and Lightning's counters, across a checkpoint.

What Lightning does on resume depends on the hook that saved the checkpoint, and its batch count is wrong for another
global batch size. So saving derives the position from its counters, and loading derives its counters from the position.
"""

from typing import Any

lazy import pytorch_lightning as pl

from ocldata.datasets.lightning import adapter
from ocldata.loading.loader import Loader
from ocldata.loading.state import EpochPosition

ACCUMULATED_COUNT_KEY = "unstepped"  # Stored in checkpoints.


def get_batch_index(loader: Loader, position: int) -> int:
    """The index that leaves Lightning as many batches as the loader has after `position`."""
    return loader.batch_sampler.count_steps() - loader.batch_sampler.count_steps(position)


def create_state(
    loader: Loader, start: EpochPosition, repeated_count: int, point: adapter.ResumePoint
) -> dict[str, Any]:
    """The state that resumes at `start`, which is `repeated_count` batches before the loader's own position."""
    counts = {"steps": loader.steps_taken - repeated_count, ACCUMULATED_COUNT_KEY: point.accumulated_count}
    return loader.create_state(start) | counts


def save_state(trainer: pl.Trainer, loader: Loader) -> dict[str, Any]:
    """The state at the first batch after the last optimizer step."""
    point, resumed, delivered = adapter.get_resume_point(trainer), loader.sampler.resumed, loader.sampler.delivered
    position = resumed.position if resumed is not None and resumed.epoch == point.epoch else 0
    position = loader.batch_sampler.advance(position, max(point.batch_index - get_batch_index(loader, position), 0))
    repeated_count = max(get_batch_index(loader, delivered.position) - get_batch_index(loader, position), 0)
    return create_state(
        loader, EpochPosition(point.epoch, position), repeated_count * (delivered.epoch == point.epoch), point
    )


def resume_training(trainer: pl.Trainer, loader: Loader, accumulated_count: int) -> None:
    """Rewrite the checkpoint's counters to match the restored loader."""
    epoch, position = loader.sampler.upcoming
    batch_index = get_batch_index(loader, position)
    if batch_index >= adapter.get_batch_limits(trainer)[0]:
        epoch, batch_index = epoch + 1, 0
        loader.sampler.restore_position(EpochPosition(epoch))
    adapter.restore_counters(trainer, adapter.ResumePoint(epoch, batch_index, accumulated_count))
