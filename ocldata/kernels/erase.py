"""Overwrite rectangles of normalized images."""

import numpy as np
from numba import float32, int64, uint64, void

from ocldata.core.jit import kernel, readonly


@kernel(void(float32[:, :, :, ::1], readonly(int64, 2), readonly(float32)))
def fill_windows(images: np.ndarray, windows: np.ndarray, values: np.ndarray) -> None:
    """Fill each row's window in `images` [rows,planes,H,W]. The planes cycle through `values`."""
    for row in range(len(images)):
        top, left, height, width = windows[row, 0], windows[row, 1], windows[row, 2], windows[row, 3]
        for plane in range(images.shape[1]):
            value = values[plane % len(values)]
            for y in range(top, top + height):
                for x in range(left, left + width):
                    images[row, plane, uint64(y), uint64(x)] = value
