"""Rename, drop, add and check the fields of a sample."""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ocldata.core.batch import Sample
from ocldata.errors import ConfigError, SampleError, format_field_names
from ocldata.operators.base import parse_field_names
from ocldata.transforms.layouts import as_image
from ocldata.transforms.purity import pure
from ocldata.transforms.sizes import Size


def get_required_field(sample: Sample, field: str) -> Any:
    """`Map` lets declared fields be absent, so each callable checks the fields that it requires."""
    if field not in sample:
        raise SampleError(f"field '{field}' is missing; the sample has: {format_field_names(sample)}")
    return sample[field]


def get_image_size(sample: Sample, field: str) -> Size:
    height, width = as_image(field, get_required_field(sample, field)).shape[-3:-1]
    return height, width


@pure(thread_safe=True)
class RenameFields:
    """Rename fields simultaneously, so that two fields can swap names.

    Args:
        mapping: Old names to new names. An existing field with a new name is replaced.
    """

    def __init__(self, mapping: Mapping[str, str]) -> None:
        self.mapping = dict(mapping)
        if len(set(self.mapping.values())) < len(self.mapping):
            raise ConfigError(f"RenameFields: mapping renames several fields to the same name: {self.mapping}.")

    def __call__(self, sample: Sample) -> Sample:
        renamed = {target: get_required_field(sample, source) for source, target in self.mapping.items()}
        return {field: value for field, value in sample.items() if field not in self.mapping} | renamed


@pure(thread_safe=True)
class DropEntries:
    """Remove fields.

    Args:
        keys: The fields to remove, which may be absent.
    """

    def __init__(self, keys: str | Iterable[str]) -> None:
        self.keys = parse_field_names(keys)

    def __call__(self, sample: Sample) -> Sample:
        return {field: value for field, value in sample.items() if field not in self.keys}


class RandomSample:
    """Select one element along the first axis with the global generator, which the loader seeds per sample."""

    def __call__(self, elements: Any) -> Any:
        if isinstance(elements, str | bytes) or not len(elements):
            raise SampleError(f"RandomSample expected a non-empty list or array, not {elements!r:.40}")
        return elements[random.randrange(len(elements))]


@pure(thread_safe=True)
class CheckFormat:
    """Return the input unchanged, or raise `SampleError` if its format is not the expected one.

    Args:
        shape: The expected shape.
        one_hot: Whether the input must also be one-hot.
        class_dim: The axis along which it is one-hot.
    """

    def __init__(self, shape: Sequence[int], one_hot: bool = False, class_dim: int = 0) -> None:
        self.shape, self.one_hot, self.class_dim = tuple(shape), one_hot, class_dim

    def __call__(self, value: Any) -> Any:
        if tuple(value.shape) != self.shape:
            raise SampleError(f"expected the shape {list(self.shape)}, but it is {list(value.shape)}")
        if self.one_hot:
            is_one = value == 1
            if not (is_one | (value == 0)).all() or not (is_one.sum(self.class_dim) == 1).all():
                raise SampleError(f"the value is not one-hot along axis {self.class_dim}")
        return value


@pure(thread_safe=True)
class AddImageSize:
    """Add an image's [height, width] as int64.

    Args:
        key: The image field, [...,H,W,C].
        target_key: The output field.
    """

    def __init__(self, key: str = "image", target_key: str = "image_size") -> None:
        self.key, self.target_key = key, target_key

    def __call__(self, sample: Sample) -> Sample:
        return {**sample, self.target_key: np.array(get_image_size(sample, self.key), np.int64)}
