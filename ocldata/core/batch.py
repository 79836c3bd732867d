"""The one value that flows between the stages of a plan."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ocldata.core.columns import MISSING, Column, ObjectColumn, as_column, concatenate_columns, is_tensor
from ocldata.errors import SampleError, is_fatal, is_resource_error

Sample = dict[str, Any]


class ColumnBatch:
    """Samples stored by field. Iterating gives one new dict per row.

    Args:
        columns: For each field a `Column`, an array or tensor whose first axis is the row, or a list of values.
        sample_ids: The id of each row's sample in the plan's `SampleIndex`. Defaults to 0, 1, ...
        errors: The ids and messages of samples that `on_error: skip` removed. They have no row.
    """

    __slots__ = ("columns", "errors", "sample_ids")

    def __init__(
        self,
        columns: Mapping[str, Any],
        sample_ids: np.ndarray | None = None,
        errors: Sequence[tuple[int, str]] = (),
    ) -> None:
        self.columns = {field: as_column(values) for field, values in columns.items()}
        self.sample_ids = np.arange(len(next(iter(self.columns.values()), ()))) if sample_ids is None else sample_ids
        self.errors = errors
        row_count = len(self.sample_ids)
        for field, column in self.columns.items():
            if len(column) != row_count:
                raise ValueError(f"column '{field}' has {len(column)} rows; expected {row_count}")

    @classmethod
    def from_samples(cls, samples: Sequence[Mapping[str, Any]], sample_ids: np.ndarray | None = None) -> ColumnBatch:
        """Transpose dicts into columns. A field that only some samples have is `MISSING` in the other rows."""
        fields = dict.fromkeys(chain.from_iterable(samples))
        columns = {field: ObjectColumn([sample.get(field, MISSING) for sample in samples]) for field in fields}
        return cls(columns, np.arange(len(samples)) if sample_ids is None else sample_ids)

    def __len__(self) -> int:
        return len(self.sample_ids)

    def __iter__(self) -> Iterator[Sample]:
        rows = zip(*self.columns.values(), strict=True) if self.columns else [()] * len(self)
        for values in rows:
            yield {field: value for field, value in zip(self.columns, values, strict=True) if value is not MISSING}

    def __getitem__(self, field: str) -> Column:
        return self.columns[field]

    def __contains__(self, field: object) -> bool:
        return field in self.columns

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def with_columns(self, columns: Mapping[str, Any]) -> ColumnBatch:
        """Return a batch in which `columns` are added or replaced."""
        result = ColumnBatch(columns, self.sample_ids, self.errors)
        result.columns = self.columns | result.columns
        return result

    def take(self, indices: np.ndarray) -> ColumnBatch:
        """Return the rows at `indices`, without the errors."""
        columns = {field: column.take(indices) for field, column in self.columns.items()}
        return ColumnBatch({f: c for f, c in columns.items() if not _is_absent(c)}, self.sample_ids[indices])

    def decode(self) -> ColumnBatch:
        """Decode all encoded columns. The error names the field."""
        columns = {}
        for field, column in self.columns.items():
            try:
                columns[field] = column.decode()
            except Exception as error:  # Decoders raise errors of every type on invalid bytes.
                if is_resource_error(error):
                    raise
                error_type = type(error) if is_fatal(error) else SampleError
                raise error_type(f"field {field!r} cannot be decoded: {str(error) or type(error).__name__}") from error
        return ColumnBatch({f: c for f, c in columns.items() if not _is_absent(c)}, self.sample_ids, self.errors)


def concatenate_batches(batches: Sequence[ColumnBatch], order: np.ndarray | None = None) -> ColumnBatch:
    """Concatenate batches, which may differ in their fields.

    With `order`, the rows are arranged as those sample ids. Ids that have no row are omitted.
    """
    if len(batches) == 1 and (order is None or batches[0].sample_ids is order):
        return batches[0]
    errors = [error for batch in batches for error in batch.errors]
    batches = [batch for batch in batches if len(batch)]
    if not batches:
        return ColumnBatch({}, errors=errors)
    columns = {
        field: concatenate_columns([b[field] if field in b else ObjectColumn([MISSING] * len(b)) for b in batches])
        for field in dict.fromkeys(chain.from_iterable(batch.columns for batch in batches))
    }
    result = ColumnBatch(columns, np.concatenate([batch.sample_ids for batch in batches]))
    if order is not None and not np.array_equal(result.sample_ids, order):
        row_by_id = {sample_id: row for row, sample_id in enumerate(result.sample_ids.tolist())}
        result = result.take(np.array([row_by_id[one] for one in order.tolist() if one in row_by_id], np.int64))
    result.errors = errors
    return result


def group_rows_by_fields(batch: ColumnBatch) -> list[tuple[Any, ColumnBatch]]:
    """Split a batch into groups without `MISSING` values, and return each group's indices with it."""
    objects = [column.values for column in batch.columns.values() if type(column) is ObjectColumn]
    if not any(value is MISSING for values in objects for value in values):
        return [(slice(None), batch)]
    groups: dict[tuple[bool, ...], list[int]] = {}
    for index, values in enumerate(zip(*objects, strict=True)):
        groups.setdefault(tuple(value is MISSING for value in values), []).append(index)
    return [(indices, batch.take(np.array(indices))) for indices in groups.values()]


def copy_value(value: Any) -> Any:
    """Return a writable copy. Unlike `deepcopy`, this does not copy the whole storage behind a tensor's view."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if is_tensor(value) else copy.deepcopy(value)


def copy_sample(sample: Sample) -> Sample:
    return {field: copy_value(value) for field, value in sample.items()}


def ensure_writable_arrays(sample: Sample) -> Sample:
    """Copy each array that is read-only, not C-contiguous, or a view of a shard, the cache or a batch."""
    return {
        field: value.copy() if isinstance(value, np.ndarray) and not _is_exclusive(value) else value
        for field, value in sample.items()
    }


def _is_exclusive(array: np.ndarray) -> bool:
    is_partial_view = isinstance(array.base, np.ndarray) and array.base.nbytes > array.nbytes
    return array.flags.writeable and array.flags.c_contiguous and not is_partial_view


def _is_absent(column: Column) -> bool:
    return type(column) is ObjectColumn and len(column) > 0 and all(value is MISSING for value in column.values)
