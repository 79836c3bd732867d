"""The executor for work that holds the GIL or uses global state."""

import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from ocldata.core.torch_adapter import hide_worker_info
from ocldata.errors import WorkerError
from ocldata.execution.executors import Executor
from ocldata.execution.shared_memory import SharedMemoryBuffer, serialize_parts
from ocldata.execution.threads import WORKER_NAME, map_with_prefetch
from ocldata.execution.torchdata_adapter import TASKS_PER_WORKER, ProcessPool

_TASK_BYTES = 2**20  # Items with small results are grouped up to this, to amortize the cost of a message.


def choose_start_method() -> str:
    """On Linux, fork unless the program chose `spawn`.

    With Python's default, the fork server, each worker would import torch and the user's script, and lambdas would
    fail. That default cannot count as a choice, because any use of `multiprocessing`, even by a progress bar, sets it.
    """
    chosen = multiprocessing.get_start_method(allow_none=True)
    return "fork" if sys.platform == "linux" and chosen != "spawn" else chosen or "spawn"


def can_fork() -> bool:
    return choose_start_method() == "fork" and not multiprocessing.current_process().daemon


class ResultHandle(NamedTuple):
    """Where a task's results are."""

    buffer_index: int
    part_sizes: list[int]
    item_count: int


@dataclass
class ProcessExecutor(Executor):
    """Its processes persist between calls, and return results through anonymous shared memory.

    Args:
        max_group_size: The maximum number of consecutive items in a task. With 1, the workers get items in turn.
    """

    max_group_size: int = 8

    def __post_init__(self) -> None:
        self._pool: ProcessPool | None = None
        self._buffers: list[SharedMemoryBuffer] = []
        self._run_id, self._thread_count = 0, 2 + self.worker_count // 8

    def map_ordered(self, items: Iterable[Any]) -> Generator[Any]:
        handles, threads = self._submit_tasks(iter(items)), self._thread_count
        try:
            for results, error in map_with_prefetch(
                self._collect_results,
                handles,
                threads,
                threads + 1,
                self.initialize_thread,
                wait_on_close=True,
                is_item_ready=lambda: self._pool is not None and self._pool.has_result(),
            ):
                yield from results
                if error is not None:
                    raise error
        except Exception, KeyboardInterrupt:
            self.close()
            raise

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        for buffer in self._buffers:
            buffer.close()
        self._pool, self._buffers = None, []

    def _submit_tasks(self, items: Iterator[Any]) -> Iterator[ResultHandle]:
        if self._pool is None:
            max_unread = TASKS_PER_WORKER + (self._thread_count + 1) // self.worker_count + 2  # Results of one worker.
            self._buffers = [SharedMemoryBuffer.create() for _ in range(2 * max_unread * self.worker_count)]
            worker = _Worker(self.function, self._buffers, self.worker_count)
            self._pool = ProcessPool(worker, worker.start, self.worker_count, choose_start_method())
        group_size, self._run_id = 1, self._run_id + 1
        tasks = ((self._run_id, group) for group in iter(lambda: list(islice(items, group_size)), []))
        try:
            for handle in self._pool.map_tasks(tasks):
                group_size = int(handle.item_count * min(_TASK_BYTES / sum(handle.part_sizes), 2))
                group_size = min(max(group_size, 1), self.max_group_size)
                yield handle
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise WorkerError(f"The transforms cannot be sent to workers: {error}. Try num_workers=0.") from error
        except RuntimeError as error:
            if "DataLoader worker" not in str(error):
                raise
            raise WorkerError(f"A worker process died, perhaps for lack of memory. {error}") from error

    def _collect_results(self, handle: ResultHandle) -> tuple[list[Any], BaseException | None]:
        """Return a task's results, and the error that ended it early."""
        index, sizes = handle.buffer_index, handle.part_sizes
        # The second half is always copied out, so a worker finds a free buffer however many results are held.
        may_lease = sum(sizes) > _TASK_BYTES and index < len(self._buffers) // 2
        results, error, remote_traceback = self._buffers[index].read_value(sizes, may_lease)
        if error is not None:
            error.__cause__ = _RemoteTraceback(remote_traceback)
        return list(map(self.finalize, results)), error


class _RemoteTraceback(Exception):
    pass


class _Worker:
    def __init__(self, function: Callable[[Any], Any], buffers: list[SharedMemoryBuffer], worker_count: int) -> None:
        self.function, self.buffers, self.worker_count = function, buffers, worker_count
        self.buffer_indices = range(0)

    def start(self, worker_index: int) -> None:
        self.buffer_indices = range(worker_index, len(self.buffers), self.worker_count)
        multiprocessing.current_process().name = WORKER_NAME
        hide_worker_info()
        signal.signal(signal.SIGINT, lambda *_: None)  # The parent decides what Ctrl-C ends.
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        _keep_freed_memory()
        gc.freeze()  # A collection would write to, and so copy, every inherited page.

    def __getitem__(self, task: tuple[int, list[Any]]) -> ResultHandle:
        run_id, items = task
        results: list[Any] = []
        failure: tuple[BaseException | None, str] = None, ""
        try:
            results.extend(self.function(item) for item in items)
        except Exception as error:
            failure = _make_picklable(error), traceback.format_exc()
        try:
            parts = serialize_parts((results, *failure))
        except Exception as error:
            message = f"A batch cannot be sent back from its worker: {error}. Try num_workers=0."
            parts = serialize_parts(([], WorkerError(message), traceback.format_exc()))
        # The first free one, so that the others take no memory unless the consumer falls behind.
        index = next(index for index in self.buffer_indices if self.buffers[index].is_free(run_id))
        self.buffers[index].write_parts(parts, run_id)
        return ResultHandle(index, [len(part) for part in parts], len(items))


def _keep_freed_memory() -> None:
    """glibc would return each chunk's tensors to the kernel, and fault their pages in again for the next."""
    with suppress(AttributeError):
        for parameter, size in ((-3, 2**25), (-1, 2**26)):  # M_MMAP_THRESHOLD and M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(parameter, size)


def _exit_with_parent() -> None:
    """torch checks for a killed parent only between tasks, and a task may block."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _make_picklable(error: Exception) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return WorkerError(f"{type(error).__name__}: {error}")
