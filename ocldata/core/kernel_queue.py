"""Run the kernels of several operators back to back. Python that runs between two finds the CPU caches cold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from ocldata.core.parallel import run_parallel_slices

_kernel_queue: ContextVar[list[Callable[[], None]] | None] = ContextVar("kernel_queue", default=None)


@contextmanager
def queue_kernels() -> Iterator[None]:
    """Delay the kernels of `submit_kernel` until the block ends."""
    with _kernel_queue.set([]):
        yield
        flush_kernels()


def flush_kernels() -> None:
    """Run the queued kernels in order, so that their outputs can be read."""
    queue = _kernel_queue.get()
    while queue:
        queue.pop(0)()


def submit_kernel(fill_rows: Callable[[slice], None], row_count: int, nbytes: int) -> None:
    """`run_parallel_slices`, or within `queue_kernels` the same later. `fill_rows` must keep its arrays alive."""
    if (queue := _kernel_queue.get()) is None:
        run_parallel_slices(fill_rows, row_count, nbytes)
    else:
        queue.append(partial(run_parallel_slices, fill_rows, row_count, nbytes))
