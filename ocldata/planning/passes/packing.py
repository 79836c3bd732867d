"""Split a chain at `PackSequences`: one plan loads samples, and another starts from the packed rows."""

import copy
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np

from ocldata.cache.fingerprints import compute_fingerprint
from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import RaggedColumn
from ocldata.errors import ConfigError, DataError
from ocldata.execution.packing import LoadPackedRows, PackedSource, get_unpacked_plan
from ocldata.execution.plan import ExecutionPlan
from ocldata.execution.transform_loop import TransformLoop
from ocldata.operators.base import Filter
from ocldata.operators.chain import Node
from ocldata.options import FIELD_SAMPLINGS
from ocldata.planning.passes.indexing import Probe, scan_samples
from ocldata.planning.passes.placement import assign_executors
from ocldata.sampling.index import SampleIndex
from ocldata.transforms.packing import PackSequences, select_sequences

CompileSource = Callable[[ExecutionPlan, ExecutionPlan | None], ExecutionPlan]


def compile_packing(
    plan: ExecutionPlan, previous: ExecutionPlan | None, compile_source: CompileSource, is_training: bool
) -> ExecutionPlan:
    """Return `compile_source(plan, previous)`, or the plan of the packed rows if a transform packs them."""
    nodes, inner = plan.transforms, previous and get_unpacked_plan(previous)
    cut = next((position for position, node in enumerate(nodes) if not node.is_indexable), None)
    if cut is None or type(nodes[cut].transform).__call__ is not PackSequences.__call__:
        return compile_source(plan, previous if inner is previous else None)
    node, transform = nodes[cut], copy.copy(nodes[cut].transform)
    if is_training and plan.options.sampling in FIELD_SAMPLINGS:
        raise ConfigError(f"sampling: {plan.options.sampling} cannot be combined with PackSequences ('{node.name}').")
    source = plan.source
    if not source.identity and not all(isinstance(one.transform, Filter) for one in nodes[:cut]):
        source = copy.copy(source)
        source.identity = source.version  # Tokenizing costs more than the cache, even if reading does not.
    probe = replace(node, transform=_SelectSequences(transform.fields))
    samples = assign_executors(compile_source(replace(plan, source=source, transforms=(*nodes[:cut], probe)), inner))
    lengths, skipped = _scan_lengths(samples, node)
    packed = PackedSource(samples, transform, lengths)
    loading = replace(node, transform=LoadPackedRows(samples, transform))
    plan = replace(plan, source=packed, index=SampleIndex(len(packed)), transforms=(loading, *nodes[cut + 1 :]))
    plan = compile_source(plan, None)
    steps = ", ".join(one.name for stage in samples.sample_stages for one in stage.nodes if one.keys != node.keys)
    summary = (
        f"{node.name} packs {np.count_nonzero(lengths):,} samples into {len(packed):,} rows that are"
        f" {lengths.sum() / len(packed) / transform.length:.1%} full. It reads them{f' through {steps}' * bool(steps)}"
        f" from the {'cache' if any(stage.store for stage in samples.stages) else 'source'}."
    )
    reasons = (summary, *(reason for reason in plan.reasons if "cache" not in reason), *samples.reasons)
    return replace(plan, reasons=reasons, skipped=(*samples.skipped, *skipped, *plan.skipped))


def _scan_lengths(plan: ExecutionPlan, node: Node) -> tuple[np.ndarray, list[str]]:
    """Return each sample's length, which is 0 if it is skipped, and the errors of those. This fills the cache."""
    earlier = [one for one in plan.transforms[:-1] if not isinstance(one.transform, Filter)]
    suspects = [one for one in earlier if one.transform.random] or [
        one for one in earlier if not one.transform.is_deterministic
    ]
    error = ConfigError(
        f"PackSequences ('{node.name}') assigns samples to rows once, but transform"
        f" {' or '.join(repr(one.name) for one in suspects)} before it is random. Move random transforms after it."
    )
    if plan.streaming_node or any(one.transform.random for one in suspects):
        raise error
    lengths, loop, transform = np.zeros(plan.index.size, np.int64), TransformLoop(plan, 0), node.transform
    # Users' functions do not declare whether they are random, so their results are compared between two epochs.
    with closing(scan_samples(plan, node.name, (0, 1) if suspects else (0,))) as scan:
        for batch, *repeats in scan:
            if repeats and compute_fingerprint(list(batch)) != compute_fingerprint(list(repeats[0])):
                raise error
            loop.errors += batch.errors
            if not len(batch):
                continue
            column = batch[transform.fields[0]]
            found = column.shapes[:, 0] if isinstance(column, RaggedColumn) else np.array(list(map(len, column)))
            for row in np.flatnonzero(found > transform.length).tolist():
                (key,) = batch["__key__"].take(np.array([row])) if "__key__" in batch else [None]
                loop.report_error(int(batch.sample_ids[row]), node, transform.create_length_error(key, found[row]))
            lengths[batch.sample_ids] = found * (found <= transform.length)
    if not lengths.any():
        cause = f" The first skipped: {loop.errors[0][1]}" if loop.errors else ""
        raise DataError(f"PackSequences ('{node.name}') got only empty or skipped samples.{cause}")
    return lengths, [message for _, message in loop.errors]


class _SelectSequences(Probe):
    """Turns lists into arrays, which the cache returns without visiting each sample."""

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        return select_sequences(batch, self.fields, promotes=False)[0]
