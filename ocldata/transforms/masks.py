"""Bring stored masks and instances into the form that models and metrics take."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numba import uint8, void

from ocldata.core.batch import Sample
from ocldata.core.jit import kernel, readonly
from ocldata.errors import ConfigError, SampleError
from ocldata.operators.base import Step, parse_field_names
from ocldata.options import check_count
from ocldata.transforms.builtin import BuiltinOperator
from ocldata.transforms.layouts import (
    EMPTY_BOX,
    as_boxes,
    as_image,
    as_mask,
    as_numbers,
    create_layout_error,
    keep_empty_boxes,
)

MAXIMUM_ID = 4096
"""The largest id that may set the number of channels by itself. One outlier must not exhaust the memory."""

_CROWD_FIELD = "instance_is_crowd"


def encode_one_hot_ids(ids: np.ndarray, channels: range, axis: int, void: int | None = None) -> np.ndarray:
    """Compare ids with each of `channels` along a new axis, as uint8. The channel of `void`, if any, is empty."""
    ids = np.expand_dims(ids, axis)
    # Ids and channels of one small dtype compare many times faster than through int64.
    values = np.array(channels, np.min_scalar_type(channels.stop - 1)).reshape(-1, *[1] * len(ids.shape[axis:][1:]))
    masks = np.equal(ids, values, order="C")
    if void in channels:
        masks &= values != void
    return masks.view(np.uint8)


def find_maximum_id(description: str, ids: np.ndarray, limit: int | None = None, void: int | None = None) -> int:
    """The largest id other than `void`, after checking that all are integers from 0 to `limit`."""
    if ids.dtype.kind == "f" and not (np.isfinite(ids) & (ids == np.floor(ids))).all():
        raise SampleError(f"{description} must hold integers")
    counted = ids if void is None else ids * (ids != void)
    smallest, largest = int(counted.min(initial=0)), int(counted.max(initial=0))
    limit = MAXIMUM_ID if limit is None else limit
    if smallest < 0 or largest > limit:
        raise SampleError(
            f"{description} must hold ids from 0 to {limit}, but has {smallest if smallest < 0 else largest}"
        )
    return largest


def encode_one_hot_argmax(stack: np.ndarray, axis: int) -> np.ndarray:
    """Ones at the first largest value along an axis, zeros elsewhere. The result is uint8."""
    if stack.dtype not in (np.uint8, np.bool_):
        return encode_one_hot_ids(stack.argmax(axis), range(stack.shape[axis]), axis)
    result = np.empty(stack.shape, np.uint8)
    shape = (math.prod(stack.shape[:axis]), stack.shape[axis], math.prod(stack.shape[axis:][1:]))
    _write_one_hot_argmax(np.ascontiguousarray(stack).view(np.uint8).reshape(shape), result.reshape(shape))
    return result


@kernel(void(readonly(uint8, 3), uint8[:, :, ::1]))
def _write_one_hot_argmax(stacks: np.ndarray, result: np.ndarray) -> None:
    count, channels, pixels = stacks.shape
    largest, unmarked = np.empty(pixels, np.uint8), np.empty(pixels, np.uint8)
    for n in range(count):
        largest[:] = 0
        unmarked[:] = 1
        for k in range(channels):
            for i in range(pixels):
                largest[i] = max(largest[i], stacks[n, k, i])
        for k in range(channels):
            for i in range(pixels):
                mark = unmarked[i] & np.uint8(stacks[n, k, i] == largest[i])
                result[n, k, i] = mark
                unmarked[i] ^= mark


def convert_xywh_to_corners(boxes: np.ndarray) -> np.ndarray:
    corners = np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)
    return keep_empty_boxes(boxes, corners)


def _check_field_name(argument: str, name: Any) -> str:
    if not isinstance(name, str):
        raise ConfigError(f"'{argument}' must be the name of one field, not {name!r}.")
    return name


class OneHotMasks(BuiltinOperator, Step):
    """Make uint8 [...,K,H,W], background first, from a stack of masks or from an image of ids.

    Args:
        field: The field to replace.
        classes: None for a stack [...,K,H,W,1], where each pixel goes to its largest entry. For ids [...,H,W,1], K,
            or "auto" for the sample's largest id plus one.
        axis: The axis of K in a stack.
        void: The id of pixels that belong to no channel.
        background: The number of leading channels that are merged into one.
        binary: Whether every id other than 0 and `void` is id 1, as in black and white masks.
    """

    def __init__(
        self,
        field: str = "mask",
        classes: int | str | None = None,
        axis: int = -4,
        void: int | None = None,
        background: int = 1,
        binary: bool = False,
    ) -> None:
        self.field = _check_field_name("field", field)
        self.fields = (field,)
        self.classes = classes if classes in (None, "auto") else check_count("classes", classes)
        self.axis, self.void, self.background = axis, void, check_count("background", background)
        if type(axis) is not int or axis > -2:
            raise ConfigError(f"'axis' counts from the end of [...,K,H,W,1], so it is -2 or less, not {axis!r}.")
        if void is not None and (type(void) is not int or classes is None):
            raise ConfigError(f"'void' must be an integer id and needs 'classes'; got {void!r} and {classes!r}.")
        if type(binary) is not bool or (binary and classes is None):
            raise ConfigError(f"'binary' must be a bool and needs 'classes'; got {binary!r} and {classes!r}.")
        self.binary = binary

    def apply(self, sample: Sample, seed: int) -> Sample:
        mask = as_mask(self.field, sample[self.field])
        masks = self._encode_stack(mask) if self.classes is None else self._encode_ids(mask[..., 0])
        if self.background > 1:
            first, rest = np.split(masks, [self.background], axis=-3)
            masks = np.concatenate([first.max(axis=-3, keepdims=True), rest], axis=-3)
        sample[self.field] = masks
        return sample

    def _encode_stack(self, mask: np.ndarray) -> np.ndarray:
        if mask.ndim < max(4, -self.axis) or not mask.shape[self.axis]:
            raise create_layout_error(self.field, mask, "a stack of masks, [...,K,H,W,1]; for ids, give 'classes'")
        stack = mask if self.axis == -4 else np.moveaxis(mask, self.axis, -4)
        return encode_one_hot_argmax(stack[..., 0], -3)

    def _encode_ids(self, ids: np.ndarray) -> np.ndarray:
        class_count, void = self.classes if isinstance(self.classes, int) else None, self.void
        if self.binary:
            ids = np.where(ids == void, np.uint8(255), ids != 0)
            class_count, void = class_count or 2, 255
        elif class_count is None and void is None and ids.dtype == np.uint8 and ids.max(initial=0) == 255:
            # Not a SampleError: `on_error: skip` must not drop these samples.
            raise ConfigError(
                f"field '{self.field}' holds the id 255, whose meaning OneHotMasks(classes='auto') cannot infer from "
                "one sample. Set void=255 if it marks unlabeled pixels, binary=true if it is the object in a black and "
                "white mask, or void=-1 if it is an ordinary id."
            )
        description = f"field '{self.field}' (classes={self.classes}, void={self.void})"
        largest = find_maximum_id(description, ids, class_count and class_count - 1, void)
        return encode_one_hot_ids(ids, range(class_count or largest + 1), -3, void)


class MasksFromChannels(BuiltinOperator, Step):
    """Make uint8 [...,K,H,W] of zeros and ones from [...,H,W,K], whose channel k is nonzero on instance k.

    Args:
        field: The field to replace.
        add_background: Prepend a channel for the pixels that belong to no instance.
    """

    def __init__(self, field: str = "mask", add_background: bool = False) -> None:
        self.field, self.add_background = _check_field_name("field", field), add_background
        self.fields = (field,)

    def apply(self, sample: Sample, seed: int) -> Sample:
        if (channels := as_numbers(self.field, sample[self.field])).ndim < 3:
            raise create_layout_error(self.field, channels, "one channel per instance, [...,H,W,K]")
        masks = np.not_equal(np.moveaxis(channels, -1, -3), 0, order="C")
        if self.add_background:
            masks = np.concatenate([~masks.any(axis=-3, keepdims=True), masks], axis=-3)
        sample[self.field] = masks.view(np.uint8)
        return sample


class BoxesFromMasks(BuiltinOperator, Step):
    """Put the tightest box around each of [...,H,W] masks: float32 [...,4], all -1 for an empty mask."""

    def __init__(self, masks: str = "mask", boxes: str = "boxes") -> None:
        self.masks, self.boxes = _check_field_name("masks", masks), _check_field_name("boxes", boxes)
        self.fields = (masks,)

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.boxes,)

    def apply(self, sample: Sample, seed: int) -> Sample:
        masks = as_mask(self.masks, sample[self.masks])[..., 0] > 0
        rows, columns = (np.logical_or.reduce(masks, axis) for axis in (-1, -2))
        starts = [used.argmax(axis=-1) for used in (columns, rows)]
        ends = [used.shape[-1] - used[..., ::-1].argmax(axis=-1) for used in (columns, rows)]
        boxes = np.where(rows.any(axis=-1, keepdims=True), np.stack(starts + ends, axis=-1), EMPTY_BOX)
        sample[self.boxes] = boxes.astype(np.float32)
        return sample


class CocoInstances(BuiltinOperator, Step):
    """Give every sample masks [K,H,W], corner boxes [K,4] and categories [K], with K = 0 where it stores none.

    A field that is named `None` is neither read nor delivered.

    Args:
        masks: The field of masks, stored as [K,H,W,1].
        boxes: The field of boxes, stored as x, y, width, height.
        categories: The field of category ids.
        image: The field that gives H and W.
        is_crowd: The field of crowd flags, bool [K]. With `drop_crowds=True` it defaults to "instance_is_crowd".
        drop_crowds: Whether to remove crowd annotations from these fields, and from `instance_area` if it is loaded.
            "auto" removes them where `instance_is_crowd` is stored, unless the flags are to be delivered.
        requested_fields: The loader's option `fields`, from which "auto" learns whether it delivers the flags.
    """

    def __init__(
        self,
        masks: str | None = "instance_mask",
        boxes: str | None = "instance_bbox",
        categories: str | None = "instance_category",
        image: str = "image",
        is_crowd: str | None = None,
        drop_crowds: bool | Literal["auto"] = False,
        requested_fields: str | Iterable[str] | None = None,
    ) -> None:
        self.masks, self.boxes, self.categories = masks, boxes, categories
        self.image = _check_field_name("image", image)
        if drop_crowds not in (True, False, "auto"):
            raise ConfigError(f"'drop_crowds' must be true, false or 'auto', not {drop_crowds!r}.")
        if drop_crowds == "auto" and (is_crowd or _CROWD_FIELD in parse_field_names(requested_fields)):
            drop_crowds = False
        self.is_crowd, self.drop_crowds = is_crowd or (_CROWD_FIELD if drop_crowds else None), drop_crowds
        names = (image, masks, boxes, categories, self.is_crowd)
        self.fields = parse_field_names([name for name in names if name is not None])

    @property
    def required_fields(self) -> tuple[str, ...]:
        return (self.image,)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.fields[1:] + (("instance_area",) if self.drop_crowds else ())

    def apply(self, sample: Sample, seed: int) -> Sample:
        height, width = as_image(self.image, sample[self.image]).shape[-3:-1]
        if self.masks is not None:
            masks = sample.get(self.masks, np.zeros((0, height, width, 1), np.uint8))
            sample[self.masks] = as_mask(self.masks, masks, (height, width))[..., 0]
        if self.boxes is not None:
            boxes = sample.get(self.boxes, np.zeros((0, 4), np.float32))
            sample[self.boxes] = convert_xywh_to_corners(as_boxes(self.boxes, boxes))
        if self.categories is not None:
            sample[self.categories] = as_numbers(self.categories, sample.get(self.categories, np.zeros(0, np.uint8)))
        if self.is_crowd is not None:
            if self.is_crowd not in sample and any(len(sample[field]) for field in self.fields[1:-1]):
                if self.drop_crowds == "auto":
                    return self._check_instance_count(sample)
                raise ConfigError(
                    f"The sample has instances but no field '{self.is_crowd}', which is_crowd and drop_crowds need. "
                    "Convert the dataset again with `ocldata prepare coco`, or set drop_crowds=auto if it holds no "
                    "crowd annotations."
                )
            sample[self.is_crowd] = as_numbers(self.is_crowd, sample.get(self.is_crowd, ())).astype(bool)
        self._check_instance_count(sample)
        if self.is_crowd is not None and self.drop_crowds:
            is_kept = ~(sample.pop(self.is_crowd) if self.drop_crowds == "auto" else sample[self.is_crowd])
            if not is_kept.all():
                sample |= {field: np.asarray(sample[field])[is_kept] for field in self.outputs if field in sample}
        return sample

    def _check_instance_count(self, sample: Sample) -> Sample:
        shapes = {field: list(np.shape(sample[field])) for field in self.outputs if field in sample}
        if len({tuple(shape[:1]) for shape in shapes.values()}) > 1:
            raise SampleError(f"the instance fields disagree on the number of instances: {shapes}")
        return sample
