"""Remove instances from the fields that describe them."""

from itertools import compress
from typing import Any

import numpy as np
import torch

from ocldata.core.batch import Sample
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError, SampleError
from ocldata.operators.base import Step, parse_field_names
from ocldata.transforms import layouts
from ocldata.transforms.builtin import BuiltinOperator
from ocldata.transforms.geometric_operator import Names


class RemoveEmptyInstances(BuiltinOperator, Step):
    """Drop each instance whose box has no area or whose mask has no pixel, in every frame, from all listed fields.

    Args:
        boxes: `[...,K,4]`: x1, y1, x2, y2.
        masks: `[...,K,H,W]` or `[...,K,H,W,1]`, nonzero on the instance.
        fields: Other arrays or lists whose first axis is K, such as categories.
    """

    def __init__(self, boxes: Names = (), masks: Names = (), fields: Names = ()) -> None:
        self.boxes, self.masks, self.other_fields = map(parse_field_names, (boxes, masks, fields))
        self.fields = tuple(dict.fromkeys(self.boxes + self.masks + self.other_fields))
        if not (self.boxes or self.masks):
            raise ConfigError("RemoveEmptyInstances needs a field in 'boxes' or 'masks'.")

    def infer_schema(self, schema: Schema) -> Schema:
        roles: dict[str, Any] = dict.fromkeys(self.boxes, "boxes") | dict.fromkeys(self.masks, "mask")
        return schema | {f: FieldSpec(schema.get(f, FieldSpec()).dtype, None, roles.get(f)) for f in self.fields}

    def apply(self, sample: Sample, seed: int) -> Sample:
        presence = {field: layouts.has_area(layouts.as_boxes(field, sample[field])) for field in self.boxes}
        for field in self.masks:
            masks = layouts.as_numbers(field, sample[field])
            has_channel_axis = masks.ndim > 3 and masks.shape[-1] == 1
            is_id_map = masks.ndim == 3 and masks.shape[-1] == 1 and not self.boxes
            if masks.ndim < 3 or is_id_map:
                raise layouts.create_layout_error(field, masks, "one mask per instance, [...,K,H,W] or [...,K,H,W,1]")
            presence[field] = masks.any(axis=(-3, -2, -1) if has_channel_axis else (-2, -1))
        shapes = {
            field: presence[field].shape[-1:] if field in presence else _get_length(sample[field])
            for field in self.fields
        }
        if len(set(shapes.values())) > 1 or () in shapes.values():
            counts = ", ".join(
                f"'{field}' has {shape[0] if shape else 'no such axis'}" for field, shape in shapes.items()
            )
            raise SampleError(f"expected one instance axis of one length, but {counts}")
        is_kept = np.logical_and.reduce([one.any(axis=tuple(range(one.ndim - 1))) for one in presence.values()])
        for field in self.fields:
            value = sample[field]
            if field in self.boxes and not isinstance(value, np.ndarray | torch.Tensor):
                value = layouts.as_boxes(field, value)
            if isinstance(value, np.ndarray | torch.Tensor):
                axis = presence[field].ndim - 1 if field in presence else 0
                sample[field] = value[(slice(None),) * axis + (is_kept,)]
            else:
                sample[field] = list(compress(value, is_kept))
        return sample


def _get_length(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list | tuple) else tuple(np.shape(value)[:1])
