import multiprocessing

import numpy as np

from ocldata.execution.processes import ProcessExecutor


def create_executor():
    return ProcessExecutor(lambda item: [np.full(2**14 + 1, item, np.uint8), np.full(2**18, item, np.float64)], 2)


def test_results_that_the_consumer_holds_are_never_overwritten():
    executor = create_executor()
    held = [arrays[item % 2][1:] for _ in range(2) for item, arrays in enumerate(executor.map_ordered(range(40)))]
    executor.close()
    assert [set(array.tolist()) for array in held] == [{item} for item in range(40)] * 2
    assert all(array.flags.aligned and array.flags.writeable for array in held)


def test_workers_find_a_free_buffer_after_forks_have_retired_every_lease():
    executor, context = create_executor(), multiprocessing.get_context("fork")
    for start in range(3):
        held = list(executor.map_ordered(range(start, 24)))
        assert [int(arrays[1][-1]) for arrays in held] == list(range(start, 24))
        (child := context.Process(target=int)).start()
        child.join()
    executor.close()


def test_result_that_only_a_forked_child_holds_is_not_overwritten():
    executor, context = create_executor(), multiprocessing.get_context("fork")
    results, is_done = executor.map_ordered(range(1, 60)), context.Event()
    held = [next(results)]

    def check_result():
        is_done.wait()
        assert (held[0][1] == 1).all()

    (child := context.Process(target=check_result)).start()
    held.clear()
    assert [int(arrays[1][-1]) for arrays in results] == list(range(2, 60))
    is_done.set()
    child.join()
    executor.close()
    assert child.exitcode == 0
