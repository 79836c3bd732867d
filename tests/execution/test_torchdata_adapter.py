"""What `ProcessPool` assumes about torchdata, and `hide_worker_info` about torch's workers."""

import multiprocessing
import os
import time
from contextlib import closing

import psutil
import torch
from torch.utils.data import get_worker_info

from ocldata.core.torch_adapter import hide_worker_info
from ocldata.execution.processes import ProcessExecutor
from ocldata.execution.torchdata_adapter import TASKS_PER_WORKER, ProcessPool


class Worker:
    def start(self, index):
        self.index, self.had_worker_info = index, get_worker_info() is not None
        hide_worker_info()

    def __getitem__(self, task):
        return task, self.index, os.getpid(), self.had_worker_info and get_worker_info() is None


def test_persistent_processes_take_tasks_in_turn_with_bounded_prefetching():
    worker, rng_state = Worker(), torch.get_rng_state()
    pool = ProcessPool(worker, worker.start, 2, "fork")
    try:
        _, _, first_pid, _ = next(pool.map_tasks(abandoned := iter(range(100))))
        assert next(abandoned) == 2 * TASKS_PER_WORKER + 1
        tasks, indices, pids, are_hidden = zip(*pool.map_tasks(iter([[n] for n in range(6)])), strict=True)
    finally:
        pool.close()
    assert tasks == tuple([n] for n in range(6)) and indices == (0, 1) * 3 and all(are_hidden)
    assert pids[0] == first_pid and not any(map(psutil.pid_exists, pids))
    assert torch.equal(rng_state, torch.get_rng_state())


class BlockingWorker(Worker):
    """Task i waits for `events[i]`."""

    def __init__(self, task_count):
        self.events = [multiprocessing.get_context("fork").Event() for _ in range(task_count)]

    def __getitem__(self, task):
        assert self.events[task].wait(60)
        return task


def test_has_result_tells_whether_the_next_result_has_arrived():
    worker = BlockingWorker(3)
    pool = ProcessPool(worker, worker.start, 2, "fork")
    try:
        results = pool.map_tasks(iter(range(3)))
        assert not pool.has_result()
        worker.events[1].set()
        assert any(time.sleep(0.01) or pool.has_result() for _ in range(6000))
        worker.events[0].set()
        assert next(results) == 0 and pool.has_result()
        assert next(results) == 1 and not pool.has_result()
    finally:
        pool.close()


def test_process_executor_delivers_a_result_while_later_tasks_are_blocked():
    worker = BlockingWorker(8)
    with closing(ProcessExecutor(worker.__getitem__, 2, max_group_size=1)) as executor:
        results = executor.map_ordered(range(8))
        for task, event in enumerate(worker.events):
            event.set()
            assert next(results) == task
