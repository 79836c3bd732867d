"""Flip, convert to float32, normalize and move channels first, in one pass."""

from collections.abc import Iterable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import boolean, float32, int64, uint64, void
from numba.extending import intrinsic

from ocldata.core.jit import byte_pointer, kernel, readonly

_CACHE_LINE, _MIN_STREAMING_BYTES = 64, 2**23
_LANES = _CACHE_LINE // 4  # The floats in a cache line.


def normalize_images(addresses: np.ndarray, flips: np.ndarray, statistics: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` [rows,N,C,H,W] from uint8 [N,H,W,C] arrays. `statistics` [2,C] holds the offsets and the divisors."""
    is_rgb = out.shape[2] == 3 and out.shape[4] >= _LANES
    (_normalize_rgb if is_rgb else _normalize_generic)(addresses, flips, statistics, out)


def _create_vector_intrinsic(is_streaming: bool) -> Any:
    """Convert 16 RGB pixels into a cache line in each of three planes. The compiler's own loop is a third slower.

    Non-temporal stores (`is_streaming`) bypass the CPU caches, which avoids reading the lines that they replace.
    """
    int32, floats = ir.IntType(32), ir.VectorType(ir.FloatType(), _LANES)

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        source, flip, offsets, scales, target, plane = arguments

        def shuffle(vector: Any, indices: Iterable[int]) -> Any:
            return builder.shuffle_vector(vector, vector, ir.VectorType(int32, _LANES)(list(indices)))

        def broadcast(statistics: Any, channel: int) -> Any:
            value = builder.extract_value(statistics, channel)
            return shuffle(builder.insert_element(floats(None), value, int32(0)), [0] * _LANES)

        pixels = builder.load(builder.inttoptr(source, ir.VectorType(ir.IntType(8), 3 * _LANES).as_pointer()), align=1)
        for channel in range(3):
            values = shuffle(pixels, range(channel, 3 * _LANES, 3))
            values = builder.uitofp(builder.select(flip, shuffle(values, reversed(range(_LANES))), values), floats)
            values = builder.fdiv(builder.fsub(values, broadcast(offsets, channel)), broadcast(scales, channel))
            store = builder.store(
                values, builder.inttoptr(target, floats.as_pointer()), align=_CACHE_LINE if is_streaming else 4
            )
            if is_streaming:
                store.set_metadata("nontemporal", builder.module.add_metadata([int32(1)]))
            target = builder.add(target, plane)

    def define(_typing: Any, source: Any, flip: Any, offsets: Any, scales: Any, target: Any, plane: Any) -> Any:
        return void(int64, boolean, offsets, scales, int64, int64), emit

    return intrinsic(define)


def _end_streaming(_typing: Any) -> Any:
    """Make streamed lines visible to other threads."""

    def emit(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        builder.fence("seq_cst")

    return void(), emit


_store_vector, _stream_vector = (
    _create_vector_intrinsic(is_streaming=False),
    _create_vector_intrinsic(is_streaming=True),
)
end_streaming: Any = intrinsic(_end_streaming)
_SIGNATURE = void(readonly(int64, 1, "A"), readonly(boolean), readonly(float32, 2), float32[:, :, :, :, ::1])


@kernel(_SIGNATURE)
def _normalize_rgb(addresses: np.ndarray, flips: np.ndarray, statistics: np.ndarray, out: np.ndarray) -> None:
    count, frames, _, height, width = out.shape
    offsets, scales = (
        (statistics[0, 0], statistics[0, 1], statistics[0, 2]),
        (statistics[1, 0], statistics[1, 1], statistics[1, 2]),
    )
    is_streaming = (
        out.nbytes >= _MIN_STREAMING_BYTES and np.int64(out.ctypes.data) % _CACHE_LINE == 0 and width % _LANES == 0
    )
    plane, last = 4 * height * width, width - _LANES
    for index in range(count):
        flip = flips[index]
        for frame in range(frames):
            for y in range(height):
                row = addresses[index] + 3 * width * (frame * height + y)
                target = np.int64(out.ctypes.data) + 3 * plane * (index * frames + frame) + 4 * width * y
                if is_streaming:
                    for x in range(0, width, _LANES):
                        _stream_vector(
                            row + 3 * x, flip, offsets, scales, target + 4 * (last - x if flip else x), plane
                        )
                else:
                    for start in range(0, width, _LANES):
                        x = min(start, last)  # The last vector may overlap the one before it.
                        _store_vector(row + 3 * x, flip, offsets, scales, target + 4 * (last - x if flip else x), plane)
    end_streaming()


# Unsigned indices avoid numba's check for negative ones, and a constant channel count lets it vectorize.
@numba.njit(inline="always")
def _normalize_row(row: np.ndarray, channels: int, flip: bool, offset: float, scale: float, target: np.ndarray) -> None:
    width = len(target)
    if flip:
        for x in range(width):
            target[uint64(x)] = (float32(row[uint64((width - 1 - x) * channels)]) - offset) / scale
    else:
        for x in range(width):
            target[uint64(x)] = (float32(row[uint64(x * channels)]) - offset) / scale


@kernel(_SIGNATURE)
def _normalize_generic(addresses: np.ndarray, flips: np.ndarray, statistics: np.ndarray, out: np.ndarray) -> None:
    count, frames, channels, height, width = out.shape
    for index in range(count):
        source = numba.carray(byte_pointer(addresses[index]), frames * height * width * channels)
        for frame in range(frames):
            for y in range(height):
                for channel in range(channels):
                    row = source[(frame * height + y) * width * channels + channel :]
                    target, offset, scale = (
                        out[index, frame, channel, y],
                        statistics[0, channel],
                        statistics[1, channel],
                    )
                    if channels == 1:
                        _normalize_row(row, 1, flips[index], offset, scale, target)
                    else:
                        _normalize_row(row, channels, flips[index], offset, scale, target)
