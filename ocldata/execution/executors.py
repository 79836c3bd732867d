"""Where a function runs over a stream of items. The results are the same, and in order, for every executor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any

from ocldata.execution.threads import map_with_prefetch


@dataclass
class Executor(ABC):
    """Maps `function`, and then `finalize`, over items.

    Args:
        function: The work, which may run in another process.
        worker_count: The number of threads or processes.
        finalize: The part that must run in this process.
        initialize_thread: Runs once in each thread of this process that is started.
    """

    function: Callable[[Any], Any]
    worker_count: int
    finalize: Callable[[Any], Any] = lambda result: result
    initialize_thread: Callable[[], None] = lambda: None

    @abstractmethod
    def map_ordered(self, items: Iterable[Any]) -> Generator[Any]: ...

    def close(self) -> None:  # noqa: B027
        """Release what is kept between calls."""

    def _compute_result(self, item: Any) -> Any:
        return self.finalize(self.function(item))


class InlineExecutor(Executor):
    def map_ordered(self, items: Iterable[Any]) -> Generator[Any]:
        yield from map(self._compute_result, items)


class ThreadExecutor(Executor):
    def map_ordered(self, items: Iterable[Any]) -> Generator[Any]:
        depth = self.worker_count + 2  # More would only take memory, on a GPU too.
        return map_with_prefetch(self._compute_result, items, self.worker_count, depth, self.initialize_thread)
