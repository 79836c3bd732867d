import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ocldata.core.parallel import run_parallel_slices, thread_allocation
from ocldata.execution.threads import map_with_prefetch


def test_idle_threads_are_allocated_to_the_first_items_only():
    barriers = [threading.Barrier(thread_count, timeout=20) for thread_count in (8, 4, 2, 1, 1, 1)]

    def visit_rows(index):
        def fill_rows(rows):
            barriers[index].wait()
            visits[rows] += 1

        visits = np.zeros(37)
        run_parallel_slices(fill_rows, len(visits), nbytes=2**30)
        return (visits == 1).all()

    assert list(map_with_prefetch(visit_rows, range(6), thread_count=15, depth=4)) == [True] * 6


def test_parallel_slices_run_inline_when_the_pool_is_saturated():
    def visit_rows():
        with thread_allocation.set((pool.submit, 8)):
            run_parallel_slices(lambda rows: visits[rows].__iadd__(1), len(visits), nbytes=2**30)

    visits = np.zeros(5)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(visit_rows).result(20)
    assert (visits == 1).all()


def test_prefetching_is_ordered_and_bounded_by_depth():
    items = iter(range(100))
    results = map_with_prefetch(str, items, thread_count=3, depth=5)
    assert [next(results) for _ in range(10)] == list(map(str, range(10)))
    assert next(items) == 15


@pytest.mark.timeout(20)
def test_an_error_in_the_initializer_reaches_the_consumer():
    with pytest.raises(ZeroDivisionError):
        list(map_with_prefetch(str, range(4), thread_count=2, depth=3, initialize=lambda: 1 / 0))
