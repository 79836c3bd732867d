"""Packed rows as a source, whose samples come from the plan of the transforms before `PackSequences`."""

from collections.abc import Sequence

import numpy as np
import xxhash

from ocldata.core.batch import ColumnBatch
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import DataError, SampleError
from ocldata.execution.plan import ExecutionPlan
from ocldata.execution.runner import StageRunner
from ocldata.operators.base import Operator
from ocldata.sampling.batch_sampler import BatchRequest
from ocldata.sampling.bin_packing import pack_lengths
from ocldata.sources.base import Source
from ocldata.transforms.packing import PackSequences, join_keys, select_sequences

_HANDLE = "__packed_row__"


class PackedSource(Source):
    """Its rows are handles that `LoadPackedRows` resolves, so that the work runs in an executor that suits it.

    Args:
        plan: The plan of the samples.
        transform: Their packing.
        lengths: The length of each sample, or 0 to leave it out.
    """

    has_encoded_fields = shares_values = False

    def __init__(self, plan: ExecutionPlan, transform: PackSequences, lengths: np.ndarray) -> None:
        self.plan, self._transform, self._lengths, self._runner = plan, transform, lengths, StageRunner(plan)
        self.fields, self.lane_count = plan.source.fields, plan.source.lane_count
        shard_sizes = plan.source.shard_sizes  # If shards are fetched whole, a row stays within one.
        edges = plan.index.count_before(
            np.append(0, np.cumsum(len(plan.source) if shard_sizes is None else shard_sizes))
        )
        self._sample_ids, self._bounds, row_counts = pack_lengths(lengths, transform.length, np.unique(edges))
        self.shard_sizes = None if shard_sizes is None else row_counts
        digest = xxhash.xxh64_hexdigest(self._sample_ids.tobytes() + self._bounds.tobytes() + lengths.tobytes())
        self._signature = f"{plan.source.get_signature()} {plan.index.digest}, packed as {digest} in {transform.length}"

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def read_rows(self, rows: np.ndarray, fields: tuple[str, ...]) -> ColumnBatch:
        return ColumnBatch({_HANDLE: [(self, row) for row in rows.tolist()]})

    def load_rows(self, rows: np.ndarray) -> ColumnBatch:
        sample_ids, counts = self._get_sample_ids(rows)
        samples = self._runner.load_samples(BatchRequest(0, sample_ids))
        if samples.errors:
            raise SampleError(samples.errors[0][1])
        samples, lengths = select_sequences(samples, self._transform.fields)
        for row in np.flatnonzero(lengths != self._lengths[sample_ids])[:1]:
            location = self.plan.source.describe_row(int(self.plan.index.get_rows(sample_ids)[row]))
            raise DataError(
                f"{location} has length {lengths[row]}, but had"
                f" {self._lengths[sample_ids[row]]} when it was packed. The transforms before it must be deterministic."
            )
        return self._transform.join_rows(samples, lengths, counts)

    def infer_schema(self, fields: Sequence[str]) -> Schema:
        return {}

    def get_keys(self, rows: np.ndarray) -> list[str]:
        sample_ids, counts = self._get_sample_ids(rows)
        return join_keys(self.plan.source.get_keys(self.plan.index.get_rows(sample_ids)), counts)

    def describe_row(self, row: int) -> str:
        first = self.plan.index.get_rows(self._sample_ids[self._bounds[row] :][:1])
        return f"the packed row that begins with {self.plan.source.describe_row(int(first[0]))}"

    def get_signature(self) -> str:
        return self._signature

    def estimate_row_bytes(self, fields: Sequence[str]) -> int:
        return 8 * self._transform.length * len(self._transform.outputs)

    def prefetch(self, rows: np.ndarray) -> None:
        self._runner.prefetch_shards(BatchRequest(0, self._get_sample_ids(rows)[0]))

    def check_unchanged(self) -> None:
        self.plan.source.check_unchanged()

    def is_outdated(self) -> bool:
        return self.plan.source.is_outdated()

    def close(self) -> None:
        self._runner.clear_buffers()
        self.plan.source.close()

    def _get_sample_ids(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples of `rows`, and how many each has."""
        stops = self._bounds[rows + 1]
        counts = stops - self._bounds[rows]
        return self._sample_ids[np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts)], counts


def get_unpacked_plan(plan: ExecutionPlan) -> ExecutionPlan:
    """Return the plan of the samples before `PackSequences`, or `plan` if nothing is packed."""
    return plan.source.plan if isinstance(plan.source, PackedSource) else plan


class LoadPackedRows(Operator):
    """Stands for `PackSequences` and the transforms of `plan`, and has their traits."""

    mutates_input = is_worth_caching = False

    def __init__(self, plan: ExecutionPlan, transform: PackSequences) -> None:
        self._outputs, self._length = transform.outputs, transform.length
        nodes = [node for stage in plan.sample_stages for node in stage.nodes]
        self.uses_global_rng = any(node.uses_global_rng for node in nodes)
        self.completes_read = any(node.transform.completes_read for node in nodes)
        self.is_deterministic = not self.uses_global_rng
        self.releases_gil = plan.select_executor() != "processes"

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("__key__", *self._outputs)

    def infer_schema(self, schema: Schema) -> Schema:
        ids = FieldSpec(np.dtype(np.int64), (self._length,))
        return dict.fromkeys(self._outputs[:-2], FieldSpec()) | dict.fromkeys(self._outputs[-2:], ids)

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        sources, rows = zip(*batch[_HANDLE], strict=True)
        return sources[0].load_rows(np.array(rows))
