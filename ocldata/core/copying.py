"""Kernels that gather arrays from raw addresses."""

import numba
import numpy as np
from numba import int64, void

from ocldata.core.jit import OUTPUT_BYTES, byte_pointer, kernel, readonly


@kernel(numba.boolean(readonly(int64, 2, "A"), int64[::1]), holds_gil=True)
def find_max_shape(shapes: np.ndarray, max_shape: np.ndarray) -> bool:
    """Fill `max_shape`, and return whether all `shapes` are equal."""
    is_uniform = True
    max_shape[:] = 0
    for row in range(len(shapes)):
        for axis in range(len(max_shape)):
            max_shape[axis] = max(max_shape[axis], shapes[row, axis])
            is_uniform &= shapes[row, axis] == shapes[0, axis]
    return is_uniform


@kernel(int64(readonly(int64, 2, "A")), holds_gil=True)
def count_elements(shapes: np.ndarray) -> int:
    count = 0
    for row in range(len(shapes)):
        count += shapes[row].prod()
    return count


@kernel(int64[::1](readonly(numba.int8), readonly(int64, 2, "A"), int64), holds_gil=True)
def compute_addresses(buffer: np.ndarray, shapes: np.ndarray, itemsize: int) -> np.ndarray:
    """Return the address of each of the arrays that are stored back to back in `buffer`."""
    addresses, address = np.empty(len(shapes), np.int64), np.int64(buffer.ctypes.data)
    for row in range(len(shapes)):
        addresses[row] = address
        address += shapes[row].prod() * itemsize
    return addresses


@kernel(void(int64, int64, OUTPUT_BYTES))
def copy_bytes(address: int, size: int, out: np.ndarray) -> None:
    source = numba.carray(byte_pointer(address), size)
    for index in range(size):
        out[index] = source[index]


@kernel(void(readonly(int64, 1, "A"), readonly(int64), OUTPUT_BYTES))
def copy_rows(addresses: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    """Copy `sizes[i]` bytes from each `addresses[i]`, back to back."""
    offset = 0
    for row in range(len(addresses)):
        copy_bytes(addresses[row], sizes[row], out[offset:])
        offset += sizes[row]


@kernel(void(readonly(int64, 1, "A"), readonly(int64, 2, "A"), int64[::1], int64, OUTPUT_BYTES))
def copy_padded(addresses: np.ndarray, shapes: np.ndarray, padded: np.ndarray, itemsize: int, out: np.ndarray) -> None:
    """Copy each array into the leading corner of its row of `out`, whose rows have the shape `padded`."""
    stride = itemsize * padded.prod()
    for row in range(len(addresses)):
        shape = shapes[row]
        # The trailing axes that need no padding, and one more, form runs that are contiguous on both sides.
        outer, run, padded_run = len(padded), itemsize, itemsize
        while outer > 0 and run == padded_run:
            outer -= 1
            run *= shape[outer]
            padded_run *= padded[outer]
        for run_index in range(shape[:outer].prod()):
            target, remainder, step = row * stride, run_index, padded_run
            for axis in range(outer - 1, -1, -1):
                target += remainder % shape[axis] * step
                remainder //= shape[axis]
                step *= padded[axis]
            copy_bytes(addresses[row] + run_index * run, run, out[target:])
