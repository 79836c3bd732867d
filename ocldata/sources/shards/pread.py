"""Positioned reads: from compiled loops, so that many small ones cost no Python, and of any size."""

import ctypes
import os
import resource
import weakref
from typing import Any

import numpy as np
from numba import int32, int64, types

from ocldata.core.jit import kernel

_pread: Any = types.ExternalFunction("pread", int64(int32, int64, int64, int64))
_create_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_BYTES_DATA_OFFSET = bytes.__basicsize__ - 1


class OpenFile:
    """A descriptor that closes when its last reference is dropped, so that no thread closes it while another reads."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


def get_descriptor_limit() -> int:
    """The value of `ulimit -n`."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2**20 if limit == resource.RLIM_INFINITY else limit


def allocate_payloads(sizes: np.ndarray) -> tuple[list[bytes], np.ndarray]:
    """Return uninitialized `bytes` and their addresses, to be filled before any use. A copy would hold the GIL."""
    payloads = [_create_bytes(None, size) for size in sizes.tolist()]
    return payloads, np.fromiter(map(id, payloads), np.int64, len(payloads)) + _BYTES_DATA_OFFSET


@kernel(int64(int64, int64, int64, int64))
def read_into(descriptor: int, address: int, size: int, offset: int) -> int:
    """Fill `size` bytes at `address` from a file. Returns fewer only at the end of the file or on an error."""
    total = 0
    while total < size:
        count = _pread(np.int32(descriptor), address + total, min(size - total, 2**30), offset + total)
        if count <= 0:
            break
        total += count
    return total


def read_bytes(descriptor: int, size: int, offset: int) -> bytes:
    """Like `os.pread`, which by itself stops at 2 GiB."""
    parts = []
    while size and (part := os.pread(descriptor, min(size, 2**30), offset)):
        parts.append(part)
        size -= len(part)
        offset += len(part)
    return b"".join(parts)
