"""The undelivered samples of recently expanded rows, so that a clip is decoded once and not once per frame."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ocldata.core.batch import ColumnBatch
from ocldata.sampling.index import SampleIndex

ComputeGroup = Callable[[], dict[int, Any]]

_MIN_GROUPS = 48  # A window holds at least one row in each lane, however many samples that row has.


@dataclass
class _Group:
    lock: threading.Lock = field(default_factory=threading.Lock)
    samples: dict[int, Any] = field(default_factory=dict)


class ExpansionBuffer:
    """Keeps a sample until it is popped, or `capacity` newer ones evict its group. One thread computes each group."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._groups: OrderedDict[Hashable, _Group] = OrderedDict()
        self._group_size = 1
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ExpansionBuffer, (self._capacity,)

    def pop_sample(self, key: Hashable, sample_id: int, compute: ComputeGroup) -> Any:
        with (group := self._get_group(key)).lock:
            if sample_id not in group.samples:
                self._fill_group(group, compute)
            sample = group.samples.pop(sample_id)
            self._remove_if_empty(key, group)
        return sample

    def fill_groups(self, groups: Mapping[Hashable, ComputeGroup]) -> None:
        """Compute the groups that are not buffered. Those that another thread holds come last, so that none idles."""
        remaining = dict(groups)
        for blocking in (False, True):
            for key, compute in list(remaining.items()):
                if (group := self._get_group(key)).lock.acquire(blocking):
                    try:
                        if not group.samples:
                            self._fill_group(group, compute)
                        self._remove_if_empty(key, group)
                    finally:
                        group.lock.release()
                    del remaining[key]

    def _get_group(self, key: Hashable) -> _Group:
        with self._lock:
            group = self._groups.setdefault(key, _Group())
            self._groups.move_to_end(key)
            while len(self._groups) > max(self._capacity // self._group_size, _MIN_GROUPS):
                self._groups.popitem(last=False)
        return group

    def _fill_group(self, group: _Group, compute: ComputeGroup) -> None:
        group.samples = compute()
        self._group_size = len(group.samples) or self._group_size

    def _remove_if_empty(self, key: Hashable, group: _Group) -> None:
        if not group.samples:
            with self._lock:
                self._groups.pop(key, None)


def pull_draws(
    index: SampleIndex, sample_ids: np.ndarray, pull: Callable[[np.ndarray], Iterator[ColumnBatch]]
) -> Iterator[ColumnBatch]:
    """Yield `pull(sample_ids)`. A row is expanded once per epoch, so the draws of one sample share its result."""
    if not index.has_draws:
        yield from pull(sample_ids)
        return
    plain_ids = index.remove_draws(sample_ids)
    for chunk in pull(np.unique(plain_ids)):
        draws, order = np.flatnonzero(np.isin(plain_ids, chunk.sample_ids)), chunk.sample_ids.argsort()
        rows = order[chunk.sample_ids.searchsorted(plain_ids[draws], sorter=order)]
        yield ColumnBatch(chunk.take(rows).columns, sample_ids[draws])
