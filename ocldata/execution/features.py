"""`ModelFeatures` in a plan: workers replace the features by requests, which the training thread resolves.

Requests are resolved in a `features` stage if a later step needs their values. Otherwise they pass the collate, and a
batch that the store holds is read and transferred ahead of time, like any other field.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ocldata.cache.features import FeatureStore
from ocldata.cache.fingerprints import compute_fingerprint
from ocldata.collate import Pad, Stack
from ocldata.core.batch import ColumnBatch, copy_value
from ocldata.core.columns import Column, DeferredColumn, ObjectColumn, RaggedColumn
from ocldata.core.schema import Schema
from ocldata.execution.batches import CPU
from ocldata.execution.feature_extractor import FeatureExtractor, FeatureRequest
from ocldata.execution.plan import ExecutionPlan
from ocldata.sampling.index import SampleIndex
from ocldata.transforms.builtin import BuiltinOperator
from ocldata.transforms.model_features import ModelFeatures


class RequestFeatures(BuiltinOperator):
    """Puts a `FeatureRequest` into the output field. It does not refer to the module.

    Args:
        transform: Names the fields.
        name: The extractor's name.
        index: Numbers the samples, by row unless rows are expanded.
        flips: The flips before it, whose seeds it gets before its own.
        hashes_inputs: Whether the input may depend on more than the entry's key.
    """

    random = True

    def __init__(
        self, transform: ModelFeatures, name: str, index: SampleIndex, flips: Sequence[Any], hashes_inputs: bool
    ) -> None:
        self.fields, self.output_field = transform.fields, transform.output_field
        self.name, self.index, self.flips = name, replace(index, has_draws=True), flips
        self.hashes_inputs = hashes_inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output_field,)

    def infer_schema(self, schema: Schema) -> Schema:
        return schema

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        inputs: Column = batch[self.fields[0]]
        if not isinstance(inputs, DeferredColumn | RaggedColumn):  # A later step may write into its values.
            inputs = ObjectColumn(list(map(copy_value, inputs)))
        slots = (self.index.remove_draws if self.index.parts else self.index.get_rows)(batch.sample_ids)
        *flip_seeds, own_seeds = np.atleast_2d(seeds)
        for flip, one in zip(self.flips, flip_seeds, strict=True):
            slots = 2 * slots + flip.draw_flips(one)
        digests = list(map(_hash_input, inputs)) if self.hashes_inputs else [0] * len(batch)
        rows = zip(slots.tolist(), digests, own_seeds.tolist(), strict=True)
        requests = [FeatureRequest(self.name, *values, inputs, row) for row, values in enumerate(rows)]
        return batch.with_columns({self.output_field: requests})


class ResolveFeatures(BuiltinOperator):
    """Replaces the requests by tensors on the CPU, if no `Select` has dropped them."""

    def __init__(self, name: str, extractor: FeatureExtractor) -> None:
        self.name, self.extractor = name, extractor

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.extractor.transform.outputs

    def infer_schema(self, schema: Schema) -> Schema:
        return self.extractor.transform.infer_schema(schema)

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        if (field := self.outputs[0]) not in batch:
            return batch
        rows = self.extractor.extract_rows(list(batch[field]), CPU)
        return batch.with_columns({field: torch.stack(rows) if _have_one_shape(rows) else [r.clone() for r in rows]})


class PendingFeatures(NamedTuple):
    """A collated batch's requests. `stored` has the features that were read from `stores`, if those had them all."""

    requests: Column  # Not a list, whose items the transfer would visit.
    stores: dict[str, FeatureStore | None] | None = None
    stored: torch.Tensor | None = None


def collate_around_requests(collate: Callable[[ColumnBatch], Any], samples: ColumnBatch) -> Any:
    """Return `collate(samples)`, in which each column of requests is `PendingFeatures`."""
    pending = {
        field: PendingFeatures(column)
        for field, column in samples.columns.items()
        if type(column) is ObjectColumn and type(column.values[0]) is FeatureRequest
    }
    if not pending:
        return collate(samples)
    others = {field: column for field, column in samples.columns.items() if field not in pending}
    return dict.fromkeys(samples.columns) | collate(ColumnBatch(others, samples.sample_ids)) | pending


class FeatureResolver:
    """Resolves the `PendingFeatures` in a plan's batches. `read_stored` runs in any thread of the training process."""

    def __init__(self, plan: ExecutionPlan) -> None:
        operators = [node.transform for stage in plan.feature_stages for node in stage.nodes]
        self.extractors = {one.name: one.extractor for one in operators if isinstance(one, ResolveFeatures)}
        self._device, self._collate = plan.device, Pad() if type(plan.collate) is Pad else Stack()

    def refresh_stores(self) -> None:
        for extractor in self.extractors.values():
            extractor.refresh_store()

    def read_stored(self, batch: Any) -> Any:
        return self._map_pending(batch, self._read_field)

    def resolve_batch(self, batch: Any, convert: Callable[[Any], Any]) -> Any:
        """`convert` moves and casts a batch, as has been done with the stored features."""

        def resolve_field(field: str, pending: PendingFeatures) -> torch.Tensor:
            for name in (stores := pending.stores or {}):
                self.extractors[name].check_weights()
            if pending.stored is not None and all(self.extractors[name].store is stores[name] for name in stores):
                return pending.stored
            rows: dict[int, torch.Tensor] = {}
            for name, group in _group_requests(pending.requests).items():
                found = self.extractors[name].extract_rows(list(group.values()), self._device)
                rows.update(zip(group, found, strict=True))
            ordered = [rows[index] for index in range(len(rows))]
            stack = (
                torch.stack(ordered)
                if _have_one_shape(ordered)
                else self._collate([{field: r} for r in ordered])[field]
            )
            return convert({field: stack})[field]

        return self._map_pending(batch, resolve_field)

    def _read_field(self, field: str, pending: PendingFeatures) -> PendingFeatures:
        groups = _group_requests(pending.requests)
        found = {name: self.extractors[name].read_stored(list(group.values())) for name, group in groups.items()}
        stacks: list[Any] = [stack for _, stack in found.values()]
        if any(stack is None for stack in stacks) or not _have_one_shape([stack[0] for stack in stacks]):
            return pending
        order = np.argsort([index for group in groups.values() for index in group])
        stored = stacks[0] if len(stacks) == 1 else torch.cat(stacks)[order]
        return PendingFeatures(pending.requests, {name: store for name, (store, _) in found.items()}, stored)

    def _map_pending(self, batch: Any, function: Callable[[str, PendingFeatures], Any]) -> Any:
        if not self.extractors or type(batch) is not dict:
            return batch
        return batch | {field: function(field, one) for field, one in batch.items() if type(one) is PendingFeatures}


def _group_requests(requests: Column) -> dict[str, dict[int, FeatureRequest]]:
    groups: dict[str, dict[int, FeatureRequest]] = defaultdict(dict)
    for index, request in enumerate(requests):
        groups[request.extractor_name][index] = request
    return groups


def _have_one_shape(rows: Sequence[torch.Tensor]) -> bool:
    return len({(row.shape, row.dtype) for row in rows}) == 1


def _hash_input(value: Any) -> int:
    return int(str(compute_fingerprint(value) or 0)[:15], 16)
