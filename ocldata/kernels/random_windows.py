"""Draw crop windows, as rows of top, left, height and width. Each depends on its image size and seed alone."""

import math

import numpy as np
from numba import float64, int64, uint64

from ocldata.core.jit import kernel, readonly

_PRIMES = np.array([0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x27D4EB2F165667C5], np.uint64)
_SIZES, _SEEDS, _WINDOWS = readonly(int64, 2, "A"), readonly(uint64, 1, "A"), int64[:, ::1]


@kernel()
def _draw_uniform(seed: np.uint64, draw: int) -> float:
    """Return a number in [0, 1), from the XXH64 of the one byte `draw`."""
    first, second, third, fifth = _PRIMES
    value = seed + fifth + uint64(1) ^ uint64(draw) * fifth
    value = (value << uint64(11) | value >> uint64(53)) * first
    value = (value ^ value >> uint64(33)) * second
    value = (value ^ value >> uint64(29)) * third
    return ((value ^ value >> uint64(32)) >> uint64(11)) * 2.0**-53


@kernel(float64[:, ::1](_SEEDS, int64), holds_gil=True)
def draw_uniforms(seeds: np.ndarray, count: int) -> np.ndarray:
    """Return `[rows, count]` numbers in [0, 1)."""
    uniforms = np.empty((len(seeds), count))
    for row in range(len(seeds)):
        for draw in range(count):
            uniforms[row, draw] = _draw_uniform(seeds[row], draw)
    return uniforms


@kernel()
def _draw_offset(window: np.ndarray, size: np.ndarray, seed: np.uint64, draw: int) -> None:
    """Draw a uniform offset for `window`. Along an axis where it exceeds the image, it covers the whole image."""
    for axis in range(2):
        margin = size[axis] - window[2 + axis]
        window[axis] = min(margin, 0) + int(_draw_uniform(seed, draw + axis) * (abs(margin) + 1))


@kernel(_WINDOWS(_SIZES, _SEEDS, int64, int64), holds_gil=True)
def draw_fixed_size_windows(sizes: np.ndarray, seeds: np.ndarray, height: int, width: int) -> np.ndarray:
    windows = np.empty((len(seeds), 4), np.int64)
    for index, window in enumerate(windows):
        window[2], window[3] = height, width
        _draw_offset(window, sizes[index], seeds[index], np.int64(0))
    return windows


@kernel(_WINDOWS(_SIZES, _SEEDS, float64, float64, float64, float64), holds_gil=True)
def draw_scaled_windows(
    sizes: np.ndarray, seeds: np.ndarray, min_scale: float, max_scale: float, min_ratio: float, max_ratio: float
) -> np.ndarray:
    """As torchvision: ten attempts at an area and an aspect ratio, then the largest centered window that is valid."""
    windows = np.empty((len(seeds), 4), np.int64)
    for index, window in enumerate(windows):
        (height, width), seed = sizes[index], seeds[index]
        for draw in range(0, 20, 2):
            area = height * width * (min_scale + (max_scale - min_scale) * _draw_uniform(seed, draw))
            ratio = min_ratio * (max_ratio / min_ratio) ** _draw_uniform(seed, draw + 1)
            window[2], window[3] = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < window[2] <= height and 0 < window[3] <= width:
                _draw_offset(window, sizes[index], seed, draw + 2)
                break
        else:
            window[2] = max(1, round(min(height, width / min_ratio)))
            window[3] = max(1, round(min(width, height * max_ratio)))
            window[0], window[1] = (height - window[2]) // 2, (width - window[3]) // 2
    return windows


@kernel(_WINDOWS(_SIZES, _SEEDS, float64, float64, float64, float64, float64), holds_gil=True)
def draw_erased_windows(
    sizes: np.ndarray,
    seeds: np.ndarray,
    p: float,
    min_scale: float,
    max_scale: float,
    min_ratio: float,
    max_ratio: float,
) -> np.ndarray:
    """As torchvision's `RandomErasing`: with probability `p`, ten attempts at a window. Otherwise it is empty."""
    windows = np.zeros((len(seeds), 4), np.int64)
    for index, window in enumerate(windows):
        size, seed = sizes[index], seeds[index]
        for draw in range(1, 21 if _draw_uniform(seed, np.int64(0)) < p else 1, 2):
            area = size[0] * size[1] * (min_scale + (max_scale - min_scale) * _draw_uniform(seed, draw))
            ratio = min_ratio * (max_ratio / min_ratio) ** _draw_uniform(seed, draw + 1)
            height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if height < size[0] and width < size[1]:
                window[2], window[3] = height, width
                _draw_offset(window, size, seed, draw + 2)
                break
    return windows
