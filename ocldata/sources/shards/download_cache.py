"""Uncompressed local copies of remote and compressed shards, shared by a machine's processes within a disk budget.

A copy's modification time is its last read. A prefetched copy has a time in the future until it is read.
A running download is a ".partial" file that already has its full size, so it counts against the budget.
"""

import mmap
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from filelock import Timeout

from ocldata.errors import ConfigError, DataError
from ocldata.io.cache_directory import CacheDirectory, DiskBudget
from ocldata.io.locations import is_http
from ocldata.io.retries import call_with_retries
from ocldata.io.storage import create_file_lock, get_cache_directory
from ocldata.io.streams import ContentChangedError, open_stream
from ocldata.sources.codecs.limit import get_size_limit
from ocldata.sources.shards.decompression import ShardDecompressor
from ocldata.sources.shards.entries import TruncatedTarError, find_last_member, list_entries
from ocldata.sources.shards.pread import OpenFile
from ocldata.sources.shards.shard import Shard, compute_digest

SIZE_CHECK_INTERVAL = 2**24  # Decompressed bytes between two checks for an oversized member.
_RECENT_READ_COUNT = 64
_LEASE_SECONDS = 600  # How long a prefetched copy is protected until its first read.
_LOCK_POLL_SECONDS = 0.002  # filelock's 0.05 is longer than a small shard's download.


class Contents(NamedTuple):
    size: int  # As stored, perhaps compressed.
    digest: str  # Of the stored bytes.
    tar_size: int


class EvictionPolicy(NamedTuple):
    """Which copies a download may evict."""

    predicates: tuple[Callable[[Path], bool], ...]  # Whether a copy is protected. Tried in order until one suffices.
    is_prefetch: bool = False  # Nothing waits for a prefetch, so it gives up if there is no space.
    on_reserved: Callable[[], object] = lambda: None


_EVICT_ANY = EvictionPolicy((lambda _: False,))
_EVICT_PREFETCHED_FIRST = EvictionPolicy((lambda path: path.stat().st_mtime <= time.time(), *_EVICT_ANY.predicates))


class BudgetExhaustedError(DataError):
    """Prefetching now would evict a copy that is in use."""


class ShardDownloadCache:
    """`download_counter[0]` counts the downloads of this process and of its forked workers."""

    def __init__(self) -> None:
        self._directory = get_cache_directory("downloads")
        self._budget = DiskBudget(CacheDirectory(self._directory), "OCLDATA_DOWNLOAD_LIMIT")
        self._max_member_size = max(get_size_limit(), SIZE_CHECK_INTERVAL)
        self._largest_size = 0
        self._recent_digests: deque[str] = deque(maxlen=_RECENT_READ_COUNT)
        self.download_counter = memoryview(mmap.mmap(-1, 8)).cast("q")

    def get_max_member_size(self, contents: Contents) -> int | None:
        """The size above which a member of this copy must not be read, since it was not written in full."""
        is_compressed = contents.size != contents.tar_size
        return self._max_member_size if is_compressed and contents.tar_size > self._max_member_size else None

    def download_unindexed(self, shard: Shard) -> tuple[OpenFile, Contents]:
        """Download a shard whose contents are not known yet."""
        with self._lock_download(shard):
            return self._download(shard, None, _EVICT_ANY)

    def open(self, shard: Shard, contents: Contents) -> OpenFile:
        """The copy, downloaded if necessary. It stays readable even if it is evicted."""
        if not (file := self.open_existing(shard, contents)):
            # If it was evicted while in use, the copies in use and the prefetched ones do not all fit.
            policy = _EVICT_PREFETCHED_FIRST if contents.digest in self._recent_digests.copy() else _EVICT_ANY
            with self._lock_download(shard):
                if not (file := self.open_existing(shard, contents)):
                    file, _ = self._download(shard, contents, policy)
                    self._recent_digests.append(contents.digest)
        return file

    def open_existing(self, shard: Shard, contents: Contents) -> OpenFile | None:
        """The copy, or None if it needs a download."""
        try:
            file = OpenFile(self._get_path(shard, contents))
        except FileNotFoundError:
            return None
        os.utime(file.descriptor)
        if os.fstat(file.descriptor).st_size != contents.tar_size:
            return None
        self._recent_digests.append(contents.digest)
        return file

    def renew_lease(self, shard: Shard, contents: Contents) -> bool:
        """Protect a copy until an upcoming read. Returns whether it exists."""
        try:
            os.utime(self._get_path(shard, contents), (time.time() + _LEASE_SECONDS,) * 2)
        except OSError:
            return False
        return True

    def prefetch_shard(
        self, shard: Shard, contents: Contents, idle_since: float, on_reserved: Callable[[], object]
    ) -> None:
        """Download a shard if that evicts only copies that have not been read after `idle_since`."""
        policy = EvictionPolicy((lambda path: path.stat().st_mtime >= idle_since,), True, on_reserved)
        with suppress(Timeout), create_file_lock(self._get_partial_path(shard)).acquire(blocking=False):
            if not self._get_path(shard, contents).exists():
                self._download(shard, contents, policy)

    def _get_path(self, shard: Shard, contents: Contents) -> Path:
        limits = filter(None, [self.get_max_member_size(contents)])  # A higher limit needs another copy.
        return self._directory / f"{compute_digest(shard.version_tag, contents.digest, *limits)}.tar"

    def _get_partial_path(self, shard: Shard) -> Path:
        return self._directory / f"{compute_digest(shard.location)}.partial"

    def _lock_budget(self) -> AbstractContextManager[object]:
        return create_file_lock(self._directory / "budget").acquire(poll_interval=_LOCK_POLL_SECONDS)

    def _lock_download(self, shard: Shard) -> AbstractContextManager[object]:
        with self._translate_disk_errors():
            return create_file_lock(self._get_partial_path(shard)).acquire(poll_interval=_LOCK_POLL_SECONDS)

    @contextmanager
    def _translate_disk_errors(self) -> Iterator[None]:
        """Distinguish an error of the local disk from one of the server, which would be retried."""
        try:
            yield
        except DataError:
            raise
        except OSError as error:
            raise DataError(
                f"Cannot write a download to {self._directory}: {error.strerror}. Free some space or set OCLDATA_CACHE."
            ) from None

    def _download(self, shard: Shard, expected: Contents | None, policy: EvictionPolicy) -> tuple[OpenFile, Contents]:
        path, mismatches = self._get_partial_path(shard), set[Contents]()
        may_end_early = shard.size is None and is_http(shard.location)  # There is no Content-Length to check.

        def transfer_and_verify() -> Contents:
            contents = self._transfer(shard, None if expected else shard.version_tag, output, policy)
            if may_end_early and contents != expected:
                try:
                    list_entries(output.fileno(), shard.name, contents.tar_size)
                except TruncatedTarError:
                    raise EOFError(f"the response is cut short after {contents.size:,} bytes") from None
            if expected in (None, contents):
                return contents
            if contents in mismatches or shard.is_local:
                raise ContentChangedError(
                    f"Shard {shard.name} is not what its index describes. If an index is published beside it, that is "
                    "stale: run `ocldata index` and upload it again. Otherwise the shard changed: start again."
                )
            mismatches.add(contents)
            raise ConnectionError("the response has the wrong checksum")

        size = shard.size or self._largest_size
        if expected:
            size = expected.size if self.get_max_member_size(expected) else expected.tar_size
        try:
            with (
                self._translate_disk_errors(),
                open(path, "w+b", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as output,
            ):
                self._reserve(shard, output, size, policy, wait=True)
                policy.on_reserved()
                contents = call_with_retries(transfer_and_verify, shard.location)
                output.truncate(contents.tar_size)
                os.fsync(output.fileno())  # After a power failure, reserved space must not be mistaken for data.
                file = OpenFile(path)
                os.utime(path, (time.time() + (_LEASE_SECONDS if policy.is_prefetch else 0),) * 2)
                with self._lock_budget():  # A concurrent measurement could miss it under both names.
                    path.replace(self._get_path(shard, contents))
        finally:
            path.unlink(missing_ok=True)
        self.download_counter[0] += 1
        self._largest_size = max(self._largest_size, size if self.get_max_member_size(contents) else contents.tar_size)
        return file, contents

    def _transfer(self, shard: Shard, version_tag: str | None, output: IO[bytes], policy: EvictionPolicy) -> Contents:
        """Write the tar, but leave a hole for most of each member that decompresses past the size limit."""
        offset = checked_offset = hole_end = hole_bytes = 0
        member = None
        with open_stream(shard.location, shard.size, version_tag) as stream:
            decompressor = ShardDecompressor(stream, shard)
            for chunk in decompressor.iterate_chunks():
                start, offset = offset, offset + len(chunk)
                if offset <= hole_end:
                    hole_bytes += len(chunk)
                    continue
                with self._translate_disk_errors():
                    if offset > os.fstat(output.fileno()).st_size:
                        self._reserve(shard, output, offset, policy, wait=False, start=start, hole_bytes=hole_bytes)
                    output.seek(start)
                    remaining = memoryview(chunk)
                    while remaining:
                        remaining = remaining[output.write(remaining) :]
                if decompressor.is_compressed and offset - checked_offset >= SIZE_CHECK_INTERVAL:
                    checked_offset, member = offset, find_last_member(output.fileno(), offset, member)
                    # Its first MiB is kept, so that its shape can still be read.
                    if member and member.size > self._max_member_size and offset - member.offset >= 2**20:
                        hole_end = member.offset + member.size
        return Contents(decompressor.stored_size, decompressor.digest, offset)

    def _reserve(
        self,
        shard: Shard,
        output: IO[bytes],
        size: int,
        policy: EvictionPolicy,
        wait: bool,
        start: int = 0,
        hole_bytes: int = 0,
    ) -> None:
        """Grow `output` to `size`, reserving the bytes from `start` on. Running downloads must not `wait`: deadlock."""
        while True:
            with self._lock_budget():
                required_bytes = size - max(os.fstat(output.fileno()).st_size, start)
                is_reserved = any(self._budget.reserve(required_bytes, predicate) for predicate in policy.predicates)
                if not is_reserved and policy.is_prefetch:
                    raise BudgetExhaustedError
                if not is_reserved and size - hole_bytes > (limit := self._budget.compute_limit()):
                    raise ConfigError(
                        f"Shard {shard.name} needs {size - hole_bytes:,} bytes or more in {self._directory}, whose "
                        f"limit is {limit:,}. Raise {self._budget.variable}, or set OCLDATA_CACHE to a larger disk."
                    )
                if is_reserved or not wait:
                    output.truncate(size)
                    return
            time.sleep(0.05)  # Other downloads hold the space.
