"""The `batches` stage: collate a request's samples, and apply the batch transforms."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ocldata.collate import Collate, Pad, Stack, collate_sparse
from ocldata.core.batch import ColumnBatch, ensure_writable_arrays
from ocldata.core.columns import DenseColumn
from ocldata.core.seeding import compute_splitmix64, derive_stream_key
from ocldata.errors import DataError, OcldataError, SampleError, is_fatal
from ocldata.execution.batches import create_empty_batch, materialize_columns
from ocldata.execution.calls import call_seeded, call_transform, format_exception_summary
from ocldata.execution.features import collate_around_requests
from ocldata.execution.runner import StageRunner
from ocldata.operators.chain import Node
from ocldata.operators.torchvision_adapter import apply_torchvision_to_arrays
from ocldata.sampling.batch_sampler import BatchRequest

_TEMPLATE_SIZE = 2


class CollatedBatch(NamedTuple):
    """A batch in the user's form, with the errors of its skipped samples and what its seeds derive from."""

    value: Any
    errors: Sequence[tuple[int, str]]
    epoch: int
    seed_counter: int

    def with_value(self, value: Any) -> CollatedBatch:
        return CollatedBatch(value, self.errors, self.epoch, self.seed_counter)  # A third of the time of `_replace`.


def is_builtin_collate(collate: Collate) -> bool:
    """Whether it is thread-safe and draws no random numbers."""
    return type(collate) in (Stack, Pad) or collate is collate_sparse


class Collator:
    """Runs the `batches` stage of the runner's plan."""

    def __init__(self, runner: StageRunner) -> None:
        self.runner, self.plan = runner, runner.plan
        self._nodes, self._collate_node = self.plan.get_stage("batches").nodes, Node(("collate",), self.plan.collate)

    def collate_request(self, samples: ColumnBatch, request: BatchRequest) -> CollatedBatch:
        if not len(samples):
            return CollatedBatch(self.create_empty_batch(), samples.errors, request.epoch, 0)
        counter = int(samples.sample_ids[0]) if request.batch_counter is None else request.batch_counter
        batch = CollatedBatch(None, samples.errors, request.epoch, counter)
        seed = None if is_builtin_collate(self.plan.collate) else self.derive_seed(batch, "collate")
        collate = partial(self.collate_samples, seed=seed)
        value = collate_around_requests(collate, samples) if self.plan.feature_stages else collate(samples)
        for node in self._nodes:
            value = self.apply_node(node, batch.with_value(value))
        return batch.with_value(value)

    def collate_samples(self, samples: ColumnBatch, seed: int | None = None) -> Any:
        collate = self.plan.collate
        if type(collate) in (Stack, Pad):
            return collate(_unshare_columns(samples))
        try:
            rows = list(map(ensure_writable_arrays, samples))
            with apply_torchvision_to_arrays():
                value = collate(rows) if seed is None else call_seeded(self._collate_node, collate, rows, seed)
        except OcldataError:
            raise
        except Exception as error:
            raise DataError(f"The collate failed: {format_exception_summary(error)}") from error
        return {**value, "batch_size": len(samples)} if type(value) is dict and "batch_size" not in value else value

    def apply_node(self, node: Node, batch: CollatedBatch) -> Any:
        """Apply a batch transform. The columns that it does not look at stay deferred."""
        value = materialize_columns(batch.value, node.transform.accessed_fields)
        try:
            return call_transform(node, value, self.derive_seed(batch, f"transform {node.name}"), batch.epoch)[0]
        except Exception as error:
            if is_fatal(error) or isinstance(error, MemoryError):
                raise
            raise SampleError(f"transform '{node.name}': {format_exception_summary(error)}") from error

    def create_empty_batch(self) -> Any:
        """Return a batch without samples. Only real samples can tell which fields it has."""
        for start in range(0, self.plan.order.size, _TEMPLATE_SIZE):
            request = BatchRequest(0, np.arange(start, min(start + _TEMPLATE_SIZE, self.plan.order.size)))
            if len(samples := self.runner.load_samples(request)):
                batch = self.collate_request(samples, request)
                for node in self.plan.get_stage("device").nodes:
                    batch = batch.with_value(self.apply_node(node, batch))
                return create_empty_batch(materialize_columns(batch.value), len(samples))
        raise DataError(f"Every sample was skipped. The last: {samples.errors[-1][1]}")

    def derive_seed(self, batch: CollatedBatch, purpose: str) -> int:
        key = derive_stream_key(self.plan.seed, batch.epoch, purpose)
        return int(compute_splitmix64(key, np.uint64(batch.seed_counter)))


def _unshare_columns(batch: ColumnBatch) -> ColumnBatch:
    """If an operator put one column into two fields, make the collate copy it."""
    if len(set(map(id, batch.columns.values()))) == len(batch.columns):
        return batch
    dense = {field: column for field, column in batch.columns.items() if isinstance(column, DenseColumn)}
    return batch.with_columns({field: replace(column, is_exclusive=False) for field, column in dense.items()})
