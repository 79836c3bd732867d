"""The loader: one position, counted at delivery, over a pure function from positions to batches."""

import logging
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import torch

from ocldata.cache.fingerprints import compute_state_digest
from ocldata.core import buffers
from ocldata.core.batch import Sample, ensure_writable_arrays
from ocldata.errors import ConfigError, DataError
from ocldata.execution.packing import get_unpacked_plan
from ocldata.execution.pipeline import Pipeline
from ocldata.execution.streaming import SampleStream
from ocldata.loading.state import EpochPosition, LoaderState
from ocldata.planning import DatasetSpec, ExecutionPlan, compile_plan
from ocldata.planning.passes.caching import has_stale_store
from ocldata.sampling.batch_sampler import BatchSampler
from ocldata.sampling.order import WINDOW_KEY

log = logging.getLogger(__name__)

STATE_VERSION = 1


class Loader:
    """An iterable of batches, made by `build_loader`. Each iterator is the next epoch.

    Args:
        spec: The split.
        plan: Its plan. It is compiled again at the start of an epoch if a transform was edited.
        create_sampler: Returns the batch sampler for a plan.
        state: The position, which other loaders of the split may share.

    Attributes:
        wait_seconds: The time that the caller has waited for batches.
        skipped: The number of bad samples that were left out.
    """

    def __init__(
        self,
        spec: DatasetSpec,
        plan: ExecutionPlan,
        create_sampler: Callable[[ExecutionPlan], BatchSampler],
        state: LoaderState,
    ) -> None:
        self.spec, self._create_sampler = spec, create_sampler
        self.sampler = state  # Lightning looks for `set_epoch` under this name.
        self.wait_seconds, self.skipped = 0.0, 0
        self._iterator_token: object = None
        self._delivered: EpochPosition | None = None  # By its own iterator. Another loader may move `sampler`.
        self._close_pipeline: Callable[[], None] = lambda: None
        self._install_plan(plan)
        for message in plan.skipped:
            self._report_skipped(message)

    def __len__(self) -> int:
        if node := self.plan.streaming_node:
            raise TypeError(
                f"len(loader) is undefined: transform '{node.name}' ({type(node.transform).__name__}) runs on a stream."
                " Use Map, Step, or a Filter on values that are not random."
            )
        if self._iterator_token is None:  # Between epochs, an edited Filter may have changed it.
            self._refresh_plan()
        return self.batch_sampler.count_steps()

    def __repr__(self) -> str:
        length = "no length" if self.plan.streaming_node else f"{self.batch_sampler.count_steps():,} batches"
        epoch, position = self._delivered or self.sampler.delivered
        return (
            f"<{type(self).__name__}: {self.spec.split} split, {length}, batch_size={self.batch_size},"
            f" executor={self.pipeline.executor_kind}, device={self.device}, at epoch {epoch}, position {position}>"
        )

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that an iterator which is never used, like Lightning's first, changes nothing.
        state, start_time = self.sampler, time.perf_counter()
        with self._open_iterator() as token:
            epoch, position = self._delivered = state.start_epoch()
            seed_epoch, is_streamed = self._get_seed_epoch(epoch), self.plan.streaming_node
            for batch in self._stream_batches(seed_epoch) if is_streamed else self._load_batches(seed_epoch, position):
                position = self.batch_sampler.advance(position, 1)
                state.delivered = self._delivered = EpochPosition(epoch, position)
                state.steps_taken += 1
                self.wait_seconds += time.perf_counter() - start_time
                yield batch
                del batch  # So that its memory can be reused for the next.
                start_time = time.perf_counter()
                if self._iterator_token is not token:
                    raise RuntimeError("This iterator was ended by a newer iterator of the same loader, or by close().")
        state.delivered, state.resumed, self._delivered = EpochPosition(epoch + 1), None, None

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _iterator_token=None)
        self._close_pipeline = weakref.finalize(self, self.pipeline.close)

    def iterate_samples(self) -> Iterator[Sample]:
        """Yield one epoch of this rank's samples, before collating."""
        with self._open_iterator(), closing(self.pipeline):
            epoch = self._get_seed_epoch(self.sampler.start_epoch().epoch)
            stream = self._create_stream(epoch)
            samples = stream.transform_samples(self._load_samples(epoch))
            is_streamed = bool(self.plan.get_stage("stream").nodes)
            yield from map(ensure_writable_arrays, stream.isolate_generators(samples) if is_streamed else samples)

    @property
    def batch_size(self) -> int:
        """The number of samples per rank."""
        return self.batch_sampler.global_batch_size // self.batch_sampler.context.world_size

    @property
    def device(self) -> torch.device:
        return self.plan.device

    @property
    def sample_rate(self) -> float:
        """The probability that a given sample is in a given step's global batch."""
        return self.batch_sampler.global_batch_size / self.plan.order.size

    @property
    def steps_taken(self) -> int:
        """The batches delivered in all epochs so far, empty ones included, for a privacy accountant."""
        return self.sampler.steps_taken

    def state_dict(self) -> dict[str, Any]:
        return self.create_state(self._delivered or self.sampler.delivered)

    def create_state(self, position: EpochPosition) -> dict[str, Any]:
        """Return the state that resumes at `position`."""
        state = {"version": STATE_VERSION, **self._normalize_position(position)._asdict(), "steps": self.steps_taken}
        state |= self.batch_sampler.get_state(position.epoch)
        return state | {"data": self.plan.order.get_signature(), "order": self.batch_sampler.get_signature()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise DataError(f"This ocldata reads loader states of version {STATE_VERSION}, not {state.get('version')}.")
        position = EpochPosition(state["epoch"], state["position"])
        saved, current = dict(state["data"]), self.plan.order.get_signature()
        if position.position or not self.batch_sampler.may_change_between_epochs:
            saved, current = saved | state["order"], current | self.batch_sampler.get_signature()
            current |= {name: None for name in state["order"] if name not in current}
        else:
            current.pop(WINDOW_KEY, None)
        for name, value in current.items():
            if saved.get(name) != value:
                raise DataError(
                    f"Cannot resume: {name} changed, from {saved.get(name)} to {value}. To start a new run from the"
                    " checkpoint's weights, give ocldata.train load_weights instead of load_checkpoint."
                )
        if position.position and (node := self.plan.streaming_node):
            raise ConfigError(
                f"Cannot resume in the middle of an epoch, because transform '{node.name}' runs on a stream."
                " Use a checkpoint from the end of an epoch."
            )
        self.sampler.restored_state.clear()
        self.sampler.restored_state.update(state if position.position else {})
        self.sampler.restore_position(self._normalize_position(position))
        self.sampler.steps_taken, self._delivered = state["steps"], None

    def close(self) -> None:
        """Stop the workers and free their memory. The next iterator starts them again."""
        self._iterator_token = None
        self.pipeline.close()
        for _, plan in self.plan.iterate_source_plans():
            plan.source.close()
        buffers.release_unused()

    @contextmanager
    def _open_iterator(self) -> Iterator[object]:
        """End any other iterator, apply the changes since the last epoch, and yield the new iterator's token."""
        self._iterator_token = None
        for _, plan in self.plan.iterate_source_plans():
            plan.source.check_unchanged()
        self._refresh_plan()
        if any(has_stale_store(get_unpacked_plan(plan)) for _, plan in self.plan.iterate_source_plans()):
            self._install_plan(compile_plan(self.spec, self.plan.worker_count, self.plan.device))
        self._iterator_token = token = object()
        try:
            yield token
        finally:
            if self._iterator_token is token:
                self._iterator_token = None

    def _install_plan(self, plan: ExecutionPlan) -> None:
        self.batch_sampler = self._create_sampler(plan)
        self.plan, self._digest = plan, compute_state_digest(list(self.spec.iterate_user_objects()))
        self.pipeline = Pipeline(self.plan)
        self._close_pipeline()
        self._close_pipeline = weakref.finalize(self, self.pipeline.close)

    def _refresh_plan(self) -> None:
        if compute_state_digest(list(self.spec.iterate_user_objects())) != self._digest:
            self._install_plan(compile_plan(self.spec, self.plan.worker_count, self.plan.device, previous=self.plan))

    def _get_seed_epoch(self, epoch: int) -> int:
        """Evaluation draws the same numbers in every epoch, so that its scores can be compared."""
        return epoch if self.spec.split == "train" else 0

    def _normalize_position(self, position: EpochPosition) -> EpochPosition:
        """Return the start of the next epoch for a position at the end of one."""
        is_end = not self.plan.streaming_node and not self.batch_sampler.count_steps(position.position)
        return EpochPosition(position.epoch + 1) if is_end else position

    def _load_batches(self, epoch: int, position: int) -> Iterator[Any]:
        for batch in self.pipeline.iterate_batches(self.batch_sampler.iterate_requests(epoch, position)):
            for _, message in batch.errors:
                self._report_skipped(message)
            yield batch.value
            del batch

    def _load_samples(self, epoch: int) -> Iterator[Sample]:
        requests = replace(self.batch_sampler, drop_last=False).iterate_requests(epoch, 0)
        for _, samples in self.pipeline.iterate_samples(requests):
            for _, message in samples.errors:
                self._report_skipped(message)
            yield from samples

    def _stream_batches(self, epoch: int) -> Iterator[Any]:
        stream = self._create_stream(epoch)
        batches = stream.collate_batches(self._load_samples(epoch), self.batch_size, self.batch_sampler.drop_last)
        batches = stream.synchronize_ranks(stream.isolate_generators(batches), drain=self.spec.split != "train")
        return map(self.pipeline.deliver_batch, batches)

    def _create_stream(self, epoch: int) -> SampleStream:
        return SampleStream(self.pipeline.collator, epoch, self.batch_sampler.context, self._report_skipped)

    def _report_skipped(self, message: str) -> None:
        self.skipped += 1
        log.warning("Skipped a bad sample (%d so far): %s", self.skipped, message)
