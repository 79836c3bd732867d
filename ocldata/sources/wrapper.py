"""The base of sources that add fields to the rows of another."""

import inspect
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from ocldata.core.batch import Sample
from ocldata.core.schema import Schema
from ocldata.sources.base import Source


class SourceWrapper(Source):
    """Has the rows, keys and attributes of `source`. A subclass extends `fields` and implements `read_rows`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        for name in inspect.get_annotations(Source):
            setattr(self, name, getattr(source, name))

    def __len__(self) -> int:
        return len(self.source)

    def read(self, rows: np.ndarray, fields: tuple[str, ...]) -> Iterator[Sample]:
        if not (own_fields := tuple(filter(self.source.fields.__contains__, fields))):
            return super().read(rows, fields)
        added_fields = tuple(field for field in fields if field not in own_fields)
        return map(operator.or_, self.source.read(rows, own_fields), super().read(rows, added_fields), strict=True)

    def infer_schema(self, fields: Sequence[str]) -> Schema:
        schema = self.source.infer_schema([field for field in fields if field in self.source.fields])
        schema = {**super().infer_schema([field for field in fields if field not in schema]), **schema}
        return {field: schema[field] for field in fields}

    def may_be_container(self, field: str) -> bool:
        return self.source.may_be_container(field) if field in self.source.fields else super().may_be_container(field)

    def get_keys(self, rows: np.ndarray) -> list[str]:
        return self.source.get_keys(rows)

    def has_member(self, path: str) -> bool:
        return self.source.has_member(path)

    def describe_row(self, row: int) -> str:
        return self.source.describe_row(row)

    def get_signature(self) -> str:
        return self.source.get_signature()

    def estimate_row_bytes(self, fields: Sequence[str]) -> int | None:
        return self.source.estimate_row_bytes(fields)

    def peek_shape(self, row: int, field: str) -> tuple[int, ...] | None:
        return self.source.peek_shape(row, field) if field in self.source.fields else None

    def prefetch(self, rows: np.ndarray) -> None:
        self.source.prefetch(rows)

    def check_unchanged(self) -> None:
        self.source.check_unchanged()

    def is_outdated(self) -> bool:
        return self.source.is_outdated()

    def close(self) -> None:
        self.source.close()


def unwrap_source(source: Source) -> Source:
    """Return the innermost source, which stores the rows."""
    return unwrap_source(source.source) if isinstance(source, SourceWrapper) else source
