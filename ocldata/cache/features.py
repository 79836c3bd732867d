"""A cache entry of one tensor per slot."""

import fcntl
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

import numpy as np
import torch

from ocldata.cache.store import FieldStore
from ocldata.core import buffers
from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import RaggedColumn
from ocldata.core.parallel import run_parallel_slices

_LOCK_TIMEOUT_SECONDS, _POLL_SECONDS = 30, 0.01


class FeatureStore(FieldStore):
    """Stores each tensor with a digest of its input. A slot that has another digest counts as missing."""

    def read_features(
        self, slots: np.ndarray, digests: np.ndarray, pins_memory: bool = False
    ) -> list[tuple[np.ndarray, torch.Tensor]]:
        """Return the stored tensors, stacked by shape, each stack with its indices in `slots`."""
        stacks = []
        for batch in self.read_rows(slots, np.arange(len(slots)))[0]:
            (_, stored_digests), (dtype, column) = batch.columns.items()
            arrays, rows = column.to_ragged(), np.flatnonzero(list(stored_digests) == digests[batch.sample_ids])
            for group in [rows] if arrays.get_max_shape()[1] else rows[:, None]:
                if len(group):
                    stack = _stack_arrays(arrays.take(group), getattr(torch, dtype), pins_memory)
                    stacks.append((batch.sample_ids[group], stack))
        return stacks

    def write_features(self, slots: np.ndarray, digests: np.ndarray, rows: Sequence[torch.Tensor]) -> None:
        if self.is_writable:
            # The column is named after the dtype, since numpy has no bfloat16.
            arrays = list(map(_view_as_array, rows))
            columns = {"digest": digests.tolist(), str(rows[0].dtype).removeprefix("torch."): arrays}
            self.write_rows(slots, ColumnBatch(columns))

    @contextmanager
    def lock_slots(self, slots: np.ndarray) -> Iterator[None]:
        """Wait for other processes that are computing one of `slots`, unless they have stalled or died."""
        with ExitStack() as stack:
            with suppress(OSError):  # The entry was removed. A lock only saves work.
                file = stack.enter_context((self.directory / "computing").open("ab"))
                deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
                for slot in np.unique(slots).tolist() if self.is_writable else ():  # In one order, against deadlock.
                    while not _try_lock(file, slot) and time.monotonic() < deadline:
                        time.sleep(_POLL_SECONDS)
            yield


def _try_lock(file: IO[bytes], offset: int) -> bool:
    with suppress(BlockingIOError, PermissionError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
        return True
    return False


def _stack_arrays(arrays: RaggedColumn, dtype: torch.dtype, pins_memory: bool) -> torch.Tensor:
    shape = [len(arrays), *arrays.shapes[0].tolist()]
    if pins_memory:  # Allocated as a tensor, so that torch reuses the memory only after the transfer.
        stack = torch.empty(shape, dtype=dtype, pin_memory=True)
        out = _view_as_array(stack)
    else:
        stack = torch.from_numpy(out := buffers.allocate_array(shape, arrays.dtype)).view(dtype)
    run_parallel_slices(lambda rows: arrays.take(np.arange(len(out))[rows]).copy_to(out[rows]), len(out), out.nbytes)
    return stack


def _view_as_array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
