"""Dotted fields: values inside a JSON member or a struct, such as `json.width`, as fields of their own."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ocldata.core.batch import ColumnBatch, Sample
from ocldata.core.columns import MISSING, Column, EncodedColumn
from ocldata.core.nested import TypedList
from ocldata.errors import SampleError, format_suggestion
from ocldata.sources.base import Source, match_stored_fields
from ocldata.sources.torch_dataset import PendingColumn
from ocldata.sources.wrapper import SourceWrapper


def expose_nested_fields(source: Source, names: Iterable[str], optional: Collection[str] = ()) -> Source:
    """Return `source` with a field for each of `names` that is a path into a stored field. Stored names come first.

    A path that a sample lacks raises `SampleError`, unless it is in `optional`.
    """
    roots = {}
    for name in sorted(names):
        root = max((field for field in source.fields if name.startswith(f"{field}.")), key=len, default=None)
        is_path = root is not None and not match_stored_fields(source.fields, {name})
        if root and is_path and (source.has_member(name) or source.may_be_container(root)):
            roots[name] = root
    return NestedFieldSource(source, roots, optional) if roots else source


class NestedFieldSource(SourceWrapper):
    """The rows of `source`, with a field for each path in `roots`, which maps it to its stored field."""

    def __init__(self, source: Source, roots: Mapping[str, str], optional: Collection[str]) -> None:
        super().__init__(source)
        self.fields = (*source.fields, *roots)
        self._roots = {name: root for name, root in roots.items() if not source.has_member(name)}
        self._decoders = {
            name: partial(_decode_path, root, name[len(root) + 1 :], name in optional)
            for name, root in self._roots.items()
        }
        self.has_encoded_fields = source.has_encoded_fields or bool(self._roots)
        if self.identity and (optional_names := sorted(roots.keys() & set(optional))):
            self.identity += f" {optional_names}"

    def read_rows(self, rows: np.ndarray, fields: tuple[str, ...]) -> ColumnBatch:
        batch = self.source.read_rows(rows, self._get_stored_fields(fields))
        roots = {self._roots[field] for field in fields if field in self._roots}
        columns = {name: column for name, column in batch.columns.items() if name in fields or name not in roots}
        pending = {root: column for root in roots if isinstance(column := batch.columns.get(root), PendingColumn)}
        values = {root: _create_lazy_values(batch, root) for root in roots - pending.keys()}
        for field in filter(self._roots.__contains__, fields):
            root, decode = self._roots[field], self._decoders[field]
            if root in pending:
                columns[field] = replace(pending[root], select=partial(_decode_value, decode))
            else:
                columns[field] = EncodedColumn(values[root], [decode] * len(batch))
        return ColumnBatch(columns, batch.sample_ids)

    def read(self, rows: np.ndarray, fields: tuple[str, ...]) -> Iterator[Sample]:
        stored_fields = self._get_stored_fields(fields)
        for row, sample in zip(rows, self.source.read(rows, stored_fields), strict=True):
            try:
                for field in filter(self._roots.__contains__, fields):
                    sample[field] = _decode_value(self._decoders[field], sample.get(self._roots[field], MISSING))
            except SampleError as error:
                raise SampleError(f"{self.describe_row(int(row))}: field '{field}': {error}") from error
            yield {name: sample[name] for name in ("__key__", *fields) if sample.get(name, MISSING) is not MISSING}

    def estimate_row_bytes(self, fields: Sequence[str]) -> int | None:
        return self.source.estimate_row_bytes(self._get_stored_fields(fields))

    def _get_stored_fields(self, fields: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._roots.get(field, field) for field in fields))


class _LazyValue:
    """A stored value that is decoded once for all paths into it."""

    __slots__ = ("decode", "value")

    def __init__(self, value: Any, decode: Callable[[Any], Any] | None = None) -> None:
        self.value, self.decode = value, decode

    def get_value(self) -> Any:
        if self.decode is not None:
            self.value, self.decode = self.decode(self.value), None
        return self.value


def _create_lazy_values(batch: ColumnBatch, root: str) -> list[_LazyValue]:
    column: Column | list[Any] = batch.columns.get(root, [MISSING] * len(batch))
    if isinstance(column, EncodedColumn):
        return list(map(_LazyValue, column.payloads, column.decoders, strict=True))
    return list(map(_LazyValue, column))


def _decode_value(decode: Callable[[_LazyValue], Any], value: Any) -> Any:
    return decode(_LazyValue(value))


def _decode_path(root: str, path: str, is_optional: bool, stored: _LazyValue) -> Any:
    value = stored.get_value()
    try:
        if value is MISSING:
            raise SampleError(f"the sample has no field '{root}'")
        return None if value is None else _select_path(value, path, root)  # None is an unmatched row of a join.
    except SampleError:
        if is_optional:
            return MISSING
        raise


def _select_path(value: Any, path: str, prefix: str) -> Any:
    """Return the value at `path`. Keys may contain dots. In a list, a number is an index and a key maps over it."""
    head, _, tail = path.partition(".")
    if isinstance(value, Mapping):
        head = path
        while head not in value and "." in head:
            head = head.rpartition(".")[0]
        if head not in value:
            raise SampleError(f"'{prefix}' has no key '{head}'. {format_suggestion(head, value)}")
        item, tail = value[head], path[len(head) + 1 :]
    elif not isinstance(value, list):
        raise SampleError(f"'{prefix}' is {'null' if value is None else type(value).__name__}, so it has no '{head}'")
    elif not head.isdecimal():
        items = [_select_path(item, path, prefix) for item in value]
        return TypedList(items) if isinstance(value, TypedList) else items
    elif int(head) < len(value):
        item = value[int(head)]
    else:
        raise SampleError(f"'{prefix}' has {len(value)} items, so index {head} is out of range")
    return _select_path(item, tail, f"{prefix}.{head}") if tail else item
