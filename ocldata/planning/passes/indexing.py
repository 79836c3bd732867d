"""Evaluate filters and expansion counts before the first epoch, so that the length is exact."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ocldata.cache.fingerprints import compute_fingerprint, compute_state_digest
from ocldata.core.batch import ColumnBatch, Sample, ensure_writable_arrays
from ocldata.core.columns import MISSING
from ocldata.errors import ConfigError, DataError
from ocldata.execution.batches import CPU
from ocldata.execution.calls import find_generators, isolate_rng_and_threads, serialize_generator_states
from ocldata.execution.pipeline import Pipeline
from ocldata.execution.plan import ExecutionPlan, Stage
from ocldata.execution.transform_loop import TransformLoop
from ocldata.operators.base import Filter, Operator, Step
from ocldata.operators.chain import Node
from ocldata.planning.passes.placement import assign_executors
from ocldata.sampling.batch_sampler import BatchRequest
from ocldata.sources.base import match_stored_fields

Optimize = Callable[[ExecutionPlan], ExecutionPlan]

_SCAN_BATCH_SIZES = 64, 4096  # The minimum and the maximum.
_SCAN_BYTES, _MIN_SCAN_BATCHES = 2**22, 64


def resolve_index(plan: ExecutionPlan, optimize: Optimize, previous: ExecutionPlan | None) -> ExecutionPlan:
    """Set the index, and divide the sample transforms into an indexed stage and a streaming one."""
    nodes = [node for node in plan.transforms if not node.transform.is_batch_transform]
    stream_start = next((position for position, node in enumerate(nodes) if not node.is_indexable), len(nodes))
    last = max((position for position in range(stream_start) if not nodes[position].is_one_to_one), default=-1)
    deciding = [(node.keys, node.transform) for node in nodes[: last + 1]]
    known = previous if previous and previous.index_digest == compute_state_digest(deciding) else None
    indexed: list[Node] = []
    reasons: tuple[str, ...] = ()
    for position, node in enumerate(nodes[:stream_start]):
        node = replace(node, depth=sum(earlier.is_expansion for earlier in indexed))
        if not node.is_one_to_one:
            if known:
                resolved = None if known.streaming_node and known.streaming_node.keys == node.keys else known
            else:
                resolved = _resolve_node(plan, indexed, node, optimize)
            if resolved is None:
                stream_start, reasons = position, (f"{node.name} is streamed: it depends on a random transform.",)
                break
            plan = replace(plan, index=resolved.index, skipped=resolved.skipped)
        if not isinstance(node.transform, Filter):
            indexed.append(node)
        elif not all(n.transform.is_deterministic for n in find_dependencies(indexed, node.transform.fields)):
            indexed.append(replace(node, transform=_RecheckFilter(node.transform)))
    stages = [Stage("samples", tuple(indexed))]
    if streamed := tuple(nodes[stream_start:]):
        stages.append(Stage("stream", streamed))
        reasons = reasons or (f"{streamed[0].name} is a streaming transform, so the loader has no length.",)
    index = known.index if known else plan.index
    return replace(
        plan, index=index, stages=tuple(stages), reasons=reasons, index_digest=compute_state_digest(deciding)
    )


def _resolve_node(plan: ExecutionPlan, earlier: Sequence[Node], node: Node, optimize: Optimize) -> ExecutionPlan | None:
    """Return the plan with the index after `node`, or None if that may differ between epochs."""
    operator, index = node.transform, plan.index
    if not index.size:
        return plan
    if node.is_expansion and operator.fixed_count is not None:
        return replace(plan, index=index.expand(np.full(index.size, operator.fixed_count)))
    fields = operator.fields[:1] if node.is_expansion else operator.fields
    dependencies = find_dependencies(earlier, fields)
    if not node.is_expansion and any(one.transform.random for one in find_dependencies(earlier, fields, False)):
        return None
    if not any(one.transform.may_write_any_field for one in dependencies):
        declared = {*fields, *(field for one in dependencies for field in one.transform.fields)}
        plan_fields = match_stored_fields(plan.fields, declared)
    else:
        plan_fields = plan.fields
    probe = replace(node, transform=_SelectShape(fields) if node.is_expansion else _SelectValues(fields))
    scan_plan = replace(plan, fields=plan_fields, stages=(Stage("samples", (*dependencies, probe)),))
    counts, loop = np.zeros(index.size, np.int64), TransformLoop(scan_plan, 0)
    # Users' functions do not declare whether they are random, so all their results are compared between two epochs.
    epochs = (0,) if all(one.transform.is_deterministic for one in dependencies) else (0, 1)
    batches = None if dependencies or not node.is_expansion else _peek_shapes(scan_plan, fields[0])
    with closing(scan := scan_samples(optimize(scan_plan), node.name, epochs)):
        for position, (batch, *repeats) in enumerate(batches or scan):
            if repeats and compute_fingerprint(list(batch)) != compute_fingerprint(list(repeats[0])):
                return None
            loop.errors += batch.errors
            counts[batch.sample_ids] = _count_outputs(loop, node, batch, repeats=not position)
    index = index.expand(counts) if node.is_expansion else index.select(np.flatnonzero(counts))
    return replace(plan, index=index, skipped=(*plan.skipped, *(message for _, message in loop.errors)))


def scan_samples(plan: ExecutionPlan, name: str, epochs: Sequence[int] = (0,)) -> Any:
    """Yield all samples of a plan's sample stages, in stored order: for each run of ids, a batch for each epoch."""
    size, row_bytes = plan.index.size, plan.source.estimate_row_bytes(plan.fields) or _SCAN_BYTES
    batch_size = int(np.clip(min(_SCAN_BYTES // row_bytes, size // _MIN_SCAN_BATCHES), *_SCAN_BATCH_SIZES))
    options = replace(plan.options, batch_size=batch_size, global_batch_size=None)
    plan = assign_executors(replace(plan, options=options, device=CPU, stages=plan.sample_stages))
    runs = (np.arange(start, min(start + batch_size, size)) for start in range(0, size, batch_size))
    store = next((stage.store for stage in reversed(plan.stages) if stage.nodes), None)
    progress = tqdm(desc=f"Indexing {name}", total=size, unit=" samples", delay=2, leave=False)
    with store.acquire_fill_lock() if store else nullcontext(), progress, closing(Pipeline(plan)) as pipeline:
        results = pipeline.iterate_samples(BatchRequest(epoch, sample_ids) for sample_ids in runs for epoch in epochs)
        for group in zip(*[results] * len(epochs), strict=True):
            yield [batch for _, batch in group]
            progress.update(len(group[0][0].sample_ids))


def _peek_shapes(plan: ExecutionPlan, field: str) -> Iterator[list[ColumnBatch]] | None:
    """Return shapes from the headers of local members, if all have one."""
    if plan.source.shard_sizes is not None or plan.options.on_error == "skip":
        return None
    shapes = []
    for row in plan.index.get_rows(np.arange(plan.index.size)).tolist():
        if (shape := plan.source.peek_shape(row, field)) is None:
            return None
        shapes.append(shape)
    return iter([[ColumnBatch({"shape": shapes})]])


def _count_outputs(loop: TransformLoop, node: Node, batch: ColumnBatch, repeats: bool) -> list[int]:
    operator, counts = node.transform, []
    owner = operator if repeats else None  # Its generators are searched twice, since the predicate may create one.
    with isolate_rng_and_threads():
        states = None if node.is_expansion else serialize_generator_states(find_generators(owner))
        for sample_id, sample in zip(batch.sample_ids.tolist(), batch, strict=True):
            try:
                if node.is_expansion:
                    counts.append(operator.count(sample["shape"]))
                else:
                    counts.append(operator.keeps(ensure_writable_arrays(sample)))
            except Exception as error:
                loop.report_error(sample_id, node, error)
                counts.append(0)
        is_random = states is not None and states != serialize_generator_states(find_generators(owner))
        if states is not None and repeats and not is_random and not loop.errors:
            is_random = counts != [operator.keeps(ensure_writable_arrays(sample)) for sample in batch]
    if is_random:
        raise ConfigError(
            f"The predicate of transform '{node.name}' is random, but it is evaluated once, so it would keep the same"
            " samples in every epoch. For a fixed random part, use train_subset: {fraction: F}. For new draws in each"
            " epoch, use `sampling: weighted` or the weights of a mixture."
        )
    return counts


def find_dependencies(nodes: Sequence[Node], fields: Sequence[str], includes_possible: bool = True) -> list[Node]:
    """Return the nodes that declare that they affect `fields`; with `includes_possible`, also those that might."""
    required = set(fields)
    found: list[Node] = []
    for position in reversed(range(len(nodes))):
        operator = nodes[position].transform
        if includes_possible and operator.may_write_any_field:
            return [*nodes[: position + 1], *found]
        if (includes_possible and nodes[position].is_expansion) or required & set(operator.outputs):
            required |= set(operator.fields)
            found.insert(0, nodes[position])
    return found


class Probe(Operator):
    """The last operator of a scan."""

    is_deterministic = releases_gil = True
    mutates_input = uses_global_rng = False

    def __init__(self, fields: tuple[str, ...]) -> None:
        self.fields = fields


class _SelectValues(Probe):
    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        if any(value is MISSING for field in self.fields for value in getattr(batch[field], "values", ())):
            raise KeyError(self.fields)  # Each row is then checked alone.
        return ColumnBatch({field: batch[field] for field in self.fields}, batch.sample_ids)


class _SelectShape(Probe, Step):
    def apply(self, sample: Sample, seed: int) -> Sample:
        return {"shape": tuple(np.shape(sample[self.fields[0]]))}


class _RecheckFilter(Step):
    """An indexed filter that follows users' code, evaluated again in case that code is random after all."""

    def __init__(self, indexed_filter: Filter) -> None:
        self.indexed_filter, self.fields = indexed_filter, indexed_filter.fields

    @property
    def outputs(self) -> tuple[str, ...]:
        return ()

    def apply(self, sample: Sample, seed: int) -> Sample:
        if not self.indexed_filter.keeps(sample):
            raise DataError(
                f"the sample passed a Filter on {list(self.fields)} when the index was built, but fails it now."
                " Put the Filter before the random step, or filter in a Transform subclass."
            )
        return sample
