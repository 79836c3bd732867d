"""Crop, pad, resize and flip `[...,H,W,C]` arrays at raw addresses.

Each array has a plan, a row of 11 integers: the source window (top, left, height, width), the size that it is resized
to, the output window within that result, and whether to flip. A window that exceeds its image is padded with zeros.
A plan without a resize may use only one of its windows, and a plan that pads cannot flip.
"""

from typing import Any

import numpy as np
from numba import carray, float64, int64, uint64, void

from ocldata.core.jit import byte_pointer, kernel, readonly
from ocldata.kernels.antialias import copy_memory, resize_antialiased

INTERPOLATIONS = ("nearest", "nearest-exact", "bilinear", "bicubic")
_NEAREST_EXACT, _BICUBIC = 1, 3
SOURCE_WINDOW, SOURCE_SIZE, RESIZED_SIZE = slice(0, 4), slice(2, 4), slice(4, 6)
OUTPUT_WINDOW, OUTPUT_SIZE, FLIP = slice(6, 10), slice(8, 10), 10
_VECTOR, _MATRIX = readonly(int64, 1, "A"), readonly(int64, 2, "A")


def create_plans(windows: np.ndarray, size: tuple[int, int] | None = None) -> np.ndarray:
    """Return plans that cut out `windows` and resize them to `size`, if it is given."""
    plans = np.zeros((len(windows), FLIP + 1), np.int64)
    plans[:, SOURCE_WINDOW] = windows
    plans[:, RESIZED_SIZE] = plans[:, OUTPUT_SIZE] = size or plans[:, SOURCE_SIZE]
    return plans


def create_flip_plans(sizes: np.ndarray, flips: np.ndarray) -> np.ndarray:
    plans = np.zeros((len(sizes), FLIP + 1), np.int64)
    plans[:, SOURCE_SIZE] = plans[:, RESIZED_SIZE] = plans[:, OUTPUT_SIZE] = sizes
    plans[:, FLIP] = flips
    return plans


@kernel(float64(_MATRIX, _MATRIX), holds_gil=True)
def compute_max_element_count(shapes: np.ndarray, plans: np.ndarray) -> float:
    """Return the largest size of an output, a padded source window or a resized axis. A float cannot overflow."""
    count = 0.0
    for row in range(len(plans)):
        plan = plans[row]
        area = max(float(plan[2]) * plan[3], float(plan[8]) * plan[9])
        count = max(count, area * shapes[row, :-3].prod() * shapes[row, -1], float(max(plan[4], plan[5])))
    return count


@kernel()
def _reverse_pixels(source_address: int, target_address: int, width: int, depth: int) -> None:
    source = carray(byte_pointer(source_address), width * depth)
    target = carray(byte_pointer(target_address), width * depth)
    # Constant depths and unsigned indices let the compiler vectorize.
    if depth == 1:
        for x in range(width):
            target[uint64(x)] = source[uint64(width - 1 - x)]
    elif depth == 3:
        for x in range(width):
            for byte in range(3):
                target[uint64(3 * x + byte)] = source[uint64(3 * (width - 1 - x) + byte)]
    else:
        for x in range(width):
            for byte in range(depth):
                target[uint64(depth * x + byte)] = source[uint64(depth * (width - 1 - x) + byte)]


@kernel()
def _copy_window(frames: np.ndarray, target: np.ndarray, top: int, left: int, flip: int) -> None:
    """Fill `target` with the window at (`top`, `left`). Both arrays are C-contiguous."""
    count, height, width, depth = target.shape
    y0, y1 = max(-top, 0), min(height, frames.shape[1] - top)
    x0, x1 = max(-left, 0), min(width, frames.shape[2] - left)
    if (y1 - y0, x1 - x0) != (height, width):
        target.fill(0)
    for n in range(count if x0 < x1 else 0):
        for y in range(y0, y1):
            start = ((n * frames.shape[1] + top + y) * frames.shape[2] + left + x0) * depth
            source = np.int64(frames.ctypes.data) + start
            destination = np.int64(target.ctypes.data) + ((n * height + y) * width + x0) * depth
            if flip:
                _reverse_pixels(source, destination, x1 - x0, depth)
            else:
                copy_memory(destination, source, (x1 - x0) * depth)


@kernel()
def _compute_nearest_indices(old: int, new: int, first: int, count: int, exact: bool, large: bool) -> np.ndarray:
    # Ties are decided by torch's roundings to float32. For large outputs it has one more.
    scale = np.float32(old) / np.float32(new)
    indices = np.empty(count, np.uint32)
    for i in range(count):
        position = (first + i + 0.5 * exact) * scale
        if exact and large:
            position = np.float32(position - 0.5) + 0.5
        indices[i] = min(int(np.float32(position)), old - 1)
    return indices


@kernel()
def _resize(frames: Any, target: Any, height: int, width: int, top: int, left: int, mode: int, flip: int) -> None:
    if mode > _NEAREST_EXACT:
        resize_antialiased(frames, target, height, width, top, left, mode == _BICUBIC, flip == 1)
        return
    count, out_height, out_width, depth = target.shape
    exact, large = mode == _NEAREST_EXACT, height + width > 128
    rows = _compute_nearest_indices(frames.shape[1], height, top, out_height, exact, large)
    columns = _compute_nearest_indices(frames.shape[2], width, left, out_width, exact, large)
    if flip:
        columns = columns[::-1].copy()
    for n in range(count):
        for y in range(out_height):
            address = np.int64(frames.ctypes.data) + n * frames.strides[0] + rows[y] * frames.strides[1]
            row = carray(byte_pointer(address), frames.shape[2] * depth)
            if depth == 1:
                for x in range(out_width):
                    target[n, y, x, 0] = row[columns[x]]
            else:
                for x in range(out_width):
                    for byte in range(depth):
                        target[n, y, x, byte] = row[uint64(columns[x] * depth + byte)]


@kernel(void(_VECTOR, _MATRIX, _MATRIX, _VECTOR, int64, int64))
def warp_arrays(
    sources: np.ndarray, shapes: np.ndarray, plans: np.ndarray, targets: np.ndarray, itemsize: int, mode: int
) -> None:
    """Apply `plans` to the arrays at `sources`. `mode` indexes `INTERPOLATIONS`; the last two require uint8."""
    for row in range(len(sources)):
        y, x, crop_height, crop_width, height, width, top, left, out_height, out_width, flip = plans[row]
        count, depth = shapes[row, :-3].prod(), shapes[row, -1] * itemsize
        if count == 0:
            continue
        frames = carray(byte_pointer(sources[row]), (count, shapes[row, -3], shapes[row, -2], depth))
        target = carray(byte_pointer(targets[row]), (count, out_height, out_width, depth))
        if (height, width) == (crop_height, crop_width):
            _copy_window(frames, target, y + top, x + left, flip)
            continue
        if min(y, x) < 0 or y + crop_height > frames.shape[1] or x + crop_width > frames.shape[2]:
            padded = np.empty((count, crop_height, crop_width, depth), np.uint8)
            _copy_window(frames, padded, y, x, flip)
            frames, y, x = padded, 0, 0
        y0, x0 = max(top, 0), max(left, 0)
        size = min(top + out_height, height) - y0, min(left + out_width, width) - x0
        needs_padding = size != (out_height, out_width)
        resized = np.empty((count, size[0], size[1], depth), np.uint8) if needs_padding else target
        _resize(frames[:, y : y + crop_height, x : x + crop_width], resized, height, width, y0, x0, mode, flip)
        if needs_padding:
            _copy_window(resized, target, top - y0, left - x0, flip)
