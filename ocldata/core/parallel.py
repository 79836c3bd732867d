"""Split a kernel's rows over idle threads, to shorten the wait for an epoch's first batches."""

from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

_MIN_SLICE_BYTES = 2**20  # A smaller slice takes less time than submitting it.

thread_allocation: ContextVar[tuple[Callable[..., Future[Any]], int]] = ContextVar("thread_allocation")
"""The `submit` function of the current thread's pool, and the number of threads that the current task may use."""

is_starting_workers = ContextVar("is_starting_workers", default=False)
"""True while a plan is pickled for worker processes, so that an object can omit what they must not get."""


def run_parallel_slices(fill_rows: Callable[[slice], None], row_count: int, nbytes: int) -> None:
    """Call `fill_rows`, which releases the GIL, on slices that cover `row_count` rows of `nbytes` bytes in total."""
    submit, thread_count = thread_allocation.get((None, 1))
    if submit is None or (count := min(thread_count, row_count, nbytes // _MIN_SLICE_BYTES)) < 2:
        fill_rows(slice(None))
        return
    first, *others = (slice(*bounds) for bounds in pairwise(row_count * index // count for index in range(count + 1)))
    futures = [submit(fill_rows, rows) for rows in others]
    fill_rows(first)
    for future, rows in zip(futures, others, strict=True):
        if future.cancel():  # Waiting for a free thread could deadlock: all of them may be waiting too.
            fill_rows(rows)
        else:
            future.result()
