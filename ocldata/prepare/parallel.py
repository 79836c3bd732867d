"""Convert and pack samples in the loader's executors."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import Any

from ocldata.execution.executors import InlineExecutor, ThreadExecutor
from ocldata.prepare.writer import PackedSample, Sample, pack_sample
lazy from ocldata.execution.processes import ProcessExecutor, can_fork

_MAX_WORKER_COUNT = 16  # One thread reads and writes, and it cannot keep more of them busy.
# Processes import torch, which takes longer than this many items. They also inherit the code that these compile.
_THREADED_ITEM_COUNT = 256
_MAX_GROUP_SIZE = 64  # Items per message to a process.
_MIN_GROUPS_PER_WORKER = 32  # So that the workers finish at about the same time.


def pack_in_order[Item](
    convert: Callable[[Item], Sample], items: Iterable[tuple[str, Item]], workers: int, *, holds_gil: bool
) -> Generator[tuple[str, PackedSample]]:
    """Yield each item's split and packed sample. Threads start the work; if it `holds_gil`, processes continue it.

    The processes are forked, so neither `convert` nor a sequence of items is pickled, and a script needs no main guard.
    """

    def pack_item(task: Any) -> tuple[str, PackedSample]:
        split, item = items[task] if isinstance(items, Sequence) else task
        return split, pack_sample(convert(item))

    tasks: Iterator[Any] = iter(range(len(items)) if isinstance(items, Sequence) else items)
    workers = min(workers, _MAX_WORKER_COUNT)
    threads = (ThreadExecutor if workers else InlineExecutor)(pack_item, workers)
    yield from threads.map_ordered(islice(tasks, _THREADED_ITEM_COUNT if workers and holds_gil else None))
    if not (following := list(islice(tasks, 1))):
        return
    size = len(items) // (workers * _MIN_GROUPS_PER_WORKER) if isinstance(items, Sequence) else _MAX_GROUP_SIZE
    processes = ProcessExecutor(pack_item, workers, max_group_size=min(max(size, 1), _MAX_GROUP_SIZE))
    with closing(processes if can_fork() else threads) as executor:
        yield from executor.map_ordered(chain(following, tasks))
