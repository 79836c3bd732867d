"""torchdata's `StatefulDataLoader` as a process pool. Every private name of torchdata that ocldata uses is here."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from ocldata.core.parallel import is_starting_workers
from ocldata.core.torch_adapter import remove_worker_pids

TASKS_PER_WORKER = 2
_POLL_SECONDS = 0.2


class ProcessPool:
    """Persistent processes that get tasks in turn.

    Args:
        worker: Its `__getitem__` runs a task.
        start_worker: Runs once in each process, with its index.
        worker_count: The number of processes.
        start_method: `fork` or `spawn`.
    """

    def __init__(self, worker: Any, start_worker: Callable[[int], None], worker_count: int, start_method: str) -> None:
        self._tasks = _TaskSampler()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torchdata calls functions that torch has deprecated.
            self._loader = StatefulDataLoader(
                worker,
                batch_size=None,
                sampler=self._tasks,
                num_workers=worker_count,
                collate_fn=_return_unchanged,
                worker_init_fn=start_worker,
                prefetch_factor=TASKS_PER_WORKER,
                persistent_workers=True,
                multiprocessing_context=start_method,
                generator=torch.Generator(),  # Otherwise it draws from the global one.
                snapshot_every_n_steps=None,
            )

    def map_tasks(self, tasks: Iterator[Any]) -> Iterator[Any]:
        self._tasks.tasks = tasks
        with warnings.catch_warnings(), is_starting_workers.set(True):
            warnings.filterwarnings("ignore", "This DataLoader will create")
            iterator: Any = iter(self._loader)
        if iterator._worker_pids_set:
            # Poll for dead workers. torch's SIGCHLD handler would raise in whatever the main thread is running.
            remove_worker_pids(id(iterator))
            iterator._worker_pids_set = False
            iterator._try_get_data = partial(iterator._try_get_data, _POLL_SECONDS)
        return iterator

    def has_result(self) -> bool:
        """Whether the next result of `map_tasks` has arrived, or one of a task that ran beside it."""
        iterator: Any = self._loader._iterator
        return len(iterator._task_info.get(iterator._rcvd_idx, ())) == 2 or not iterator._data_queue.empty()

    def close(self) -> None:
        iterator: Any = self._loader._iterator
        if iterator is not None:
            for process in iterator._workers:  # They hold no state, and a busy one would delay the shutdown.
                process.terminate()
            iterator._shutdown_workers()
            vars(iterator).pop("_try_get_data", None)  # A reference cycle, which would keep its pipes open.


class _TaskSampler:
    tasks: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        yield from self.tasks


def _return_unchanged(result: Any) -> Any:
    return result
