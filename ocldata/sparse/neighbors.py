"""Find the (input voxel, output voxel) pairs at each offset of a kernel."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import int64, void
from torch import Tensor

from ocldata.core.jit import kernel, readonly
from ocldata.errors import ConfigError, DataError, format_suggestion
from ocldata.sparse.tensor import SparseTensor

KMAP_MODES = ("hashmap", "grid")

# Above either limit, initializing a grid costs more than searching.
_MAX_GRID_CELLS = 2**28
_MAX_GRID_CELLS_PER_VOXEL = 4096
_QUERY_CHUNK_SIZE = 2**24
_MAX_VOLUME = 2**62


class DownsampledCoords(NamedTuple):
    """The sites `floor(coords / stride)`, sorted; each input voxel's row in them; their kernel maps."""

    coords: Tensor
    parents: Tensor
    kernel_maps: dict[Any, Any]


def check_kmap_mode(mode: str) -> None:
    if mode not in KMAP_MODES:
        raise ConfigError(f"Unknown kmap_mode '{mode}'. {format_suggestion(mode, KMAP_MODES)}")


def downsample_coords(fine: SparseTensor, stride: tuple[int, ...]) -> DownsampledCoords:
    if (key := ("downsampled", stride)) not in fine.kernel_maps:
        cells = fine.coords // fine.coords.new_tensor([1, *stride])
        if len(cells):
            unique, parents = _linearize_cells(cells.long(), [0, 0, 0])[0].unique(return_inverse=True)
            coords = cells.new_empty(len(unique), 4).index_copy_(0, parents, cells)
        else:
            coords, parents = cells, cells[:, 0].long()
        fine.kernel_maps[key] = DownsampledCoords(coords, parents, {})
    return fine.kernel_maps[key]


def find_pairs(inputs: Tensor, anchors: Tensor | None, axes: list[range], mode: str) -> list[Tensor]:
    """For each offset in the product of `axes`, the [2, n] rows (i, j) for which inputs[i] == anchors[j] + offset.

    `anchors` are sorted. If None, they are the inputs.
    """
    offsets = list(itertools.product(*axes))
    if not len(inputs):
        return [inputs.new_empty(2, 0, dtype=torch.int64)] * len(offsets)
    cells = inputs.long() if anchors is None else torch.cat([inputs.long(), anchors])
    keys, strides, volume = _linearize_cells(cells, [max(-axis[0], axis[-1]) for axis in axes])
    sorted_keys, input_rows = keys[: len(inputs)].sort()
    if (sorted_keys[1:] == sorted_keys[:-1]).any():
        raise DataError("A voxel occurs twice in one cloud's coords. Make them unique with sparse_quantize.")
    anchor_keys = sorted_keys if anchors is None else keys[len(inputs) :]
    find_rows: Callable[[Tensor], Tensor] = partial(_search_rows, sorted_keys, input_rows)
    if mode == "grid" and volume <= min(_MAX_GRID_CELLS, _MAX_GRID_CELLS_PER_VOXEL * len(inputs)):
        grid = input_rows.new_full((volume,), -1, dtype=torch.int32)
        find_rows = grid.index_copy_(0, sorted_keys, input_rows.int()).take

    # In a symmetric kernel, opposite offsets have the same pairs swapped, so only half are searched.
    is_symmetric = anchors is None and all(axis[0] == -axis[-1] for axis in axes)
    searched = offsets[: len(offsets) // 2 + 1] if is_symmetric else offsets
    shifts = keys.new_tensor([sum(map(math.prod, zip(offset, strides, strict=True))) for offset in searched])
    pairs: list[Tensor] = []
    for chunk in shifts.split(max(_QUERY_CHUNK_SIZE // len(anchor_keys), 1)):
        rows = find_rows(anchor_keys + chunk[:, None])
        found = rows >= 0
        offset, anchor = found.nonzero(as_tuple=True)
        anchor_rows = input_rows.take(anchor) if anchors is None else anchor
        pairs += torch.stack([rows[offset, anchor].long(), anchor_rows]).split(found.sum(1).tolist(), dim=1)
    return pairs + [opposite.flip(0) for opposite in pairs[-2::-1]] if is_symmetric else pairs


def _linearize_cells(cells: Tensor, radii: list[int]) -> tuple[Tensor, list[int], int]:
    """Row-major indices of (sample, x, y, z) in their bounding box, padded by `radii` along x, y and z.

    Also returns the strides of x, y and z, and the box's volume.
    """
    margins = [0, *radii]

    def get_bounding_box(cells: Tensor) -> tuple[Tensor, list[int]]:
        low, high = cells.aminmax(dim=0)
        return low, [span + 1 + 2 * margin for span, margin in zip((high - low).tolist(), margins, strict=True)]

    low, sizes = get_bounding_box(cells)
    if math.prod(sizes) > _MAX_VOLUME:
        cells = torch.stack([_compress_gaps(*column) for column in zip(cells.T, margins, strict=True)], dim=1)
        low, sizes = get_bounding_box(cells)
    if math.prod(sizes) > _MAX_VOLUME:
        raise DataError(f"The voxels span more than 2**62 cells, {sizes}. Use larger voxels.")
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(4)]
    return ((cells - low + cells.new_tensor(margins)) * cells.new_tensor(strides)).sum(1), strides[1:], math.prod(sizes)


def _compress_gaps(values: Tensor, radius: int) -> Tensor:
    """Shorten each gap along an axis to at most `radius + 1`, which preserves the neighbors within `radius`."""
    unique, inverse = values.unique(return_inverse=True)
    return unique.diff(prepend=unique[:1]).clamp(max=radius + 1).cumsum(0)[inverse]


def _search_rows(sorted_keys: Tensor, rows: Tensor, queries: Tensor) -> Tensor:
    """The row of each query, or -1. Each row of `queries` is ascending, and may be overwritten."""
    if queries.is_cpu:
        _merge_join(sorted_keys.numpy(), rows.numpy(), queries.numpy())
        return queries
    indices = torch.searchsorted(sorted_keys[:-1], queries)
    return rows.take(indices).masked_fill_(sorted_keys.take(indices) != queries, -1)


@kernel(void(readonly(int64), readonly(int64), int64[:, ::1]))
def _merge_join(sorted_keys: np.ndarray, rows: np.ndarray, queries: np.ndarray) -> None:
    for query_row in queries:
        index = 0
        for column, query in enumerate(query_row):
            while index < len(sorted_keys) - 1 and sorted_keys[index] < query:
                index += 1
            query_row[column] = rows[index] if sorted_keys[index] == query else -1
