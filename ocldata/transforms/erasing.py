"""Erase a random rectangle of normalized images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import Column, DeferredColumn, ObjectColumn
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError, SampleError
from ocldata.kernels.erase import fill_windows
from ocldata.kernels.random_windows import draw_erased_windows
from ocldata.operators.base import parse_field_names
from ocldata.transforms.arguments import parse_bounds, parse_numbers, parse_probability
from ocldata.transforms.builtin import BuiltinOperator
from ocldata.transforms.normalize import NormalizedImageColumn

type FillValue = tuple[float, ...] | str
"""One number, one per channel, or `random` for standard normal noise."""


class RandomErasing(BuiltinOperator):
    """Overwrite a random rectangle of `[..., C, H, W]` tensors. Directly after `Normalize`, it runs on delivery.

    Args:
        p: The probability that a sample is changed.
        scale: The range of the rectangle's fraction of the image area.
        ratio: The range of the rectangle's height over its width.
        value: One number, one per channel, or `random` for standard normal noise.
        inplace: Ignored, as the input is never changed.
        images: The images or videos.
    """

    random = runs_on_device = True
    is_worth_caching = False

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0.0,
        inplace: bool = False,
        *,
        images: str | Sequence[str] = ("image",),
    ) -> None:
        self.p, self.fields = parse_probability(p), parse_field_names(images)
        self.scale, self.ratio = parse_bounds("scale", scale, 1), parse_bounds("ratio", ratio, allows_zero=False)
        if isinstance(value, str) and value != "random":
            raise ConfigError(f"'value' must be one number, one per channel, or 'random', not {value!r}.")
        self.value = value if isinstance(value, str) else parse_numbers("value", value)

    def draw_windows(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Return each row's top, left, height and width. A row that stays unchanged has zeros."""
        return draw_erased_windows(sizes, seeds, self.p, *self.scale, *self.ratio)

    def infer_schema(self, schema: Schema) -> Schema:
        return {field: FieldSpec() for field in self.fields} | schema

    def apply_batch(self, batch: ColumnBatch, seeds: np.ndarray) -> ColumnBatch:
        return batch.with_columns({field: self._erase_column(field, batch[field], seeds) for field in self.fields})

    def _erase_column(self, field: str, column: Column, seeds: np.ndarray) -> Column:
        if isinstance(column, NormalizedImageColumn):
            self._check_channel_count(field, column.statistics.shape[1])
            windows = self.draw_windows(column.images.shapes[:, -3:-1], seeds)
            return ErasedImageColumn(column, windows, seeds, self.value)
        images = []
        for image in column:
            if not isinstance(image, torch.Tensor) or image.ndim < 3:
                raise SampleError(
                    f"field '{field}' holds {type(image).__name__} {list(np.shape(image))}; expected a [...,C,H,W]"
                    " tensor: put RandomErasing after Normalize"
                )
            self._check_channel_count(field, image.shape[-3])
            images.append(image.clone())
        sizes = np.array([image.shape[-2:] for image in images])
        _erase_windows(images, self.draw_windows(sizes, seeds), seeds, self.value)
        return ObjectColumn(images)

    def _check_channel_count(self, field: str, channel_count: int) -> None:
        if self.value != "random" and len(self.value) not in (1, channel_count):
            raise SampleError(f"field '{field}' has {channel_count} channels, but 'value' has {len(self.value)}")


def _erase_windows(
    images: torch.Tensor | list[torch.Tensor], windows: np.ndarray, seeds: np.ndarray, value: FillValue
) -> None:
    (rows,) = windows[:, 2:].all(axis=1).nonzero()
    for row, (top, left, height, width) in zip(rows.tolist(), windows[rows].tolist(), strict=True):
        region = images[row][..., top : top + height, left : left + width]
        if isinstance(value, str):  # From numpy, because the streams of torch's generators differ between devices.
            noise = np.random.default_rng(int(seeds[row])).standard_normal(region.shape[-3:], np.float32)
            region.copy_(torch.from_numpy(noise), non_blocking=True)
        elif len(value) == 1:
            region.fill_(value[0])
        else:
            region.copy_(torch.tensor(value).view(-1, 1, 1), non_blocking=True)


@dataclass(slots=True)
class ErasedImageColumn(DeferredColumn):
    """Normalized images in which `windows` are overwritten with `value` when they are materialized."""

    images: NormalizedImageColumn
    windows: np.ndarray
    seeds: np.ndarray
    value: FillValue

    def __len__(self) -> int:
        return len(self.images)

    @property
    def nbytes(self) -> int:
        return self.images.nbytes

    @property
    def is_uniform(self) -> bool:
        return self.images.is_uniform

    @property
    def torch_dtype(self) -> torch.dtype:
        return self.images.torch_dtype

    def take(self, indices: np.ndarray) -> ErasedImageColumn:
        return ErasedImageColumn(self.images.take(indices), self.windows[indices], self.seeds[indices], self.value)

    @classmethod
    def concatenate(cls, columns: Sequence[Self]) -> Column:
        images = NormalizedImageColumn.concatenate([column.images for column in columns])
        if not isinstance(images, NormalizedImageColumn) or len({column.value for column in columns}) > 1:
            return Column.concatenate(columns)
        windows = np.concatenate([column.windows for column in columns])
        return cls(images, windows, np.concatenate([column.seeds for column in columns]), columns[0].value)

    def materialize(self, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        if device.type == "cpu" and not isinstance(self.value, str):  # One call outside the GIL.
            array, values = self.images.to_numpy(), np.array(self.value, np.float32)
            fill_windows(array.reshape(len(array), -1, *array.shape[-2:]), self.windows, values)
            return torch.from_numpy(array)
        _erase_windows(images := self.images.materialize(device, dtype), self.windows, self.seeds, self.value)
        return images
