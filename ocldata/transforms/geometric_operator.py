"""Apply one plan per row to its images, videos, masks, boxes and flow."""

from abc import abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import Column, DenseColumn, RaggedColumn
from ocldata.core.schema import FieldSpec, Role, Schema
from ocldata.errors import ConfigError, SampleError
from ocldata.operators.base import parse_field_names
from ocldata.transforms import layouts
from ocldata.transforms.builtin import BuiltinOperator
from ocldata.transforms.resample import Packed, to_column, warp_boxes, warp_flows, warp_images
from ocldata.transforms.sizes import Size

Names = str | Iterable[str] | None


class GeometricOperator(BuiltinOperator):
    """The base of transforms that move pixels. All listed fields must have one height and width.

    Args:
        images: Images and videos, `[...,H,W,C]`.
        masks: `[...,H,W,1]` or `[...,H,W]` of any dtype, resized with nearest-exact.
        boxes: `[...,4]`: x1, y1, x2, y2 in pixels.
        flows: `[...,H,W,2]`, signed, in pixels.
        flow_order: The order of a flow vector's components: `yx` or `xy`.
    """

    interpolation = "bilinear"
    crops_source = True

    def __init__(self, images: Names, masks: Names, boxes: Names, flows: Names, flow_order: str) -> None:
        self.images, self.masks, self.boxes, self.flows = map(parse_field_names, (images, masks, boxes, flows))
        self.fields = self.images + self.masks + self.boxes + self.flows
        self.flow_order = flow_order
        if not (self.images or self.masks or self.flows):
            raise ConfigError(f"{type(self).__name__} needs a field in 'images', 'masks' or 'flows' to give the size.")
        if repeated := [field for field in self.fields if self.fields.count(field) > 1]:
            raise ConfigError(f"{type(self).__name__} lists the field '{repeated[0]}' twice.")
        if flow_order not in ("yx", "xy"):
            raise ConfigError(f"'flow_order' must be 'yx' (row, column) or 'xy', not {flow_order!r}.")

    @abstractmethod
    def compute_plans(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Return a plan for each row's height and width: one of `kernels.warp`, unless `warp_*` are overridden."""

    @abstractmethod
    def infer_size(self, size: Size | None) -> Size | None:
        """Return the output's height and width. None stands for unknown."""

    @property
    def roles(self) -> dict[str, Role]:
        groups: dict[Role, Any] = {"image": self.images, "mask": self.masks, "boxes": self.boxes, "flow": self.flows}
        return {field: role for role, fields in groups.items() for field in fields}

    def infer_schema(self, schema: Schema) -> Schema:
        result = dict(schema)
        for field, role in self.roles.items():
            spec = schema.get(field, FieldSpec())
            dtype, shape = spec.dtype, spec.shape
            if role in ("boxes", "flow") and dtype is not None and dtype.kind != "f":
                dtype = np.dtype(np.float32)
            if role != "boxes" and shape is not None:
                axis = len(shape) - (2 if role == "mask" and (len(shape) < 3 or shape[-1] != 1) else 3)
                size: Any = shape[axis : axis + 2]
                is_known = axis >= 0 and all(size)
                size = self.infer_size(size if is_known else None) or (None, None)
                shape = (*shape[:axis], *size, *shape[axis + 2 :]) if axis >= 0 else None
            result[field] = FieldSpec(dtype, shape, role)
        return result

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        return batch.with_columns(self.warp_columns(batch, seeds))

    def warp_columns(self, batch: ColumnBatch, seeds: np.ndarray, deferred: Collection[str] = ()) -> dict[str, Column]:
        """Return the transformed columns. Images in `deferred` are checked, and returned unchanged."""
        arrays = {field: layouts.as_numeric_column(field, batch[field]) for field in self.images + self.flows}
        for field, column in arrays.items():
            for layout in layouts.get_image_layouts(column):
                (layouts.check_image if field in self.images else layouts.check_flow)(field, layout)
        sizes = _get_common_sizes(arrays or {self.masks[0]: _read_masks(batch, self.masks[0], None)[0]}, self.images)
        if len(deferred) == len(self.fields):
            return dict(arrays)
        plans = self.compute_plans(sizes, seeds)
        result: dict[str, Column] = {}
        for field in self.images:
            images = arrays[field]
            result[field] = images if field in deferred else to_column(*self.warp_images(images, plans))
        for field in self.masks:
            masks, rank = _read_masks(batch, field, sizes)
            buffer, shapes = self.warp_masks(masks, plans)
            result[field] = to_column(buffer, np.ascontiguousarray(shapes[:, :rank]))
        for field in self.boxes:
            result[field] = to_column(*self.warp_boxes(_read_boxes(batch, field), plans))
        for field in self.flows:
            result[field] = to_column(*self.warp_flows(arrays[field], plans))
        return result

    def warp_images(self, images: RaggedColumn, plans: np.ndarray) -> Packed:
        return warp_images(images, plans, self.interpolation)

    def warp_masks(self, masks: RaggedColumn, plans: np.ndarray) -> Packed:
        return warp_images(masks, plans)

    def warp_boxes(self, boxes: RaggedColumn, plans: np.ndarray) -> Packed:
        return warp_boxes(boxes, plans, self.crops_source)

    def warp_flows(self, flows: RaggedColumn, plans: np.ndarray) -> Packed:
        return warp_flows(flows, plans, self.flow_order)


def _get_common_sizes(arrays: dict[str, RaggedColumn], checked: Collection[str]) -> np.ndarray:
    """The fields in `checked` are known not to be empty."""
    first = next(iter(arrays))
    sizes = arrays[first].shapes[:, -3:-1]
    for field, column in arrays.items():
        if field != first and (column.shapes[:, -3:-1] != sizes).any():
            expected = f"the height and width of '{first}', {sizes[0, 0]} and {sizes[0, 1]}"
        elif field not in checked and not sizes.all():
            expected = "at least one row and one column"
        else:
            continue
        raise layouts.create_layout_error(field, layouts.get_distinct_layouts(column)[0], expected)
    return sizes


def _read_masks(batch: ColumnBatch, field: str, sizes: np.ndarray | None) -> tuple[RaggedColumn, int]:
    """Return the masks as [...,H,W,1], and their original rank."""
    masks = layouts.as_numeric_column(field, batch[field])
    rank = masks.shapes.shape[1]
    if sizes is not None and rank > 2 and (masks.shapes[:, -3:-1] == sizes).all() and (masks.shapes[:, -1] == 1).all():
        return masks, rank
    row_sizes: Any = [None] * len(masks) if sizes is None else map(tuple, sizes.tolist())
    cases = set(zip(map(tuple, masks.shapes.tolist()), row_sizes, strict=True))
    has_axis = {layouts.has_channel_axis(field, layouts.Layout(masks.dtype, shape), size) for shape, size in cases}
    if len(has_axis) > 1:
        raise SampleError(f"field '{field}' mixes the layouts [...,H,W,1] and [...,H,W]")
    shapes = masks.shapes if has_axis.pop() else np.column_stack([masks.shapes, np.ones(len(masks), np.int64)])
    return replace(masks, shapes=shapes), rank


def _read_boxes(batch: ColumnBatch, field: str) -> RaggedColumn:
    if isinstance(column := batch[field], DenseColumn | RaggedColumn):
        boxes = column.to_ragged()
        if boxes.dtype.kind == "f" and boxes.shapes.size and (boxes.shapes[:, -1] == 4).all():
            return boxes
    return RaggedColumn.from_arrays([layouts.as_boxes(field, value) for value in column])
