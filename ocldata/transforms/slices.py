"""Transforms that cut samples into frames, chunks or windows. The parts are views of the input."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
import xxhash

from ocldata.core.batch import Sample
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError, SampleError
from ocldata.operators.base import Expansion, Step, parse_field_names
from ocldata.options import check_count
from ocldata.transforms.arguments import as_list
from ocldata.transforms.builtin import BuiltinOperator

_MAX_CHANNELS = 4


def parse_nonempty_fields(fields: str | Iterable[str]) -> tuple[str, ...]:
    if not (names := parse_field_names(fields)):
        raise ConfigError("fields must name at least one field.")
    return tuple(dict.fromkeys(names))


def get_common_length(lengths: Mapping[str, int], minimum: int = 0) -> int:
    """Return the length that all fields must share."""
    field, length = next(iter(lengths.items()))
    if len(set(lengths.values())) > 1:
        raise SampleError(f"fields differ in length: {', '.join(f'{name!r} has {n}' for name, n in lengths.items())}")
    if length < minimum:
        raise SampleError(f"field '{field}' is too short: it has {length} frames, and {minimum} are needed")
    return length


def _get_array(sample: Sample, field: str) -> Any:
    if not isinstance(value := sample[field], np.ndarray | torch.Tensor):
        raise SampleError(f"field '{field}' must be an array or a tensor, not {type(value).__name__}")
    return value


class _AxisOperator(BuiltinOperator):
    """Slices all its fields at the same indices of one axis."""

    def __init__(self, fields: str | Iterable[str], dim: int) -> None:
        if not isinstance(dim, Integral):
            raise ConfigError(f"dim must be an integer, not {dim!r}.")
        self.fields = parse_nonempty_fields(fields)
        self.dim: int = dim

    @property
    def outputs(self) -> tuple[str, ...]:
        return (*self.fields, "__key__")

    def _replace_axis(self, schema: Schema, sizes: tuple[int | None, ...]) -> Schema:
        result = dict(schema)
        for field in self.fields:
            if (shape := schema.get(field, FieldSpec()).shape) and -len(shape) <= self.dim < len(shape):
                axis = self.dim % len(shape)
                result[field] = replace(schema[field], shape=(*shape[:axis], *sizes, *shape[axis + 1 :]))
        return result

    def _get_axis_length(self, field: str, shape: Sequence[int]) -> int:
        if not -len(shape) <= self.dim < len(shape):
            raise SampleError(f"field '{field}' of shape {tuple(shape)} has no dim {self.dim}")
        return shape[self.dim]

    def _get_length(self, sample: Sample, minimum: int = 0) -> int:
        return get_common_length(
            {name: self._get_axis_length(name, _get_array(sample, name).shape) for name in self.fields}, minimum
        )

    def _slice_sample(self, sample: Sample, index: int | slice, number: int) -> Sample:
        part = {**sample, "__key__": f"{sample['__key__']}_{number}"}
        for field in self.fields:
            value = sample[field]
            part[field] = value[(slice(None),) * (self.dim % value.ndim) + (index,)]
        return part


class SampleSlices(_AxisOperator, Expansion):
    """One sample, `KEY_INDEX`, per chosen index along `dim`.

    Args:
        n_slices_per_input: The number of indices, or -1 for all.
        fields: Arrays or tensors of one length along `dim`.
        dim: The axis to slice.
        seed: Selects the indices, together with the sample's key.
        per_epoch: Take the next indices of a shuffled order in each epoch.
        shuffle_buffer_size: The minimum number of outputs that are shuffled together.
    """

    def __init__(
        self,
        n_slices_per_input: int,
        fields: str | Iterable[str],
        dim: int = 0,
        seed: int = 39480234,
        per_epoch: bool = False,
        shuffle_buffer_size: int = 1000,
    ) -> None:
        super().__init__(fields, dim)
        if n_slices_per_input != -1:
            self.fixed_count = check_count("n_slices_per_input", n_slices_per_input)
        self.n_slices_per_input = n_slices_per_input
        if not isinstance(seed, Integral):
            raise ConfigError(f"seed must be an integer, not {seed!r}.")
        self.seed: int = int(seed)
        self.per_epoch = per_epoch
        self.shuffle_buffer_size = shuffle_buffer_size
        self.random = per_epoch and self.fixed_count is not None

    def infer_schema(self, schema: Schema) -> Schema:
        return self._replace_axis(schema, ())

    def count(self, shape: tuple[int, ...]) -> int:
        return self.fixed_count or self._get_axis_length(self.fields[0], shape)

    def split(self, sample: Sample, epoch: int) -> list[Sample]:
        length = self._get_length(sample, self.fixed_count or 0)
        count, seed = self.fixed_count or length, _hash_key(sample["__key__"]) + self.seed
        if self.random:
            # One permutation per cycle of epochs. The cycle's last epoch wraps around to its start.
            cycle, epoch_in_cycle = divmod(epoch, -(-length // count))
            order = random.Random(f"{seed}/{cycle}").sample(range(length), length)
            indices = [order[index % length] for index in range(epoch_in_cycle * count, (epoch_in_cycle + 1) * count)]
        else:
            indices = random.Random(seed).sample(range(length), count)
        return [self._slice_sample(sample, index, index) for index in indices]


def _hash_key(key: object) -> int:
    try:
        return int(str(key))
    except ValueError:
        return xxhash.xxh64_intdigest(str(key).encode(errors="surrogatepass"))


class SplitConsecutive(_AxisOperator, Expansion):
    """One sample, `KEY_CHUNK`, per chunk along `dim`.

    Args:
        n_consecutive: The length of a chunk.
        fields: Arrays or tensors of one length along `dim`.
        dim: The axis to slice.
        shuffle_buffer_size: The minimum number of outputs that are shuffled together.
        drop_last: Drop a shorter last chunk.
    """

    def __init__(
        self,
        n_consecutive: int,
        fields: str | Iterable[str],
        dim: int = 0,
        shuffle_buffer_size: int = 1000,
        drop_last: bool = True,
    ) -> None:
        super().__init__(fields, dim)
        self.n_consecutive = check_count("n_consecutive", n_consecutive)
        self.shuffle_buffer_size = shuffle_buffer_size
        self.drop_last = drop_last

    def infer_schema(self, schema: Schema) -> Schema:
        return self._replace_axis(schema, (self.n_consecutive if self.drop_last else None,))

    def _compute_starts(self, length: int) -> range:
        return range(0, length - self.n_consecutive + 1 if self.drop_last else length, self.n_consecutive)

    def count(self, shape: tuple[int, ...]) -> int:
        return len(self._compute_starts(self._get_axis_length(self.fields[0], shape)))

    def split(self, sample: Sample, epoch: int) -> list[Sample]:
        starts = self._compute_starts(self._get_length(sample))
        return [self._slice_sample(sample, slice(i, i + self.n_consecutive), chunk) for chunk, i in enumerate(starts)]


class SampleConsecutive(_AxisOperator, Step):
    """One of the whole chunks of `n_consecutive` along `dim`, at random. The key is `KEY_CHUNK`.

    Args:
        n_consecutive: The length of a chunk.
        fields: Arrays or tensors of one length along `dim`.
        dim: The axis to slice.
    """

    random = True

    def __init__(self, n_consecutive: int, fields: str | Iterable[str], dim: int = 0) -> None:
        super().__init__(fields, dim)
        self.n_consecutive = check_count("n_consecutive", n_consecutive)

    def infer_schema(self, schema: Schema) -> Schema:
        return self._replace_axis(schema, (self.n_consecutive,))

    def apply(self, sample: Sample, seed: int) -> Sample:
        size = self.n_consecutive
        chunk = random.Random(seed).randrange(self._get_length(sample, size) // size)
        return self._slice_sample(sample, slice(chunk * size, (chunk + 1) * size), chunk)


class SpatialSlidingWindow(BuiltinOperator, Expansion):
    """One sample, `KEY_X_Y`, per window of `[...,H,W,C]` fields, row by row. X and Y exclude the padding.

    Args:
        window_size: (x, y).
        stride: (x, y).
        padding: (left, top, right, bottom), filled with zeros.
        fields: Arrays or tensors of one height and width.
        expected_n_windows: Any other number of windows is an error.
    """

    def __init__(
        self,
        window_size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        fields: str | Iterable[str],
        expected_n_windows: int | None = None,
    ) -> None:
        self.window_size = _parse_integers("window_size", window_size, "x, y", minimum=1)
        self.stride = _parse_integers("stride", stride, "x, y", minimum=1)
        self.padding = _parse_integers("padding", padding, "left, top, right, bottom", minimum=0)
        self.fields = parse_nonempty_fields(fields)
        if expected_n_windows is not None:
            self.fixed_count = check_count("expected_n_windows", expected_n_windows)

    @property
    def outputs(self) -> tuple[str, ...]:
        return (*self.fields, "__key__")

    def infer_schema(self, schema: Schema) -> Schema:
        result = dict(schema)
        for field in self.fields:
            spec = schema.get(field, FieldSpec())
            shape: Any = spec.shape
            shape = _add_channel_axis(field, shape) if shape and len(shape) > 1 and shape[-1] else None
            result[field] = replace(spec, shape=shape and (*shape[:-3], *self.window_size[::-1], shape[-1]))
        return result

    def count(self, shape: tuple[int, ...]) -> int:
        return len(self._compute_corners(_add_channel_axis(self.fields[0], shape)))

    def split(self, sample: Sample, epoch: int) -> list[Sample]:
        shapes = {field: _add_channel_axis(field, _get_array(sample, field).shape) for field in self.fields}
        if len({shape[-3:-1] for shape in shapes.values()}) > 1:
            raise SampleError(f"fields differ in height or width: {shapes}")
        corners = self._compute_corners(shapes[self.fields[0]])
        padded = {field: self._pad_array(sample[field].reshape(shape)) for field, shape in shapes.items()}
        (width, height), (left, top) = self.window_size, self.padding[:2]
        return [
            {
                **sample,
                **{field: value[..., y : y + height, x : x + width, :] for field, value in padded.items()},
                "__key__": f"{sample['__key__']}_{x - left}_{y - top}",
            }
            for x, y in corners
        ]

    def _compute_corners(self, shape: tuple[int, ...]) -> list[tuple[int, int]]:
        columns, rows = self._compute_starts(0, shape[-2]), self._compute_starts(1, shape[-3])
        if self.fixed_count not in (None, count := len(rows) * len(columns)):
            raise SampleError(
                f"field '{self.fields[0]}' of shape {shape} gives {count} windows, "
                f"but expected_n_windows is {self.fixed_count}"
            )
        return [(x, y) for y in rows for x in columns]

    def _compute_starts(self, axis: int, size: int) -> range:
        """Return the window offsets along x (0) or y (1). Raises if some pixels would need a partial window."""
        window, stride, end = self.window_size[axis], self.stride[axis], self.padding[axis] + size
        padded = end + self.padding[axis + 2]
        starts = range(0, padded - window + 1, stride)
        following = len(starts) * stride
        if not starts or max(following, starts[-1] + window) < end:
            extent, side = (("wide", "right"), ("high", "bottom"))[axis]
            raise SampleError(
                f"field '{self.fields[0]}' is {padded} pixels {extent} with padding, which windows of {window} "
                f"at a stride of {stride} do not fit; add {following + window - padded} to the {side} padding"
            )
        return starts

    def _pad_array(self, value: Any) -> Any:
        left, top, right, bottom = self.padding
        if not any(self.padding):
            return value
        if isinstance(value, torch.Tensor):
            return torch.nn.functional.pad(value, (0, 0, left, right, top, bottom))
        return np.pad(value, [(0, 0)] * (value.ndim - 3) + [(top, bottom), (left, right), (0, 0)])


def _add_channel_axis(field: str, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape as `[...,H,W,C]`. A mask stored as `[...,H,W]` gains the last axis."""
    if len(shape) < 2:
        raise SampleError(f"field '{field}' of shape {tuple(shape)} has no height and width")
    return tuple(shape) if len(shape) > 2 and shape[-1] <= _MAX_CHANNELS else (*shape, 1)


def _parse_integers(name: str, values: Any, components: str, minimum: int) -> tuple[int, ...]:
    integers, length = as_list(values), len(components.split(","))
    if len(integers) != length or not all(isinstance(n, Integral) and int(n) >= minimum for n in integers):
        raise ConfigError(f"{name} must be [{components}], in integers of at least {minimum}, not {values!r}.")
    return tuple(map(int, integers))
