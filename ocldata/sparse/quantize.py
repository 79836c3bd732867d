"""Voxelization by one sort of integer keys that pack a voxel and a point index."""

import math
from typing import Any

import numpy as np
from numba import float32, float64, int32, int64, void

from ocldata.core.jit import kernel, readonly
from ocldata.errors import ConfigError, SampleError
from ocldata.sparse.tensor import make_ntuple


def parse_voxel_size(voxel_size: Any) -> tuple[float, ...]:
    """A voxel's size along each axis."""
    sizes = tuple(map(float, make_ntuple(voxel_size, 3)))
    if not all(0 < size < math.inf for size in sizes):
        raise ConfigError(f"voxel_size must be positive and finite, not {voxel_size!r}.")
    return sizes


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """The voxels `floor(coords / voxel_size)` that hold points: int32 [V, 3], sorted by (x, y, z).

    With either flag the result is a list that starts with the voxels.

    Args:
        coords: Points, [N, 3].
        voxel_size: One size, or one per axis.
        return_index: Whether to add the index of each voxel's first point.
        return_inverse: Whether to add the index of each point's voxel.
    """
    sizes = np.array(parse_voxel_size(voxel_size))
    points = np.asarray(coords)
    if points.shape == (0,):
        points = points.reshape(0, 3)
    if points.ndim != 2 or points.shape[1] != 3 or points.dtype.kind not in "fiu":
        raise SampleError(f"Coordinates must be numbers of shape [N, 3], not {points.dtype} {list(points.shape)}.")
    points = np.require(points, np.float32 if points.dtype == np.float32 else np.float64, "A")

    corners = np.zeros((2, 3))
    if len(points):
        _compute_bounding_box(points, sizes, corners)
    if not _is_int32(corners):
        raise _create_range_error(points, sizes)
    low, high = corners.astype(np.int64)
    bits = [span.bit_length() for span in (*(high - low).tolist(), len(points))]

    if sum(bits) < 64:
        packed, inverse = np.empty(len(points), np.int64), np.empty(len(points), np.int64)
        _pack_keys(points, sizes, low, np.array(bits), packed)
        packed.sort()
        voxels = np.empty((_count_voxels(packed, bits[3]), 3), np.int32)
        _unpack_keys(packed, low, np.array(bits), voxels, inverse)
        index = packed[: len(voxels)]
    else:
        voxels, index, inverse = _quantize_wide(points, sizes, low, bits)
    extras = [index] * bool(return_index) + [inverse] * bool(return_inverse)
    return [voxels, *extras] if extras else voxels


def _quantize_wide(points: np.ndarray, sizes: np.ndarray, low: np.ndarray, bits: list[int]) -> tuple[np.ndarray, ...]:
    """For keys over 63 bits: stable sorts, from z to x, each by as many axes as fit beside the point index."""
    cells = [np.floor(points[:, axis] / sizes[axis : axis + 1]).astype(np.int64) for axis in range(3)]
    order = indices = np.arange(len(points))
    axes = [0, 1, 2]
    while axes:
        packed, used_bits = indices.copy(), bits[3]
        while axes and used_bits + bits[axes[-1]] <= 64:
            axis = axes.pop()
            packed |= (cells[axis].take(order) - low[axis]) << used_bits
            used_bits += bits[axis]
        packed.view(np.uint64).sort()
        order = order.take(packed & ((1 << bits[3]) - 1))
    sorted_cells = [values.astype(np.int32).take(order) for values in cells]
    is_first = np.r_[True, np.logical_or.reduce([values[1:] != values[:-1] for values in sorted_cells])]
    inverse = np.empty_like(order)
    inverse[order] = is_first.cumsum() - 1
    return np.column_stack([values[is_first] for values in sorted_cells]), order[is_first], inverse


def _is_int32(cells: np.ndarray, axis: int | None = None) -> Any:
    return ((cells >= -(2**31)) & (cells < 2**31)).all(axis)


def _create_range_error(points: np.ndarray, sizes: np.ndarray) -> SampleError:
    with np.errstate(over="ignore"):
        row = _is_int32(np.floor(points / sizes), axis=1).argmin()
    problem = f"overflows int32 at voxel_size {sizes.tolist()}" if np.isfinite(points[row]).all() else "is not finite"
    return SampleError(f"Point {row}, {points[row].tolist()}, {problem}.")


_POINTS = [readonly(dtype, 2, "A") for dtype in (float32, float64)]


@kernel([void(points, float64[::1], float64[:, ::1]) for points in _POINTS])
def _compute_bounding_box(points: np.ndarray, sizes: np.ndarray, corners: np.ndarray) -> None:
    """The lowest and the highest voxel along each axis; NaN if any coordinate is NaN."""
    for axis in range(3):
        low = high = points[0, axis]
        for value in points[:, axis]:
            if not low <= value <= high:
                low, high = np.minimum(low, value), np.maximum(high, value)
        corners[0, axis], corners[1, axis] = np.floor(low / sizes[axis]), np.floor(high / sizes[axis])


@kernel([void(points, float64[::1], int64[::1], int64[::1], int64[::1]) for points in _POINTS])
def _pack_keys(points: np.ndarray, sizes: np.ndarray, low: np.ndarray, bits: np.ndarray, packed: np.ndarray) -> None:
    """From the most significant bit: x, y and z relative to `low`, then the point index, with widths `bits`."""
    for row in range(len(points)):
        key = 0
        for axis in range(3):
            key = (key | int(np.floor(points[row, axis] / sizes[axis])) - low[axis]) << bits[axis + 1]
        packed[row] = key | row


@kernel(int64(int64[::1], int64))
def _count_voxels(packed: np.ndarray, index_bits: int) -> int:
    count = min(len(packed), 1)
    for row in range(len(packed) - 1):
        count += packed[row] >> index_bits != packed[row + 1] >> index_bits
    return count


@kernel(void(int64[::1], int64[::1], int64[::1], int32[:, ::1], int64[::1]))
def _unpack_keys(
    packed: np.ndarray, low: np.ndarray, bits: np.ndarray, voxels: np.ndarray, inverse: np.ndarray
) -> None:
    """Writes each voxel's first point index to the front of `packed`: a new array would cost as much as the sort."""
    count, previous = 0, -1
    for key in packed:
        voxel_key, point = key >> bits[3], key & ((1 << bits[3]) - 1)
        packed[count] = point  # Overwritten unless it starts a voxel. A branch here would often be mispredicted.
        count += voxel_key != previous
        inverse[point] = count - 1
        previous = voxel_key
        for axis in range(2, -1, -1):
            voxels[count - 1, axis] = (voxel_key & ((1 << bits[axis]) - 1)) + low[axis]
            voxel_key >>= bits[axis]
