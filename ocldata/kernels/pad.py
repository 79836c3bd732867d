"""Pad `[...,H,W,C]` arrays at raw addresses with a constant or with their own pixels."""

import numpy as np
from numba import int64, uint8, void

from ocldata.core.jit import byte_pointer, kernel, readonly
from ocldata.kernels.antialias import copy_memory

_VECTOR, _MATRIX = readonly(int64, 1, "A"), readonly(int64, 2, "A")


@kernel()
def _map_index(index: int, size: int, mode: int) -> int:
    """Return the source index that `index` shows, or -1 for the fill value."""
    if 0 <= index < size:
        return index
    if mode < 2:
        return min(max(index, 0), size - 1) if mode else -1
    repeats_edge = mode - 2
    period = max(2 * (size - 1 + repeats_edge), 1)
    index %= period
    return index if index < size else period - repeats_edge - index


@kernel(void(_VECTOR, _MATRIX, _MATRIX, _VECTOR, int64, int64, readonly(uint8)))
def pad_arrays(
    sources: np.ndarray,
    shapes: np.ndarray,
    windows: np.ndarray,
    targets: np.ndarray,
    itemsize: int,
    mode: int,
    fill: np.ndarray,
) -> None:
    """Copy `windows`, which may exceed the arrays. `mode` is 0 to 3 for constant, edge, reflect and symmetric."""
    for row in range(len(sources)):
        height, width, depth = shapes[row, -3], shapes[row, -2], shapes[row, -1] * itemsize
        top, left, out_height, out_width = windows[row, 0], windows[row, 1], windows[row, 2], windows[row, 3]
        for line in range(shapes[row, :-3].prod() * out_height):
            y = _map_index(top + line % out_height, height, mode)
            source = sources[row] + (line // out_height * height + y) * width * depth
            target, x = targets[row] + line * out_width * depth, 0
            while x < out_width:
                column, count = _map_index(left + x, width, mode), 1
                if y >= 0 and 0 <= left + x < width:
                    count = min(width - column, out_width - x)
                    copy_memory(target + x * depth, source + column * depth, count * depth)
                else:
                    pixel = np.int64(fill.ctypes.data) if min(y, column) < 0 else source + column * depth
                    for byte in range(depth):
                        byte_pointer(target)[x * depth + byte] = byte_pointer(pixel)[byte]
                x += count
