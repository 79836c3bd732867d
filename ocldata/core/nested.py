"""Columns of lists and structs. Their lists are batched along a new axis, not transposed."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocldata.core.columns import Column, DenseColumn, ObjectColumn, RaggedColumn


class TypedList(list[Any]):
    """One row of a `ListColumn`. `empty_items` has no rows, and gives a batch of empty lists its fields and dtypes."""

    def __init__(self, items: Iterable[Any] = (), empty_items: Column | None = None) -> None:
        super().__init__(items)
        self.empty_items = ObjectColumn([]) if empty_items is None else empty_items

    def __getitem__(self, index: Any) -> Any:
        selected = super().__getitem__(index)
        return TypedList(selected, self.empty_items) if isinstance(index, slice) else selected


@dataclass
class StructColumn(Column):
    """Dicts with the same keys. Each row owns its arrays, so users' code may write into them."""

    members: dict[str, Column]
    row_count: int

    def __len__(self) -> int:
        return self.row_count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows = zip(*map(_iterate_copies, self.members.values()), strict=True) if self.members else [()] * len(self)
        return (dict(zip(self.members, values, strict=True)) for values in rows)

    def take(self, indices: np.ndarray) -> StructColumn:
        return StructColumn({name: member.take(indices) for name, member in self.members.items()}, len(indices))

    def decode(self) -> StructColumn:
        return StructColumn({name: member.decode() for name, member in self.members.items()}, self.row_count)


@dataclass
class ListColumn(Column):
    """Lists, as their int64 `lengths` and one column of all their `items`."""

    lengths: np.ndarray
    items: Column

    @staticmethod
    def from_lists(lists: Sequence[Any]) -> ListColumn:
        lengths = np.array(list(map(len, lists)), np.int64)
        if lengths.any():
            return ListColumn(lengths, _create_item_column(list(itertools.chain(*lists))))
        return ListColumn(lengths, next((one for one in lists if isinstance(one, TypedList)), TypedList()).empty_items)

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Any]:
        items, empty_items = iter(_iterate_copies(self.items)), _create_empty_column(self.items)
        return (TypedList(itertools.islice(items, length), empty_items) for length in self.lengths.tolist())

    def take(self, indices: np.ndarray) -> Column:
        lengths = self.lengths[indices]
        shifts = self.lengths.cumsum()[indices] - lengths.cumsum()
        return ListColumn(lengths, self.items.take(np.arange(lengths.sum()) + np.repeat(shifts, lengths)))

    def decode(self) -> Column:
        return self if (items := self.items.decode()) is self.items else ListColumn(self.lengths, items)


def _create_item_column(items: list[Any]) -> Column:
    """Within a list, every list is one more axis."""
    item_types = set(map(type, items))
    if all(issubclass(cls, Mapping) for cls in item_types) and all(item.keys() == items[0].keys() for item in items):
        return StructColumn({key: _create_item_column([item[key] for item in items]) for key in items[0]}, len(items))
    list_types = {cls for cls in item_types if issubclass(cls, list | tuple)}
    return (
        ListColumn.from_lists(items) if list_types and item_types - list_types <= {np.ndarray} else ObjectColumn(items)
    )


def _iterate_copies(column: Column) -> Iterable[Any]:
    has_views = isinstance(column, RaggedColumn) or (isinstance(column, DenseColumn) and column.array.ndim > 1)
    return map(np.array, column) if has_views else column


def _create_empty_column(column: Column) -> Column:
    """Return a column of the same type without rows, which does not keep the memory of `column` alive."""
    if isinstance(column, StructColumn):
        return StructColumn({name: _create_empty_column(member) for name, member in column.members.items()}, 0)
    if isinstance(column, ListColumn):
        return ListColumn(np.empty(0, np.int64), _create_empty_column(column.items))
    if isinstance(column, RaggedColumn):
        return DenseColumn(np.empty((0,) * (column.shapes.shape[1] + 1), column.dtype))
    return DenseColumn(column.array[:0].copy()) if isinstance(column, DenseColumn) else ObjectColumn([])
