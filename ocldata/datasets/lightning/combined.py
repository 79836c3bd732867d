"""Positions of the training loaders in a list, a dict or a `CombinedLoader`, derived from the Trainer's counters."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

lazy import pytorch_lightning as pl

from ocldata.datasets.lightning import adapter, progress
from ocldata.loading.loader import Loader
from ocldata.loading.state import EpochPosition

COMBINED_KEY = "combined"  # Stored in checkpoints.

# Where each loader was at the checkpoint. Kept by Trainer, which may replace the loaders before the first batch.
_checkpoints: weakref.WeakKeyDictionary[pl.Trainer, tuple[adapter.ResumePoint, list[EpochPosition]]]
_checkpoints = weakref.WeakKeyDictionary()


class Member(NamedTuple):
    """One of the combined loaders. In the Trainer's epoch `e`, its cycle `c` is its epoch `e + offset + c * stride`.

    `offset` and `stride` give distinct epochs to several loaders of one datamodule's split.
    """

    loader_index: int
    offset: int
    stride: int
    cycles: bool

    def find_start(self, trainer: pl.Trainer, loader: Loader) -> EpochPosition | None:
        """Where an iterator starts that Lightning creates now. None if the checkpoint had exhausted this loader."""
        epoch, batch_index = adapter.get_next_batch(trainer)
        start = self._locate_batch(trainer, loader, epoch, batch_index)
        is_resuming = trainer in _checkpoints and _checkpoints[trainer][0][:2] == (epoch, batch_index)
        return None if is_resuming and not self.cycles and start.epoch != epoch + self.offset else start

    def save_state(self, trainer: pl.Trainer, loader: Loader) -> dict[str, Any]:
        point = adapter.get_resume_point(trainer)
        start = self._locate_batch(trainer, loader, point.epoch, point.batch_index)
        remaining_count = loader.batch_sampler.count_steps(start.position) * (start.epoch == point.epoch + self.offset)
        repeated_count = point.fetched_count if self.cycles else min(point.fetched_count, remaining_count)
        state = progress.create_state(loader, start, repeated_count * self.stride, point)
        return state | {COMBINED_KEY: {"epoch": point.epoch, "batch_index": point.batch_index}}

    def _locate_batch(self, trainer: pl.Trainer, loader: Loader, epoch: int, batch_index: int) -> EpochPosition:
        start, batch_count = EpochPosition(epoch + self.offset), batch_index
        point, starts = _checkpoints.get(trainer, (None, []))
        if point and point.epoch == epoch and point.batch_index <= batch_index:
            start, batch_count = starts[self.loader_index], batch_index - point.batch_index
        if batch_count >= (remaining_count := loader.batch_sampler.count_steps(start.position)):
            cycle_count, batch_count = divmod(batch_count - remaining_count, loader.batch_sampler.count_steps())
            start = EpochPosition(start.epoch + (cycle_count + 1) * self.stride)
        return EpochPosition(start.epoch, loader.batch_sampler.advance(start.position, batch_count))


def create_members(trainer: pl.Trainer, loaders: Sequence[Loader]) -> list[Member]:
    cycles = adapter.get_combination_mode(trainer) == "max_size_cycle"
    is_shared = [[other.sampler is loader.sampler for other in loaders] for loader in loaders]
    return [Member(index, sum(row[:index]), sum(row), cycles) for index, row in enumerate(is_shared)]


def resume_training(trainer: pl.Trainer, loaders: Sequence[Loader], states: Sequence[Mapping[str, Any]]) -> None:
    """Rewrite the checkpoint's counters to match the `loaders`' saved `states`."""
    epoch, batch_index = states[0][COMBINED_KEY]["epoch"], states[0][COMBINED_KEY]["batch_index"]
    starts = [EpochPosition(state["epoch"], state["position"]) for state in states]
    members = create_members(trainer, loaders)
    select = min if adapter.get_combination_mode(trainer) == "min_size" else max
    epoch_length = select(map(len, adapter.get_train_loaders(trainer)))
    # After a change of the global batch size, the loader that sets the epoch's length also sets the batch index.
    batch_indexes = [
        progress.get_batch_index(loader, start.position)
        for loader, start, member in zip(loaders, starts, members, strict=True)
        if len(loader) == epoch_length and start.epoch == epoch + member.offset
    ]
    batch_index = min(batch_indexes, default=batch_index)
    if batch_index >= select(adapter.get_batch_limits(trainer)):
        epoch, batch_index, starts = epoch + 1, 0, [EpochPosition(epoch + 1 + member.offset) for member in members]
    point = adapter.ResumePoint(epoch, batch_index, states[0][progress.ACCUMULATED_COUNT_KEY])
    _checkpoints[trainer] = point, starts
    adapter.restore_counters(trainer, point)


def discard_checkpoint(trainer: pl.Trainer) -> None:
    _checkpoints.pop(trainer, None)
