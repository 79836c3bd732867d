"""Read the bytes of members from the shards of a split."""

import os
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numba import int32, int64, types

from ocldata.core.jit import kernel, readonly
from ocldata.errors import DataError
from ocldata.sources.shards.download_cache import SIZE_CHECK_INTERVAL
from ocldata.sources.shards.files import ShardFiles
from ocldata.sources.shards.pread import allocate_payloads, get_descriptor_limit, read_bytes, read_into
from ocldata.sources.shards.shard import Shard

SUFFIX, OFFSET, SIZE = range(3)
_MAX_FILES_PER_CALL = 16
_WILL_NEED = getattr(os, "POSIX_FADV_WILLNEED", 0)
_advise: Any = types.ExternalFunction("posix_fadvise", int32(int32, int64, int64, int32))


class MemberReader:
    def __init__(self, shards: Sequence[Shard], files: ShardFiles) -> None:
        self._shards, self._files = shards, files

    def read(self, members: np.ndarray, shard_indexes: np.ndarray) -> list[bytes]:
        """`members[sample, field]` is a suffix, an offset and a size in the shard `shard_indexes[sample]`."""
        sizes = members[:, :, SIZE].ravel()
        if not 0 < sizes.max(initial=0) <= SIZE_CHECK_INTERVAL:
            return self._read_separately(members, shard_indexes)
        payloads, addresses = allocate_payloads(sizes)
        # Each of up to 16 threads holds a group's files open.
        group_size = min(_MAX_FILES_PER_CALL, get_descriptor_limit() // 64 or 1)
        remaining = sorted(set(shard_indexes.tolist()))
        while remaining:
            files = self._files.open_group(remaining[:group_size])
            descriptors = np.array([file.descriptor for file in files.values()])
            is_complete = _read_members(members, shard_indexes, np.array(list(files)), descriptors, addresses)
            del remaining[: len(files)]
            while files:  # Leaves none open, so that the next download can free its space.
                self._files.check_unchanged(*files.popitem())
            if not is_complete:  # Python's reads report the cause.
                return self._read_separately(members, shard_indexes)
        return payloads

    def read_spans(self, shard_index: int, spans: list[Any]) -> list[bytes]:
        """The bytes at each offset and size in one shard."""
        if not any(size for _, size in spans):
            return [b""] * len(spans)
        for offset, size in spans:
            self._files.check_member_size(shard_index, offset, size)
        file = self._files.open(shard_index)
        try:
            payloads = [read_bytes(file.descriptor, size, offset) for offset, size in spans]
        except OSError as error:
            raise DataError(f"Cannot read shard {self._shards[shard_index].name}: {error.strerror}.") from None
        self._files.check_unchanged(shard_index, file)
        if sum(map(len, payloads)) != sum(size for _, size in spans):
            raise DataError(f"Shard {self._shards[shard_index].name} is shorter than when it was indexed.")
        return payloads

    def _read_separately(self, members: np.ndarray, shard_indexes: np.ndarray) -> list[bytes]:
        samples = map(self.read_spans, shard_indexes.tolist(), members[:, :, OFFSET:].tolist(), strict=True)
        return list(chain.from_iterable(samples))


@kernel(int64(readonly(int64, 3), readonly(int64), readonly(int64), readonly(int64), readonly(int64)))
def _read_members(
    members: np.ndarray, shard_indexes: np.ndarray, group: np.ndarray, descriptors: np.ndarray, addresses: np.ndarray
) -> bool:
    """Read the members in `group`'s shards to their `addresses`. Returns False on a short read."""
    files = np.minimum(np.searchsorted(group, shard_indexes), len(group) - 1)
    if _WILL_NEED:  # So that the disk works on all of them at once.
        for item, file in enumerate(files):
            for column in range(members.shape[1]):
                offset, size = members[item, column, OFFSET], members[item, column, SIZE]
                if group[file] == shard_indexes[item] and size:
                    _advise(np.int32(descriptors[file]), offset, size, np.int32(_WILL_NEED))
    for item, file in enumerate(files):
        for column in range(members.shape[1]):
            offset, size = members[item, column, OFFSET], members[item, column, SIZE]
            address = addresses[item * members.shape[1] + column]
            if group[file] == shard_indexes[item] and read_into(descriptors[file], address, size, offset) != size:
                return False
    return True
