"""Steps on point clouds: arrays [N, 3 or more] whose first columns are x, y and z."""

import math
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ocldata.core.batch import Sample
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError, SampleError
from ocldata.operators.base import Step, parse_field_names
from ocldata.sparse import InverseMap, SparseTensor, make_ntuple, sparse_quantize
from ocldata.sparse.quantize import parse_voxel_size
from ocldata.transforms.builtin import BuiltinOperator


class Voxelize(BuiltinOperator, Step):
    """Replace `points` by the sparse tensor `output`, in which each voxel takes the values of its first point.

    Args:
        voxel_size: One edge length, or one per axis.
        points: The cloud. Its columns are the first features.
        features: Per-point fields that are appended to the features.
        labels: Per-point fields that become sparse tensors at the same voxels.
        output: The name of the sparse tensor.
        inverse: The field for each point's voxel index. It also adds `point_LABELS`, each point's label.
    """

    def __init__(
        self,
        voxel_size: Any,
        points: str = "points",
        features: str | Iterable[str] = (),
        labels: str | Iterable[str] = (),
        output: str = "input",
        inverse: str | None = "inverse",
    ) -> None:
        self.voxel_size = parse_voxel_size(voxel_size)
        self.points, self.features, self.labels = points, parse_field_names(features), parse_field_names(labels)
        self.output, self.inverse = output, inverse
        self.fields = parse_field_names([points, *self.features, *self.labels])
        per_point = [inverse, *(f"point_{field}" for field in self.labels)] if inverse else []
        self.created_fields = parse_field_names([output, *self.labels, *per_point])
        for names in (self.fields, self.created_fields):
            if len(set(names)) < len(names):
                raise ConfigError(f"Voxelize is given one field name for two purposes: {', '.join(names)}.")

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.fields + self.created_fields))

    def infer_schema(self, schema: Schema) -> Schema:
        kept = {field: spec for field, spec in schema.items() if field not in self.fields}
        return kept | dict.fromkeys(self.created_fields, FieldSpec())

    def apply(self, sample: Sample, seed: int) -> Sample:
        points = _get_points(sample, self.points)
        arrays = {field: np.asarray(sample.pop(field)) for field in self.fields}
        for field, array in arrays.items():
            if array.shape[:1] != points.shape[:1]:
                raise SampleError(f"field '{field}' has shape {list(array.shape)}, but there are {len(points)} points")
        try:
            coords, index, inverse = sparse_quantize(
                points[:, :3], self.voxel_size, return_index=True, return_inverse=True
            )
        except SampleError as error:
            raise SampleError(f"field '{self.points}': {error}") from error

        feats = points.take(index, axis=0)
        if self.features:
            feats = np.column_stack([feats, *(arrays[field].take(index, axis=0) for field in self.features)])
        sample[self.output] = SparseTensor(feats, coords)
        for field in self.labels:
            sample[field] = SparseTensor(arrays[field].take(index, axis=0), coords)
        if self.inverse:
            no_coordinates = np.empty((len(points), 0), np.int32)
            sample[self.inverse] = InverseMap(inverse, no_coordinates)
            sample.update({f"point_{field}": SparseTensor(arrays[field], no_coordinates) for field in self.labels})
        return sample


class _RandomPointStep(BuiltinOperator, Step):
    random = True

    def infer_schema(self, schema: Schema) -> Schema:
        integers = [
            f for f in self.fields if f in schema and (dtype := schema[f].dtype) is not None and dtype.kind != "f"
        ]
        return schema | {field: FieldSpec(np.dtype(np.float64), schema[field].shape) for field in integers}


class RandomRotatePoints(_RandomPointStep):
    """Rotate around the z axis by one random angle.

    Args:
        degrees: The range (low, high), or one number for ±.
        fields: Clouds, or vectors such as normals.
    """

    def __init__(self, degrees: Any = 180, fields: str | Iterable[str] = "points") -> None:
        self.degrees = _parse_interval("degrees", (-degrees, degrees) if isinstance(degrees, int | float) else degrees)
        self.fields = parse_field_names(fields)

    def apply(self, sample: Sample, seed: int) -> Sample:
        angle = math.radians(random.Random(seed).uniform(*self.degrees))
        cos, sin = math.cos(angle), math.sin(angle)
        for field in self.fields:
            sample[field] = points = _copy_as_float(sample, field)
            x, y = points[:, 0], points[:, 1]
            points[:, 0], points[:, 1] = cos * x - sin * y, sin * x + cos * y
        return sample


class RandomScalePoints(_RandomPointStep):
    """Multiply x, y and z by one random factor.

    Args:
        scale: The range (low, high).
        fields: The clouds.
    """

    def __init__(self, scale: Any = (0.95, 1.05), fields: str | Iterable[str] = "points") -> None:
        self.scale = _parse_interval("scale", scale)
        if self.scale[0] <= 0:
            raise ConfigError(f"scale must be positive, not {scale!r}.")
        self.fields = parse_field_names(fields)

    def apply(self, sample: Sample, seed: int) -> Sample:
        factor = random.Random(seed).uniform(*self.scale)
        for field in self.fields:
            sample[field] = points = _copy_as_float(sample, field)
            for axis in range(3):  # Three long loops, where a slice of three columns would make N short ones.
                points[:, axis] *= factor
        return sample


class RemapLabels(BuiltinOperator, Step):
    """Replace stored ids, from 0 to 65535, by int64 classes.

    Args:
        mapping: The class of each id. Any other id is an error.
        fields: The fields of ids.
    """

    _UNKNOWN = np.iinfo(np.int64).min

    def __init__(self, mapping: Mapping[int, int], fields: str | Iterable[str] = "labels") -> None:
        self.mapping = dict(mapping) if isinstance(mapping, Mapping) else {}
        self.fields = parse_field_names(fields)
        valid = (isinstance(a, int) and isinstance(b, int) and 0 <= a < 2**16 for a, b in self.mapping.items())
        if not self.mapping or not all(valid):
            raise ConfigError(f"mapping must take ids from 0 to 65535 to integers, not {mapping}.")

    def infer_schema(self, schema: Schema) -> Schema:
        return schema | {f: FieldSpec(np.dtype(np.int64), schema.get(f, FieldSpec()).shape) for f in self.fields}

    def apply(self, sample: Sample, seed: int) -> Sample:
        table = np.full(max(self.mapping) + 3, self._UNKNOWN)  # Ids out of range are clipped to the two ends.
        table[1:][list(self.mapping)] = list(self.mapping.values())
        for field in self.fields:
            ids = np.asarray(sample[field])
            if ids.dtype.kind not in "iu":
                raise SampleError(f"field '{field}' must hold integer ids, not {ids.dtype}")
            sample[field] = table.take(np.add(ids, 1, dtype=np.int64), mode="clip")
            if (unknown := sample[field] == self._UNKNOWN).any():
                raise SampleError(f"field '{field}' holds the id {ids[unknown][0]}, which the mapping lacks")
        return sample


def _get_points(sample: Sample, field: str) -> np.ndarray:
    points = np.asarray(sample[field])
    if points.ndim != 2 or points.shape[1] < 3:
        raise SampleError(f"field '{field}' must have shape [N, 3 or more], not {list(points.shape)}")
    return points


def _copy_as_float(sample: Sample, field: str) -> np.ndarray:
    points = _get_points(sample, field)
    return points.astype(points.dtype if points.dtype.kind == "f" else np.float64)


def _parse_interval(name: str, value: Any) -> tuple[float, float]:
    low, high = map(float, make_ntuple(value, 2))
    if not -math.inf < low <= high < math.inf:
        raise ConfigError(f"{name} must be a finite range (low, high), not {value!r}.")
    return low, high
