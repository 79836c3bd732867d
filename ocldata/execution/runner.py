"""From a request to its samples: read the stores, and compute only the misses.

Stages pass on chunks of a batch, in any order. A chunk is small enough to stay in the CPU cache from decoding to the
last transform.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np

from ocldata.collate import Pad, Stack
from ocldata.core import buffers
from ocldata.core.batch import ColumnBatch, concatenate_batches, copy_sample, copy_value
from ocldata.core.columns import DenseColumn, ObjectColumn, get_value_size, view_tensor_as_array
from ocldata.core.kernel_queue import queue_kernels
from ocldata.errors import SampleError
from ocldata.execution.expansion_buffer import ExpansionBuffer, pull_draws
from ocldata.execution.plan import ExecutionPlan, Stage
from ocldata.execution.threads import is_worker_thread
from ocldata.execution.transform_loop import TransformLoop
from ocldata.operators.chain import Node
from ocldata.sampling.batch_sampler import BatchRequest
from ocldata.sampling.mixture import MixtureOrder
from ocldata.transforms.builtin import BuiltinOperator

_CHUNK_BYTES = 2**23
_GPU_CHUNK_BYTES = 27 * 10**6  # Mostly below the 32 MiB to which torch rounds pinned memory.
_MIN_STACKED_BYTES = 2**16


class StageRunner:
    """A pure function from requests to samples. It is thread-safe.

    Args:
        plan: The plan whose sample stages it runs.
        timings: If given, receives the seconds spent in each operator.
    """

    def __init__(self, plan: ExecutionPlan, timings: Counter[str] | None = None) -> None:
        self.plan, self.timings = plan, timings
        self._members = {name: StageRunner(member, timings) for name, member in plan.members.items()}
        self._chunk_rows: dict[int, int] = {}  # By stage, from the size of its last chunk.
        self.clear_buffers()
        if not plan.members:
            self._read_rows = max(_CHUNK_BYTES // (plan.source.estimate_row_bytes(plan.fields) or 1), 1)

    def load_samples(self, request: BatchRequest, stage_count: int | None = None) -> ColumnBatch:
        """Return the request's samples after the first `stage_count` sample stages; by default, after all."""
        if self._members:

            def load_member(member: StageRunner, member_request: BatchRequest, ids: np.ndarray) -> ColumnBatch:
                return member.load_samples(
                    member_request, None if stage_count is None else member.plan.worker_stage_count
                )

            return concatenate_batches(list(self._load_mixture(request, load_member)), request.sample_ids)
        loop = TransformLoop(self.plan, request.epoch, self.timings)
        stages = self.plan.sample_stages[:stage_count]
        return _gather_chunks(self._pull_chunks(stages, request.sample_ids, loop), request.sample_ids, loop.errors)

    def resume_stages(self, batch: ColumnBatch, request: BatchRequest) -> ColumnBatch:
        """Run the sample stages after those of the workers. They have neither stores nor expansions."""
        if self._members:

            def resume_member(member: StageRunner, member_request: BatchRequest, ids: np.ndarray) -> ColumnBatch:
                columns = batch.take(np.flatnonzero(np.isin(batch.sample_ids, ids))).columns
                part = ColumnBatch(columns, member_request.sample_ids[np.isin(ids, batch.sample_ids)])
                return member.resume_stages(part, member_request)

            parts = [ColumnBatch({}, errors=batch.errors), *self._load_mixture(request, resume_member)]
            return concatenate_batches(parts, request.sample_ids)
        loop, chunks = TransformLoop(self.plan, request.epoch, self.timings, list(batch.errors)), iter([batch])
        for position, stage in list(enumerate(self.plan.sample_stages))[self.plan.worker_stage_count :]:
            chunks = self._transform_chunks(position, stage, chunks, len(batch), loop)
        return _gather_chunks(chunks, request.sample_ids, loop.errors)

    def get_rows(self, request: BatchRequest) -> np.ndarray:
        """Return the source row of each sample."""
        if not self._members:
            return self.plan.index.get_rows(request.sample_ids)
        rows = np.empty_like(request.sample_ids)
        for name, indices, member_request in self._split_request(request):
            rows[indices] = self._members[name].get_rows(member_request)
        return rows

    def prefetch_shards(self, request: BatchRequest) -> None:
        if self._members:
            for name, _, member_request in self._split_request(request):
                self._members[name].prefetch_shards(member_request)
        elif self.plan.order.needs_prefetch:
            rows = self.get_rows(request)
            sample_ids = self.plan.index.remove_draws(request.sample_ids)
            for stage in self.plan.sample_stages:
                if stage.store is not None:
                    rows = rows[~stage.store.contains_rows(sample_ids if stage.kind == "expansion" else rows)]
            if len(rows):
                self.plan.source.prefetch(rows)

    def clear_buffers(self) -> None:
        self._buffer = ExpansionBuffer(capacity=3 * getattr(self.plan.order, "window_size", 0))
        for member in self._members.values():
            member.clear_buffers()

    def _split_request(self, request: BatchRequest) -> Iterator[tuple[str, np.ndarray, BatchRequest]]:
        assert isinstance(self.plan.order, MixtureOrder)
        return self.plan.order.split_request(request)

    def _load_mixture(self, request: BatchRequest, load: Callable[..., ColumnBatch]) -> Iterator[ColumnBatch]:
        for name, indices, member_request in self._split_request(request):
            batch = load(self._members[name], member_request, sample_ids := request.sample_ids[indices])
            if len(batch) < len(sample_ids):
                sample_ids = sample_ids[np.isin(member_request.sample_ids, batch.sample_ids)]
            yield ColumnBatch(batch.columns | {"__dataset__": [name] * len(batch)}, sample_ids, batch.errors)

    def _pull_chunks(
        self, stages: Sequence[Stage], sample_ids: np.ndarray, loop: TransformLoop
    ) -> Iterator[ColumnBatch]:
        """Yield the output of the last of `stages`."""
        if not len(sample_ids):
            return
        if not stages:
            yield from self._read_source(sample_ids, loop)
        elif stages[-1].kind == "expansion":
            yield from pull_draws(self.plan.index, sample_ids, partial(self._pull_expanded, stages, loop=loop))
        elif (store := stages[-1].store) is None:
            if stages[-1].nodes:
                yield from self._compute_chunks(stages, sample_ids, loop)
            else:
                yield from self._pull_chunks(stages[:-1], sample_ids, loop)
        else:
            hits, missing = loop.call_timed("cache", store.read_rows, self.plan.index.get_rows(sample_ids), sample_ids)
            yield from hits
            if len(missing):
                yield from self._compute_chunks(stages, sample_ids[missing], loop)

    def _compute_chunks(self, stages: Sequence[Stage], sample_ids: np.ndarray, loop: TransformLoop) -> Iterator[Any]:
        stage, position = stages[-1], len(stages) - 1
        store = stage.store if stage.store and stage.store.is_writable else None
        if store and stage.guard and not stage.guard.is_unchanged():
            store = None
        if store is None and stage.unstored_nodes:
            stage = replace(stage, nodes=stage.unstored_nodes)
        try:
            inputs = self._pull_chunks(stages[:-1], sample_ids, loop)
            chunks = self._transform_chunks(position, stage, inputs, len(sample_ids), loop)
            for chunk in _merge_small_chunks(chunks, len(sample_ids)) if store else chunks:
                if store and stage.guard and is_worker_thread() and not stage.guard.is_unchanged():
                    store = None
                if store:
                    keys = chunk.sample_ids if stage.kind == "expansion" else self.plan.index.get_rows(chunk.sample_ids)
                    loop.call_timed("cache", store.write_rows, keys, chunk)
                yield chunk
                del chunk  # So that the next one reuses its memory.
        finally:
            if store and stage.guard:
                stage.guard.accept_changes()

    def _transform_chunks(
        self, position: int, stage: Stage, chunks: Iterator[ColumnBatch], row_count: int, loop: TransformLoop
    ) -> Iterator[ColumnBatch]:
        if any(node.decodes or not node.is_batched for node in stage.nodes):
            return self._transform_in_parts(position, stage, chunks, loop)
        if stage.queues_kernels and loop.timings is None:
            first = list(islice(chunks, 1))
            if first and len(first[0]) == row_count:  # The whole batch, as from a cache.
                with queue_kernels():
                    batch = self._run_nodes(position, stage.nodes, loop, first[0])
                return filter(len, chain([batch], chunks))
            chunks = chain(iter(first), chunks)
        for node_index, node in enumerate(stage.nodes):
            # A user's operator may return small views, each of which keeps its whole input in memory.
            if node_index and all(isinstance(one.transform, BuiltinOperator) for one in stage.nodes[:node_index]):
                chunks = _merge_small_chunks(chunks, row_count)
            chunks = filter(len, map(partial(self._run_nodes, position, (node,), loop), chunks))
        return chunks

    def _transform_in_parts(
        self, position: int, stage: Stage, chunks: Iterable[ColumnBatch], loop: TransformLoop
    ) -> Iterator[ColumnBatch]:
        """Divide chunks so that no node's output is much larger than a chunk should be."""
        max_bytes = _GPU_CHUNK_BYTES if self.plan.source.gpu_fields else _CHUNK_BYTES
        for chunk in chunks:
            start = 0
            while start < len(chunk):
                stop, sizes = min(start + self._chunk_rows.get(position, 1), len(chunk)), [1]
                part = chunk if stop - start == len(chunk) else chunk.take(np.arange(start, stop))
                if len(part := self._run_nodes(position, stage.nodes, loop, part, sizes)):
                    self._chunk_rows[position] = max(max_bytes * (stop - start) // max(sizes), 1)
                    yield part
                start = stop

    def _run_nodes(
        self,
        position: int,
        nodes: Sequence[Node],
        loop: TransformLoop,
        chunk: ColumnBatch,
        sizes: list[int] | None = None,
    ) -> ColumnBatch:
        for later in self.plan.stages[position:]:
            if later.guard and later.store:  # Users' code whose results are cached.
                with later.store.input_files.record_reads():
                    return loop.run_nodes(nodes, chunk, sizes)
        return loop.run_nodes(nodes, chunk, sizes)

    def _read_source(self, sample_ids: np.ndarray, loop: TransformLoop) -> Iterator[ColumnBatch]:
        plan, source = self.plan, self.plan.source
        for start in range(0, len(sample_ids), self._read_rows):
            ids = sample_ids if len(sample_ids) <= self._read_rows else sample_ids[start : start + self._read_rows]
            rows = plan.index.get_rows(ids)
            try:
                columns = loop.call_timed("read", source.read_rows, rows, plan.fields).columns
            except SampleError as error:
                if plan.options.on_error == "raise":
                    raise
                if len(ids) == 1:
                    loop.errors.append((int(ids[0]), str(error)))
                for one_id in ids[:, None] if len(ids) > 1 else ():
                    yield from self._read_source(one_id, loop)
                continue
            if "__key__" not in columns:
                columns = {"__key__": ObjectColumn(list(map(str, rows.tolist()))), **columns}
            if source.shares_values and self._may_mutate_samples:
                objects = {name: column for name, column in columns.items() if type(column) is ObjectColumn}
                columns = columns | {name: ObjectColumn(list(map(copy_value, one))) for name, one in objects.items()}
            yield ColumnBatch(columns, ids)

    @cached_property
    def _may_mutate_samples(self) -> bool:
        traits = (getattr(node.transform, "mutates_input", True) for node in self.plan.transforms)
        return type(self.plan.collate) not in (Stack, Pad) or any(traits)

    def _pull_expanded(self, stages: Sequence[Stage], sample_ids: np.ndarray, loop: TransformLoop) -> Iterator[Any]:
        store, index = stages[-1].store, self.plan.index

        def compute_group(group: range, may_skip_stored: bool = False) -> dict[int, Any]:
            """Return each sample of a row, or the message of its error."""
            ids = np.arange(group.start, group.stop)
            # Another thread or process may have stored the group since this request began.
            if may_skip_stored and store and (not store.is_writable or store.contains_rows(ids).all()):
                return {}
            group_loop = replace(loop, errors=[])
            chunks = list(self._compute_chunks(stages, ids[:1], group_loop))
            if may_skip_stored and store and store.contains_rows(ids).all():
                return {}
            errors = dict.fromkeys(group, group_loop.errors[0][1]) if group_loop.errors else {}
            # Copies share no values with each other, and release the whole clip.
            pairs = (zip(chunk.sample_ids.tolist(), map(copy_sample, chunk), strict=True) for chunk in chunks)
            return errors | dict(group_loop.errors) | {key: sample for one in pairs for key, sample in one}

        if store is not None:
            if len(missing_ids := sample_ids[~store.contains_rows(sample_ids)]):
                groups = index.get_expansion_groups(missing_ids)
                self._buffer.fill_groups({(loop.epoch, g.start): partial(compute_group, g, True) for g in groups})
            hits, missing = loop.call_timed("cache", store.read_rows, sample_ids, sample_ids)
            yield from hits
            if not len(sample_ids := sample_ids[missing]):
                return
        samples, kept_ids = [], []
        for sample_id, group in zip(sample_ids.tolist(), index.get_expansion_groups(sample_ids), strict=True):
            sample = self._buffer.pop_sample((loop.epoch, group.start), sample_id, partial(compute_group, group))
            if isinstance(sample, str):
                loop.errors.append((sample_id, sample))
            else:
                samples.append(sample)
                kept_ids.append(sample_id)
        if samples:
            yield ColumnBatch.from_samples(samples, np.array(kept_ids))


def _merge_small_chunks(chunks: Iterable[ColumnBatch], row_count: int) -> Iterator[ColumnBatch]:
    """An operator that shrinks its rows leaves small chunks, and each later call or write has a fixed cost."""
    pending: list[ColumnBatch] = []
    size = 0
    for chunk in chunks:
        pending.append(chunk)
        is_full = len(chunk) == row_count or (size := size + chunk.nbytes) >= _CHUNK_BYTES // 2
        del chunk
        if is_full:
            yield concatenate_batches(pending)
            pending, size = [], 0
    if pending:
        yield concatenate_batches(pending)


def _gather_chunks(chunks: Iterable[ColumnBatch], order: np.ndarray, errors: list[tuple[int, str]]) -> ColumnBatch:
    """Concatenate chunks in `order`. Large tensors are stacked at once, so the next chunk's reuse their memory."""
    parts: list[ColumnBatch] = []
    stacks: dict[str, DenseColumn] = {}
    stacked_rows: dict[str, int] = {}
    for chunk in chunks:
        for field, column in chunk.columns.items():
            if type(column) is not ObjectColumn or get_value_size(column.values[0]) < _MIN_STACKED_BYTES:
                continue
            arrays: list[Any] = list(map(view_tensor_as_array, column.values))
            if any(array is None for array in arrays):
                continue
            if field not in stacks:
                stack = buffers.allocate_array((len(order), *arrays[0].shape), arrays[0].dtype)
                stacks[field] = DenseColumn(stack, type(column.values[0]), is_exclusive=True)
                stacked_rows[field] = 0
            stack, tensor_type = stacks[field].array, stacks[field].tensor_type
            layouts = {(type(value), a.dtype, a.shape) for value, a in zip(column, arrays, strict=True)}
            if layouts == {(tensor_type, stack.dtype, stack.shape[1:])}:
                rows = stack[stacked_rows[field] :][: len(arrays)]
                chunk.columns[field] = DenseColumn(np.stack(arrays, out=rows), tensor_type)
                stacked_rows[field] += len(arrays)
        parts.append(chunk)
    batch = concatenate_batches(parts, order)
    if stacks and np.array_equal(np.concatenate([part.sample_ids for part in parts]), order):
        batch.columns |= {field: stack for field, stack in stacks.items() if stacked_rows[field] == len(order)}
    batch.errors = errors
    return batch
