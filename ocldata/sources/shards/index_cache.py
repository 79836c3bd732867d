"""Indexes in the cache directory: built once on each machine, and again whenever a shard changes."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from tqdm import tqdm

from ocldata.io.cache_directory import CacheDirectory, DiskBudget
from ocldata.io.storage import atomic_write, create_file_lock, get_cache_directory
from ocldata.io.threads import map_in_daemon_threads
from ocldata.sources.shards.build import build_index
from ocldata.sources.shards.download_cache import Contents, ShardDownloadCache
from ocldata.sources.shards.index import Index, UnusableIndexError, encode_concatenated
from ocldata.sources.shards.published import fetch_published_index
from ocldata.sources.shards.shard import Shard, compute_digest

log = logging.getLogger(__name__)

_SCANNER_VERSION = 1  # Increment when a change to scanning would give a shard other samples.
_CONCURRENT_SCANS = 16  # On any number of cores: outside the page cache, a scan waits for the disk at each header.
_CONCURRENT_REQUESTS = 32
_CONCURRENT_DOWNLOADS = 8
_MIN_FILE_SIZE = 4096


def load_split_index(shards: Sequence[Shard], requested_at: float) -> Index:
    """The index of all `shards`. One built before `requested_at` is reused only if every shard has a version tag."""
    path = _get_split_path(shards)
    version_tag = compute_digest(_SCANNER_VERSION, [shard.version_tag for shard in shards])
    min_built_at = 0 if all(shard.version_tag for shard in shards) else requested_at

    def load_current() -> Index | None:
        index = _load_cached(Index.map, path, version_tag)
        return index if index is not None and index.metadata["built_at"] >= min_built_at else None

    if (index := load_current()) is not None:
        return index
    with ExitStack() as stack:
        with suppress(OSError):  # On a full disk, each process builds its own index.
            lock = stack.enter_context(create_file_lock(path))
            # Eviction would leave the lock file behind. A process that still waits for it checks for the index next.
            stack.callback(Path(lock.lock_file).unlink, missing_ok=True)
        if (index := load_current()) is not None:
            return index
        for abandoned in path.parent.glob(f".{path.name}.*.partial"):
            abandoned.unlink(missing_ok=True)
        distinct = list(dict.fromkeys(shards))
        loaded = _load_shard_indexes(distinct)
        indexes = dict(iter(tqdm(loaded, "Indexing", len(distinct), leave=False, unit="shard", delay=2, mininterval=1)))
        parts = [indexes[shard] for shard in shards]
        metadata = {
            "stamp": version_tag,
            "built_at": time.time(),
            "samples": [len(part) for part in parts],
            "layouts": [part.compute_layout_digest() for part in parts],
            "contents": [_get_contents(part) for part in parts],
        }
        try:
            # The job needs its index, so it is written even if it exceeds the budget.
            budget = DiskBudget(CacheDirectory(path.parent), "OCLDATA_INDEX_LIMIT")
            budget.reserve(sum(part.nbytes for part in parts) + _MIN_FILE_SIZE)
            _write_index(path, encode_concatenated(parts, metadata))
            return Index.map(path)
        except OSError as error:
            log.warning("Cannot cache the index in %s: %s.", path.parent, error.strerror)
            return Index.decode(b"".join(encode_concatenated(parts, metadata)))


def invalidate_indexes(shards: Sequence[Shard], stale_shard: Shard) -> None:
    """Delete the cached indexes that derive from the stale published index of `stale_shard`."""
    _get_split_path(shards).unlink(missing_ok=True)
    _get_shard_path(get_cache_directory("indexes"), stale_shard).unlink(missing_ok=True)


def _get_split_path(shards: Sequence[Shard]) -> Path:
    return get_cache_directory("indexes") / f"{compute_digest([shard.location for shard in shards])}.split"


def _get_shard_path(directory: Path, shard: Shard) -> Path:
    return directory / f"{compute_digest(shard.location)}.shard"


def _get_contents(index: Index) -> Contents | None:
    return Contents(*(index.metadata[name] for name in Contents._fields)) if "digest" in index.metadata else None


def _is_small(shard: Shard) -> bool:
    """Scanning such a shard again costs about as much as caching its index."""
    return shard.is_local and shard.size is not None and shard.size < 2**20


def _load_shard_indexes(shards: Sequence[Shard]) -> Iterator[tuple[Shard, Index]]:
    """Yield the cached and published indexes, and then build the others."""
    directory, downloads, unindexed = get_cache_directory("indexes"), ShardDownloadCache(), []

    def load_index(shard: Shard) -> tuple[Shard, Index | None]:
        if shard.version_tag:
            path, version_tag = _get_shard_path(directory, shard), compute_digest(_SCANNER_VERSION, shard.version_tag)
            if (index := _load_cached(lambda path: Index.decode(path.read_bytes()), path, version_tag)) is not None:
                return shard, index
        index = fetch_published_index(shard)
        return shard, None if index is None else _save_shard_index(directory, shard, index)

    def scan_shard(shard: Shard) -> tuple[Shard, Index]:
        return shard, _save_shard_index(directory, shard, build_index(shard, downloads))

    request_count = _CONCURRENT_REQUESTS if any(shard.may_have_index for shard in shards) else 1
    for shard, index in map_in_daemon_threads(load_index, shards, request_count):
        if index is None:
            unindexed.append(shard)
        else:
            yield shard, index
    if unindexed and unindexed[0].size is None:  # The first shard's size is the estimate that the others reserve.
        yield scan_shard(unindexed.pop(0))
    if all(map(_is_small, unindexed)):  # Threads would only contend for the GIL.
        yield from map(scan_shard, unindexed)
    else:
        thread_count = _CONCURRENT_SCANS if all(shard.is_local for shard in unindexed) else _CONCURRENT_DOWNLOADS
        yield from map_in_daemon_threads(scan_shard, unindexed, thread_count)


def _save_shard_index(directory: Path, shard: Shard, index: Index) -> Index:
    if shard.version_tag and (_get_contents(index) or not _is_small(shard)):
        index.metadata["stamp"] = compute_digest(_SCANNER_VERSION, shard.version_tag)
        with suppress(OSError):  # A full disk costs time only.
            _write_index(_get_shard_path(directory, shard), index.encode())
    return index


def _load_cached(load: Callable[[Path], Index], path: Path, version_tag: str) -> Index | None:
    try:
        index = load(path)
    except OSError, UnusableIndexError:
        return None
    if index.metadata["stamp"] != version_tag:
        return None
    with suppress(OSError):
        os.utime(path)
    return index


def _write_index(path: Path, chunks: Iterable[bytes]) -> None:
    with atomic_write(path) as file:
        file.writelines(chunks)
