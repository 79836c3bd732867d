"""The `stream` stage: transforms whose outputs cannot be indexed. They run on this rank's samples, in order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

from ocldata.core.batch import ColumnBatch, Sample, copy_sample, ensure_writable_arrays
from ocldata.core.seeding import compute_splitmix64, derive_stream_key, preserve_global_generators
from ocldata.errors import DataError, OcldataError, SampleError, is_fatal
from ocldata.execution.batches import create_empty_batch, materialize_columns
from ocldata.execution.calls import call_transform, call_with_generators, find_generators, format_exception_summary
from ocldata.execution.collation import Collator
from ocldata.operators.chain import Node
from ocldata.operators.torchvision_adapter import apply_torchvision_to_arrays
from ocldata.sampling.distributed import DistributedContext

_END = sentinel("_END")


@dataclass
class SampleStream:
    """One epoch of streaming transforms on one rank.

    Args:
        collator: Has the plan, and collates.
        epoch: The epoch from which seeds are derived.
        context: This process's rank.
        report_skipped: Gets the message of each skipped sample.
    """

    collator: Collator
    epoch: int
    context: DistributedContext
    report_skipped: Callable[[str], None]
    _last_batch_size = 0

    def transform_samples(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        return self._apply_nodes(self.collator.plan.get_stage("stream").nodes, samples)

    def collate_batches(self, samples: Iterable[Sample], batch_size: int, drop_last: bool) -> Iterator[Any]:
        """Apply the stream's transforms, collate, and apply the batch transforms."""

        def collate(samples: Iterator[Sample]) -> Iterator[Any]:
            while len(group := list(islice(samples, batch_size))) >= (batch_size if drop_last else 1):
                self._last_batch_size = len(group)
                if not all(isinstance(sample, Mapping) for sample in group):
                    yield self.collator.plan.collate(group)
                else:
                    yield materialize_columns(self.collator.collate_samples(ColumnBatch.from_samples(group)))

        nodes = self.collator.plan.get_stage("batches").nodes
        return self._apply_nodes(nodes, collate(self.transform_samples(samples)))

    def isolate_generators(self, items: Iterator[Any]) -> Iterator[Any]:
        """Seed the global and the transforms' generators while each item is computed, and restore them afterwards."""
        plan = self.collator.plan
        nodes = (*plan.get_stage("stream").nodes, *plan.get_stage("batches").nodes)
        owners = [plan.collate, *(node.transform for node in nodes if not node.is_indexable)]
        for index, seed in enumerate(self._iterate_seeds("stream")):
            if index < 2:  # The first item may create a generator.
                generators = find_generators(owners)
            with preserve_global_generators(), apply_torchvision_to_arrays():
                item = call_with_generators(generators, partial(next, items), _END, seed)
            if item is _END:
                return
            yield item

    def synchronize_ranks(self, batches: Iterator[Any], drain: bool) -> Iterator[Any]:
        """End on all ranks at once: with the shortest, or if `drain` with the longest, after empty batches."""
        last: Any = None
        while True:
            batch = next(batches, _END)
            if self.context.count_ranks(batch is not _END) < (1 if drain else self.context.world_size):
                return
            if batch is not _END:
                yield (last := batch)
            elif last is None:  # A rank that never had a batch cannot know its fields.
                yield {"__key__": [], "batch_size": 0}
            else:
                has_keys = isinstance(last, Mapping) and "__key__" in last
                yield create_empty_batch(last, len(last["__key__"]) if has_keys else self._last_batch_size)

    def _apply_nodes(self, nodes: Sequence[Node], items: Iterable[Sample]) -> Iterator[Sample]:
        for node in nodes:
            items = self._apply_operator(node, items) if node.is_indexable else self._apply_streaming(node, items)
        return iter(items)

    def _iterate_seeds(self, purpose: str) -> Iterator[int]:
        key = derive_stream_key(self.collator.plan.seed, self.epoch, f"{purpose} on rank {self.context.rank}")
        return (int(compute_splitmix64(key, counter)) for counter in count())

    def _apply_operator(self, node: Node, items: Iterable[Sample]) -> Iterator[Sample]:
        for item, seed in zip(items, self._iterate_seeds(node.name), strict=False):
            try:
                outputs = call_transform(node, dict(item), seed, self.epoch)
            except Exception as error:
                if is_fatal(error) or isinstance(error, MemoryError):
                    raise
                message = f"key {item.get('__key__')!r}: transform '{node.name}': {format_exception_summary(error)}"
                if self.collator.plan.options.on_error == "raise" or node.transform.is_batch_transform:
                    raise SampleError(message) from error
                self.report_skipped(message)
            else:
                yield from list(map(copy_sample, outputs)) if node.is_expansion else outputs

    def _apply_streaming(self, node: Node, items: Iterable[Sample]) -> Iterator[Sample]:
        latest: Sample = {}

        def record_input(item: Sample) -> Sample:
            nonlocal latest
            latest = item
            return ensure_writable_arrays(item)

        try:
            yield from node.transform(map(record_input, items))
        except OcldataError:
            raise
        except Exception as error:
            context = f"; it was last given key {latest.get('__key__')!r}, with: {', '.join(map(str, latest))}"
            raise DataError(
                f"transform '{node.name}': {format_exception_summary(error)}{context * bool(latest)}"
            ) from error
