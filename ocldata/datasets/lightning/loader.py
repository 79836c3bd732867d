"""A loader whose position follows the Trainer that iterates over it."""

import secrets
import weakref
from collections.abc import Iterable, Iterator, Mapping
from operator import length_hint
from typing import Any

lazy import pytorch_lightning as pl

from ocldata.datasets.lightning import adapter, combined, progress
from ocldata.datasets.lightning.evaluation import ExactLogging
from ocldata.datasets.lightning.namespaces import Callback
from ocldata.datasets.lightning.trainer import get_active_trainer, get_distributed_context, is_overfitting
from ocldata.errors import ConfigError, OcldataError
from ocldata.loading.loader import Loader
from ocldata.loading.state import EpochPosition
from ocldata.planning import ExecutionPlan


class _RepeatLoaderSetup(Callback):
    """Under FSDP, or from a `setup` hook, the training loader can be set up before the checkpoint is read."""

    def on_load_checkpoint(self, trainer: pl.Trainer, *arguments: Any) -> None:
        if trainer.state.fn == "fit":
            adapter.reset_train_dataloader(trainer)


class TrainerLoader(Loader):
    """Under a Trainer its position is derived from the Trainer's counters. Without one it is a plain `Loader`."""

    _trainer_reference: weakref.ref[pl.Trainer] | None = None
    _member: combined.Member | None = None
    _loaded_state: Mapping[str, Any] = frozendict()
    _open_iterator_count = 0

    def __iter__(self) -> Iterator[Any]:
        if trainer := adapter.find_calling_trainer():
            self._join_ranks(trainer)
            adapter.add_callback(trainer, ExactLogging())
            if any(loader is self for loader in adapter.get_train_loaders(trainer)):
                try:
                    self._attach_trainer(trainer)
                except OcldataError:
                    adapter.discard_data_fetcher(trainer)
                    raise
        return self._iterate_epoch()

    def state_dict(self) -> dict[str, Any]:
        if (trainer := self._trainer) is None:
            return super().state_dict()
        return self._member.save_state(trainer, self) if self._member else progress.save_state(trainer, self)

    def get_shared_state(self, loaders: Iterable[TrainerLoader]) -> dict[str, Any]:
        """The state of those `loaders` that share this one's state: just after the last batch that any delivered.

        An iterator that was abandoned before it overtook one that is still open does not count.
        """
        if self._trainer is not None:
            return self.state_dict()
        state, delivered = self.sampler, self.sampler.delivered
        open_loaders = [loader for loader in loaders if loader.sampler is state and loader._open_iterator_count]
        positions = [loader._delivered for loader in open_loaders if loader._delivered]
        if delivered.position and delivered is not state.resumed and delivered not in positions:
            delivered = max([*positions, delivered], key=lambda candidate: candidate.position)
        return self.create_state(delivered)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._loaded_state, self._trainer_reference = state, None

    @property
    def _trainer(self) -> pl.Trainer | None:
        return self._trainer_reference() if self._trainer_reference else None

    def _iterate_epoch(self) -> Iterator[Any]:
        if (trainer := get_active_trainer(self._trainer)) is None:
            self._trainer_reference = None
        elif self._member and self.sampler.resumed is not self.sampler.upcoming:
            if (start := self._member.find_start(trainer, self)) is None:
                return
            self._seek_position(start)
        elif not adapter.get_pending_loop_state(trainer):
            # Lightning has set the epoch too, but a callback may have started an iterator since.
            self.sampler.set_epoch(adapter.get_next_batch(trainer)[0])
        self._open_iterator_count += 1
        try:
            yield from super().__iter__()
        finally:
            self._open_iterator_count -= 1

    def _install_plan(self, plan: ExecutionPlan) -> None:
        if get_active_trainer(self._trainer) and plan.order.size != self.plan.order.size:
            raise ConfigError(
                f"An edited transform leaves {plan.order.size} training samples instead of {self.plan.order.size}, but"
                " the Trainer keeps the old length. Give it reload_dataloaders_every_n_epochs=1."
            )
        super()._install_plan(plan)

    def _seek_position(self, start: EpochPosition) -> None:
        self.sampler.upcoming, self.sampler.resumed = start, None

    def _attach_trainer(self, trainer: pl.Trainer) -> None:
        if is_overfitting(trainer) and (sampling := self.batch_sampler.get_signature()["the sampling"]) != "stored":
            raise ConfigError(
                f"overfit_batches needs the same batches in every epoch, but this loader's sampling is"
                f" '{sampling}'. Create it with shuffle_train=False and without Poisson sampling."
            )
        adapter.add_callback(trainer, _RepeatLoaderSetup())
        if trainer.train_dataloader is self:
            self._restore_single(trainer)
            self._member = None
        elif all(map(length_hint, adapter.get_train_loaders(trainer))):  # Without a length, Lightning prefetches.
            self._restore_combined(trainer)
        else:
            return
        self._loaded_state, self._trainer_reference = {}, weakref.ref(trainer)

    def _restore_single(self, trainer: pl.Trainer) -> None:
        states = adapter.get_pending_loader_states(trainer)
        if states and progress.ACCUMULATED_COUNT_KEY in states[0]:
            self.load_state_dict(states[0])
        if trainer.ckpt_path is None:
            self.sampler.discard_resumed()
        elif progress.ACCUMULATED_COUNT_KEY in self._loaded_state:
            progress.resume_training(trainer, self, self._loaded_state[progress.ACCUMULATED_COUNT_KEY])

    def _restore_combined(self, trainer: pl.Trainer) -> None:
        """The first of the combined loaders restores all of them."""
        loaders = [loader for loader in adapter.get_train_loaders(trainer) if isinstance(loader, TrainerLoader)]
        self._member = combined.create_members(trainer, loaders)[loaders.index(self)]
        if trainer.ckpt_path is None:
            combined.discard_checkpoint(trainer)
            return
        states = adapter.get_pending_loader_states(trainer) or [loader._loaded_state for loader in loaders]
        states = [state for state in states if combined.COMBINED_KEY in state]
        if self is loaders[0] and len(states) == len(loaders):
            for loader, state in zip(loaders, states, strict=True):
                loader.load_state_dict(state)
                loader._seek_position(EpochPosition(state["epoch"]))
            combined.resume_training(trainer, loaders, states)

    def _join_ranks(self, trainer: pl.Trainer) -> None:
        ranks, expected = self.batch_sampler.context, get_distributed_context(trainer)
        if (ranks.rank, ranks.world_size) != (expected.rank, expected.world_size):
            raise ConfigError(
                f"This loader was created for rank {ranks.rank} of {ranks.world_size}, but the Trainer runs it as rank"
                f" {expected.rank} of {expected.world_size}. Give the Trainer the datamodule, not its loaders."
            )
        is_unseeded = self.batch_sampler.name == "poisson" and self.spec.options.seed is None
        if is_unseeded and ranks.world_size < trainer.world_size:
            # Tensor-parallel ranks must draw the same samples. The seed is never saved.
            self.spec.options.seed = trainer.strategy.broadcast(secrets.randbits(63))
