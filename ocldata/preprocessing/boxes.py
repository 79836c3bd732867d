"""Convert boxes to x1, y1, x2, y2 in pixels. The empty box [-1, -1, -1, -1] is left unchanged."""

from collections.abc import Iterable

import numpy as np

from ocldata.core.batch import Sample
from ocldata.errors import ConfigError, format_suggestion
from ocldata.operators.base import parse_field_names
from ocldata.preprocessing.fields import get_image_size
from ocldata.transforms.layouts import as_boxes, keep_empty_boxes
from ocldata.transforms.masks import convert_xywh_to_corners
from ocldata.transforms.purity import pure

BOX_FORMATS = ("xywh", "yxyx")


@pure(thread_safe=True)
class AddEmptyBboxes:
    """Add a float32 [1,4] box for each absent field.

    Args:
        keys: The box fields.
        empty_value: The value of all four coordinates.
    """

    def __init__(self, keys: str | Iterable[str] = "instance_bbox", empty_value: float = -1.0) -> None:
        self.keys, self.empty_value = parse_field_names(keys), empty_value

    def __call__(self, sample: Sample) -> Sample:
        return sample | {key: np.full((1, 4), self.empty_value, np.float32) for key in self.keys if key not in sample}


@pure(thread_safe=True)
class CanonicalizeBboxes:
    """Convert boxes to x1, y1, x2, y2.

    Args:
        key: The box field, which may be absent.
        format: The stored format, `xywh` or `yxyx`.
    """

    def __init__(self, key: str = "instance_bbox", format: str = "xywh") -> None:
        if format not in BOX_FORMATS:
            raise ConfigError(f"Unknown box format '{format}'. {format_suggestion(format, BOX_FORMATS)}")
        self.key, self.format = key, format

    def __call__(self, sample: Sample) -> Sample:
        if self.key not in sample:
            return sample
        boxes = as_boxes(self.key, sample[self.key])
        corners = convert_xywh_to_corners(boxes) if self.format == "xywh" else boxes[..., [1, 0, 3, 2]]
        return {**sample, self.key: corners}


@pure(thread_safe=True)
class RescaleBboxes:
    """Convert relative box coordinates to pixels.

    Args:
        key: The box field, which may be absent.
        take_size_from: The image field, [...,H,W,C].
    """

    def __init__(self, key: str = "instance_bbox", take_size_from: str = "image") -> None:
        self.key, self.take_size_from = key, take_size_from

    def __call__(self, sample: Sample) -> Sample:
        if self.key not in sample:
            return sample
        boxes = as_boxes(self.key, sample[self.key])
        height, width = get_image_size(sample, self.take_size_from)
        return {**sample, self.key: keep_empty_boxes(boxes, boxes * np.array([width, height] * 2, np.float32))}
