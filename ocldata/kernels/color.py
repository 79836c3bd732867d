"""Run a program of color operations on each uint8 image.

A frame is split into planes, which stay in the CPU cache, and each operation is a loop over them that LLVM vectorizes
(faster than a lookup table). The float32 arithmetic is torchvision's, step by step: a later operation would amplify
any difference in rounding.
"""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import float32, float64, int32, int64, uint8, uint32, uint64, void
from numba.core import cgutils
from numba.extending import intrinsic

from ocldata.core.jit import byte_pointer, kernel, readonly
from ocldata.kernels import blur

IDENTITY, BRIGHTNESS, CONTRAST, SATURATION, HUE, BLUR = range(6)
SHARPNESS, POSTERIZE, SOLARIZE, AUTOCONTRAST, EQUALIZE = range(6, 11)
INSTRUCTION_SIZE = 4
"""An instruction is an opcode, its argument and, for `BLUR`, the horizontal and the vertical radius."""

_ONE, _EPSILON = np.float32(1), np.float32(1e-6)
_BLOCK_SIZE = 1152  # Pixels whose intermediate values fit the L1 cache. A power of two causes conflict misses.
typed_intrinsic: Any = intrinsic
_inline = numba.njit(inline="always", error_model="numpy")


def _call_llvm(builder: Any, name: str, *arguments: Any) -> Any:
    function_type = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


@typed_intrinsic
def _multiply_add(_typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """Round once where the processor can, as torch's `add(alpha=...)` does."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _call_llvm(builder, "llvm.fmuladd.f32", *arguments)

    return float32(float32, float32, float32), emit


@typed_intrinsic
def _to_byte(_typing: Any, value: Any) -> Any:
    """Truncate and clamp a value within the range of int32, in the form that compiles to a saturating pack."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        integer = builder.fptosi(arguments[0], ir.IntType(32))
        integer = _call_llvm(builder, "llvm.smax.i32", integer, integer.type(0))
        return builder.trunc(_call_llvm(builder, "llvm.smin.i32", integer, integer.type(255)), ir.IntType(8))

    return uint8(float32), emit


@_inline
def _compute_gray(red: Any, green: Any, blue: Any) -> Any:
    return _multiply_add(blue, float32(0.114), _multiply_add(green, float32(0.587), red * float32(0.2989)))


@_inline
def _load_rgb(planes: np.ndarray, index: Any) -> tuple[Any, Any, Any]:
    return float32(planes[0, index]), float32(planes[1, index]), float32(planes[2, index])


@kernel()
def _compute_gray_mean(planes: np.ndarray) -> float:
    total, count = 0, planes.shape[1]
    if len(planes) == 1:
        for index in range(count):
            total += planes[0, index]
        return total / count
    for start in range(0, count, 2**16):
        subtotal = uint32(0)  # Twice as many lanes as int64.
        for offset in range(min(2**16, count - start)):
            red, green, blue = _load_rgb(planes, uint64(start + offset))
            subtotal = uint32(subtotal + uint32(int32(_compute_gray(red, green, blue))))
        total += int(subtotal)
    return total / count


@kernel()
def _blend_constant(planes: np.ndarray, constant: float, factor: float) -> None:
    other, weight, complement = float32(constant), float32(factor), float32(1 - factor)
    for channel in range(len(planes)):
        for index in range(planes.shape[1]):
            planes[channel, index] = _to_byte(
                _multiply_add(other, complement, float32(planes[channel, index]) * weight)
            )


@kernel()
def _adjust_saturation(planes: np.ndarray, factor: float) -> None:
    weight, complement = float32(factor), float32(1 - factor)
    for index in range(planes.shape[1]):
        red, green, blue = _load_rgb(planes, index)
        gray = np.floor(_compute_gray(red, green, blue))
        planes[0, index] = _to_byte(_multiply_add(gray, complement, red * weight))
        planes[1, index] = _to_byte(_multiply_add(gray, complement, green * weight))
        planes[2, index] = _to_byte(_multiply_add(gray, complement, blue * weight))


@kernel()
def _adjust_hue(planes: np.ndarray, shift: float) -> None:
    """A pixel keeps its highest and lowest value. Only the middle one needs floats; the rest runs on 4x the lanes."""
    unit, scale, turn = float32(1 / 255), float32(256 - 1e-3), float32(shift)
    values, hues = np.empty((5, _BLOCK_SIZE), np.uint8), np.empty((2, _BLOCK_SIZE), np.float32)
    for start in range(0, planes.shape[1], _BLOCK_SIZE):
        count = min(_BLOCK_SIZE, planes.shape[1] - start)
        for i in range(count):
            red, green, blue = planes[0, uint64(start + i)], planes[1, uint64(start + i)], planes[2, uint64(start + i)]
            values[0, i] = high = max(red, green, blue)
            values[1, i] = min(red, green, blue)
            values[2, i] = blue if high == red else red if high == green else green
            values[3, i] = green if high == red else blue if high == green else red
            values[4, i] = 0 if high == red else 2 if high == green else 4
        for i in range(count):
            value = float32(values[0, i]) * unit
            chroma = value - float32(values[1, i]) * unit
            divisor = chroma if chroma > _EPSILON else _EPSILON
            hue = (value - float32(values[2, i]) * unit) / divisor + float32(values[4, i])
            hues[0, i] = (hue - (value - float32(values[3, i]) * unit) / divisor) * float32(1 / 6) + _ONE
            hues[1, i] = chroma / (value if value > unit else unit)
        for i in range(count):
            hue, saturation = hues[0, i] - np.floor(hues[0, i]) + turn, hues[1, i]
            hue = (hue - np.floor(hue)) * float32(6)
            product, half = saturation * (hue - np.floor(hue)), np.floor(hue) * float32(0.5)
            fraction = product + (_ONE - saturation) if half == np.floor(half) else _ONE - product
            values[2, i], values[3, i] = _to_byte(hue), _to_byte(fraction * (float32(values[0, i]) * unit) * scale)
        for i in range(count):
            index, high, low, sector, middle = uint64(start + i), values[0, i], values[1, i], values[2, i], values[3, i]
            # Unsigned differences test ranges of sectors. Sector 6 equals sector 0.
            planes[0, index] = low if uint8(sector - 2) < 2 else middle if uint8(sector - 1) < 4 else high
            planes[1, index] = high if uint8(sector - 1) < 2 else low if uint8(sector - 4) < 2 else middle
            planes[2, index] = high if uint8(sector - 3) < 2 else middle if uint8(sector - 2) < 4 else low


@kernel()
def _posterize(planes: np.ndarray, bits: int) -> None:
    for channel in range(len(planes)):
        for index in range(planes.shape[1]):
            planes[channel, index] &= 0xFF00 >> bits


@kernel()
def _solarize(planes: np.ndarray, threshold: int) -> None:
    for channel in range(len(planes)):
        for index in range(planes.shape[1]):
            value = planes[channel, index]
            planes[channel, index] = value ^ (255 * (value >= uint8(threshold)))


@kernel()
def _stretch_contrast(planes: np.ndarray) -> None:
    for channel in range(len(planes)):
        low, high = uint8(255), uint8(0)
        for index in range(planes.shape[1]):
            low, high = min(low, planes[channel, index]), max(high, planes[channel, index])
        divisor = (float32(high) - float32(low)) * float32(1 / 255)
        for index in range(planes.shape[1] if low < high else 0):
            planes[channel, index] = _to_byte((float32(planes[channel, index]) - float32(low)) / divisor)


@kernel()
def _equalize(planes: np.ndarray) -> None:
    count, tables = planes.shape[1], np.empty((4, 256), np.int64)
    for channel in range(len(planes)):
        tables[:] = 0
        for index in range(count):
            tables[index & 3, planes[channel, index]] += 1  # Equal neighbors would wait for one counter.
        total = last_count = 0
        for value in range(256):
            value_count = tables[0, value] + tables[1, value] + tables[2, value] + tables[3, value]
            tables[0, value], total, last_count = total, total + value_count, value_count or last_count
        step = (count - last_count) // 255
        if step:
            for value in range(256):
                tables[0, value] = min((tables[0, value] + step // 2) // step, 255)
            for index in range(count):
                planes[channel, index] = tables[0, planes[channel, index]]


@kernel()
def _adjust_sharpness(planes: np.ndarray, height: int, width: int, factor: float) -> None:
    complement, sums, centers = float32(1 - factor), np.empty((3, width), np.float32), np.empty((3, width), np.float32)
    for channel in range(len(planes)):
        for y in range(height):
            slot, start = y % 3, y * width
            for x in range(width - 2):
                center = float32(planes[channel, uint64(start + x + 1)])
                left, right = planes[channel, uint64(start + x)], planes[channel, uint64(start + x + 2)]
                sums[slot, x], centers[slot, x] = float32(left) + center + float32(right), center
            slot = (y + 2) % 3
            for x in range(width - 2 if y > 1 else 0):  # The previous row, whose neighbors are now summed.
                center = centers[slot, x]
                smooth = np.rint((sums[0, x] + sums[1, x] + sums[2, x] + float32(4) * center) * float32(1 / 13))
                value = _multiply_add(smooth - center, complement, center)
                planes[channel, uint64(start - width + x + 1)] = _to_byte(value)


@kernel()
def _split_channels(pixels: np.ndarray, planes: np.ndarray) -> None:
    channels, count = planes.shape
    if channels == 3:  # A constant stride is vectorized.
        for index in range(count):
            for channel in range(3):
                planes[channel, index] = pixels[0, uint64(3 * index + channel)]
    else:
        for channel in range(channels):
            for index in range(count):
                planes[channel, index] = pixels[0, uint64(channels * index + channel)]


@kernel()
def _merge_channels(planes: np.ndarray, pixels: np.ndarray) -> None:
    channels, count = planes.shape
    if channels == 3:
        for index in range(count):
            values = planes[0, index], planes[1, index], planes[2, index]
            pixels[0, uint64(3 * index)], pixels[0, uint64(3 * index + 1)], pixels[0, uint64(3 * index + 2)] = values
    else:
        for channel in range(channels):
            for index in range(count):
                pixels[0, uint64(channels * index + channel)] = planes[channel, index]


@kernel(int64[::1](readonly(float64, 3)), holds_gil=True)
def find_changed_rows(programs: np.ndarray) -> np.ndarray:
    rows, count = np.empty(len(programs), np.int64), 0
    for row in range(len(programs)):
        for step in range(programs.shape[1]):
            if programs[row, step, 0] != IDENTITY:
                rows[count], count = row, count + 1
                break
    return rows[:count]


@kernel(void(readonly(int64), readonly(int64, 2), readonly(float64, 3), readonly(int64)))
def run_programs(sources: np.ndarray, shapes: np.ndarray, programs: np.ndarray, targets: np.ndarray) -> None:
    """Apply `programs` [rows,steps,INSTRUCTION_SIZE] to every frame of the `[...,H,W,C]` arrays at `sources`."""
    for row in range(len(sources)):
        height, width, channels = shapes[row, -3], shapes[row, -2], shapes[row, -1]
        planes, frame_count = np.empty((channels, height * width), np.uint8), 1
        for axis in range(shapes.shape[1] - 3):
            frame_count *= shapes[row, axis]
        for offset in range(0, frame_count * planes.size, planes.size):
            _split_channels(numba.carray(byte_pointer(sources[row] + offset), (1, planes.size)), planes)
            for step in range(programs.shape[1]):
                opcode, argument = programs[row, step, 0], programs[row, step, 1]
                if opcode == BRIGHTNESS:
                    _blend_constant(planes, 0.0, argument)
                elif opcode == CONTRAST:
                    _blend_constant(planes, _compute_gray_mean(planes), argument)
                elif opcode == SATURATION and channels == 3:
                    _adjust_saturation(planes, argument)
                elif opcode == HUE and channels == 3:
                    _adjust_hue(planes, argument)
                elif opcode == BLUR:
                    x_weights = blur.compute_weights(argument, int(programs[row, step, 2]))
                    y_weights = blur.compute_weights(argument, int(programs[row, step, 3]))
                    blur.blur_planes(planes, height, width, x_weights, y_weights)
                elif opcode == SHARPNESS:
                    _adjust_sharpness(planes, height, width, argument)
                elif opcode == POSTERIZE:
                    _posterize(planes, int(argument))
                elif opcode == SOLARIZE:
                    _solarize(planes, math.ceil(float32(argument)))
                elif opcode == AUTOCONTRAST:
                    _stretch_contrast(planes)
                elif opcode == EQUALIZE:
                    _equalize(planes)
            _merge_channels(planes, numba.carray(byte_pointer(targets[row] + offset), (1, planes.size)))
