"""Apply the plans of `kernels.warp` to whole columns, with the values that torchvision v2 gives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ocldata.core.columns import DenseColumn, RaggedColumn
from ocldata.core.copying import copy_rows, find_max_shape
from ocldata.core.kernel_queue import submit_kernel
from ocldata.core.parallel import run_parallel_slices
from ocldata.errors import ConfigError, SampleError, format_suggestion
from ocldata.kernels import warp
from ocldata.sources.codecs.limit import SIZE_LIMIT_VARIABLE, get_size_limit
from ocldata.transforms.layouts import keep_empty_boxes
from ocldata.transforms.sizes import Size

type Packed = tuple[np.ndarray, np.ndarray]
"""A flat buffer of arrays that are stored back to back, and their shapes."""


def parse_interpolation(interpolation: Any, choices: Sequence[str] = warp.INTERPOLATIONS) -> str:
    """Accept a name in any letter case, a member of torchvision's `InterpolationMode`, or a constant of PIL."""
    name = str(getattr(interpolation, "value", interpolation)).lower().replace("_", "-")
    name = {"0": "nearest", "2": "bilinear", "3": "bicubic"}.get(name, name)
    if name not in choices:
        raise ConfigError(f"Unknown interpolation '{name}'. {format_suggestion(name, choices)}")
    return name


def to_column(buffer: np.ndarray, shapes: np.ndarray) -> DenseColumn | RaggedColumn:
    if find_max_shape(shapes, np.empty(shapes.shape[1], np.int64)):
        return DenseColumn(buffer.reshape(len(shapes), *shapes[0].tolist()), is_exclusive=True)
    return RaggedColumn.from_buffer(buffer, shapes)


def resize_array(pixels: np.ndarray, size: Size, interpolation: str) -> np.ndarray:
    """Resize one `[...,H,W,C]` array to `size`."""
    plans = np.array([[0, 0, *pixels.shape[-3:-1], *size, 0, 0, *size, 0]])
    buffer, shapes = warp_images(RaggedColumn.from_arrays([pixels]), plans, interpolation)
    return buffer.reshape(shapes[0])


def warp_images(images: RaggedColumn, plans: np.ndarray, interpolation: str = "nearest-exact") -> Packed:
    mode, itemsize = warp.INTERPOLATIONS.index(interpolation), images.dtype.itemsize
    check_output_size(warp.compute_max_element_count(images.shapes, plans) * itemsize, images, plans)
    is_filtered = images.dtype != np.uint8 and not interpolation.startswith("nearest")
    if is_filtered and (plans[:, warp.SOURCE_SIZE] != plans[:, warp.RESIZED_SIZE]).any():
        return _warp_with_torch(images, plans, interpolation)
    return run_warp_kernel(warp.warp_arrays, images, plans, plans[:, warp.OUTPUT_SIZE], mode)


def run_warp_kernel(
    kernel: Callable[..., None], images: RaggedColumn, plans: np.ndarray, sizes: np.ndarray, *options: Any
) -> Packed:
    """Return the arrays of `sizes` that `kernel(sources, shapes, plans, targets, itemsize, *options)` writes."""
    shapes = images.shapes.copy()
    shapes[:, -3:-1] = sizes
    output = RaggedColumn.allocate(shapes, images.dtype)
    buffer, targets = output.owner, output.addresses

    def fill_rows(rows: slice) -> None:
        kernel(images.addresses[rows], images.shapes[rows], plans[rows], targets[rows], buffer.itemsize, *options)

    # Python reads the results of other dtypes, so they cannot be queued.
    (submit_kernel if images.dtype == np.uint8 else run_parallel_slices)(fill_rows, len(plans), buffer.nbytes)
    return buffer, shapes


def encode_fill(name: str, fill: Sequence[float] | None, images: RaggedColumn) -> np.ndarray:
    """Return the bytes of one pixel with the value `fill`, and no bytes for None."""
    if fill is None:
        return np.empty(0, np.uint8)
    channel_count, dtype, values = int(images.shapes[0, -1]), images.dtype, np.array(fill, np.float64)
    if len(fill) not in (1, channel_count) or (images.shapes[:, -1] != channel_count).any():
        raise SampleError(f"'{name}' has {len(fill)} values, but the field has {channel_count} channels")
    with np.errstate(invalid="ignore"):
        pixel = (values if dtype.kind == "f" else values.round()).astype(dtype)
    if dtype.kind != "f" and (pixel != values.round()).any():
        raise SampleError(f"'{name}' is {list(fill)}, which does not fit {dtype}")
    return np.resize(pixel, channel_count).view(np.uint8)


def warp_flows(flows: RaggedColumn, plans: np.ndarray, order: str) -> Packed:
    # Nearest, as for masks: an average of two objects' motions is the motion of neither.
    buffer, shapes = warp_images(flows, plans)
    buffer = buffer if buffer.dtype.kind == "f" else buffer.astype(np.float32)
    factors = plans[:, warp.RESIZED_SIZE] / plans[:, warp.SOURCE_SIZE]
    factors[:, 1] *= 1 - 2 * plans[:, warp.FLIP]
    if (factors != 1).any():
        factors = (factors if order == "yx" else factors[:, ::-1]).astype(buffer.dtype)
        buffer *= factors.repeat(shapes[:, :-1].prod(axis=1), axis=0).ravel()
    return buffer, shapes


def gather_boxes(column: RaggedColumn, plans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a copy of all boxes as `[N,4]`, and the plan of each."""
    counts = column.shapes[:, :-1].prod(axis=1)
    boxes = np.empty((counts.sum(), 4), column.dtype)
    copy_rows(column.addresses, counts * 4 * boxes.itemsize, boxes.ravel().view(np.int8))
    return boxes, plans.repeat(counts, axis=0)


def warp_boxes(column: RaggedColumn, plans: np.ndarray, crops_source: bool) -> Packed:
    """Each step rounds to the dtype of the boxes, so that fusion changes no value."""
    original, plans = gather_boxes(column, plans)
    boxes = original

    def to_corners(sizes: np.ndarray) -> np.ndarray:
        return sizes[:, [1, 0, 1, 0]].astype(column.dtype)

    def crop_boxes(boxes: np.ndarray, windows: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(boxes - to_corners(windows), 0), to_corners(windows[:, 2:]))

    if crops_source:
        boxes = crop_boxes(boxes, plans[:, warp.SOURCE_WINDOW])
    sizes = plans[:, warp.RESIZED_SIZE]
    boxes = np.minimum(np.maximum(boxes * to_corners(sizes / plans[:, warp.SOURCE_SIZE]), 0), to_corners(sizes))
    boxes = crop_boxes(boxes, plans[:, warp.OUTPUT_WINDOW])
    if (flips := plans[:, warp.FLIP] == 1).any():
        boxes[flips, ::2] = to_corners(sizes)[flips, ::2] - boxes[flips, 2::-2]
    return keep_empty_boxes(original, boxes).ravel(), column.shapes


def check_output_size(nbytes: float, images: RaggedColumn, plans: np.ndarray) -> None:
    if nbytes > (limit := get_size_limit()):
        height, width = plans[0, warp.RESIZED_SIZE]
        raise SampleError(
            f"transforming {images.shapes[0].tolist()} to {height}x{width} would take {nbytes:,.0f} bytes, past the"
            f" limit of {limit:,}. Set 'max_size' or a smaller 'size', or raise {SIZE_LIMIT_VARIABLE}"
        )


def _warp_with_torch(images: RaggedColumn, plans: np.ndarray, interpolation: str) -> Packed:
    """torch computes the whole resized image, in float32 or wider."""
    whole = warp.create_plans(plans[:, warp.SOURCE_WINDOW])
    crops = RaggedColumn.from_buffer(*warp_images(images, whole))
    whole[:, warp.OUTPUT_SIZE] = plans[:, warp.RESIZED_SIZE]
    check_output_size(warp.compute_max_element_count(images.shapes, whole) * images.dtype.itemsize, images, plans)
    sizes = plans[:, warp.RESIZED_SIZE].tolist()
    resized = [_interpolate(crop, tuple(size), interpolation) for crop, size in zip(crops, sizes, strict=True)]
    final = warp.create_plans(plans[:, warp.OUTPUT_WINDOW])
    final[:, warp.FLIP] = plans[:, warp.FLIP]
    return warp_images(RaggedColumn.from_arrays(resized), final)


def _interpolate(image: np.ndarray, size: Size, interpolation: str) -> np.ndarray:
    if image.shape[-3:-1] == size:
        return image
    frames = torch.from_numpy(image.reshape(-1, *image.shape[-3:]).astype(np.result_type(image.dtype, np.float32)))
    resized = torch.nn.functional.interpolate(frames.permute(0, 3, 1, 2), size, mode=interpolation, antialias=True)
    values = resized.permute(0, 2, 3, 1).numpy()
    if image.dtype.kind != "f":
        values = values.round().clip(np.iinfo(image.dtype).min, np.iinfo(image.dtype).max)
    return values.astype(image.dtype, copy=False).reshape(*image.shape[:-3], *size, image.shape[-1])
