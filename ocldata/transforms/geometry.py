"""Crops, resizes and flips."""

import copy
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ocldata.core.batch import ColumnBatch
from ocldata.core.schema import Schema
from ocldata.errors import SampleError
from ocldata.kernels import warp
from ocldata.kernels.random_windows import draw_fixed_size_windows, draw_scaled_windows
from ocldata.operators.base import Operator
from ocldata.transforms.arguments import parse_bounds, parse_probability
from ocldata.transforms.builtin import BuiltinOperator
from ocldata.transforms.color_operator import DeferredFlipOperator
from ocldata.transforms.geometric_operator import GeometricOperator, Names
from ocldata.transforms.normalize import Normalize
from ocldata.transforms.resample import parse_interpolation
from ocldata.transforms.sizes import Size, Window, compute_resized_size, parse_crop_size, parse_resize_arguments


class _DeterministicGeometry(GeometricOperator):
    @abstractmethod
    def compute_plan(self, size: Size) -> tuple[int, ...]: ...

    def compute_plans(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        row_sizes: list[Any] = list(map(tuple, sizes.tolist()))
        index_by_size = {size: index for index, size in enumerate(set(row_sizes))}
        plans = np.array(list(map(self.compute_plan, index_by_size)))
        return plans.take(list(map(index_by_size.__getitem__, row_sizes)), axis=0)


class CenterCrop(_DeterministicGeometry):
    """Cut out the center. A smaller image is padded with zeros.

    Args:
        size: The side of a square, or [height, width].
        images, masks, boxes, flows, flow_order: The fields to transform; see `GeometricOperator`.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        images: Names = ("image",),
        masks: Names = (),
        boxes: Names = (),
        flows: Names = (),
        flow_order: str = "yx",
    ) -> None:
        super().__init__(images, masks, boxes, flows, flow_order)
        self.size = parse_crop_size(size)

    def compute_plan(self, size: Size) -> tuple[int, ...]:
        return *Window.create_centered(self.size, size), *self.size, 0, 0, *self.size, 0

    def infer_size(self, size: Size | None) -> Size:
        return self.size

    def fuse(self, following: Operator) -> Operator | None:
        return _fuse_center_crop(following, self, "source_crop")


class Resize(_DeterministicGeometry):
    """Resize, by torchvision's size rules.

    Args:
        size: The shorter side, or [height, width].
        interpolation: `nearest`, `nearest-exact`, `bilinear` or `bicubic`.
        max_size: The limit for the longer side, if `size` is one number.
        images, masks, boxes, flows, flow_order: The fields to transform; see `GeometricOperator`.
    """

    # The size of a fused CenterCrop before or after the resize.
    source_crop: Size | None = None
    output_crop: Size | None = None

    def __init__(
        self,
        size: int | Sequence[int],
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        *,
        images: Names = ("image",),
        masks: Names = (),
        boxes: Names = (),
        flows: Names = (),
        flow_order: str = "yx",
    ) -> None:
        super().__init__(images, masks, boxes, flows, flow_order)
        self.size, self.max_size = parse_resize_arguments(size, max_size)
        self.interpolation = parse_interpolation(interpolation)

    @property
    def crops_source(self) -> bool:  # type: ignore[override]
        return self.source_crop is not None

    def compute_plan(self, size: Size) -> tuple[int, ...]:
        source = self.source_crop or size
        resized = compute_resized_size(source, self.size, self.max_size)
        return (
            *Window.create_centered(source, size),
            *resized,
            *Window.create_centered(self.output_crop or resized, resized),
            0,
        )

    def infer_size(self, size: Size | None) -> Size | None:
        if source := self.source_crop or size:
            return self.output_crop or compute_resized_size(source, self.size, self.max_size)
        return self.output_crop or (None if isinstance(self.size, int) else self.size)

    def fuse(self, following: Operator) -> Operator | None:
        return _fuse_center_crop(self, following, "output_crop")


def _fuse_center_crop(resize: Operator, crop: Operator, attribute: str) -> Resize | None:
    """Return a resize that reads, or computes, only the pixels within the crop."""
    if type(resize) is not Resize or type(crop) is not CenterCrop:
        return None
    if resize.source_crop or resize.output_crop or resize.roles != crop.roles:
        return None
    setattr(fused := copy.copy(resize), attribute, crop.size)
    return fused


class RandomCrop(GeometricOperator):
    """Cut out a window at a uniform position.

    Args:
        size: The side of a square, or [height, width].
        pad_if_needed: Pad a smaller image with zeros instead of raising an error.
        images, masks, boxes, flows, flow_order: The fields to transform; see `GeometricOperator`.
    """

    random = True

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        pad_if_needed: bool = False,
        images: Names = ("image",),
        masks: Names = (),
        boxes: Names = (),
        flows: Names = (),
        flow_order: str = "yx",
    ) -> None:
        super().__init__(images, masks, boxes, flows, flow_order)
        self.size = parse_crop_size(size)
        self.pad_if_needed = pad_if_needed

    def compute_plans(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        if not self.pad_if_needed and (sizes < self.size).any():
            raise SampleError(
                f"field '{self.fields[0]}' is {sizes[0, 0]}x{sizes[0, 1]}, too small for a crop of "
                f"{self.size[0]}x{self.size[1]}: resize it first, or set pad_if_needed: true"
            )
        return warp.create_plans(draw_fixed_size_windows(sizes, seeds, *self.size))

    def infer_size(self, size: Size | None) -> Size:
        return self.size


class RandomResizedCrop(GeometricOperator):
    """Cut out a window of random area and aspect ratio, and resize it.

    Args:
        size: The side of a square, or [height, width].
        scale: The range of the window's fraction of the image area.
        ratio: The range of the window's width over its height.
        interpolation: `nearest`, `nearest-exact`, `bilinear` or `bicubic`.
        images, masks, boxes, flows, flow_order: The fields to transform; see `GeometricOperator`.
    """

    random = True
    fused_flip: RandomHorizontalFlip | None = None

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        *,
        images: Names = ("image",),
        masks: Names = (),
        boxes: Names = (),
        flows: Names = (),
        flow_order: str = "yx",
    ) -> None:
        super().__init__(images, masks, boxes, flows, flow_order)
        self.size = parse_crop_size(size)
        self.scale, self.ratio = parse_bounds("scale", scale), parse_bounds("ratio", ratio, allows_zero=False)
        self.interpolation = parse_interpolation(interpolation)

    def compute_plans(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        windows = draw_scaled_windows(sizes, seeds[0] if self.fused_flip else seeds, *self.scale, *self.ratio)
        plans = warp.create_plans(windows, self.size)
        if self.fused_flip:
            plans[:, warp.FLIP] = self.fused_flip.draw_flips(seeds[1])
        return plans

    def infer_size(self, size: Size | None) -> Size:
        return self.size

    def fuse(self, following: Operator) -> Operator | None:
        """A resize flips at no cost."""
        if type(self) is not RandomResizedCrop or type(following) is not RandomHorizontalFlip or self.fused_flip:
            return None
        if (self.roles, self.flow_order) != (following.roles, following.flow_order):
            return None
        (fused := copy.copy(self)).fused_flip = following
        return fused


class RandomHorizontalFlip(GeometricOperator):
    """Flip left and right.

    Args:
        p: The probability of a flip.
        images, masks, boxes, flows, flow_order: The fields to transform; see `GeometricOperator`.
    """

    random = True

    def __init__(
        self,
        p: float = 0.5,
        *,
        images: Names = ("image",),
        masks: Names = (),
        boxes: Names = (),
        flows: Names = (),
        flow_order: str = "yx",
    ) -> None:
        super().__init__(images, masks, boxes, flows, flow_order)
        self.p = parse_probability(p)

    def draw_flips(self, seeds: np.ndarray) -> np.ndarray:
        return seeds < math.ceil(self.p * 2**53) << 11

    def compute_plans(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return warp.create_flip_plans(sizes, self.draw_flips(seeds))

    def infer_size(self, size: Size | None) -> Size | None:
        return size

    def fuse(self, following: Operator) -> Operator | None:
        if type(self) is RandomHorizontalFlip and type(following) is Normalize:
            return FlipNormalizeOperator(self, following)
        return DeferredFlipOperator.create(self, following) if type(self) is RandomHorizontalFlip else None


class FlipNormalizeOperator(BuiltinOperator):
    """A flip and a `Normalize`. Images that both list are flipped in the pass that normalizes them."""

    random = True
    is_worth_caching = False

    def __init__(self, flip: RandomHorizontalFlip, normalize: Normalize) -> None:
        self.flip, self.normalize = flip, normalize
        self.fields = tuple(dict.fromkeys(flip.fields + normalize.fields))
        self.deferred_fields = tuple(field for field in flip.images if field in normalize.fields)

    def infer_schema(self, schema: Schema) -> Schema:
        return self.normalize.infer_schema(self.flip.infer_schema(schema))

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        seeds = np.atleast_2d(seeds)[0]
        columns, flips = self.flip.warp_columns(batch, seeds, self.deferred_fields), self.flip.draw_flips(seeds)
        for field in self.normalize.fields:
            column = columns[field] if field in columns else batch[field]
            columns[field] = self.normalize.normalize_column(field, column, flips & (field in self.deferred_fields))
        return batch.with_columns(columns)
