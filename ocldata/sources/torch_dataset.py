"""The items of a map-style dataset as rows."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
import PIL.Image
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset

from ocldata.core.batch import ColumnBatch, Sample, copy_value
from ocldata.core.columns import MISSING, Column, DenseColumn, ObjectColumn, as_column
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import ConfigError, DataError, SampleError
from ocldata.sources.base import Source
lazy from ocldata.sources.hugging_face import compute_selection_digest

_IMMUTABLE_TYPES = {int, float, bool, str, bytes, type(None)}
_IMAGE_MODE_CONVERSIONS = {"1": "L", "PA": "RGBA"} | dict.fromkeys(("CMYK", "YCbCr", "HSV", "LAB", "RGBX"), "RGB")
_get_dtype = attrgetter("dtype")


class ItemProperties(NamedTuple):
    """What the first item tells about all.

    Args:
        schema: Its fields.
        container_fields: Those that hold a mapping, a list or None.
        row_bytes: The size of its arrays.
        has_getitems: Whether `__getitems__` returns a list of the items of `__getitem__`.
        reads_generator_state: Whether it depends on a generator that it does not advance.
    """

    schema: Schema
    container_fields: tuple[str, ...]
    row_bytes: int
    has_getitems: bool
    reads_generator_state: bool


@dataclass(slots=True)
class PendingColumn(Column):
    """A field of items that are not fetched yet. An operator fetches all fields at once, when it has the seeds."""

    source: TorchSource
    field: str
    rows: np.ndarray
    select: Callable[[Any], Any] | None = None  # For a dotted path into the field.

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        raise ConfigError(f"A value inside the field '{self.field}' of {self.source.name} is only read by a loader.")

    def resolve(self, items: ColumnBatch) -> Column | None:
        """Return the values in the fetched `items`, or None if none has the field."""
        column = items.columns.get(self.field)
        if self.select is None:
            return column
        values = [MISSING] * len(self) if column is None else column
        return ObjectColumn([_copy_nested(self.select(value)) for value in values])

    def take(self, indices: np.ndarray) -> PendingColumn:
        return replace(self, rows=self.rows[indices])

    @classmethod
    def concatenate(cls, columns: Sequence[Self]) -> Column:
        return replace(columns[0], rows=np.concatenate([column.rows for column in columns]))


class TorchSource(Source):
    """Row i is `dataset[i]`. It has no identity, so nothing is cached.

    Args:
        dataset: An object with `__len__` and `__getitem__`.
        name: The option that holds it, for messages.
        field_names: The names of the values of items that are not mappings.
        properties: The properties of its items.
    """

    has_keys = has_encoded_fields = shares_values = False

    def __init__(self, dataset: Any, name: str, field_names: tuple[str, ...], properties: ItemProperties) -> None:
        self.dataset, self.name, self.field_names, self.properties = dataset, name, field_names, properties
        self.fields, self.class_names = tuple(properties.schema), tuple(get_class_names(dataset) or ()) or None
        self.seeder: Any = None  # The operator's state for this dataset.
        self.join_keys: dict[str, list[str]] = {}  # The values of the fields that joins match.
        self._length = len(dataset)
        self._label_field = field_names[1] if len(field_names) == 2 and _has_listed_labels(dataset) else None
        self.computed_fields = tuple(field for field in self.fields if field != self._label_field)

    def __len__(self) -> int:
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"seeder": None, "join_keys": {}}

    def read_rows(self, rows: np.ndarray, fields: tuple[str, ...]) -> ColumnBatch:
        columns: dict[str, Any] = {field: PendingColumn(self, field, rows) for field in fields if field in self.fields}
        if self._label_field in columns:
            columns[self._label_field] = [self.dataset.samples[row][1] for row in rows.tolist()]
        return ColumnBatch(columns, rows)

    def read(self, rows: np.ndarray, fields: tuple[str, ...]) -> Iterator[Sample]:
        for row in np.asarray(rows).tolist():
            try:
                (sample,) = self.convert_items(self.fetch_items([row]))
            except Exception as error:
                raise SampleError(f"{self.describe_row(row)}: {type(error).__name__}: {error}") from error
            yield {"__key__": str(row)} | {field: sample[field] for field in fields if field in sample}

    def read_join_keys(self, rows: np.ndarray, field: str) -> list[str]:
        return list(map(self.join_keys[field].__getitem__, rows.tolist()))

    def may_be_container(self, field: str) -> bool:
        return field in self.properties.container_fields

    def fetch_items(self, rows: list[int]) -> list[Any]:
        if self.properties.has_getitems and len(rows) > 1:
            return self.dataset.__getitems__(rows)
        return list(map(self.dataset.__getitem__, rows))

    def convert_items(self, items: list[Any]) -> ColumnBatch:
        return convert_items(items, self.field_names)

    def infer_schema(self, fields: Sequence[str]) -> Schema:
        return {field: self.properties.schema.get(field, FieldSpec()) for field in fields}

    def estimate_row_bytes(self, fields: Sequence[str]) -> int:
        return self.properties.row_bytes

    def describe_row(self, row: int) -> str:
        return f"{self.name} ({type(self.dataset).__name__}), index {row}"

    def get_signature(self) -> str:
        """Includes the indices of subsets, which an unseeded `random_split` draws anew in each run."""
        digest, datasets = xxhash.xxh64(ascii(sorted(self.fields)).encode()), [self.dataset]
        for dataset in datasets:
            digest.update(compute_selection_digest(dataset))
            if isinstance(dataset, Subset):
                digest.update(np.asarray(dataset.indices, np.int64).tobytes())
                datasets.append(dataset.dataset)
            elif isinstance(dataset, ConcatDataset):
                datasets += dataset.datasets
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        self.seeder = None  # An edit may have added a generator.
        if (length := len(self.dataset)) != self._length:
            raise DataError(f"The length of {self.name} changed from {self._length} to {length}. Create a new loader.")


def get_class_names(dataset: Any) -> list[str] | None:
    """Return `classes`, as torchvision's datasets have it, or the names of a Hugging Face `ClassLabel`."""
    if isinstance(classes := getattr(dataset, "classes", None), list | tuple):
        return list(map(str, classes))
    if isinstance(dataset, Subset):
        return get_class_names(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *others = map(get_class_names, dataset.datasets)
        return first if all(names == first for names in others) else None
    features = getattr(dataset, "features", None)
    labels = {
        field: list(feature.names)
        for field, feature in (features.items() if isinstance(features, dict) else ())
        if type(feature).__name__ == "ClassLabel"
    }
    return next(iter(labels.values())) if len(labels) == 1 else labels.get("label")


def convert_items(items: list[Any], field_names: tuple[str, ...]) -> ColumnBatch:
    """Return columns that share no mutable value with `items`."""
    columns: Any
    if field_names and set(map(type, items)) == {tuple} and set(map(len, items)) == {len(field_names)}:
        columns = zip(field_names, zip(*items, strict=True), strict=True)
    else:
        samples = [item if type(item) is dict else _name_values(item, field_names) for item in items]
        columns = ColumnBatch.from_samples(samples).columns.items()
    converted = {field: _copy_values(list(values)) for field, values in columns if field != "__key__"}
    for field in converted:
        if not isinstance(field, str):
            raise ConfigError(f"The keys of an item must be strings, not {field!r}.")
    return ColumnBatch(converted, np.arange(len(items)))


def _name_values(item: Any, field_names: tuple[str, ...]) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item
    if item is None:
        raise SampleError("the item is None")
    if not field_names and hasattr(item, "_asdict"):
        return item._asdict()
    is_sequence = isinstance(item, tuple) or (isinstance(item, list) and len(field_names) != 1)
    if len(values := item if is_sequence else [item]) != len(field_names):
        example = "[image, label]" if len(values) == 2 else f"[{', '.join(f'field{i}' for i in range(len(values)))}]"
        raise ConfigError(
            f"The item is a {type(item).__name__} with {len(values)} values, but field_names has {len(field_names)}"
            f" names. Give one name for each value, such as field_names: {example}."
        )
    return dict(zip(field_names, values, strict=True))


def _copy_values(values: list[Any]) -> Column:
    value_types = set(map(type, values))
    if value_types <= _IMMUTABLE_TYPES:
        return ObjectColumn(values)
    if value_types in ({torch.Tensor}, {np.ndarray}) and len(set(map(_get_dtype, values))) == 1:
        with suppress(RuntimeError, ValueError):  # The shapes differ.
            if value_types == {torch.Tensor}:
                column = as_column(torch.stack(values))
                return replace(column, is_exclusive=True) if isinstance(column, DenseColumn) else column
            if values[0].dtype.kind in "biufc" and values[0].dtype.isnative:
                return DenseColumn(np.array(values, order="C"), is_exclusive=True)
    return ObjectColumn(list(map(_copy_nested, values)))


def _copy_nested(value: Any) -> Any:
    if isinstance(value, PIL.Image.Image):
        array = np.array(value.convert(mode) if (mode := _IMAGE_MODE_CONVERSIONS.get(value.mode)) else value)
        return np.atleast_3d(array.astype(array.dtype.newbyteorder("="), copy=False))
    if type(value) in (list, tuple):
        return copy.copy(value) if set(map(type, value)) <= _IMMUTABLE_TYPES else type(value)(map(_copy_nested, value))
    if type(value) is dict:
        return {key: _copy_nested(item) for key, item in value.items()}
    return copy_value(value)


def _has_listed_labels(dataset: Any) -> bool:
    """Whether it is an `ImageFolder` or the like, whose labels can be read without loading the files."""
    method = type(dataset).__getitem__
    name = f"{getattr(method, '__module__', '')}.{method.__qualname__}"
    return name == "torchvision.datasets.folder.DatasetFolder.__getitem__" and dataset.target_transform is None
