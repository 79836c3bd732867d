"""Any transform of torchvision v2, on several fields at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
lazy from torchvision import tv_tensors

from ocldata.core.batch import Sample
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError, SampleError
from ocldata.operators.base import Step, parse_field_names
from ocldata.transforms import layouts
from ocldata.transforms.composed import is_random
from ocldata.transforms.geometric_operator import Names
from ocldata.transforms.purity import is_pure

# torch lacks some kernels for these.
_WIDER_DTYPES = {np.dtype(bool): np.uint8, np.dtype(np.uint16): np.int32, np.dtype(np.uint32): np.int64}


class TorchvisionTransform(Step):
    """Call `transform` on a dict of `tv_tensors`, and return its results as arrays in ocldata's layouts.

    Args:
        transform: A v2 transform, or a function that takes and returns such a dict.
        images, masks, boxes: The fields, in the layouts of `GeometricOperator`.
        fields: Other fields that it gets, as plain tensors, such as the labels for `SanitizeBoundingBoxes`.
        pure: Declare the transform deterministic.
    """

    mutates_input = False
    adapts_torchvision = True
    # Properties, so that a subclass that overrides a method does not inherit them.
    is_deterministic = property(lambda self: self.pure)  # type: ignore[assignment]
    uses_global_rng = property(lambda self: not self.pure)  # type: ignore[assignment]

    def __init__(
        self,
        transform: Callable[[Any], Any],
        images: Names = ("image",),
        masks: Names = (),
        boxes: Names = (),
        *,
        fields: Names = (),
        pure: bool = False,
    ) -> None:
        if not callable(transform):
            raise ConfigError(f"TorchvisionTransform needs a callable, not {transform!r}.")
        self.images, self.masks, self.boxes, self.other_fields = map(parse_field_names, (images, masks, boxes, fields))
        self.fields = self.images + self.masks + self.boxes + self.other_fields
        if not (self.images or self.masks) or len(set(self.fields)) < len(self.fields):
            raise ConfigError("TorchvisionTransform needs a field in 'images' or 'masks', and each field once.")
        self.transform, self.pure = transform, pure or is_pure(transform)
        self.random = not self.pure and is_random(transform)

    @property
    def accessed_fields(self) -> tuple[str, ...]:
        return self.fields

    def infer_schema(self, schema: Schema) -> Schema:
        groups: Any = ("image", self.images), ("mask", self.masks), ("boxes", self.boxes), (None, self.other_fields)
        return schema | {field: FieldSpec(role=role) for role, fields in groups for field in fields}

    def apply(self, sample: Sample, seed: int) -> Sample:
        images = {field: layouts.as_image(field, sample[field]) for field in self.images}
        size: Any = images[self.images[0]].shape[-3:-1] if images else None
        masks = {field: layouts.as_mask(field, sample[field], size)[..., 0] for field in self.masks}
        size = size or masks[self.masks[0]].shape[-2:]
        boxes = {field: layouts.as_boxes(field, sample[field]) for field in self.boxes}

        inputs: dict[str, Any] = {}
        for field, image in images.items():
            tensor_type = tv_tensors.Image if image.ndim == 3 else tv_tensors.Video
            inputs[field] = tensor_type(np.moveaxis(image, -1, -3).copy())
        for field, mask in masks.items():
            inputs[field] = tv_tensors.Mask(mask.astype(_WIDER_DTYPES.get(mask.dtype, mask.dtype), order="C"))
        for field, array in boxes.items():
            inputs[field] = tv_tensors.BoundingBoxes(array.reshape(-1, 4).copy(), format="XYXY", canvas_size=size)
        for field in self.other_fields:
            inputs[field] = torch.from_numpy(layouts.as_numbers(field, sample[field]).copy())
        outputs = self.transform(inputs)
        if not isinstance(outputs, dict) or not outputs.keys() >= set(self.fields):
            raise SampleError(f"the transform must return a dict with the fields {list(self.fields)}")

        for field in self.fields:
            value = np.asarray(outputs[field])
            if field in images:  # A PIL image is channels last already.
                value = np.moveaxis(value, -3, -1) if torch.is_tensor(outputs[field]) else np.atleast_3d(value)
            elif field in masks:
                value = value.astype(masks[field].dtype) if masks[field].dtype in _WIDER_DTYPES else value
                value = value[..., None] if np.ndim(sample[field]) > masks[field].ndim else value
            elif field in boxes and value.size == boxes[field].size:
                value = layouts.keep_empty_boxes(boxes[field], value.reshape(boxes[field].shape))
            sample[field] = np.asarray(value, order="C")
        return sample
