"""Affine warps of `[...,H,W,C]` arrays at raw addresses, with the values that torchvision v2 gives.

A matrix is torchvision's inverse one, six numbers `a, b, c, d, e, f`: the output pixel at (x, y) reads the source at
(ax + by + c, dx + ey + f). Both coordinates are relative to the center of their image.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import boolean, float64, int64, uint8, void
from numba.extending import intrinsic

from ocldata.core.jit import byte_pointer, kernel, readonly
from ocldata.kernels.antialias import copy_memory

_FRACTION_BITS = 32  # Source coordinates are fixed-point numbers.
_ONE = 1 << _FRACTION_BITS
_MAX_STEP = 2.0**24  # In pixels. With a step that overflows int64, a row would never end.
_VECTOR, _MATRIX = readonly(int64, 1, "A"), readonly(int64, 2, "A")


def compute_inverse_matrices(
    angle: Any, translate: Any = (0, 0), scale: Any = 1, shear: Any = (0, 0), center: Any = (0, 0)
) -> np.ndarray:
    """Return the `[rows, 6]` matrices of torchvision's `affine`; its `rotate` negates the angle.

    Each number may be an array of rows. Pairs are (x, y), and `center` is relative to the center of the image.
    """
    angle, shear_x, shear_y = np.radians(angle), np.radians(shear[0]), np.radians(shear[1])
    a, c = np.cos(angle - shear_y) / np.cos(shear_y), np.sin(angle - shear_y) / np.cos(shear_y)
    b, d = -a * np.tan(shear_x) - np.sin(angle), np.cos(angle) - c * np.tan(shear_x)
    x, y = center[0] + translate[0], center[1] + translate[1]
    offsets = center[0] - (d * x - b * y) / scale, center[1] - (a * y - c * x) / scale
    return np.column_stack(np.broadcast_arrays(d / scale, -b / scale, offsets[0], -c / scale, a / scale, offsets[1]))


def _define_blend_rgb(_typing: Any, source: Any, stride: Any, u: Any, v: Any, target: Any) -> Any:
    """Interpolate the 2 x 2 RGB pixels at an address, all channels in one vector. It reads 8 bytes of each row."""
    int8, int32 = ir.IntType(8), ir.IntType(32)
    octets, integers, floats = (ir.VectorType(element, 8) for element in (int8, int32, ir.FloatType()))

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        source, stride, u, v, target = arguments

        def load(address: Any) -> Any:
            return builder.uitofp(builder.load(builder.inttoptr(address, octets.as_pointer()), align=1), floats)

        def blend(first: Any, second: Any, coordinate: Any) -> Any:
            fraction = builder.insert_element(integers(None), builder.trunc(coordinate, int32), int32(0))
            fraction = builder.shuffle_vector(fraction, fraction, integers([0] * 8))
            weights = builder.fmul(
                builder.sitofp(builder.lshr(fraction, integers([8] * 8)), floats), floats([2**-24] * 8)
            )
            product = builder.fmul(builder.fsub(second, first), weights, flags=["contract"])
            return builder.fadd(first, product, flags=["contract"])

        left = blend(load(source), load(builder.add(source, stride)), v)
        pixel = blend(left, builder.shuffle_vector(left, left, integers([3, 4, 5, 6] * 2)), u)
        pixel = builder.fptosi(builder.fadd(pixel, floats([0.5] * 8)), integers)
        pixel = builder.bitcast(pixel, ir.VectorType(int8, 32))
        pixel = builder.shuffle_vector(pixel, pixel, ir.VectorType(int32, 4)([0, 4, 8, 12]))
        builder.store(pixel, builder.inttoptr(target, pixel.type.as_pointer()), align=1)

    return void(int64, int64, int64, int64, int64), emit


def _define_copy_word(_typing: Any, source: Any, target: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        source, target = (builder.inttoptr(address, ir.IntType(32).as_pointer()) for address in arguments)
        builder.store(builder.load(source, align=1), target, align=1)

    return void(int64, int64), emit


_blend_rgb: Any = intrinsic(_define_blend_rgb)
_copy_word: Any = intrinsic(_define_copy_word)


@kernel()
def _count_steps(position: int, step: int, limit: int) -> int:
    """Count the terms of `position + i * step` before the first one outside [0, `limit`)."""
    return (limit - 1 - position if step > 0 else position) // abs(step) + 1 if step else _ONE


@kernel()
def _count_outside_steps(position: int, step: int, limit: int) -> int:
    """Count the terms of `position + i * step` before the first one that reaches [0, `limit`)."""
    if 0 <= position < limit:
        return 0
    distance, speed = (-position, step) if position < 0 else (position - limit + 1, -step)
    return (distance + speed - 1) // speed if speed > 0 else _ONE


@kernel()
def _warp_rgb_span(
    source: int, stride: int, target: int, count: int, u: int, v: int, u_step: int, v_step: int, is_bilinear: bool
) -> None:
    """Write `count` pixels, and one byte beyond them, without bounds checks."""
    for x in range(count):
        address = source + (v >> _FRACTION_BITS) * stride + (u >> _FRACTION_BITS) * 3
        if is_bilinear:
            _blend_rgb(address, stride, u, v, target + 3 * x)
        else:
            _copy_word(address, target + 3 * x)
        u, v = u + u_step, v + v_step


@kernel(void(int64, int64, int64, int64, int64, int64, int64, readonly(float64, 1, "A"), boolean, readonly(uint8)))
def warp_frame(
    source: int,
    height: int,
    width: int,
    depth: int,
    target: int,
    out_height: int,
    out_width: int,
    matrix: np.ndarray,
    is_bilinear: bool,
    fill: np.ndarray,
) -> None:
    """Warp one `[H,W,depth]` array of bytes. `fill` has `depth` bytes, or none for torchvision's `fill=None`."""
    pixels, out, has_fill, stride = byte_pointer(source), byte_pointer(target), len(fill) > 0, width * depth
    u_step = round(min(max(matrix[0], -_MAX_STEP), _MAX_STEP) * _ONE)
    v_step = round(min(max(matrix[3], -_MAX_STEP), _MAX_STEP) * _ONE)
    margin, rounding = (1, 0) if is_bilinear else (0, _ONE // 2)
    # Within these limits, an RGB pixel's wide loads stay inside the image.
    u_limit, v_limit = (width - 1 - margin) * _ONE * (depth == 3), (height - margin) * _ONE
    copies_rows = u_step == _ONE and v_step == 0 and not is_bilinear
    for y in range(out_height):
        x_offset, y_offset = (1 - out_width) / 2, y + (1 - out_height) / 2
        u = round((matrix[0] * x_offset + matrix[1] * y_offset + matrix[2] + (width - 1) / 2) * _ONE) + rounding
        v = round((matrix[3] * x_offset + matrix[4] * y_offset + matrix[5] + (height - 1) / 2) * _ONE) + rounding
        x = 0
        while x < out_width:
            out_index, count = (y * out_width + x) * depth, 1
            left, top = u >> _FRACTION_BITS, v >> _FRACTION_BITS
            index = top * stride + left * depth
            if copies_rows and 0 <= left < width and 0 <= top < height:
                count = min(width - left, out_width - x)
                copy_memory(target + out_index, source + index, count * depth)
            elif 0 <= u < u_limit and 0 <= v < v_limit and x < out_width - 1:
                count = min(_count_steps(u, u_step, u_limit), _count_steps(v, v_step, v_limit), out_width - 1 - x)
                _warp_rgb_span(source, stride, target + out_index, count, u, v, u_step, v_step, is_bilinear)
            elif not (-margin <= left < width and -margin <= top < height):
                u_count = _count_outside_steps(u + margin * _ONE, u_step, (width + margin) * _ONE)
                v_count = _count_outside_steps(v + margin * _ONE, v_step, (height + margin) * _ONE)
                count = min(max(u_count, v_count, 1), out_width - x)
                for byte in range(depth):
                    fill_byte = fill[byte] if has_fill else uint8(0)
                    for step in range(count):
                        out[out_index + step * depth + byte] = fill_byte
            elif not is_bilinear:
                if depth != 3:  # An RGB pixel gets here only at the border.
                    count = min(_count_steps(u, u_step, width * _ONE), _count_steps(v, v_step, v_limit), out_width - x)
                for byte in range(depth):
                    for step in range(count):
                        left, top = (u + step * u_step) >> _FRACTION_BITS, (v + step * v_step) >> _FRACTION_BITS
                        out[out_index + step * depth + byte] = pixels[top * stride + left * depth + byte]
            else:
                x_weight, y_weight = (u & _ONE - 1) / _ONE, (v & _ONE - 1) / _ONE
                for byte in range(depth):
                    value, coverage = 0.0, 0.0
                    for dy in range(2):
                        for dx in range(2):
                            if 0 <= left + dx < width and 0 <= top + dy < height:
                                weight = (x_weight if dx else 1 - x_weight) * (y_weight if dy else 1 - y_weight)
                                value += weight * pixels[index + dy * stride + dx * depth + byte]
                                coverage += weight
                    if has_fill:  # As in torchvision, `value` is already blended with zeros.
                        value = (value - fill[byte]) * coverage + fill[byte]
                    out[out_index + byte] = int(value + 0.5)
            x, u, v = x + count, u + count * u_step, v + count * v_step


@kernel(void(_VECTOR, _MATRIX, readonly(float64, 2, "A"), _VECTOR, _MATRIX, int64, boolean, readonly(uint8)))
def warp_affine(
    sources: np.ndarray,
    shapes: np.ndarray,
    matrices: np.ndarray,
    targets: np.ndarray,
    out_sizes: np.ndarray,
    itemsize: int,
    is_bilinear: bool,
    fill: np.ndarray,
) -> None:
    """Apply `warp_frame` to every frame of each row. `is_bilinear` requires uint8."""
    for row in range(len(sources)):
        height, width, depth = shapes[row, -3], shapes[row, -2], shapes[row, -1] * itemsize
        out_height, out_width = out_sizes[row, 0], out_sizes[row, 1]
        for frame in range(shapes[row, :-3].prod()):
            source = sources[row] + frame * height * width * depth
            target = targets[row] + frame * out_height * out_width * depth
            warp_frame(source, height, width, depth, target, out_height, out_width, matrices[row], is_bilinear, fill)
