"""Open the shards of a split within the descriptor limit, and detect those that changed after indexing."""

import os
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from ocldata.errors import DataError, MissingDataError, SampleError
from ocldata.io.streams import ContentChangedError
from ocldata.sources.shards.download_cache import Contents, ShardDownloadCache
from ocldata.sources.shards.entries import decode_name
from ocldata.sources.shards.index import Index
from ocldata.sources.shards.index_cache import invalidate_indexes
from ocldata.sources.shards.pread import OpenFile, get_descriptor_limit
from ocldata.sources.shards.prefetch import Prefetcher
from ocldata.sources.shards.scan import scan_tar
from ocldata.sources.shards.shard import Shard, get_file_version_tag

_MAX_OPEN_FILES = 128  # In the whole process, since a mixture may have dozens of splits.
_SHARDS_PER_CHECK = 256

_open_order: deque[tuple[dict[int, OpenFile], int]] = deque()


class ShardFiles:
    def __init__(self, shards: Sequence[Shard], index: Index) -> None:
        """A shard whose contents the index describes is read from a copy, and the others in place."""
        self._shards, self._index = shards, index
        self._version_tags = [shard.version_tag for shard in shards]
        self._open_files: dict[int, OpenFile] = {}
        weakref.finalize(self, self._open_files.clear)
        self._check_order = cycle(range(len(shards)))
        self._copied = {
            shard_index: (shards[shard_index], Contents(*contents))
            for shard_index, contents in enumerate(index.metadata["contents"])
            if contents
        }
        if self._copied:
            self._downloads = ShardDownloadCache()
            self._prefetcher = Prefetcher(self._downloads, self._copied, len(index) // len(shards))

    def open(self, shard_index: int) -> OpenFile:
        if file := self._open_files.get(shard_index):
            return file
        shard = self._shards[shard_index]
        if shard_index in self._copied:  # Not kept open: evicting it would free no space.
            try:
                return self._downloads.open(*self._copied[shard_index])
            except ContentChangedError:
                invalidate_indexes(self._shards, shard)
                raise
        try:
            file = OpenFile(shard.location)
        except FileNotFoundError:
            raise MissingDataError(f"Shard {shard.name} was removed while it was in use.") from None
        except OSError as error:
            raise DataError(f"Cannot read shard {shard.name}: {error.strerror}.") from None
        self._open_files[shard_index] = file
        _open_order.append((self._open_files, shard_index))
        while len(_open_order) > min(_MAX_OPEN_FILES, get_descriptor_limit() // 8):
            files, oldest = _open_order.popleft()
            files.pop(oldest, None)
        return file

    def open_group(self, shard_indexes: Sequence[int]) -> dict[int, OpenFile]:
        """Open the first shard, and the following ones until one needs a download.

        That download could evict the copies before it, which would keep their disk space while they are open.
        """
        files = {shard_indexes[0]: self.open(shard_indexes[0])}
        for shard_index in shard_indexes[1:]:
            copied = self._copied.get(shard_index)
            if not (file := self._downloads.open_existing(*copied) if copied else self.open(shard_index)):
                break
            files[shard_index] = file
        return files

    def check_member_size(self, shard_index: int, offset: int, size: int) -> None:
        """Refuse a member that was too large to be decompressed into the shard's copy."""
        if shard_index not in self._copied:
            return
        shard, contents = self._copied[shard_index]
        if size > (limit := self._downloads.get_max_member_size(contents) or size):
            index = self._index
            first = index.member_bounds[sum(index.metadata["samples"][:shard_index])]
            member = first + np.argmax(index.offsets[first:] == offset)
            row = index.member_bounds.searchsorted(member, "right") - 1
            key = decode_name(index.keys[index.key_bounds[row] : index.key_bounds[row + 1] - 1])
            suffix = index.metadata["suffixes"][index.suffix_ids[member]]
            raise SampleError(
                f"Cannot read shard {shard.name}, key {key!r}, member {suffix!r}: it decompresses to {size:,} bytes, "
                f"past the limit of {limit:,}. If it is not damaged, raise OCLDATA_MEMBER_LIMIT."
            )

    def check_unchanged(self, shard_index: int, file: OpenFile) -> None:
        """Call after reading, so that a write during the read is detected too."""
        if shard_index in self._copied:
            return
        if (version_tag := get_file_version_tag(os.fstat(file.descriptor))) == self._version_tags[shard_index]:
            return
        shard, layout = self._shards[shard_index], self._index.metadata["layouts"][shard_index]
        # chmod and ln change only ctime, and must not end a run. So does a rewrite that restores mtime.
        if not (
            str(shard.version_tag).startswith(version_tag.rpartition(":")[0] + ":")
            and (path := Path(shard.location)).exists()
            and get_file_version_tag(path.stat()) == version_tag
            and scan_tar(file.descriptor, shard.name).compute_layout_digest() == layout
        ):
            raise DataError(f"Shard {shard.name} changed while it was in use. Start again to read its new contents.")
        self._version_tags[shard_index] = version_tag

    def check_next_shards(self) -> None:
        """Check shards without reading them. Each call continues where the last one stopped."""
        for shard_index in islice(self._check_order, min(len(self._shards), _SHARDS_PER_CHECK)):
            if shard_index not in self._copied:
                path = self._shards[shard_index].location
                with suppress(OSError):  # A removed shard has no newer contents.
                    if get_file_version_tag(os.stat(path)) != self._version_tags[shard_index]:  # noqa: PTH116
                        self.check_unchanged(shard_index, OpenFile(path))

    def prefetch(self, shard_indexes: Sequence[int]) -> None:
        self._prefetcher.announce_reads(shard_indexes)

    def close(self) -> None:
        self._open_files.clear()
        if self._copied:
            self._prefetcher.stop()
