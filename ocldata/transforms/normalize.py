"""Normalization, which for uint8 is deferred until a batch is delivered."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Self

import numpy as np
import torch

from ocldata.core import buffers
from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import Column, DeferredColumn, ObjectColumn, RaggedColumn
from ocldata.core.kernel_queue import flush_kernels
from ocldata.core.parallel import run_parallel_slices
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError, SampleError
from ocldata.kernels.normalize import normalize_images
from ocldata.kernels.warp import create_flip_plans, warp_arrays
from ocldata.operators.base import parse_field_names
from ocldata.transforms.builtin import BuiltinOperator
from ocldata.transforms.layouts import as_numeric_column, get_image_layouts


class Normalize(BuiltinOperator):
    """uint8 `[..., H, W, C]` to float32 `[..., C, H, W]`: `(x / 255 - mean) / std`. uint16 is divided by 65535.

    Args:
        fields: The images or videos.
        mean: One number, or one per channel.
        std: One number, or one per channel.
    """

    is_worth_caching = False

    def __init__(
        self,
        fields: str | Iterable[str] = "image",
        mean: float | Sequence[float] = 0.5,
        std: float | Sequence[float] = 0.5,
    ) -> None:
        self.fields = parse_field_names(fields)
        try:
            self.mean, self.std = (np.array(values, np.float64).reshape(-1) for values in (mean, std))
            self.mean, self.std = map(np.array, np.broadcast_arrays(self.mean, self.std))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"Normalize needs one mean and std, or one per channel, not {mean} and {std}.") from error
        if not (self.std > 0).all():
            raise ConfigError(f"Normalize needs a std above zero, not {std}.")

    def infer_schema(self, schema: Schema) -> Schema:
        result = dict(schema)
        for field in self.fields:
            shape = schema.get(field, FieldSpec()).shape or ()
            shape = (*shape[:-3], shape[-1], *shape[-3:-1]) if len(shape) >= 3 else ()
            result[field] = FieldSpec(np.dtype(np.float32), shape or None, "image")
        return result

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        flips = np.zeros(len(batch), bool)
        return batch.with_columns({field: self.normalize_column(field, batch[field], flips) for field in self.fields})

    def normalize_column(self, field: str, column: Column, flips: np.ndarray) -> Column:
        images, mean_count = as_numeric_column(field, column), len(self.mean)
        layouts = get_image_layouts(images)
        for dtype, shape in layouts:
            has_channels = len(shape) >= 3 and (shape[-1] == mean_count or (mean_count == 1 and shape[-1] <= 4))
            if dtype not in (np.uint8, np.uint16) or not has_channels or shape[-1] != layouts[0].shape[-1]:
                raise SampleError(
                    f"field '{field}' is {dtype} {list(shape)}, but Normalize takes uint8 or uint16"
                    f" [..., H, W, {mean_count if mean_count > 1 else 'C'}]"
                )
        statistics = _scale_statistics(tuple(self.mean.tolist()), tuple(self.std.tolist()), dtype, shape[-1])
        if images.dtype == np.uint8:
            return NormalizedImageColumn(images, flips, statistics)
        rows = (
            np.flip(image, -2) if flip else image for image, flip in zip(map(np.asarray, images), flips, strict=True)
        )
        values = ((image - statistics[0]) / statistics[1] for image in rows)
        return ObjectColumn([torch.from_numpy(np.moveaxis(image, -1, -3).copy()) for image in values])


@lru_cache(maxsize=64)
def _scale_statistics(mean: tuple[float, ...], std: tuple[float, ...], dtype: np.dtype, channels: int) -> np.ndarray:
    scaled = np.multiply([mean, std], np.iinfo(dtype).max)
    return np.broadcast_to(scaled, (2, channels)).astype(np.float32, order="C")


@dataclass(slots=True)
class NormalizedImageColumn(DeferredColumn):
    """uint8 images whose flip and normalization are deferred. Its rows are float32 `[..., C, H, W]` tensors.

    Args:
        images: `[..., H, W, C]` with one channel count.
        flips: For each row, whether to flip it.
        statistics: float32 `[2, C]`: what to subtract from stored values, and what to divide them by.
    """

    images: RaggedColumn
    flips: np.ndarray
    statistics: np.ndarray

    def __len__(self) -> int:
        return len(self.images)

    @property
    def nbytes(self) -> int:
        return self.images.nbytes

    @property
    def is_uniform(self) -> bool:
        return self.images.get_max_shape()[1]

    @property
    def torch_dtype(self) -> torch.dtype:
        return torch.float32

    def take(self, indices: np.ndarray) -> NormalizedImageColumn:
        return NormalizedImageColumn(self.images.take(indices), self.flips[indices], self.statistics)

    @classmethod
    def concatenate(cls, columns: Sequence[Self]) -> Column:
        if len({(c.statistics.tobytes(), c.images.shapes.shape[1], c.images.tensor_type) for c in columns}) > 1:
            return Column.concatenate(columns)
        images = RaggedColumn.concatenate([column.images for column in columns]).to_ragged()
        return cls(images, np.concatenate([column.flips for column in columns]), columns[0].statistics)

    def materialize(self, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.from_numpy(self.to_numpy()) if device.type == "cpu" else self._materialize_with_torch(device)

    def to_numpy(self) -> np.ndarray:
        flush_kernels()
        *frames, height, width, channels = self.images.get_uniform_shape()
        out = buffers.allocate_array((len(self), math.prod(frames), channels, height, width), np.float32)
        normalize_images(self.images.addresses, self.flips, self.statistics, out)
        return out.reshape(len(self), *frames, channels, height, width)

    def _materialize_with_torch(self, device: torch.device) -> torch.Tensor:
        """Transfer uint8, a quarter of the bytes, and compute the same values on `device`."""
        shape = self.images.get_uniform_shape()
        staged = torch.empty((len(self), *shape), dtype=torch.uint8, pin_memory=device.type == "cuda")
        sources, shapes = self.images.addresses, self.images.shapes
        plans = create_flip_plans(shapes[:, -3:-1], self.flips)
        targets = staged.data_ptr() + np.arange(len(self)) * math.prod(shape)
        run_parallel_slices(
            lambda rows: warp_arrays(sources[rows], shapes[rows], plans[rows], targets[rows], 1, 0),
            len(self),
            staged.nbytes,
        )
        images = staged.to(device, non_blocking=True).movedim(-1, -3)
        offset, scale = _copy_statistics(device, self.statistics.tobytes())
        out = torch.empty(images.shape, dtype=torch.float32, device=device)
        return torch.sub(images, offset, out=out).div_(scale)


@cache
def _copy_statistics(device: torch.device, statistics: bytes) -> tuple[torch.Tensor, ...]:
    """Copy once and synchronously, so that any stream may read the result."""
    return torch.frombuffer(bytearray(statistics), dtype=torch.float32).view(2, -1, 1, 1).to(device).unbind()
