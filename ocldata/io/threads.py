"""Threads for I/O that may block indefinitely."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future


def map_in_daemon_threads[T, R](function: Callable[[T], R], items: Sequence[T], thread_count: int) -> Iterator[R]:
    """Like `ThreadPoolExecutor.map`, but neither an error, Ctrl-C nor interpreter exit waits for running calls."""
    futures: list[Future[R]] = [Future() for _ in items]
    pending = deque(zip(items, futures, strict=True))

    def run_pending() -> None:
        while True:
            try:
                item, future = pending.popleft()
            except IndexError:
                return
            try:
                future.set_result(function(item))
            except BaseException as error:
                future.set_exception(error)

    threads = [threading.Thread(target=run_pending, daemon=True) for _ in range(min(thread_count, len(items)))]
    try:
        for thread in threads:
            thread.start()
        yield from (future.result() for future in futures)
        for thread in threads:
            thread.join()
    finally:
        pending.clear()
