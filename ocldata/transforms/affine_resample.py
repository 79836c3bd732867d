"""Apply affine plans to whole columns. A plan is a matrix of `kernels.affine`, the input size and the output size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ocldata.core.columns import RaggedColumn
from ocldata.kernels import warp
from ocldata.transforms.layouts import has_area, keep_empty_boxes
from ocldata.transforms.resample import Packed, check_output_size, encode_fill, gather_boxes, run_warp_kernel
lazy from ocldata.kernels.affine import warp_affine

_MATRIX, _INPUT_SIZE, _OUTPUT_SIZE = slice(0, 6), slice(6, 8), slice(8, 10)


def warp_images(
    images: RaggedColumn,
    plans: np.ndarray,
    fill: Sequence[float] | None = None,
    fill_name: str = "fill",
    is_bilinear: bool = False,
) -> Packed:
    sizes = plans[:, _OUTPUT_SIZE].astype(np.int64)
    extents = warp.create_plans(np.tile(sizes, 2))
    check_output_size(warp.compute_max_element_count(images.shapes, extents) * images.dtype.itemsize, images, extents)
    pixel = encode_fill(fill_name, fill, images)
    if is_bilinear and images.dtype != np.uint8:
        results = [_sample_with_torch(image, plan, fill) for image, plan in zip(images, plans, strict=True)]
        return np.concatenate(results, axis=None), np.array([result.shape for result in results])
    return run_warp_kernel(_call_kernel, images, plans, sizes, is_bilinear, pixel)


def _call_kernel(
    sources: np.ndarray, shapes: np.ndarray, plans: np.ndarray, targets: np.ndarray, *options: Any
) -> None:
    warp_affine(sources, shapes, plans[:, _MATRIX], targets, plans[:, _OUTPUT_SIZE].astype(np.int64), *options)


def _sample_with_torch(image: Any, plan: np.ndarray, fill: Sequence[float] | None) -> np.ndarray:
    """Bilinear sampling in float64, with torchvision's blend of `fill` at the border."""
    image, matrix = np.asarray(image), plan[_MATRIX].reshape(2, 3)
    if (matrix == np.eye(2, 3)).all():
        return image
    out_height, out_width = map(int, plan[_OUTPUT_SIZE])
    theta = torch.from_numpy(matrix * (out_width, out_height, 2) / plan[_INPUT_SIZE][::-1, None])
    grid = torch.nn.functional.affine_grid(theta[None], [1, 1, out_height, out_width], align_corners=False)
    planes = np.moveaxis(image, -1, -3).reshape(-1, *image.shape[-3:-1])
    planes = np.concatenate([planes, np.ones((1, *planes.shape[1:]))], dtype=np.float64)
    sampled = torch.nn.functional.grid_sample(torch.from_numpy(planes)[None], grid, align_corners=False)[0].numpy()
    values = np.moveaxis(sampled[:-1].reshape(*image.shape[:-3], image.shape[-1], out_height, out_width), -3, -1)
    if fill is not None:
        values = (values - fill) * sampled[-1, ..., None] + fill
    return (values if image.dtype.kind == "f" else values.round()).astype(image.dtype)


def _map_vectors(plans: np.ndarray, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Map vectors from the input to the output, by the inverse of the matrices' linear part."""
    a, b, _, d, e, _ = plans[..., _MATRIX].T
    determinant = a * e - b * d
    return e / determinant * x - b / determinant * y, a / determinant * y - d / determinant * x


def warp_flows(flows: RaggedColumn, plans: np.ndarray, order: str) -> Packed:
    buffer, shapes = warp_images(flows, plans)
    buffer = buffer if buffer.dtype.kind == "f" else buffer.astype(np.float32)
    vectors = buffer.reshape(-1, 2)[:, :: 1 if order == "xy" else -1]
    for plan, row in zip(plans, np.split(vectors, shapes[:-1, :-1].prod(axis=1).cumsum()), strict=True):
        row[:, 0], row[:, 1] = _map_vectors(plan, *row.T)
    return buffer, shapes


def warp_boxes(column: RaggedColumn, plans: np.ndarray) -> Packed:
    """Return the bounding box of each box's corners, clipped to the output."""
    original, plans = gather_boxes(column, plans)
    (height, width), limits = plans[:, _INPUT_SIZE].T, plans[:, _OUTPUT_SIZE][:, ::-1]
    x, y = original.T[[0, 2, 2, 0]] - width / 2 - plans[:, 2], original.T[[1, 1, 3, 3]] - height / 2 - plans[:, 5]
    corners = (np.stack(_map_vectors(plans, x, y), axis=-1) + limits / 2).clip(0, limits)
    boxes = np.concatenate([corners.min(axis=0), corners.max(axis=0)], axis=1).astype(column.dtype)
    # A crop leaves a line of a box outside it. Rotating that line must not make it an instance again.
    is_degenerate = has_area(boxes) & ~has_area(original)
    boxes[is_degenerate, 2:] = boxes[is_degenerate, :2]
    return keep_empty_boxes(original, boxes).ravel(), column.shapes
