"""Batch transforms that mix each sample's image and label with those of the previous sample."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ocldata.core import buffers
from ocldata.core.batch import Sample
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError, SampleError
from ocldata.operators.base import Step, parse_field_names
from ocldata.options import check_count
from ocldata.transforms.arguments import parse_positive_number, parse_probability
from ocldata.transforms.builtin import BuiltinOperator
from ocldata.transforms.sizes import Size, Window

type Mixing = tuple[float, Window | None]
"""The weight of a sample's own label, and the window to paste, or None to blend the whole images."""


class _BatchMixer(BuiltinOperator, Step):
    is_batch_transform = random = runs_on_device = mixes_samples = True

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        num_classes: int | None = None,
        labels: str = "label",
        p: float = 1.0,
        images: str | Sequence[str] = ("image",),
    ) -> None:
        self.alpha, self.p = parse_positive_number("alpha", alpha), parse_probability(p)
        self.num_classes = None if num_classes is None else check_count("num_classes", num_classes)
        self.images, self.labels = parse_field_names(images), labels
        self.fields = parse_field_names([*self.images, labels])
        if not self.images:
            raise ConfigError(f"{type(self).__name__} needs a field in 'images'.")

    @abstractmethod
    def draw_mixing(self, rng: np.random.Generator, size: Size) -> Mixing: ...

    def infer_schema(self, schema: Schema) -> Schema:
        labels = FieldSpec(np.dtype(np.float32), (self.num_classes,))
        return {field: FieldSpec() for field in self.images} | schema | {self.labels: labels}

    def apply(self, sample: Sample, seed: int) -> Sample:
        labels = self._to_probabilities(sample[self.labels])
        size = self._get_image_size(sample, len(labels))
        rng = np.random.default_rng(seed)
        if rng.random() >= self.p:
            return sample | {self.labels: labels}
        weight, window = self.draw_mixing(rng, size)
        mixed = {
            f: _blend_rows(sample[f], weight) if window is None else _paste_window(sample[f], window)
            for f in self.images
        }
        return sample | mixed | {self.labels: _blend_rows(labels, weight)}

    def _to_probabilities(self, labels: Any) -> torch.Tensor:
        if isinstance(labels, torch.Tensor) and labels.ndim == 2 and self.num_classes in (None, labels.shape[1]):
            return labels if labels.is_floating_point() else labels.float()
        if not isinstance(labels, torch.Tensor) or labels.ndim != 1 or labels.is_floating_point():
            expected = f"class indices [B] or probabilities [B,{self.num_classes or 'classes'}]"
            raise SampleError(f"field '{self.labels}' is {_describe_value(labels)}; expected {expected}")
        if self.num_classes is None:
            raise ConfigError(f"{type(self).__name__} needs 'num_classes', since '{self.labels}' holds class indices.")
        labels = labels.long()
        # On a GPU this check would synchronize, and `one_hot` asserts the range.
        if labels.is_cpu and len(invalid := labels[(labels < 0) | (labels >= self.num_classes)]):
            raise SampleError(f"field '{self.labels}' holds {invalid[0]}, but 'num_classes' is {self.num_classes}")
        return torch.nn.functional.one_hot(labels, self.num_classes).float()

    def _get_image_size(self, batch: Sample, row_count: int) -> Size:
        for field in self.images:
            images = batch[field]
            is_valid = isinstance(images, torch.Tensor) and images.is_floating_point() and images.ndim >= 4
            if not is_valid or len(images) != row_count or images.shape[-2:] != batch[self.images[0]].shape[-2:]:
                raise SampleError(
                    f"field '{field}' is {_describe_value(images)}; expected the output of Normalize: floats"
                    f" [{row_count},...,C,H,W], with one H and W in all of 'images'"
                )
        return images.shape[-2], images.shape[-1]


class MixUp(_BatchMixer):
    """Blend each image and label of a batch with the previous one.

    Args:
        alpha: A sample's own weight is drawn from Beta(alpha, alpha), once per batch.
        num_classes: The number of classes. Required unless the labels are probabilities already.
        labels: The field of class indices `[B]` or probabilities. It always becomes probabilities `[B, num_classes]`.
        p: The probability that a batch is mixed.
        images: Float images or videos, `[B, ..., C, H, W]`.
    """

    def draw_mixing(self, rng: np.random.Generator, size: Size) -> Mixing:
        return rng.beta(self.alpha, self.alpha), None


class CutMix(_BatchMixer):
    """Paste a rectangle of the previous image into each image, and mix the labels by area. Arguments: see `MixUp`."""

    def draw_mixing(self, rng: np.random.Generator, size: Size) -> Mixing:
        return _draw_cut(rng, self.alpha, size)


class MixUpOrCutMix(_BatchMixer):
    """Apply either `MixUp` or `CutMix` to each batch.

    Args:
        mixup_alpha, cutmix_alpha: The `alpha` of each.
        cutmix_p: The probability that a mixed batch gets `CutMix`.
        num_classes, labels, p, images: See `MixUp`.
    """

    def __init__(
        self,
        *,
        mixup_alpha: float = 1.0,
        cutmix_alpha: float = 1.0,
        cutmix_p: float = 0.5,
        num_classes: int | None = None,
        labels: str = "label",
        p: float = 1.0,
        images: str | Sequence[str] = ("image",),
    ) -> None:
        alpha = parse_positive_number("mixup_alpha", mixup_alpha)
        super().__init__(alpha=alpha, num_classes=num_classes, labels=labels, p=p, images=images)
        self.cutmix_alpha = parse_positive_number("cutmix_alpha", cutmix_alpha)
        self.cutmix_p = parse_probability(cutmix_p, "cutmix_p")

    def draw_mixing(self, rng: np.random.Generator, size: Size) -> Mixing:
        if rng.random() < self.cutmix_p:
            return _draw_cut(rng, self.cutmix_alpha, size)
        return rng.beta(self.alpha, self.alpha), None


def _describe_value(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"


def _draw_cut(rng: np.random.Generator, alpha: float, size: Size) -> Mixing:
    radius = (0.5 * math.sqrt(1 - rng.beta(alpha, alpha)) * np.array(size)).astype(int)
    center = rng.integers(size)
    start, stop = np.maximum(center - radius, 0), np.minimum(center + radius, size)
    window = Window(*start.tolist(), *(stop - start).tolist())
    return 1 - window.height * window.width / math.prod(size), window


def _allocate_like(values: torch.Tensor) -> torch.Tensor:
    """On the CPU, from the buffer pool: mapping new pages would take longer than the mixing."""
    if not values.is_cpu or not values.numel():
        return torch.empty_like(values)
    return torch.from_numpy(buffers.allocate_array([values.nbytes], np.uint8)).view(values.dtype).view(values.shape)


def _blend_rows(values: torch.Tensor, weight: float) -> torch.Tensor:
    # No fused multiply-add, whose rounding would depend on the device.
    own, other = (torch.mul(values, factor, out=_allocate_like(values)) for factor in (weight, 1 - weight))
    own[1:].add_(other[:-1])
    own[:1].add_(other[-1:])
    return own


def _paste_window(images: torch.Tensor, window: Window) -> torch.Tensor:
    region = (..., slice(window.top, window.top + window.height), slice(window.left, window.left + window.width))
    result = _allocate_like(images).copy_(images)
    result[1:][region], result[:1][region] = images[:-1][region], images[-1:][region]
    return result
