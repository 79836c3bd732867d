"""Anonymous shared memory that carries results out of a worker, so that the size of /dev/shm does not matter."""

import io
import mmap
import os
import pickle
import sys
import tempfile
from functools import partial
from itertools import accumulate
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch

from ocldata.core import buffers
from ocldata.core.dtypes import view_tensor_bytes

_INLINE_BYTES = 2**14
_ALIGNMENT, _LEASED = 64, -1

_fork_count = 0


class SharedMemoryBuffer:
    """Holds one pickle and then its large buffers.

    Its first word is the id of the run that wrote it, 0 if it is free, or `_LEASED` while a value refers to it.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._mapped = np.empty(0, np.uint8)

    @classmethod
    def create(cls) -> SharedMemoryBuffer:
        if hasattr(os, "memfd_create"):
            return cls(os.memfd_create("ocldata"))
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_buffer, (DupFd(self._descriptor),)

    def is_free(self, run_id: int) -> bool:
        """A result of an earlier run counts as free."""
        return int.from_bytes(os.pread(self._descriptor, 8, 0), sys.byteorder, signed=True) not in (run_id, _LEASED)

    def write_parts(self, parts: list[np.ndarray], run_id: int) -> None:
        sizes = [len(part) for part in parts]
        for region, part in zip(_split_regions(self._map_parts(sizes), sizes), parts, strict=True):
            region[:] = part
        _write_header(self._mapped, run_id)

    def read_value(self, sizes: list[int], may_lease: bool) -> Any:
        """Return the value. With `may_lease`, its arrays are not copied: the buffer is taken until they are freed."""
        mapped = self._map_parts(sizes)
        if may_lease:
            _write_header(mapped, _LEASED)
            lease = buffers.Lease(mapped, partial(_end_lease, _fork_count))
            parts = _split_regions(np.frombuffer(lease, np.uint8), sizes)
        else:
            parts = [buffers.allocate_array([size], np.uint8) for size in sizes]
            for region, part in zip(_split_regions(mapped, sizes), parts, strict=True):
                part[:] = region
            _write_header(mapped, 0)
        return pickle.loads(parts[0].data, buffers=parts[1:])

    def close(self) -> None:
        self._mapped = np.empty(0, np.uint8)
        os.close(self._descriptor)

    def _map_parts(self, sizes: list[int]) -> np.ndarray:
        """A copy through a mapping takes a third of the time of `read` and `write`."""
        if (needed := _ALIGNMENT * (1 + len(sizes)) + sum(sizes)) > len(self._mapped):
            if needed > os.fstat(self._descriptor).st_size:
                os.ftruncate(self._descriptor, 2 * needed)  # Untouched pages cost nothing.
            self._mapped = np.frombuffer(mmap.mmap(self._descriptor, 0, trackfd=False), np.uint8)
        return self._mapped


def _split_regions(mapped: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    starts = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=_ALIGNMENT)
    return [mapped[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def _write_header(mapped: np.ndarray, value: int) -> None:
    mapped[:8].view(np.int64)[0] = value


def _end_lease(fork_count: int, mapped: np.ndarray) -> None:
    """After a fork, the other process may still hold the value, so the buffer is never written again."""
    if fork_count == _fork_count:
        _write_header(mapped, 0)


def _count_fork() -> None:
    global _fork_count
    _fork_count += 1


os.register_at_fork(before=_count_fork)


def serialize_parts(value: Any) -> list[np.ndarray]:
    """Return a pickle of `value`, followed by its large buffers."""
    large: list[memoryview] = []

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes > _INLINE_BYTES:
            large.append(raw)
        return raw.nbytes <= _INLINE_BYTES

    stream = io.BytesIO()
    _Pickler(stream, protocol=5, buffer_callback=is_inline).dump(value)
    return [np.frombuffer(part, np.uint8) for part in (stream.getbuffer(), *large)]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_quantized or not value.numel():
            return NotImplemented
        return _restore_tensor, (view_tensor_bytes(value), value.dtype, tuple(value.shape))


def _restore_tensor(raw: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(raw).view(dtype).view(shape)


def _restore_buffer(duplicate: Any) -> SharedMemoryBuffer:
    return SharedMemoryBuffer(duplicate.detach())
