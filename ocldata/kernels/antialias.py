"""Antialiased resizing of uint8, with torch's int16 weights and rounding, reading the source in place.

Rows are filtered horizontally, four at a time, into a ring buffer, which is filtered vertically. Both passes use
one operation: 16 dot products of a quad (4 bytes) and 4 weights. numba's vectorizer does not find it, so it is
written in LLVM's portable vector types, and each processor gets the widest instructions that it has. They share a
file with the loops because numba's cache notices changes only there.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import boolean, int64, uint8, void
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from ocldata.core.jit import kernel, readonly

LANES = 16
CACHE_LINE = 64
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
typed_intrinsic: Any = intrinsic  # numba's annotations wrongly ask callers for the typing context


class SumsType(types.Type):
    """Sixteen int32 in registers."""


@register_model(SumsType)
class SumsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(I32, LANES))


SUMS = SumsType("ocldata.Sums")


def _define_intrinsic(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """Return an intrinsic's signature and code generator, for an `emit` that takes the builder and the arguments."""
    return signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)


def _load(builder: Any, address: Any, ir_type: Any, offset: int = 0) -> Any:
    return builder.load(builder.inttoptr(builder.add(address, I64(offset)), ir_type.as_pointer()), align=1)


def _shuffle(builder: Any, order: Iterable[int], first: Any, second: Any = None) -> Any:
    """Select elements of the concatenation of two vectors. `second` defaults to zeros."""
    positions = [I32(position) for position in order]
    return builder.shuffle_vector(first, second or first.type(None), ir.VectorType(I32, len(positions))(positions))


def _broadcast(builder: Any, value: Any) -> Any:
    return _shuffle(builder, [0] * LANES, builder.insert_element(ir.VectorType(I32, 1)(None), value, I32(0)))


def _add_quads(builder: Any, sums: Any, data: Any, firsts: Iterable[int], step: int, weights: Any) -> Any:
    """Add the quads that begin at `firsts` among 64 bytes, two weights at a time, which is one instruction on x86."""
    words, wide, zero = ir.VectorType(I16, 2 * LANES), ir.VectorType(I32, 2 * LANES), 4 * LANES
    for tap in (0, 2):
        order = [byte for first in firsts for byte in (first + tap * step, zero, first + (tap + 1) * step, zero)]
        values = builder.bitcast(_shuffle(builder, order, data), words)
        factors = builder.bitcast(_broadcast(builder, _load(builder, weights, I32, 2 * tap)), words)
        products = builder.mul(builder.sext(values, wide), builder.sext(factors, wide))
        even, odd = (_shuffle(builder, range(first, 2 * LANES, 2), products) for first in (0, 1))
        sums = builder.add(sums, builder.add(even, odd))
    return sums


def _store_bytes(builder: Any, order: Iterable[int], address: Any, sums: Any, precision: Any) -> None:
    values = builder.ashr(sums, _broadcast(builder, builder.trunc(precision, I32)))
    for comparison, bound in (("<", 0), (">", 255)):
        bounds = values.type([I32(bound)] * LANES)
        values = builder.select(builder.icmp_signed(comparison, values, bounds), bounds, values)
    data = _shuffle(builder, order, builder.trunc(values, ir.VectorType(I8, LANES)))
    builder.store(data, builder.inttoptr(address, data.type.as_pointer()), align=1)


@typed_intrinsic
def _create_sums(_typing: Any, value: Any) -> Any:
    return _define_intrinsic(SUMS(types.int32), _broadcast)


@typed_intrinsic
def _add_horizontal(_typing: Any, sums: Any, address: Any, stride: Any, weights: Any) -> Any:
    """Add four RGB pixels from each of four rows. The sums are [row, channel], and every fourth is unused."""

    def emit(builder: Any, sums: Any, address: Any, stride: Any, weights: Any) -> Any:
        addresses = [builder.add(address, builder.mul(stride, I64(row))) for row in range(4)]
        rows = [_load(builder, start, ir.VectorType(I8, 16)) for start in addresses]
        data = _shuffle(builder, range(64), *(_shuffle(builder, range(32), *two) for two in (rows[:2], rows[2:])))
        return _add_quads(builder, sums, data, [16 * row + c for row in range(4) for c in range(4)], 3, weights)

    return _define_intrinsic(SUMS(SUMS, int64, int64, int64), emit)


@typed_intrinsic
def _store_horizontal(_typing: Any, address: Any, sums: Any, precision: Any) -> Any:
    """Store as [channel, row], so that the rows of one value are a quad. The next pixel overwrites the unused."""
    order = [4 * row + channel for channel in range(4) for row in range(4)]
    return _define_intrinsic(
        void(int64, SUMS, int64), lambda builder, *arguments: _store_bytes(builder, order, *arguments)
    )


@typed_intrinsic
def _add_vertical(_typing: Any, sums: Any, address: Any, weights: Any) -> Any:
    def emit(builder: Any, sums: Any, address: Any, weights: Any) -> Any:
        return _add_quads(builder, sums, _load(builder, address, ir.VectorType(I8, 64)), range(0, 64, 4), 1, weights)

    return _define_intrinsic(SUMS(SUMS, int64, int64), emit)


@typed_intrinsic
def _store_vertical(_typing: Any, address: Any, sums: Any, precision: Any) -> Any:
    return _define_intrinsic(
        void(int64, SUMS, int64), lambda builder, *arguments: _store_bytes(builder, range(16), *arguments)
    )


@typed_intrinsic
def copy_memory(_typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(builder: Any, target: Any, source: Any, size: Any) -> None:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in (target, source))
        cgutils.raw_memcpy(builder, target, source, size, itemsize=1)

    return _define_intrinsic(void(int64, int64, int64), emit)


@typed_intrinsic
def _prefetch(_typing: Any, address: Any) -> Any:
    def emit(builder: Any, address: Any) -> None:
        ir_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        prefetch = cgutils.get_or_insert_function(builder.module, ir_type, "llvm.prefetch.p0")
        builder.call(prefetch, [builder.inttoptr(address, cgutils.voidptr_t), I32(0), I32(2), I32(1)])

    return _define_intrinsic(void(int64), emit)


@kernel()
def _evaluate_filter(distance: float, cubic: bool) -> float:
    x = abs(distance)
    if not cubic:
        return max(1.0 - x, 0.0)
    if x < 1.0:
        return (1.5 * x - 2.5) * x * x + 1.0
    return ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0 if x < 2.0 else 0.0


@kernel()
def _compute_weights(old: int, new: int, first: int, count: int, cubic: bool, align: int) -> tuple[Any, ...]:
    """Return, for `count` outputs, the first inputs (multiples of `align`), quad counts, weights and precision."""
    scale = old / new
    support, inverse_scale = (2.0 if cubic else 1.0) * max(scale, 1.0), 1.0 / max(scale, 1.0)
    max_taps = min(2 * math.ceil(support) + 1, old)
    starts, quads = np.empty(count, np.int64), np.empty(count, np.int64)
    exact, taps = np.zeros((count, (max_taps + align + 2) // 4 * 4)), np.empty(max_taps)
    max_weight = 0.0
    for i in range(new):  # all of them, since the largest weight sets the precision
        center = scale * (i + 0.5)
        start = max(int(center - support + 0.5), 0)
        size = min(min(int(center + support + 0.5), old) - start, max_taps)
        total = peak = 0.0
        for j in range(size):
            taps[j] = _evaluate_filter((j + start - center + 0.5) * inverse_scale, cubic)
            total += taps[j]
            peak = max(peak, taps[j])
        max_weight = max(max_weight, peak / total)
        if first <= i < first + count:
            skipped = start & (align - 1)
            starts[i - first], quads[i - first] = start - skipped, (skipped + size + 3) // 4
            for j in range(size):
                exact[i - first, skipped + j] = taps[j] / total
    precision = 0
    while precision < 22 and int(0.5 + max_weight * (2 << precision)) < 1 << 15:
        precision += 1
    return starts, quads, (exact * (1 << precision) + np.copysign(0.5, exact)).astype(np.int16), precision


@kernel()
def _fill_strip(strip: np.ndarray, frame: np.ndarray, top: int, left: int, width: int, channel: int) -> None:
    """Copy three channels of four rows. Vector loads run past a row's end, which only the strip can allow."""
    height, _, channels = frame.shape
    for row in range(4):
        y = min(top + row, height - 1)
        if channels == 3 and frame.strides[1:] == (3, 1):
            source = np.int64(frame.ctypes.data) + y * frame.strides[0] + 3 * left
            copy_memory(np.int64(strip.ctypes.data) + row * strip.strides[0], source, 3 * width)
            if y + 8 < height:  # cached images come from main memory, and hardware prefetch misses the next row
                for offset in range(0, 3 * width + CACHE_LINE - 1, CACHE_LINE):
                    _prefetch(source + 8 * frame.strides[0] + offset)
        else:
            for c in range(min(3, channels - channel)):
                for x in range(width):
                    strip[row, 3 * x + c] = frame[y, left + x, channel + c]


@kernel()
def _filter_horizontal(target: int, strip: np.ndarray, starts: Any, quads: int, weights: Any, precision: int) -> None:
    first = min(starts[0], starts[-1])  # They descend in a flip.
    source, stride, half = np.int64(strip.ctypes.data) - 3 * first, strip.strides[0], 1 << precision - 1
    for x in range(len(starts)):
        pixels, factors = source + 3 * starts[x], np.int64(weights.ctypes.data) + x * weights.strides[0]
        sums = _add_horizontal(_create_sums(half), pixels, stride, factors)
        for quad in range(1, quads):
            sums = _add_horizontal(sums, pixels + 12 * quad, stride, factors + 8 * quad)
        _store_horizontal(target + 12 * x, sums, precision)


@kernel()
def _filter_vertical(line: np.ndarray, sources: np.ndarray, quads: int, weights: int, precision: int) -> None:
    first, half = sources[0], 1 << precision - 1
    for i in range(0, len(line), LANES):
        sums = _add_vertical(_create_sums(half), first + 4 * i, weights)
        for quad in range(1, quads):
            sums = _add_vertical(sums, sources[quad] + 4 * i, weights + 8 * quad)
        _store_vertical(np.int64(line.ctypes.data) + i, sums, precision)


@kernel(void(readonly(uint8, 4, "A"), uint8[:, :, :, ::1], int64, int64, int64, int64, boolean, boolean))
def resize_antialiased(
    frames: np.ndarray, target: np.ndarray, height: int, width: int, top: int, left: int, cubic: bool, flip: bool
) -> None:
    """Resize `frames` [N,H,W,C] to `height` and `width`, and fill `target` with the window at (`top`, `left`)."""
    count, out_height, out_width, channels = target.shape
    # Given two bare literals, numba would compile `_compute_weights` once for each.
    x_starts, x_quads, x_weights, x_precision = _compute_weights(
        frames.shape[2], width, left, out_width, cubic, np.int64(1)
    )
    y_starts, y_quads, y_weights, y_precision = _compute_weights(
        frames.shape[1], height, top, out_height, cubic, np.int64(4)
    )
    max_quads, slots = max(x_quads), max(y_quads)
    x_first, span = x_starts[0], x_starts[-1] - x_starts[0] + 4 * max_quads
    if flip:
        x_starts, x_weights = x_starts[::-1].copy(), x_weights[::-1].copy()
    strip = np.zeros((4, 3 * span + 4), np.uint8)
    line = np.empty((3 * out_width + LANES) // LANES * LANES, np.uint8)
    ring = np.zeros(slots * 4 * len(line) + CACHE_LINE, np.uint8)
    sources = np.empty(slots, np.int64)
    for n in range(count):
        frame = frames[n]
        for channel in range(0, channels, 3):
            # Computed inside the loop, because numba frees an array after the last use of its name.
            aligned = (np.int64(ring.ctypes.data) + CACHE_LINE - 1) & -CACHE_LINE
            filtered = y_starts[0] // 4
            for y in range(out_height):
                for quad in range(y_quads[y]):
                    group = y_starts[y] // 4 + quad
                    sources[quad] = aligned + group % slots * 4 * len(line)
                    if group >= filtered:
                        valid_width = min(span, frames.shape[2] - x_first)
                        _fill_strip(strip, frame, 4 * group, x_first, valid_width, channel)
                        _filter_horizontal(sources[quad], strip, x_starts, max_quads, x_weights, x_precision)
                        filtered = group + 1
                weights = np.int64(y_weights.ctypes.data) + y * y_weights.strides[0]
                _filter_vertical(line, sources, y_quads[y], weights, y_precision)
                if channels == 3:
                    row = np.int64(target.ctypes.data) + n * target.strides[0] + y * target.strides[1]
                    copy_memory(row, np.int64(line.ctypes.data), 3 * out_width)
                else:
                    for c in range(min(3, channels - channel)):
                        for x in range(out_width):
                            target[n, y, x, channel + c] = line[3 * x + c]
