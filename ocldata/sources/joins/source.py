"""A source with the fields of a second one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import Column, DenseColumn, EncodedColumn, ObjectColumn
from ocldata.errors import DataError
from ocldata.sources.base import Source
from ocldata.sources.wrapper import SourceWrapper


class JoinedSource(SourceWrapper):
    """The rows of `source`, with the fields of `side` added.

    Args:
        source: The samples.
        side: The table or shards to join.
        side_rows: For each row of `source`, the int64 row of `side`. At -1, floats are NaN and other values None.
    """

    def __init__(self, source: Source, side: Source, side_rows: np.ndarray) -> None:
        super().__init__(source)
        for field in filter(source.fields.__contains__, side.fields):
            raise DataError(
                f"The field '{field}' is in both the samples ({source.describe_row(0)}) and the joined data"
                f" ({side.describe_row(0)}). Rename or remove one of them."
            )
        self.side, self.side_rows, self._has_unmatched_rows = side, side_rows, bool((side_rows < 0).any())
        self.fields, self.gpu_fields = source.fields + side.fields, source.gpu_fields + side.gpu_fields
        # A sequence cannot span both sources, so such frames stay separate fields.
        names = set(source.sequence_fields) ^ set(side.sequence_fields)
        self.sequence_fields = tuple(sorted(names.difference(self.fields)))
        self.has_encoded_fields = source.has_encoded_fields or side.has_encoded_fields
        self.shares_values = source.shares_values or side.shares_values
        self.class_names = source.class_names or side.class_names
        self._rows_digest = xxhash.xxh3_128_hexdigest(side_rows.tobytes())
        versions = [one.identity or one.version for one in (source, side)]
        self.version = self._compute_digest(versions) if all(versions) else None
        self.identity = self.version if source.identity or side.identity else None

    def read_rows(self, rows: np.ndarray, fields: tuple[str, ...]) -> ColumnBatch:
        own_fields, side_fields = self._partition_fields(fields)
        batch = self.source.read_rows(rows, own_fields)
        if not side_fields:
            return batch
        side_rows = self.side_rows[rows]
        is_matched = side_rows >= 0
        columns = self.side.read_columns(side_rows[is_matched] if self._has_unmatched_rows else side_rows, side_fields)
        if self._has_unmatched_rows:  # In every batch, so that a value's type does not depend on the other rows.
            columns = {field: _insert_nulls(columns[field], is_matched) for field in side_fields}
        return batch.with_columns({field: columns[field] for field in side_fields})

    def has_member(self, path: str) -> bool:
        return self.source.has_member(path) or self.side.has_member(path)

    def describe_row(self, row: int) -> str:
        """Values of `side` that are decoded after the join can fail, so its row is named too."""
        location = super().describe_row(row)
        if self.side.has_encoded_fields and self.side_rows[row] >= 0:
            return f"{location}, joined with {self.side.describe_row(int(self.side_rows[row]))}"
        return location

    def get_signature(self) -> str:
        return self._compute_digest([self.source.get_signature(), self.side.get_signature()])

    def estimate_row_bytes(self, fields: Sequence[str]) -> int | None:
        own_fields, side_fields = self._partition_fields(fields)
        own_size, side_size = self.source.estimate_row_bytes(own_fields), self.side.estimate_row_bytes(side_fields)
        return None if own_size is None or side_size is None else own_size + side_size

    def peek_shape(self, row: int, field: str) -> tuple[int, ...] | None:
        if field in self.side.fields and self.side_rows[row] >= 0 and self.side.shard_sizes is None:
            return self.side.peek_shape(int(self.side_rows[row]), field)
        return super().peek_shape(row, field)

    def check_unchanged(self) -> None:
        super().check_unchanged()
        self.side.check_unchanged()

    def is_outdated(self) -> bool:
        return super().is_outdated() or self.side.is_outdated()

    def close(self) -> None:
        super().close()
        self.side.close()

    def _partition_fields(self, fields: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        side_names = {*self.side.fields, *set(self.side.sequence_fields).intersection(self.sequence_fields)}
        side_fields = tuple(field for field in fields if field in side_names or self.side.has_member(field))
        return tuple(field for field in fields if field not in side_fields), side_fields

    def _compute_digest(self, parts: list[Any]) -> str:
        return xxhash.xxh3_128_hexdigest(ascii([*parts, self._rows_digest]).encode())


def _insert_nulls(column: Column, is_matched: np.ndarray) -> Column:
    """Expand a column of the matched rows to all rows."""

    def expand_values(values: Any, null: Any) -> list[Any]:
        remaining = iter(values)
        return [next(remaining) if has_value else null for has_value in is_matched.tolist()]

    if isinstance(column, DenseColumn) and column.array.dtype.kind == "f":
        array = np.full((len(is_matched), *column.array.shape[1:]), np.nan, column.array.dtype)
        array[is_matched] = column.array
        return DenseColumn(array, is_exclusive=True)
    if isinstance(column, DenseColumn) and column.array.ndim == 1:
        return ObjectColumn(expand_values(column.array.tolist(), None))  # Collating accepts None among Python numbers.
    if is_matched.all():
        return column
    if isinstance(column, EncodedColumn) and column.batch_decoder is None:
        return EncodedColumn(expand_values(column.payloads, None), expand_values(column.decoders, _decode_null))
    return ObjectColumn(expand_values(column, None))


def _decode_null(payload: None) -> None:
    return None
