"""The interface between stored data and the loader."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ocldata.core.batch import ColumnBatch, Sample
from ocldata.core.columns import MISSING, Column
from ocldata.core.schema import FieldSpec, Schema
from ocldata.errors import DataError, OcldataError


class Source(ABC):
    """Numbered rows that can be read in any order. Set `fields`, and implement `__len__` and `read_rows`.

    A source has no position. It is read from several threads at once, and from forked or spawned processes.

    Attributes:
        fields: The names that at least one row has, without `__key__`.
        identity: Changes whenever a decoded value may have. None keeps the source out of the sample cache.
        version: Like `identity`, for a source that is not worth caching by itself. It lets a join be cached.
        class_names: The name of each value of the label field, if they are known.
        has_keys: False if the keys are only row numbers. A join on the name of a field then matches that field.
        has_encoded_fields: False if `read_rows` never returns an `EncodedColumn`.
        shares_values: Whether the lists that `read_rows` returns may hold objects that the source keeps. These are
            copied for transforms that write into their input.
        shard_sizes: The rows per shard, if shards are fetched whole and so must be shuffled in windows.
        lane_count: The number of lanes of that shuffle, in place of the default.
        gpu_fields: The fields that are decoded on a GPU, which a forked process cannot use.
        sequence_fields: Further names that `read_rows` accepts. For `video`, it gives `video.0`, `video.1`, ... as one
            `FrameSequence`, which reads a frame when it is decoded.
    """

    fields: tuple[str, ...]
    identity: str | None = None
    version: str | None = None
    class_names: tuple[str, ...] | None = None
    has_keys: bool = True
    has_encoded_fields: bool = True
    shares_values: bool = True
    shard_sizes: np.ndarray | None = None
    lane_count: int | None = None
    gpu_fields: tuple[str, ...] = ()
    sequence_fields: tuple[str, ...] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} rows, fields {list(self.fields)}>"

    @abstractmethod
    def read_rows(self, rows: np.ndarray, fields: tuple[str, ...]) -> ColumnBatch:
        """Return `fields` of the int64 `rows`, in that order. Values that need decoding are in an `EncodedColumn`.

        Without a column `__key__`, the keys are the row numbers. Raise `SampleError` for a row that may be skipped.
        """

    def read(self, rows: np.ndarray, fields: tuple[str, ...]) -> Iterator[Sample]:
        """Yield decoded samples, one at a time. An error names the row."""
        for row in np.asarray(rows, np.int64)[:, None]:
            batch = self.read_rows(row, fields)
            try:
                yield from batch.decode()
            except OcldataError as error:
                raise type(error)(f"{self.describe_row(int(row[0]))}: {error}") from error

    def read_columns(self, rows: np.ndarray, fields: tuple[str, ...]) -> dict[str, Column]:
        """Return the columns of `read_rows` for a caller that needs no keys, which a source may then omit."""
        return self.read_rows(rows, fields).columns

    def get_keys(self, rows: np.ndarray) -> list[str]:
        """Return the `__key__` of each of the int64 `rows`. By default, the rows are read without any field."""
        batch = self.read_rows(rows, ())
        return list(map(str, batch["__key__"] if "__key__" in batch else rows.tolist()))

    def read_join_keys(self, rows: np.ndarray, field: str) -> list[str]:
        """Return the values of `field` in the int64 `rows` as text."""
        return list(map(format_join_key, self.read_columns(rows, (field,))[field].decode()))

    def may_be_container(self, field: str) -> bool:
        """False if the first row holds an array or a scalar: `image.small` is then a name that a transform creates."""
        with suppress(OcldataError):
            return isinstance(next(self.read(np.arange(1), (field,))).get(field), Mapping | list | None)
        return True

    def has_member(self, path: str) -> bool:
        """Return whether `read_rows` accepts a dotted `path` into a field, and reads it without the rest of it."""
        return False

    def infer_schema(self, fields: Sequence[str]) -> Schema:
        """Return what is known about decoded `fields`. By default, the dtypes and ranks in the first row."""
        schema = dict.fromkeys(fields, FieldSpec())
        with suppress(OcldataError):
            for field, value in next(Source.read(self, np.arange(1), tuple(fields))).items():
                if field in self.sequence_fields and value and isinstance(frame := next(iter(value)), np.ndarray):
                    value = frame[None]
                if isinstance(value, np.ndarray | np.generic):
                    channels = tuple(size for size in value.shape[2:][-1:] if size <= 4)
                    schema[field] = FieldSpec(value.dtype, (None,) * (value.ndim - len(channels)) + channels)
        return schema

    def describe_row(self, row: int) -> str:
        """Return where a row is stored, for messages: "shard train/0.tar, key '17'"."""
        return f"{type(self).__name__}, row {row}"

    def get_signature(self) -> str:
        """Return a digest of keys and sizes for checkpoints. It ignores paths and times, and never changes."""
        return str(sorted(self.fields))

    def estimate_row_bytes(self, fields: Sequence[str]) -> int | None:
        """Return the mean stored size of `fields` in a row, if it is known. It decides the executor."""
        return None

    def peek_shape(self, row: int, field: str) -> tuple[int, ...] | None:
        """Return the shape of a stored array, if that is much cheaper than decoding it."""
        return None

    def prefetch(self, rows: np.ndarray) -> None:  # noqa: B027
        """Start fetching rows that will be read soon. It is called for every batch, and must not block."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if the data is no longer what `identity` stands for. It is called before each epoch."""

    def is_outdated(self) -> bool:
        """Return whether opening the data again may give other rows, even if this source can still be read."""
        try:
            self.check_unchanged()
        except DataError:
            return True
        return False

    def close(self) -> None:  # noqa: B027
        """Release files and threads. Reading opens them again."""


def format_join_key(value: Any) -> str:
    """Return a scalar, also of numpy or torch, as text. None is the empty key."""
    return "" if value is None else str(value.item() if hasattr(value, "item") else value)


def find_column(name: str, names: Collection[str]) -> str:
    """Return the one of `names` that spells `name`, as `File Name` does `file_name`, or else `name`."""
    pattern = re.compile("[-_ ]".join(map(re.escape, re.split("[-_ ]", name))), re.IGNORECASE)
    matches = list(filter(pattern.fullmatch, names))
    return matches[0] if len(matches) == 1 else name


def check_rows(rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return `rows` as contiguous int64, for compiled loops that do not check bounds."""
    rows = np.ascontiguousarray(rows, np.int64)
    if len(rows) and rows.view(np.uint64).max() >= row_count:
        raise IndexError(f"Rows {rows.min()} to {rows.max()} are out of range for {row_count} samples.")
    return rows


def decode_missing(payload: bytes) -> Any:
    """The decoder of a row that lacks the field."""
    return MISSING


def match_stored_fields(stored: Sequence[str], declared: set[str]) -> tuple[str, ...]:
    """Return the stored fields that the `declared` names stand for: `video` also stands for `video.mp4`."""
    prefixes = tuple(f"{name}." for name in declared)
    return tuple(field for field in stored if field in declared or field.startswith(prefixes))
