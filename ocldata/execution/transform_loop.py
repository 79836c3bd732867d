"""The one loop that applies transforms to a `ColumnBatch`: seeds, error context and timing."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ocldata.core.batch import ColumnBatch, Sample, concatenate_batches, copy_sample
from ocldata.core.seeding import compute_sample_seeds, derive_stream_keys
from ocldata.errors import OcldataError, SampleError, format_field_names, is_fatal, is_resource_error
from ocldata.execution.calls import call_transform, format_exception_summary, serialize_user_code
from ocldata.execution.plan import ExecutionPlan
from ocldata.operators.chain import Node


@dataclass
class TransformLoop:
    """Applies transforms for one request.

    Args:
        plan: The plan of one source.
        epoch: The epoch from which seeds are derived.
        timings: If given, receives the seconds spent under each name.
        errors: Receives the ids and messages of skipped samples.
    """

    plan: ExecutionPlan
    epoch: int
    timings: Counter[str] | None = None
    errors: list[tuple[int, str]] = field(default_factory=list)

    def run_nodes(self, nodes: Sequence[Node], batch: ColumnBatch, sizes: list[int] | None = None) -> ColumnBatch:
        """Return `batch` after `nodes`, without the rows that were skipped. `sizes` receives each output's bytes."""
        for node in nodes:
            if not len(batch):
                break
            with nullcontext() if node.runs_in_threads else serialize_user_code():
                name = "decode" if node.decodes else node.name
                batch = self.call_timed(name, self._apply_node, node, batch)
            if sizes is not None:
                sizes.append(batch.nbytes)
        return batch

    def call_timed(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.timings is None:
            return function(*arguments)
        start, result = time.perf_counter(), function(*arguments)
        self.timings[name] += time.perf_counter() - start  # type: ignore[assignment]
        return result

    def report_error(self, sample_id: int, node: Node, error: Exception, is_field_missing: bool = False) -> None:
        """Raise `error` with its shard, key and transform, or record it if it may be skipped."""
        if is_resource_error(error):
            raise error
        source = self.plan.source
        location = source.describe_row(int(self.plan.index.get_rows(np.array([sample_id]))[0]))
        location += "" if node.decodes else f": transform '{node.name}'"
        stored = f"; stored fields: {format_field_names(source.fields)}" if is_field_missing else ""
        message = f"{location}: {format_exception_summary(error)}{stored}"
        if is_fatal(error) or self.plan.options.on_error == "raise":
            raise (type(error) if isinstance(error, OcldataError) else SampleError)(message) from error
        self.errors.append((sample_id, message))

    def _apply_node(self, node: Node, batch: ColumnBatch) -> ColumnBatch:
        seeds = self._derive_seeds(node, batch.sample_ids)
        if node.is_batched:
            return self._apply_to_columns(node, batch, seeds[0] if len(seeds) == 1 else seeds)
        samples: list[Sample] = []
        sample_ids: list[int] = []
        for sample_id, sample, seed in zip(batch.sample_ids.tolist(), batch, seeds[0].tolist(), strict=True):
            is_field_missing = not all(map(sample.__contains__, node.transform.required_fields))
            try:
                outputs = self._label_outputs(node, sample_id, call_transform(node, sample, seed, self.epoch))
            except Exception as error:
                self.report_error(sample_id, node, error, is_field_missing)
            else:
                sample_ids += outputs.keys()
                samples += outputs.values()
        is_complete = not node.is_expansion and len(samples) == len(batch)
        return ColumnBatch.from_samples(samples, batch.sample_ids if is_complete else np.array(sample_ids, np.int64))

    def _derive_seeds(self, node: Node, sample_ids: np.ndarray) -> np.ndarray:
        if node.seed_nodes:  # Before an expansion, all draws of a sample share their seeds.
            ids = (sample_ids, self.plan.index.remove_draws(sample_ids))
            return np.array([self._derive_seeds(one, ids[one.depth < node.depth])[0] for one in node.seed_nodes])
        if node.transform.is_deterministic:
            return np.zeros((len(node.keys), len(sample_ids)), np.uint64)
        keys = derive_stream_keys(self.plan.seed, self.epoch, "transform ", node.keys, self.plan.stream_suffix)
        return compute_sample_seeds(keys, self.plan.index.get_seed_counters(sample_ids, node.depth))

    def _apply_to_columns(self, node: Node, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        operator, argument = node.transform, batch
        try:
            operator.check_fields(batch.columns)
            if operator.mutates_input:
                argument = ColumnBatch.from_samples(list(map(copy_sample, batch)), batch.sample_ids)
            result = operator.apply_batch(argument, seeds)
            if not isinstance(result, ColumnBatch) or len(result) != len(batch):
                raise TypeError(f"apply_batch must return a ColumnBatch of {len(batch)} rows")
            result.sample_ids = batch.sample_ids
            return result
        except Exception as error:
            if len(batch) == 1:
                is_field_missing = not all(map(batch.__contains__, operator.required_fields))
                self.report_error(int(batch.sample_ids[0]), node, error, is_field_missing)
                return ColumnBatch({})
        rows = np.arange(len(batch))[:, None]
        return concatenate_batches([self._apply_to_columns(node, batch.take(row), seeds[..., row]) for row in rows])

    def _label_outputs(self, node: Node, sample_id: int, outputs: list[Sample]) -> dict[int, Sample]:
        if not node.is_expansion:
            if not isinstance(outputs[0], dict):
                raise SampleError(f"it returned {type(outputs[0]).__name__}; expected a dict")
            return {sample_id: outputs[0]}
        children = self.plan.index.get_children(sample_id, node.depth)
        if max(children) >= len(outputs):
            raise SampleError(f"it returned {len(outputs)} samples; expected {max(children) + 1} from `count(shape)`")
        return {child_id: outputs[position] for position, child_id in children.items()}
