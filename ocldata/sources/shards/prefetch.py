"""Prefetch shards, in the order in which they were announced."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from ocldata.errors import OcldataError
from ocldata.sources.shards.download_cache import BudgetExhaustedError, Contents, ShardDownloadCache
from ocldata.sources.shards.shard import Shard

log = logging.getLogger(__name__)

_THREAD_COUNT = 4
_BACKOFF_FACTOR = 10  # After finding no space, pause this many times as long as measuring the cache took.
_RECENT_CALLS = 8
_RECENT_ROWS = 512  # Among fewer shuffled rows, a shard in use is often absent by chance.
_MAX_DOWNLOADS_PER_SHARD = 2  # On average. Above it, the shards in use are evicting each other.


class Prefetcher:
    """Its threads live only while there is both work and disk space. Each announcement starts them again.

    A copy is in use if any process has read it recently: since the last few announcements, and since two shards'
    worth of rows were announced. Counting rows and not seconds suits fast and slow models alike.
    """

    def __init__(
        self, downloads: ShardDownloadCache, shards: Mapping[int, tuple[Shard, Contents]], rows_per_shard: int
    ) -> None:
        self._downloads, self._shards = downloads, shards
        self._row_count, self._recent_rows = 0, max(2 * rows_per_shard, _RECENT_ROWS)
        self._recent: deque[tuple[int, float]] = deque()  # For each announcement, the rows before it and its time.
        self._last_announced: dict[int, int] = {}
        self._queue: deque[int] = deque()
        self._threads: list[threading.Thread] = []
        self._order_lock = threading.Lock()
        self._paused_until = 0.0
        self._new_shard_count, self._has_warned = 0, False

    def announce_reads(self, shard_indexes: Sequence[int]) -> None:
        """Register upcoming rows, given as the index of each one's shard."""
        if not self._last_announced:  # Indexing and scans download without announcements.
            self._new_shard_count = self._downloads.download_counter[0] = 0
        self._recent.append((self._row_count, time.time()))
        while len(self._recent) > _RECENT_CALLS and self._recent[1][0] <= self._row_count - self._recent_rows:
            self._recent.popleft()
        for shard_index in filter(self._shards.__contains__, dict.fromkeys(shard_indexes)):
            is_new = self._last_announced.get(shard_index, -1) < self._recent[0][0]
            self._last_announced[shard_index] = self._row_count
            self._new_shard_count += is_new
            if is_new and not self._downloads.renew_lease(*self._shards[shard_index]):
                self._queue.append(shard_index)
        self._row_count += len(shard_indexes)
        if self._downloads.download_counter[0] > _MAX_DOWNLOADS_PER_SHARD * self._new_shard_count:
            self._warn_about_thrashing()
        if self._queue and time.monotonic() >= self._paused_until:
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            for _ in range(min(_THREAD_COUNT - len(self._threads), len(self._queue))):
                download = partial(self._download_queued, self._queue)
                self._threads.append(threading.Thread(target=download, name="ocldata-prefetch", daemon=True))
                self._threads[-1].start()

    def stop(self) -> None:
        """Clear the queue. Running downloads finish."""
        queue, self._queue, self._last_announced = self._queue, deque(), {}
        queue.clear()

    def _warn_about_thrashing(self) -> None:
        if self._has_warned:
            return
        self._has_warned, first_row = True, self._recent[0][0]
        sizes = [self._shards[index][1].tar_size for index, row in self._last_announced.items() if row >= first_row]
        log.warning(
            f"Shards are downloaded repeatedly, because the download cache cannot hold the {len(sizes)} that this "
            f"loader reads and prefetches at once. Set OCLDATA_DOWNLOAD_LIMIT to {math.ceil(sum(sizes) / 2**20)}M "
            "for each rank on this machine, with that much space free in OCLDATA_CACHE, or lower download_lanes."
        )

    def _download_queued(self, queue: deque[int]) -> None:
        while True:
            with ExitStack() as stack:  # Space is reserved in queue order, under this lock.
                stack.enter_context(self._order_lock)
                try:
                    shard_index = queue.popleft()
                except IndexError:
                    return
                started = time.monotonic()
                try:
                    self._downloads.prefetch_shard(*self._shards[shard_index], self._recent[0][1], stack.close)
                except BudgetExhaustedError:
                    queue.appendleft(shard_index)
                    self._paused_until = started + _BACKOFF_FACTOR * (time.monotonic() - started)
                    return
                except (OcldataError, OSError) as error:  # The read that needs this shard raises it.
                    log.info("Could not prefetch: %s", error)
