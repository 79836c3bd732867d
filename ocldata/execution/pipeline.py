"""A plan at work: its stages, connected through the executor that the plan selects."""

import os
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice, tee
from typing import Any

import torch

from ocldata.core.batch import ColumnBatch, concatenate_batches
from ocldata.core.dtypes import Dtypes
from ocldata.core.seeding import preserve_global_generators
from ocldata.execution.batches import is_empty_batch
from ocldata.execution.calls import isolate_rng_and_threads
from ocldata.execution.collation import CollatedBatch, Collator, is_builtin_collate
from ocldata.execution.executors import Executor, InlineExecutor, ThreadExecutor
from ocldata.execution.features import FeatureResolver
from ocldata.execution.plan import ExecutionPlan
from ocldata.execution.processes import ProcessExecutor
from ocldata.execution.runner import StageRunner
from ocldata.execution.threads import is_worker_thread
from ocldata.execution.transfer import DeviceTransfer
from ocldata.sampling.batch_sampler import BatchRequest


@dataclass
class _WorkerStages:
    """The stages that run in the executor. The result depends on the request alone."""

    collator: Collator
    stage_count: int
    collates: bool
    isolates: bool

    def __call__(self, request: BatchRequest) -> ColumnBatch | CollatedBatch:
        with isolate_rng_and_threads() if self.isolates else nullcontext():
            samples = self.collator.runner.load_samples(request, self.stage_count)
            if self.collates and not len(samples) and self.collator.plan.feature_stages:
                return CollatedBatch(None, samples.errors, request.epoch, 0)  # An empty batch needs the model's shapes.
            return self.collator.collate_request(samples, request) if self.collates else samples


class Pipeline:
    """Turns requests into samples or batches. It runs one stream of requests at a time.

    Attributes:
        executor_kind: The executor of the latest stream.
    """

    def __init__(self, plan: ExecutionPlan) -> None:
        self.plan, self.executor_kind = plan, plan.select_executor()
        self.collator = Collator(StageRunner(plan))
        self._device_nodes = plan.get_stage("device").nodes
        self._cast = DeviceTransfer(plan.dtypes, plan.device)
        # `dtypes` apply after the last transform.
        self._transfer = DeviceTransfer(Dtypes(), plan.device) if self._device_nodes else self._cast
        self._features = FeatureResolver(plan)
        plans = [plan, *(member for _, member in plan.iterate_source_plans())]
        nodes = [node for one in plans for stage in one.stages if stage.kind != "stream" for node in stage.nodes]
        is_thread_safe = all(node.is_indexable and node.runs_in_threads for node in nodes)
        self._has_user_code = not (is_thread_safe and is_builtin_collate(plan.collate))
        self._restarts_workers = any(getattr(node.transform, "completes_read", False) for node in nodes)
        self._executor: Executor | None = None
        self._executor_settings: tuple[str, bool] | None = None
        self._results: Generator[Any] | None = None
        self._process_id = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (self.plan,)

    def iterate_samples(self, requests: Iterator[BatchRequest]) -> Iterator[tuple[BatchRequest, ColumnBatch]]:
        """Yield each request with its samples after the sample stages."""
        executor, runner = self._start_executor(collates=False), self.collator.runner
        requests, queued = tee(self._prefetch_shards(requests))
        # Each process keeps to its own rows, whose expansions only its memory holds.
        part_count = executor.worker_count if self.executor_kind == "processes" and self.plan.shares_expansions else 1

        def partition(request: BatchRequest) -> list[BatchRequest]:
            workers = runner.get_rows(request) % part_count
            return [BatchRequest(request.epoch, request.sample_ids[workers == one]) for one in range(part_count)]

        parts = queued if part_count == 1 else (part for request in queued for part in partition(request))
        self._results = results = executor.map_ordered(parts)
        for request in requests:
            samples = concatenate_batches(list(islice(results, part_count)), request.sample_ids)
            if self.plan.worker_stage_count < len(self.plan.sample_stages) or self.plan.feature_stages:
                with preserve_global_generators():
                    samples = runner.resume_stages(samples, request)
            yield request, samples

    def iterate_batches(self, requests: Iterator[BatchRequest]) -> Iterator[CollatedBatch]:
        """Yield each request's batch, on the plan's device."""
        if self.plan.get_stage("batches").executor == "main":
            results = (self._collate_here(*pair) for pair in self.iterate_samples(requests))
        else:
            executor = self._start_executor(collates=True)
            results = self._results = executor.map_ordered(self._prefetch_shards(requests))
        return map(self._finish_transfer, results)

    def deliver_batch(self, value: Any) -> Any:
        """Move a batch that was computed elsewhere to the device."""
        return self._cast.finish(self._cast.start(value))

    def close(self) -> None:
        """Stop the workers. They start again with the next stream."""
        if os.getpid() != self._process_id:  # A forked worker may collect its copy of another loader.
            return
        if is_worker_thread():  # The garbage collector runs in any thread, and a worker would wait for itself.
            threading.Thread(target=self.close).start()
            return
        self._stop_results()
        self.collator.runner.clear_buffers()
        if (executor := self._executor) is not None:
            self._executor = self._executor_settings = None
            executor.close()

    def _stop_results(self) -> None:
        if self._results is not None and not self._results.gi_running:  # type: ignore[attr-defined]
            self._results.close()

    def _start_executor(self, collates: bool) -> Executor:
        self._stop_results()
        self._features.refresh_stores()
        self.executor_kind = kind = self.plan.select_executor()
        if self._executor is None or self._restarts_workers or self._executor_settings != (kind, collates):
            self.close()
            function = _WorkerStages(
                self.collator, self.plan.worker_stage_count, collates, kind == "inline" and self._has_user_code
            )
            executor_type: Any = {"inline": InlineExecutor, "threads": ThreadExecutor}.get(kind)
            if executor_type is None:
                executor_type = partial(ProcessExecutor, max_group_size=1 if self.plan.shares_expansions else 8)
            finalize = partial(_start_transfer, self._transfer, self._features)
            initialize = partial(_select_device, self.plan.device)
            self._executor = executor_type(function, self.plan.worker_count, finalize, initialize)
            self._executor_settings, self._process_id = (kind, collates), os.getpid()
        return self._executor

    def _prefetch_shards(self, requests: Iterator[BatchRequest]) -> Iterator[BatchRequest]:
        for request in requests:
            if self.plan.order.needs_prefetch:
                self.collator.runner.prefetch_shards(request)
                if request.upcoming_ids is not None:
                    self.collator.runner.prefetch_shards(BatchRequest(request.epoch, request.upcoming_ids))
            yield request

    def _collate_here(self, request: BatchRequest, samples: ColumnBatch) -> CollatedBatch:
        with isolate_rng_and_threads():
            batch = self.collator.collate_request(samples, request)
        return _start_transfer(self._transfer, self._features, batch)

    def _finish_transfer(self, batch: CollatedBatch) -> CollatedBatch:
        value = self._transfer.finish(batch.value)
        if value is None and self.plan.feature_stages:
            with preserve_global_generators():
                value = self._transfer.convert_batch(self.collator.create_empty_batch())
        batch = batch.with_value(self._features.resolve_batch(value, self._transfer.convert_batch))
        if not self._device_nodes:
            return batch
        for node in () if is_empty_batch(batch.value) else self._device_nodes:
            with ExitStack() as stack:
                if node.uses_global_rng:
                    stack.enter_context(isolate_rng_and_threads())
                    if self.plan.device.type == "cuda":
                        generator = torch.cuda.default_generators[self.plan.device.index]
                        stack.callback(generator.set_state, generator.get_state())
                        generator.manual_seed(self.collator.derive_seed(batch, f"transform {node.name}"))
                batch = batch.with_value(self.collator.apply_node(node, batch))
        return batch.with_value(self._cast.convert_batch(batch.value))


def _start_transfer(transfer: DeviceTransfer, features: FeatureResolver, result: Any) -> Any:
    if not isinstance(result, CollatedBatch):
        return result
    return result.with_value(transfer.start(features.read_stored(result.value)))


def _select_device(device: torch.device) -> None:
    """A new thread's current GPU is 0, on which every rank would create a context."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
