"""The addresses and shapes of rows in Arrow's buffers, computed for a whole batch in one compiled loop.

A chunk is one record batch. Its arrays must start at their buffers, which `remove_offsets` ensures.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import int64, void
lazy import pyarrow as pa

from ocldata.core.copying import copy_bytes
from ocldata.core.jit import OUTPUT_BYTES, byte_pointer, kernel, readonly
from ocldata.sources.codecs import get_size_limit

NULL, UNEVEN, OVERSIZED, DAMAGED = -1, -2, -3, -4
"""Status codes that replace an address: a null, unequal inner lists, over the size limit, offsets out of bounds."""

Buffers = tuple[int, int, int]
"""One level of one chunk: the address of its validity bits (or 0), the address of its offsets or values, its length."""


class Axis(NamedTuple):
    """One level of lists."""

    offset_bytes: int  # 4 or 8, or 0 if all lists have `size`.
    size: int = 0  # With offsets, the size to report when the outer list is empty.


def remove_offsets(array: Any) -> Any:
    """Return `array`, or a copy if it is a slice at any depth. The IPC format stores no array offsets."""
    if not _has_offset(array):
        return array
    batch, stream = pa.record_batch([array], ["column"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, batch.schema) as writer:
        writer.write_batch(batch)
    return pa.ipc.open_stream(stream.getvalue()).read_next_batch().column(0)


def _has_offset(array: Any) -> bool:
    array = getattr(array, "storage", array)
    if hasattr(array, "dictionary") or hasattr(array, "values"):
        children = [array.dictionary if hasattr(array, "dictionary") else array.values]
    else:
        children = [array.field(index) for index in range(array.type.num_fields)]
    return array.offset > 0 or any(map(_has_offset, children))


def get_buffers(array: Any, has_data: bool = True) -> Buffers:
    assert not array.offset
    buffers = array.buffers()
    validity = buffers[0].address if array.null_count else 0
    return validity, buffers[1].address if has_data and buffers[1] else 0, len(array)


class Layout:
    """A column as some levels of lists above one level of values. `buffers[chunk][level]` ends with the values.

    A value takes `itemsize` bytes in its buffer, and `overhead_bytes` more when it is read.
    """

    def __init__(
        self,
        axes: Sequence[Axis],
        buffers: Sequence[Sequence[Buffers]],
        owner: object,
        itemsize: int = 1,
        overhead_bytes: int = 0,
    ) -> None:
        self._owner = owner  # Keeps the files mapped.
        self._axes = np.array(axes, np.int64).reshape(len(axes), 2)
        self._buffers = np.array(buffers, np.int64)
        self._itemsize = itemsize
        self._max_values = get_size_limit() // (itemsize + overhead_bytes)

    def locate_rows(self, locations: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """For rows given as [chunk, index] pairs: their addresses, their shapes, and the lowest status code or 0."""
        addresses = np.empty(len(locations), np.int64)
        shapes = np.empty((len(locations), len(self._axes)), np.int64)
        status = _locate_rows(self._axes, self._buffers, self._itemsize, self._max_values, locations, addresses, shapes)
        return addresses, shapes, status


@kernel(int64(int64, int64))
def _read_bit(address: int, index: int) -> int:
    return numba.carray(byte_pointer(address + (index >> 3)), 1)[0] >> (index & 7) & 1


@kernel(int64(int64, int64, int64))
def _read_offset(address: int, width: int, index: int) -> int:
    stored = numba.carray(byte_pointer(address + index * width), width)
    return stored.view(np.int32)[0] if width == 4 else stored.view(np.int64)[0]


@kernel(int64(readonly(int64, 2), readonly(int64, 3), int64, int64, readonly(int64, 2), int64[::1], int64[:, ::1]))
def _locate_rows(
    axes: np.ndarray,
    buffers: np.ndarray,
    itemsize: int,
    max_values: int,
    locations: np.ndarray,
    addresses: np.ndarray,
    shapes: np.ndarray,
) -> int:
    lowest_status = 0
    for row in range(len(locations)):
        chunk, start = locations[row, 0], locations[row, 1]
        stop, status = start + 1, 0
        for level in range(len(axes) + 1):
            validity, data, length = buffers[chunk, level, 0], buffers[chunk, level, 1], buffers[chunk, level, 2]
            if not 0 <= start <= stop <= length:
                status = DAMAGED
            elif level == len(axes) and stop - start > max_values:
                status = OVERSIZED
            elif validity:
                for index in range(start, stop):
                    if not _read_bit(validity, index):
                        status = NULL
            if status or level == len(axes):
                break
            width, size = axes[level, 0], axes[level, 1]
            if not width:
                start, stop = start * size, stop * size
            elif start == stop:
                start = stop = 0
            else:
                first = _read_offset(data, width, start)
                size = _read_offset(data, width, start + 1) - first
                for index in range(2, stop - start + 1):
                    if _read_offset(data, width, start + index) != first + index * size:
                        status = UNEVEN
                start, stop = first, _read_offset(data, width, stop)
            shapes[row, level] = size
            if status:
                break
        addresses[row] = status if status else buffers[chunk, -1, 1] + start * itemsize
        lowest_status = min(lowest_status, status)
    return lowest_status


@kernel(numba.boolean(readonly(int64), readonly(int64, 1, "A"), int64[:, ::1]))
def find_chunk_locations(bounds: np.ndarray, rows: np.ndarray, locations: np.ndarray) -> bool:
    """Convert row indices to [chunk, index] pairs. `bounds` has each chunk's first row. False if out of range."""
    for position in range(len(rows)):
        row = rows[position]
        if not 0 <= row < bounds[-1]:
            return False
        chunk, span = 0, len(bounds) - 1
        while span > 1:  # A binary search without branches: shuffled rows would mispredict half of them.
            half = span >> 1
            chunk += half * (bounds[chunk + half] <= row)
            span -= half
        locations[position, 0], locations[position, 1] = chunk, row - bounds[chunk]
    return True


@kernel(void(readonly(int64), int64, OUTPUT_BYTES))
def gather_bytes(addresses: np.ndarray, size: int, out: np.ndarray) -> None:
    for row in range(len(addresses)):
        copy_bytes(addresses[row], size, out[row * size :])


@kernel(void(readonly(int64), readonly(int64), numba.boolean[::1]))
def gather_bits(bit_addresses: np.ndarray, counts: np.ndarray, out: np.ndarray) -> None:
    position = 0
    for row in range(len(bit_addresses)):
        for index in range(counts[row]):
            out[position] = _read_bit(0, bit_addresses[row] + index)
            position += 1
