"""Readers that gather many rows of one Arrow column at once. `locations` are [chunk, index] pairs."""

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ocldata.core.columns import Column, EncodedColumn, RaggedColumn, as_column
from ocldata.core.nested import ListColumn, StructColumn
from ocldata.errors import DataError, SampleError
from ocldata.sources.arrow.layout import DAMAGED, NULL, OVERSIZED, UNEVEN, Layout, gather_bits, gather_bytes
from ocldata.sources.codecs.limit import SIZE_LIMIT_VARIABLE


class ColumnReader(Protocol):
    def take(self, locations: np.ndarray) -> Any:
        """Return a `Column`, a new array with one row per location, or a list."""


def _raise_for_status(status: int) -> None:
    if status == NULL:
        raise SampleError("it holds a null. Fill or drop the nulls, or leave the column out with `fields`")
    if status == OVERSIZED:
        raise SampleError(
            f"the value exceeds the size limit. To read it, raise {SIZE_LIMIT_VARIABLE} (for example to 4G)"
        )
    if status == DAMAGED:
        raise DataError("the file is damaged: an offset or an index is out of bounds")


def _locate_rows(layout: Layout, locations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    addresses, shapes, status = layout.locate_rows(locations)
    if status:
        _raise_for_status(status)
    return addresses, shapes


@dataclass
class FixedShapeReader:
    """Numbers, or tensors of one shape."""

    layout: Layout
    dtype: np.dtype
    shape: tuple[int, ...]

    def take(self, locations: np.ndarray) -> np.ndarray:
        addresses, _ = _locate_rows(self.layout, locations)
        out = np.empty((len(locations), *self.shape), self.dtype)
        if self.dtype.kind == "b":
            gather_bits(addresses, np.full(len(locations), math.prod(self.shape)), out.ravel())
        else:
            gather_bytes(addresses, math.prod(self.shape) * out.itemsize, out.ravel().view(np.int8))
        return out


@dataclass
class _PartlyUneven(ListColumn):
    """Collated as lists. Iteration yields an array for each rectangular row, independent of the other rows."""

    is_uneven: np.ndarray
    arrays: Any

    def take(self, indices: np.ndarray) -> Column:
        return Column.take(self, indices)

    def __iter__(self) -> Iterator[Any]:
        lists = itertools.compress(super().__iter__(), self.is_uneven)
        return iter(_interleave_values(self.is_uneven, lists, map(np.array, self.arrays)))


@dataclass
class RaggedReader:
    """Lists of numbers, to any depth. A row whose inner lists differ in length is no array: `uneven` reads it."""

    layout: Layout
    dtype: np.dtype
    uneven: ListReader | None

    def take(self, locations: np.ndarray) -> RaggedColumn | ListColumn:
        addresses, shapes, status = self.layout.locate_rows(locations)
        if status == UNEVEN and self.uneven is not None:
            is_uneven = addresses == UNEVEN
            lists = self.uneven.take(locations)
            return _PartlyUneven(lists.lengths, lists.items, is_uneven, self.take(locations[~is_uneven]))
        if status:
            _raise_for_status(status)
        if self.dtype.kind != "b":
            return RaggedColumn(addresses, shapes, self.dtype, self.layout)
        counts = shapes.prod(axis=1)
        unpacked = np.empty(counts.sum(), bool)
        gather_bits(addresses, counts, unpacked)
        return RaggedColumn.from_buffer(unpacked, shapes)


@dataclass
class TransposedReader:
    """Fixed-shape tensors that are stored with their axes in another order."""

    stored: ColumnReader
    permutation: Sequence[int]

    def take(self, locations: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.stored.take(locations).transpose(0, *(axis + 1 for axis in self.permutation)))


@dataclass
class StringReader:
    """Text or bytes."""

    layout: Layout
    is_text: bool

    def take(self, locations: np.ndarray) -> list[str] | list[bytes]:
        addresses, shapes = _locate_rows(self.layout, locations)
        values = list(map(ctypes.string_at, addresses.tolist(), shapes.ravel().tolist(), strict=True))
        try:
            return list(map(bytes.decode, values)) if self.is_text else values
        except UnicodeDecodeError as error:
            raise SampleError(f"it is not UTF-8 ({error.reason})") from error


@dataclass
class ScalarReader:
    """Views, fixed-size binary, decimals and nulls, which pyarrow converts one scalar at a time."""

    validity: Layout
    arrays: list[Any]

    def take(self, locations: np.ndarray) -> list[Any]:
        _locate_rows(self.validity, locations)
        return [self.arrays[chunk][index].as_py() for chunk, index in locations.tolist()]


@dataclass
class ListReader:
    """Lists of anything that does not form an array. The layout's addresses are indices of items."""

    layout: Layout
    items: ColumnReader

    def take(self, locations: np.ndarray) -> ListColumn:
        starts, shapes = _locate_rows(self.layout, locations)
        counts = shapes.ravel()
        item_locations = np.column_stack([locations[:, 0], starts - (counts.cumsum() - counts)]).repeat(counts, axis=0)
        item_locations[:, 1] += np.arange(len(item_locations))
        return ListColumn(counts, as_column(self.items.take(item_locations)))


@dataclass
class StructReader:
    validity: Layout
    members: dict[str, ColumnReader]

    def take(self, locations: np.ndarray) -> StructColumn:
        _locate_rows(self.validity, locations)
        members = {name: as_column(reader.take(locations)) for name, reader in self.members.items()}
        return StructColumn(members, len(locations))


@dataclass
class DictionaryReader:
    """Indices into values, of which each chunk has its own."""

    indices: ColumnReader
    values: ColumnReader

    def take(self, locations: np.ndarray) -> Any:
        value_locations = locations.copy()
        value_locations[:, 1] = self.indices.take(locations)
        return self.values.take(value_locations)


@dataclass
class NullableReader:
    """Non-numeric values, whose nulls are delivered as None."""

    validity: Layout
    values: ColumnReader

    def take(self, locations: np.ndarray) -> list[Any]:
        is_null = self.validity.locate_rows(locations)[0] == NULL
        return _interleave_values(is_null, itertools.repeat(None), self.values.take(locations[~is_null]))


@dataclass
class DecodingReader:
    """Encoded files, as bytes or as Hugging Face's {bytes, path}."""

    stored: ColumnReader
    decode: Callable[[bytes], Any]

    def take(self, locations: np.ndarray) -> EncodedColumn:
        return EncodedColumn(list(self.stored.take(locations)), [self._decode_value] * len(locations))

    def _decode_value(self, value: Any) -> Any:
        return self.decode(get_encoded_bytes(value))


def get_encoded_bytes(value: Any) -> bytes:
    data = value["bytes"] if isinstance(value, dict) else value
    if data is None and isinstance(value, dict) and value.get("path"):
        raise SampleError(f"it holds only the path {value['path']!r}. save_to_disk embeds the files themselves")
    if data is None:
        _raise_for_status(NULL)
    return data


def _interleave_values(condition: np.ndarray, where_true: Any, where_false: Any) -> list[Any]:
    values = iter(where_false), iter(where_true)
    return [next(values[choice]) for choice in condition.tolist()]
