"""Several sequences in one row of a fixed length."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from ocldata.core import buffers
from ocldata.core.batch import ColumnBatch, Sample, ensure_writable_arrays
from ocldata.core.columns import MISSING, Column, DenseColumn, RaggedColumn
from ocldata.core.copying import copy_rows
from ocldata.errors import ConfigError, SampleError
from ocldata.operators.base import Transform, parse_field_names
from ocldata.options import check_count

_ADDED_FIELDS = ("segment_ids", "position_ids")


class PackSequences(Transform):
    """Join whole samples into rows of `length`, padded with zeros. Other fields are dropped.

    `segment_ids` numbers a row's samples from 1 and is 0 for padding. `position_ids` counts from 0 in each sample.
    `__key__` joins their keys with `+`. A loader assigns samples to rows once, so it keeps its length.

    Args:
        fields: Arrays or lists of numbers, all of one length within a sample.
        length: The length of a row. A longer sample is an error.
    """

    mixes_samples = True

    def __init__(self, fields: str | Iterable[str], length: int) -> None:
        self.fields, self.length = parse_field_names(fields), check_count("PackSequences: length", length)
        if not self.fields or set(self.fields) & set(_ADDED_FIELDS):
            raise ConfigError(f"PackSequences needs fields other than {_ADDED_FIELDS}, not {self.fields}.")

    @property
    def outputs(self) -> tuple[str, ...]:
        return (*self.fields, *_ADDED_FIELDS)

    def __call__(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Pack a stream in its order: a row ends when the next sample does not fit."""
        row: list[Sample] = []
        used = 0
        for sample in samples:
            length = int(select_sequences(ColumnBatch.from_samples([sample]), self.fields)[1][0])
            if length > self.length:
                raise self.create_length_error(sample.get("__key__"), length)
            if used + length > self.length:
                yield self._join_samples(row)
                row, used = [], 0
            row += [sample] * (length > 0)
            used += length
        if row:
            yield self._join_samples(row)

    def create_length_error(self, key: Any, length: int) -> SampleError:
        sample = "the sample" if key is None else f"sample {key!r}"
        return SampleError(
            f"{sample} has length {length} in '{self.fields[0]}', but PackSequences has length={self.length}."
            " Truncate, split or filter it first"
        )

    def join_rows(self, batch: ColumnBatch, lengths: np.ndarray, counts: np.ndarray) -> ColumnBatch:
        """Return rows of `counts` consecutive samples each, from the results of `select_sequences`."""
        stops, shape = counts.cumsum(), (len(counts), self.length)
        # Each row's padding is one more segment, which is copied from zeros.
        sizes = np.insert(lengths, stops, self.length - np.add.reduceat(lengths, stops - counts))
        columns: dict[str, Any] = {}
        if "__key__" in batch:
            columns["__key__"] = join_keys(list(map(str, batch["__key__"])), counts)
        for field in self.fields:
            column = batch[field].to_ragged()
            if ((item_shapes := column.shapes[:, 1:]) != item_shapes[0]).any():
                raise SampleError(f"field '{field}' has different shapes after its first axis")
            out = buffers.allocate_array((*shape, *item_shapes[0].tolist()), column.dtype)
            zeros = np.zeros_like(out[0])
            addresses = np.insert(column.addresses, stops, zeros.ctypes.data)
            copy_rows(addresses, sizes * zeros[:1].nbytes, out.ravel().view(np.int8))
            columns[field] = DenseColumn(out, is_exclusive=True)
        numbers = np.insert(np.arange(1, len(lengths) + 1) - np.repeat(stops - counts, counts), stops, 0)
        segment_ids = np.repeat(numbers, sizes)
        position_ids = (np.arange(len(segment_ids)) - np.repeat(sizes.cumsum() - sizes, sizes)) * (segment_ids > 0)
        for field, ids in zip(_ADDED_FIELDS, (segment_ids, position_ids), strict=True):
            columns[field] = DenseColumn(ids.reshape(shape), is_exclusive=True)
        return ColumnBatch(columns)

    def _join_samples(self, samples: list[Sample]) -> Sample:
        batch, lengths = select_sequences(ColumnBatch.from_samples(samples), self.fields)
        (row,) = self.join_rows(batch, lengths, np.array([len(samples)]))
        return ensure_writable_arrays(row)


def join_keys(keys: list[str], counts: np.ndarray) -> list[str]:
    return ["+".join(keys[start:stop]) for start, stop in pairwise([0, *counts.cumsum().tolist()])]


def select_sequences(
    batch: ColumnBatch, fields: tuple[str, ...], promotes: bool = True
) -> tuple[ColumnBatch, np.ndarray]:
    """Return `fields` as ragged columns, with the keys, and each sample's length. `promotes` permits several dtypes."""
    columns = {field: _convert_sequences(batch.columns.get(field), field, promotes) for field in fields}
    lengths = columns[fields[0]].shapes[:, 0]
    for field, column in columns.items():
        for row in np.flatnonzero(column.shapes[:, 0] != lengths)[:1]:
            raise SampleError(
                f"field '{field}' has length {column.shapes[row, 0]}, but '{fields[0]}' has {lengths[row]}"
            )
    keys = {"__key__": batch["__key__"]} if "__key__" in batch else {}
    return ColumnBatch(keys | columns, batch.sample_ids, batch.errors), lengths


def _convert_sequences(column: Column | None, field: str, promotes: bool) -> RaggedColumn:
    if isinstance(column, RaggedColumn) and column.shapes.shape[1]:
        return column
    values = [MISSING] if column is None else list(column)
    with suppress(ValueError, TypeError, SampleError):
        arrays = [np.asarray(value, np.int64 if isinstance(value, list) and not value else None) for value in values]
        if promotes and len(dtypes := {array.dtype for array in arrays}) > 1:
            arrays = [array.astype(np.result_type(*dtypes)) for array in arrays]
        if arrays[0].ndim:
            return RaggedColumn.from_arrays(arrays)
    found = "is missing" if values[0] is MISSING else f"holds {type(values[0]).__name__}"
    raise SampleError(f"field '{field}' {found}; PackSequences needs arrays or lists of numbers, of one rank")
