"""Check that a field has the stored layout of an image, a mask, boxes or flow."""

from typing import Any, NamedTuple

import numpy as np
from numba import boolean, int64

from ocldata.core.columns import Column, RaggedColumn
from ocldata.core.jit import kernel, readonly
from ocldata.errors import SampleError
from ocldata.transforms.sizes import Size

EMPTY_BOX = -1
"""All four coordinates of a box that stands for no object."""

_MIN_RGB_IMAGE_SIDE = 8


class Layout(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]


def create_layout_error(field: str, array: np.ndarray | Layout, expected: str) -> SampleError:
    return SampleError(f"field '{field}' is {array.dtype.name} {list(array.shape)}; expected {expected}")


def as_numbers(field: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "buif":
        raise SampleError(f"field '{field}' holds {type(value).__name__}; expected an array of numbers")
    return array


def as_numeric_column(field: str, column: Column) -> RaggedColumn:
    try:
        if (arrays := column.to_ragged()).dtype.kind in "buif":
            return arrays
    except SampleError:
        pass  # Repeated below, with the field's name.
    return RaggedColumn.from_arrays([as_numbers(field, value) for value in column])


def get_distinct_layouts(arrays: RaggedColumn) -> list[Layout]:
    return [Layout(arrays.dtype, shape) for shape in set(map(tuple, arrays.shapes.tolist()))]


def get_image_layouts(images: RaggedColumn) -> list[Layout]:
    """Return the layouts to check. Non-empty images with one channel count of at most 4 need only the first."""
    if _are_alike_images(images.shapes):
        return [Layout(images.dtype, tuple(images.shapes[0].tolist()))]
    return get_distinct_layouts(images)


@kernel(boolean(readonly(int64, 2, "A")), holds_gil=True)
def _are_alike_images(shapes: np.ndarray) -> bool:
    if not len(shapes) or shapes.shape[1] < 3:
        return False
    are_alike = shapes[0, -1] <= 4
    for row in range(len(shapes)):
        are_alike &= shapes[row, -3] > 0 and shapes[row, -2] > 0 and shapes[row, -1] == shapes[0, -1]
    return are_alike


def check_image(field: str, image: np.ndarray | Layout) -> None:
    if len(image.shape) < 3 or 0 in image.shape[-3:]:
        raise create_layout_error(field, image, "an image or a video, [...,H,W,C]")
    if image.shape[-1] > 4 >= image.shape[-3]:
        raise create_layout_error(
            field, image, "channels last, [...,H,W,C]: put this step before Normalize or ToTensor"
        )
    if image.dtype.kind == "b":
        raise create_layout_error(field, image, "an image: list binary fields under 'masks'")


def check_flow(field: str, flow: Layout) -> None:
    if len(flow.shape) < 3 or flow.shape[-1] != 2:
        raise create_layout_error(field, flow, "flow, [...,H,W,2]")
    if flow.dtype.kind in "bu":
        raise create_layout_error(
            field, flow, "signed flow in pixels: undo its quantization first, with DequantizeFlow"
        )


def has_channel_axis(field: str, mask: np.ndarray | Layout, size: Size | None = None) -> bool:
    """Whether a mask is [...,H,W,1] and not [...,H,W]. The image's `size` resolves ambiguous shapes."""
    shape, hint = mask.shape, f"; for the ids in a PNG, set decode: {{{field}: labels}}"
    if size is None:
        # A PNG that was decoded as RGB would be read as H masks that are three pixels wide.
        is_rgb = len(shape) >= 3 and shape[-1] == 3 and min(shape[-3:-1]) >= _MIN_RGB_IMAGE_SIDE
        if len(shape) < 2 or is_rgb:
            raise create_layout_error(field, mask, f"a mask, [...,H,W,1] or [...,H,W]{hint * is_rgb}")
        return len(shape) > 2 and shape[-1] == 1
    if shape[-3:] != (*size, 1) and shape[-2:] != size:
        sides, hint = f"{size[0]},{size[1]}", hint * (shape[-3:] == (*size, 3))
        raise create_layout_error(field, mask, f"a mask of the image's size, [...,{sides},1] or [...,{sides}]{hint}")
    return shape[-3:] == (*size, 1)


def as_image(field: str, value: Any) -> np.ndarray:
    check_image(field, image := as_numbers(field, value))
    return image


def as_mask(field: str, value: Any, size: Size | None = None) -> np.ndarray:
    """Return a view [...,H,W,1] of a mask that may lack the last axis."""
    mask = as_numbers(field, value)
    return mask if has_channel_axis(field, mask, size) else mask[..., None]


def as_boxes(field: str, value: Any) -> np.ndarray:
    boxes = as_numbers(field, value)
    if boxes.shape == (0,):  # an empty list in JSON
        boxes = boxes.reshape(0, 4)
    if boxes.shape[-1:] != (4,):
        raise create_layout_error(field, boxes, "boxes, [...,4]")
    return boxes if boxes.dtype.kind == "f" else boxes.astype(np.float32)


def keep_empty_boxes(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return np.where((before == EMPTY_BOX).all(axis=-1, keepdims=True), EMPTY_BOX, after)


def has_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] > boxes[..., :2]).all(axis=-1)
