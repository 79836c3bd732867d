"""Single samples by index or key, independent of any loader."""

import operator
import time
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

import numpy as np

from ocldata.core.batch import Sample, copy_sample
from ocldata.errors import SampleError
from ocldata.execution.calls import isolate_rng_and_threads
from ocldata.execution.collation import Collator
from ocldata.execution.plan import ExecutionPlan
from ocldata.execution.runner import StageRunner
from ocldata.execution.streaming import SampleStream
from ocldata.sampling.batch_sampler import BatchRequest
from ocldata.sampling.distributed import DistributedContext

_KEY_CHUNK_ROWS = 2**16
_MAX_CHECK_FRACTION = 0.1


class SampleLookup:
    """Indices count a plan's samples in stored order, and a mixture's datasets in the order of their names."""

    def __init__(self, plan: ExecutionPlan) -> None:
        self.plan, self._runner = plan, StageRunner(plan)
        self._members = {name: SampleLookup(member) for name, member in plan.members.items()}
        self._next_check_time = 0.0

    def __len__(self) -> int:
        """The number of samples before any streaming transform."""
        return sum(map(len, self._members.values())) if self._members else self.plan.index.size

    def is_outdated(self) -> bool:
        """Check the sources, but in at most a tenth of the time: that may examine a million files."""
        if (start := time.monotonic()) >= self._next_check_time:
            if any(plan.source.is_outdated() for _, plan in self.plan.iterate_source_plans()):
                return True
            self._next_check_time = start + (time.monotonic() - start) / _MAX_CHECK_FRACTION
        return False

    def load_by_index(self, index: int, epoch: int) -> Sample:
        index = operator.index(index)
        if self.plan.get_stage("stream").nodes:
            if index >= 0 and (sample := next(islice(self._stream_samples(epoch), index, None), None)) is not None:
                return sample
            raise IndexError(f"Index {index} is out of range for a split with a streaming transform.")
        if not -len(self) <= index < len(self):
            raise IndexError(f"Index {index} is out of range for {len(self):,} samples.")
        index %= len(self)
        for name, member in self._members.items():
            if index < len(member):
                return {"__dataset__": name} | member.load_by_index(index, epoch)
            index -= len(member)
        return self._load_samples(np.array([index]), epoch)[0]

    def load_by_key(self, key: str, epoch: int) -> Sample:
        if not (samples := self._find_samples(key, epoch)):
            raise KeyError(f"No sample has the key {key!r} after filters, subsets and expansions.")
        if len(names := {sample.get("__dataset__") for sample in samples}) > 1:
            raise KeyError(
                f"The datasets {sorted(map(str, names))} have the key {key!r}. Use datasets[NAME].get_sample."
            )
        if len(samples) > 1:
            raise KeyError(f"{len(samples)} samples have the key {key!r}. Give an index.")
        return samples[0]

    def _find_samples(self, key: str, epoch: int) -> list[Sample]:
        if self._members:
            members = self._members.items()
            return [{"__dataset__": name} | one for name, member in members for one in member._find_samples(key, epoch)]
        if self.plan.get_stage("stream").nodes:
            return list(islice((one for one in self._stream_samples(epoch) if one.get("__key__") == key), 1))
        index = self.plan.index
        # The key of an expansion's output starts with the stored key.
        for stop in range(len(key), 0 if index.parts else len(key) - 1, -1):
            rows = np.flatnonzero(self._key_hashes == hash(key[:stop]))
            ranges = list(map(np.arange, index.count_before(rows), index.count_before(rows + 1), strict=True))
            samples = self._load_samples(np.concatenate(ranges), epoch) if sum(map(len, ranges)) else []
            if samples := [sample for sample in samples if not index.parts or sample.get("__key__") == key]:
                return samples
        return []

    @cached_property
    def _key_hashes(self) -> np.ndarray:
        """The hash of each row's key, which takes less memory than the key."""
        hashes = np.empty(len(self.plan.source), np.int64)
        for start in range(0, len(hashes), _KEY_CHUNK_ROWS):
            rows = np.arange(start, min(start + _KEY_CHUNK_ROWS, len(hashes)))
            hashes[rows] = list(map(hash, self.plan.source.get_keys(rows)))
        return hashes

    def _load_samples(self, sample_ids: np.ndarray, epoch: int, may_skip: bool = False) -> list[Sample]:
        self._runner.clear_buffers()
        with isolate_rng_and_threads():
            batch = self._runner.load_samples(BatchRequest(epoch, sample_ids))
        if batch.errors and not may_skip:
            raise SampleError(batch.errors[0][1])
        return list(map(copy_sample, batch))

    def _stream_samples(self, epoch: int) -> Iterator[Sample]:
        stream = SampleStream(Collator(self._runner), epoch, DistributedContext(0, 1, 1), lambda message: None)
        samples = (one for index in range(len(self)) for one in self._load_samples(np.array([index]), epoch, True))
        return stream.isolate_generators(stream.transform_samples(samples))
