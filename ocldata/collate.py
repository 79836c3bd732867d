"""From samples to a batch."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from ocldata.core import buffers
from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import MISSING, Column, DeferredColumn, DenseColumn, ObjectColumn, RaggedColumn
from ocldata.core.dtypes import Dtypes
from ocldata.core.nested import ListColumn, StructColumn, TypedList
from ocldata.errors import ConfigError, DataError, FieldTypeError, format_suggestion
from ocldata.operators.base import parse_field_names
from ocldata.sparse import SparseTensor, sparse_collate_fn

Collate = Callable[[Any], Any]

_PLAIN_SCALARS = {int, float, bool, str, bytes, type(None)}
_MAX_RANK = 64  # Of NumPy and torch.
_ABSENT_WHEN_EMPTY = {"instance_is_crowd": np.zeros(0, bool), "instance_area": np.zeros(0, np.float32)}
"""Stored samples omit these when they have no instances."""


class _ShapeMismatchError(DataError):
    shapes: Sequence[tuple[int, ...]] = ()


class Stack:
    """torch's default collate, plus `batch_size`. It also takes a `ColumnBatch`, without visiting its samples.

    A list of plain values is one value per sample, as in a table. Plain values that cannot form a tensor, because of
    a null, a missing key or unequal lengths, give a list with one value per sample.
    """

    follows_torch = False
    """Transpose lists of plain values, and refuse those that cannot form a tensor."""

    def __call__(self, samples: Sequence[Any] | ColumnBatch) -> Any:
        if not len(samples):
            raise DataError("There are no samples to collate.")
        try:
            if isinstance(samples, ColumnBatch):
                return self._collate_mapping(samples.columns, len(samples), "")
            return self._collate_values(samples, "")
        except _ShapeMismatchError as error:
            keys = [sample["__key__"] for sample in samples if isinstance(sample, Mapping) and "__key__" in sample]
            other = next((index for index, shape in enumerate(error.shapes) if shape != error.shapes[0]), 0)
            examples = f" See the keys '{keys[0]}' and '{keys[other]}'." if 0 < len(keys) == len(error.shapes) else ""
            raise DataError(f"{error}{examples} Resize or crop it, or use collate: pad.") from None

    def _collate_column(self, column: Column, field: str) -> Any:
        if isinstance(column, StructColumn):
            return self._collate_mapping(column.members, len(column), field)
        if isinstance(column, ListColumn):
            return self._group_items(self._collate_column(column.items, field), column.lengths, field)
        if isinstance(column, DenseColumn):
            dtype = self._get_dtype(column.array.dtype, field)
            return torch.from_numpy(column.array.astype(dtype, order="C", copy=not column.is_exclusive))
        if isinstance(column, DeferredColumn):
            if column.is_uniform and not self._has_pad_value(field):
                return column  # The loader materializes it on the target device.
            column = column.to_ragged()
        if isinstance(column, RaggedColumn):
            out = self._allocate_output(column, *column.get_max_shape(), column.dtype, field)
            if out.dtype != column.dtype and len(column):
                return self._collate_arrays(list(column), field)
            column.copy_to(out)
            return torch.from_numpy(out)
        values = column.values if isinstance(column, ObjectColumn) else list(column)
        return self._collate_values(values, field) if values else []

    def _group_items(self, items: Any, lengths: np.ndarray, field: str) -> Any:
        """Split the collated items of all lists into one row per list."""
        if isinstance(items, dict):
            return {name: self._group_items(value, lengths, f"{field}.{name}") for name, value in items.items()}
        if isinstance(items, int):  # The `batch_size` of a struct.
            return len(lengths)
        if isinstance(items, list):
            stops = lengths.cumsum().tolist()
            return [items[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
        if items.ndim >= _MAX_RANK:
            raise _ShapeMismatchError(f"{_describe_field(field)} has more than {_MAX_RANK} axes.")
        shapes = np.empty((len(lengths), items.ndim), np.int64)
        shapes[:, 0], shapes[:, 1:] = lengths, items.shape[1:]
        return self._collate_column(RaggedColumn.from_buffer(items.numpy(), shapes), field)

    def _collate_values(self, values: Sequence[Any], field: str) -> Any:
        value_types = set(map(type, values))

        def all_are(*expected: type) -> bool:
            return all(issubclass(value_type, expected) for value_type in value_types)

        if value_types == {str}:  # The two commonest cases, ahead of the subclass checks.
            return list(values)
        if value_types == {int}:
            return self._collate_numbers(values, int, field)
        if all_are(str, bytes, type(None)):
            return list(values)
        if all_are(int, float):
            return self._collate_numbers(values, bool if all_are(bool) else int if all_are(int) else float, field)
        if all_are(np.ndarray, np.generic, torch.Tensor, int, float):
            return self._collate_arrays(values, field)
        if TypedList in value_types and all_are(list, np.ndarray, torch.Tensor):
            return self._collate_column(ListColumn.from_lists(values), field)
        if TypedList in value_types and all_are(list, type(None)):  # Only a list without numbers can be null.
            return [value if value is None else list(value) for value in values]
        if all_are(Mapping):
            return self._collate_mapping(ColumnBatch.from_samples(values).columns, len(values), field)
        if not self.follows_torch and tuple not in value_types and _are_plain(values):
            return self._collate_plain_lists(values, field) if value_types == {list} else list(values)
        if all_are(Sequence) and not any(issubclass(value_type, str | bytes) for value_type in value_types):
            if len(lengths := set(map(len, values))) > 1:
                raise DataError(f"{_describe_field(field)} holds sequences of different lengths: {sorted(lengths)}.")
            columns = [self._collate_values(one, f"{field}[{i}]") for i, one in enumerate(zip(*values, strict=True))]
            return type(values[0])(*columns) if hasattr(values[0], "_fields") else columns
        advice = (
            "Use collate: sparse." if SparseTensor in value_types else "Convert or drop it, or give another collate."
        )
        names = " and ".join(sorted(value_type.__name__ for value_type in value_types))
        raise FieldTypeError(f"{_describe_field(field)} holds {names}, which cannot be collated. {advice}")

    def _collate_numbers(self, values: Sequence[Any], number_type: type, field: str) -> Any:
        try:
            array: np.ndarray = np.array(values, number_type)
            if number_type is not float or self.follows_torch or not (abs(array) >= 2**53).any():
                return torch.from_numpy(array)
        except OverflowError as error:
            if self.follows_torch:
                raise DataError(f"{_describe_field(field)} holds an integer that does not fit int64.") from error
            return list(values)
        is_exact = all(isinstance(value, float) or value == int(float(value)) for value in values)
        return torch.from_numpy(array) if is_exact else list(values)

    def _collate_plain_lists(self, lists: Sequence[list[Any]], field: str) -> Any:
        try:
            return self._collate_column(ListColumn.from_lists(lists), field)
        except _ShapeMismatchError:
            return list(lists)

    def _collate_mapping(self, columns: Mapping[str, Column], row_count: int, field: str) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for name, column in columns.items():
            path = f"{field}.{name}" if field else name
            if type(column) is ObjectColumn and type(MISSING) in set(map(type, column.values)):
                batch[name] = [None if value is MISSING else value for value in column]
                if not field or self.follows_torch or not _are_plain(batch[name]):
                    row = [value is MISSING for value in column].index(True)
                    sample = f"sample '{list(columns['__key__'])[row]}'" if "__key__" in columns else "a sample"
                    raise DataError(f"Field '{path}' is missing from {sample}, but others in its batch have it.")
            else:
                batch[name] = self._collate_column(column, path)
        if not field and batch.setdefault("batch_size", row_count) is not row_count:
            raise DataError("The samples have a field 'batch_size', which every batch needs for its size. Rename it.")
        return batch

    def _collate_arrays(self, values: Sequence[Any], field: str) -> torch.Tensor:
        try:
            arrays = [value.numpy() if isinstance(value, torch.Tensor) else np.asarray(value) for value in values]
        except TypeError, RuntimeError:  # bfloat16, on a GPU, or part of a graph.
            arrays = [torch.as_tensor(value) for value in values]  # type: ignore[misc]
        shapes = [array.shape for array in arrays]
        if len(ranks := set(map(len, shapes))) > 1:
            raise DataError(f"{_describe_field(field)} holds arrays of different ranks: {sorted(ranks)}.")
        shape, is_uniform = list(map(max, zip(*shapes, strict=True))), len(set(shapes)) == 1
        out: Any
        if isinstance(arrays[0], torch.Tensor):
            out = arrays[0].new_full((len(arrays), *shape), 0 if is_uniform else self._get_pad_value(arrays, field))
        else:
            dtypes = {array.dtype for array in arrays}
            if invalid := [dtype for dtype in dtypes if dtype.kind not in "biufc"]:
                raise FieldTypeError(f"{_describe_field(field)} holds arrays of {invalid[0]}; expected numbers.")
            if len(dtypes) > 1 and np.dtype(np.uint16) in dtypes and len(shape) > 2 and 3 in (shape[-1], shape[-3]):
                raise DataError(
                    f"{_describe_field(field)} holds images of {' and '.join(sorted(map(str, dtypes)))}, whose scales "
                    "differ. Set `decode` to uint8 or uint16 for each stored field that they come from."
                )
            out = self._allocate_output(arrays, shape, is_uniform, np.result_type(*dtypes).newbyteorder("="), field)
        for index, array in enumerate(arrays):
            out[index if is_uniform else (index, *map(slice, array.shape))] = array
        return torch.as_tensor(out)

    def _allocate_output(self, arrays: Any, shape: list[int], is_uniform: bool, dtype: np.dtype, field: str) -> Any:
        out = buffers.allocate_array((len(arrays), *shape), self._get_dtype(dtype, field))
        if not is_uniform:
            out.fill(self._get_pad_value(arrays, field))
        return out

    def _has_pad_value(self, field: str) -> bool:
        return False

    def _get_dtype(self, stored: np.dtype, field: str) -> np.dtype:
        return stored

    def _get_pad_value(self, arrays: Iterable[Any], field: str) -> float:
        shapes = [tuple(array.shape) for array in arrays]
        first, second, *_ = map(list, dict.fromkeys(shapes))
        error = _ShapeMismatchError(
            f"{_describe_field(field)} has different shapes in one batch: {first} and {second}."
        )
        error.shapes = shapes
        raise error


class Pad(Stack):
    """Like `Stack`, but arrays of one rank are padded at the end of each axis.

    Args:
        values: The pad value of each field. The default is 0.
        lengths: Fields for which `FIELD_length` holds the true sizes along the first axis.
        shapes: Fields for which `FIELD_shape` holds the true sizes along all axes, as int64 `[samples, rank]`.
    """

    def __init__(
        self,
        values: Mapping[str, float] | None = None,
        lengths: str | Iterable[str] = (),
        shapes: str | Iterable[str] = (),
    ) -> None:
        self.values = dict(values or {})
        self.lengths, self.shapes = parse_field_names(lengths), parse_field_names(shapes)
        self._dtypes = Dtypes()

    def with_dtypes(self, dtypes: Dtypes) -> Pad:
        """Return a copy for batches that are cast to `dtypes`: a pad value need only fit the delivered dtype."""
        pad = copy.copy(self)
        pad._dtypes = dtypes
        return pad

    def _has_pad_value(self, field: str) -> bool:
        return bool(self.values.get(field))

    def _get_dtype(self, stored: np.dtype, field: str) -> np.dtype:
        value = self.values.get(field, 0)
        if not value or stored.kind not in "biu" or _fits_dtype(value, stored):
            return stored
        torch_dtype = torch.from_numpy(np.empty(0, stored)).dtype
        if self._dtypes.get_target(field, torch_dtype) == torch_dtype or not np.can_cast(stored, np.int64):
            raise ConfigError(f"The pad value {value} does not fit {stored}, the dtype of field '{field}'.")
        return np.dtype(np.int64 if _fits_dtype(value, np.dtype(np.int64)) else np.float64)

    def _get_pad_value(self, arrays: Iterable[Any], field: str) -> float:
        return self.values.get(field, 0)

    def _collate_plain_lists(self, lists: Sequence[list[Any]], field: str) -> Any:
        return super()._collate_plain_lists(lists, field) if any(lists) else torch.zeros(len(lists), 0).long()

    def _collate_mapping(self, columns: Mapping[str, Column], row_count: int, field: str) -> dict[str, Any]:
        for name in () if field or self.follows_torch else _ABSENT_WHEN_EMPTY.keys() & columns.keys():
            if type(columns[name]) is ObjectColumn:
                values = [_ABSENT_WHEN_EMPTY[name] if value is MISSING else value for value in columns[name]]
                columns = {**columns, name: ObjectColumn(values)}
        batch = super()._collate_mapping(columns, row_count, field)
        batch.setdefault("batch_size", row_count)
        for name, column in columns.items():
            if (path := f"{field}.{name}" if field else name) in self.lengths:
                batch[f"{name}_length"] = torch.from_numpy(_get_lengths(column, path))
            if path in self.shapes:
                batch[f"{name}_shape"] = torch.from_numpy(_get_shapes(column, batch[name], path))
        for name in () if field else (*self.values, *self.lengths, *self.shapes):
            if not _has_path(batch, name):
                raise ConfigError(f"The collate names the unknown field '{name}'. {format_suggestion(name, columns)}")
        return batch


def _are_plain(values: Iterable[Any]) -> bool:
    """Whether JSON or MessagePack could hold `values`."""
    while container_types := set(map(type, values)) - _PLAIN_SCALARS:
        if not container_types <= {list, tuple, dict}:
            return False
        containers = (value for value in values if type(value) not in _PLAIN_SCALARS)
        values = list(chain.from_iterable(one.values() if type(one) is dict else one for one in containers))
    return True


def _get_lengths(column: Column, field: str) -> np.ndarray:
    try:
        if isinstance(column, RaggedColumn):
            return column.shapes[:, 0].copy()
        return column.lengths.copy() if isinstance(column, ListColumn) else np.array(list(map(len, column)), np.int64)
    except TypeError, IndexError:
        raise ConfigError(f"The collate asks for the lengths of field '{field}', which has none.") from None


def _get_shapes(column: Column, collated: Any, field: str) -> np.ndarray:
    if isinstance(collated, DeferredColumn):  # All rows have one shape, so one is expanded.
        return column.take(np.arange(1)).to_ragged().shapes.repeat(len(column), axis=0)
    if not isinstance(collated, torch.Tensor):
        raise ConfigError(f"The collate asks for the shapes of field '{field}', which does not hold arrays.")
    if isinstance(column, RaggedColumn | DenseColumn):
        return column.to_ragged().shapes.copy()
    return np.array([_measure_extent(value, collated.ndim - 1) for value in column], np.int64)


def _measure_extent(value: Any, rank: int) -> list[int]:
    """Return the shape of an array, or for nested lists the maximum length at each depth."""
    if not isinstance(value, list | tuple):
        return list(np.shape(value))
    extents = [_measure_extent(item, rank - 1) for item in value] if rank > 1 else []
    return [len(value), *(max((extent[axis] for extent in extents), default=0) for axis in range(rank - 1))]


def _has_path(batch: Any, path: str) -> bool:
    head, _, tail = path.partition(".")
    return isinstance(batch, dict) and (path in batch or _has_path(batch.get(head), tail))


def _fits_dtype(value: float, dtype: np.dtype) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.array(value).astype(dtype).item() == value)


def _describe_field(field: str) -> str:
    return f"Field '{field}'" if field else "The batch"


_TORCH_STACK, _TORCH_PAD = Stack(), Pad()
_TORCH_STACK.follows_torch = _TORCH_PAD.follows_torch = True


def collate_with_batch_size(samples: Sequence[Any]) -> Any:
    """torch's default collate, plus `batch_size` for dict samples."""
    return _TORCH_STACK(samples)


def collate_with_autopadding(samples: Sequence[Any]) -> Any:
    """The same, but arrays of one rank and different sizes are padded with zeros at the end of each axis."""
    return _TORCH_PAD(samples)


def collate_sparse(samples: Sequence[Any]) -> Any:
    return {**sparse_collate_fn(samples), "batch_size": len(samples)}


_COLLATES: dict[str, Collate] = {"stack": Stack(), "pad": Pad(), "sparse": collate_sparse}


def register_collate(name: str, collate: Collate) -> None:
    """Make a function from a list of samples to a batch available as `collate: NAME`."""
    _COLLATES[name] = collate


def resolve_collate(collate: str | Collate | None, use_autopadding: bool = False) -> Collate:
    """Return the function that the options `collate` and `use_autopadding` select."""
    if collate is collate_with_batch_size or collate is collate_with_autopadding:
        return _TORCH_STACK if collate is collate_with_batch_size else _TORCH_PAD
    if callable(collate):
        return collate
    name = "pad" if use_autopadding and collate in (None, "stack") else collate or "stack"
    if not isinstance(name, str) or name not in _COLLATES:
        raise ConfigError(f"Unknown collate {name!r}. {format_suggestion(name, _COLLATES)}")
    return _COLLATES[name]
