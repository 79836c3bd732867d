"""Separable Gaussian blur of uint8 planes in 16-bit fixed point, with reflected borders."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, uint16, uint64, void
from numba.core import cgutils
from numba.extending import intrinsic

from ocldata.core.jit import kernel

_LANES = 128  # The values that are blurred at once, in registers.
_STRIP_HEIGHT = 16  # The rows that are blurred at once, within the L1 cache.
_MIN_BLUR_WEIGHT = 1e-4  # Relative to the center. Omitting smaller ones changes a value by under 0.1.
typed_intrinsic: Any = intrinsic


@typed_intrinsic
def _filter_vector(_typing: Any, target: Any, source: Any, stride: Any, weights: Any, weight_count: Any) -> Any:
    """Filter `_LANES` uint16 values at an address. LLVM's vectorizer would use 32-bit products, 4 times slower."""
    words, wide = (ir.VectorType(ir.IntType(bits), _LANES) for bits in (16, 32))

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, source, stride, weights, weight_count = arguments

        def load(address: Any, ir_type: Any = words) -> Any:
            return builder.load(builder.inttoptr(address, ir_type.as_pointer()), align=2)

        def broadcast(value: Any) -> Any:
            vector = builder.insert_element(words(None), value, wide.element(0))
            return builder.shuffle_vector(vector, vector, wide(None))

        bias = builder.trunc(builder.lshr(weight_count, stride.type(1)), words.element)  # Each product is truncated.
        total = cgutils.alloca_once_value(builder, broadcast(bias))
        with cgutils.for_range(builder, weight_count) as loop:
            offset = builder.mul(loop.index, stride)
            pair = builder.add(load(builder.sub(source, offset)), load(builder.add(source, offset)))
            weight = broadcast(load(builder.add(weights, builder.add(loop.index, loop.index)), words.element))
            product = builder.mul(builder.zext(pair, wide), builder.zext(weight, wide))
            product = builder.trunc(builder.lshr(product, wide([16] * _LANES)), words)
            builder.store(builder.add(builder.load(total), product), total)
        builder.store(builder.load(total), builder.inttoptr(target, words.as_pointer()), align=2)

    return void(int64, int64, int64, int64, int64), emit


@kernel()
def compute_weights(sigma: float, radius: int) -> np.ndarray:
    """Return 16-bit fractions for the pairs of pixels at distances 0, 1, and so on. Their sum is one half."""
    radius = int(min(radius, sigma * math.sqrt(-2 * math.log(_MIN_BLUR_WEIGHT))))
    weights, total = np.zeros(radius + 1, np.uint16), 1.0
    for distance in range(1, radius + 1):
        total += 2 * math.exp(-0.5 * (distance / sigma) ** 2)
    tail, assigned = 0.0, 0
    for distance in range(radius, 0, -1):  # Rounding the cumulative sum keeps the errors from adding up.
        tail += math.exp(-0.5 * (distance / sigma) ** 2) / total * 2**16
        weights[distance], assigned = round(tail) - assigned, round(tail)
    weights[0] = 2**15 - assigned
    return weights


@kernel()
def _convolve(target: np.ndarray, source: np.ndarray, start: int, count: int, stride: int, weights: np.ndarray) -> None:
    """Filter `count` values, rounded up to `_LANES`, from `source[start]` on. Their neighbors are `stride` apart."""
    for index in range(0, count, _LANES):
        addresses = np.int64(target.ctypes.data) + 2 * index, np.int64(source.ctypes.data) + 2 * (start + index)
        _filter_vector(addresses[0], addresses[1], 2 * stride, np.int64(weights.ctypes.data), len(weights))


@kernel()
def _reflect_index(index: int, size: int) -> int:
    index = abs(index)
    while index >= size:
        index = abs(max(2 * size - 2, 1) - index)
    return index


@kernel()
def blur_planes(planes: np.ndarray, height: int, width: int, x_weights: np.ndarray, y_weights: np.ndarray) -> None:
    """Blur `planes` [C,H*W] in place. Values have 7 fractional bits, so that the sum of two fits uint16."""
    x_margin, y_margin = len(x_weights) - 1, len(y_weights) - 1
    pitch, columns = width + 2 * x_margin, np.empty((2, x_margin), np.uint64)
    for x in range(x_margin):
        columns[0, x], columns[1, x] = _reflect_index(x - x_margin, width), _reflect_index(width + x, width)
    padded = np.empty((height + 2 * y_margin) * pitch + _LANES, np.uint16)
    strip_size = _STRIP_HEIGHT * pitch + _LANES
    vertical, blurred = np.empty(strip_size, np.uint16), np.empty(strip_size, np.uint16)
    for channel in range(len(planes)):
        for y in range(height + 2 * y_margin):
            source, target = _reflect_index(y - y_margin, height) * width, y * pitch
            for x in range(width):
                padded[uint64(target + x_margin + x)] = planes[channel, uint64(source + x)] << 7
            for x in range(x_margin):
                padded[uint64(target + x)] = planes[channel, uint64(source) + columns[0, x]] << 7
                padded[uint64(target + x_margin + width + x)] = planes[channel, uint64(source) + columns[1, x]] << 7
        for top in range(0, height, _STRIP_HEIGHT):
            row_count = min(_STRIP_HEIGHT, height - top)
            _convolve(vertical, padded, (top + y_margin) * pitch, row_count * pitch, pitch, y_weights)
            _convolve(blurred, vertical, x_margin, row_count * pitch - 2 * x_margin, np.int64(1), x_weights)
            for y in range(row_count):
                for x in range(width):
                    value = uint16(blurred[uint64(y * pitch + x)] + 64) >> 7
                    planes[channel, uint64((top + y) * width + x)] = min(uint16(value), uint16(255))
