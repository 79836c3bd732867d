"""An ordered map with prefetching, in threads that do not keep the program from exiting."""

import atexit
import multiprocessing
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from functools import cache
from queue import SimpleQueue
from typing import Any

from ocldata.core.parallel import thread_allocation

WORKER_NAME = "ocldata-worker"
_EXIT_TIMEOUT_SECONDS = 2

_pools: weakref.WeakSet[_DaemonPool] = weakref.WeakSet()


class _DaemonPool:
    """`ThreadPoolExecutor` joins its threads at exit, so a stalled download would block Ctrl-C."""

    def __init__(self, thread_count: int, initialize: Callable[[], None]) -> None:
        self._tasks: SimpleQueue[Any] = SimpleQueue()
        self.threads = [
            threading.Thread(target=self._run_tasks, args=(initialize,), name=WORKER_NAME, daemon=True)
            for _ in range(thread_count)
        ]
        for thread in self.threads:
            thread.start()
        _pools.add(self)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.put((future, function, arguments))
        return future

    def shutdown(self) -> None:
        for _ in self.threads:
            self._tasks.put(None)

    def _run_tasks(self, initialize: Callable[[], None]) -> None:
        initialize = cache(initialize)  # It runs with the first task, so that its error reaches the consumer.
        for future, function, arguments in iter(self._tasks.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    initialize()
                    future.set_result(function(*arguments))
                except BaseException as error:
                    future.set_exception(error)
            del future, function, arguments  # So that the result's memory can be reused.


def map_with_prefetch(
    function: Callable[[Any], Any],
    items: Iterable[Any],
    thread_count: int,
    depth: int,
    initialize: Callable[[], None] = lambda: None,
    wait_on_close: bool = False,
    is_item_ready: Callable[[], bool] = lambda: True,
) -> Generator[Any]:
    """Yield `map(function, items)`, computed at most `depth` items ahead. `initialize` runs once in each thread.

    While a result is pending, the next item is taken only if `is_item_ready`, so that waiting for it delays nothing.
    """
    pairs, pool = enumerate(items), _DaemonPool(thread_count, initialize)
    pending: deque[Future[Any]] = deque()

    def call_with_threads(position: int, item: Any) -> Any:
        # Half of the threads for the first item, then a quarter.
        with thread_allocation.set((pool.submit, (thread_count + 1) >> (position + 1))):
            return function(item)

    def submit_items(may_wait: bool) -> None:
        while len(pending) < depth and ((may_wait and not pending) or is_item_ready()) and (pair := next(pairs, None)):
            pending.append(pool.submit(call_with_threads, *pair))

    try:
        submit_items(may_wait=True)
        while pending:
            result = pending.popleft().result()
            submit_items(may_wait=False)
            yield result
            del result
            submit_items(may_wait=True)
    finally:
        running = [future for future in pending if not future.cancel()]
        pool.shutdown()
        if wait_on_close:
            wait(running)


def is_worker_thread() -> bool:
    return threading.current_thread().name == WORKER_NAME


def is_worker_process() -> bool:
    return multiprocessing.current_process().name == WORKER_NAME


@atexit.register
def _wait_for_threads() -> None:
    """Let running kernels finish before native libraries are unloaded."""
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    for pool in list(_pools):
        pool.shutdown()
        for thread in pool.threads:
            thread.join(max(deadline - time.monotonic(), 0))
