"""Rows of Arrow tables as samples."""

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
lazy import pyarrow as pa

from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import Column, DenseColumn, as_column
from ocldata.errors import ConfigError, DataError, SampleError, format_suggestion
from ocldata.sources import codecs
from ocldata.sources.arrow.columns import ColumnReader
from ocldata.sources.arrow.conversions import map_tables
from ocldata.sources.arrow.delimited import ERROR_KEY
from ocldata.sources.arrow.files import TableFile
from ocldata.sources.arrow.layout import find_chunk_locations, remove_offsets
from ocldata.sources.arrow.locate import locate_tables
from ocldata.sources.arrow.promotion import cast_losslessly, promote_types
from ocldata.sources.arrow.schema import (
    DecoderFactory,
    create_decoding_reader,
    create_reader,
    find_class_names,
    has_images,
    is_binary_type,
    iterate_member_paths,
    parse_features,
)
from ocldata.sources.base import Source, find_column
from ocldata.sources.patterns import Locations

_KEY = "__key__"


class ArrowSource(Source):
    """The rows of Arrow IPC files and streams, Parquet, CSV and JSON Lines files and `save_to_disk` directories.

    Args:
        files: Paths, patterns or directories.
        key: The column that holds the keys. By default `__key__`, or the row numbers if there is no such column.
        decode: A mode (`labels`, `bytes`, `uint8`, `uint16`) for an image column, or an extension (`jpg`, `npy.gz`)
            for a binary column, or `txt` for a CSV or JSON column whose type is not to be inferred.
        allow_pickle: Whether `decode` may load pickles.
    """

    def __init__(
        self,
        files: Locations,
        *,
        key: str | None = None,
        decode: Mapping[str, str] | None = None,
        allow_pickle: bool = False,
    ) -> None:
        self._key, decode = key or _KEY, decode or {}
        text_columns = (self._key, *sorted(name for name, choice in decode.items() if choice == "txt"))
        self._files = [TableFile.from_path(path, text_columns) for path in locate_tables(files)]
        self._inspect_tables(files, key, decode, allow_pickle)

    def _inspect_tables(self, files: object, key: str | None, decode: Mapping[str, str], allow_pickle: bool) -> None:
        self._mapped_tables: list[list[Any]] | None = None
        self._readers: dict[str, ColumnReader] = {}
        tables = self._get_tables()
        self._chunk_bounds = np.cumsum([0, *(len(batch) for batches in tables for batch in batches)], dtype=np.int64)
        self._file_bounds = self._chunk_bounds[np.cumsum([0, *map(len, tables)])].tolist()
        if not len(self):
            raise DataError(f"There are no rows in {files}.")

        arrow_types: dict[str, Any] = {}
        self._features: dict[str, Any] = {}
        for schema in (batches[0].schema for batches in tables if batches):
            arrow_types |= {
                column.name: column.type for column in schema if str(arrow_types.get(column.name, "null")) == "null"
            }
            self._features = parse_features(schema) | self._features
        self._key = find_column(self._key, arrow_types)
        self.has_keys = self._key in arrow_types
        if key and not self.has_keys:
            raise ConfigError(f"{self._files[0].path} has no key column '{key}'. {format_suggestion(key, arrow_types)}")
        self.fields = tuple(name for name in arrow_types if name not in (_KEY, self._key))
        self._member_paths = {
            ".".join(path): path
            for name in self.fields
            if not has_images(self._features.get(name)) and name not in decode
            for path in iterate_member_paths(arrow_types[name], (name,))
            if ".".join(path) not in self.fields
        }
        self.class_names = find_class_names(self._features)
        self._decoder_factories = self._choose_decoders(arrow_types, decode, allow_pickle)
        self.has_encoded_fields, self.shares_values = bool(self._decoder_factories), False
        version_tags = [(str(file.path), file.version_tag) for file in self._files]
        self.version = _compute_digest((version_tags, sorted(decode.items()), allow_pickle))
        self.identity = self.version if self._decoder_factories else None

    def __len__(self) -> int:
        return self._file_bounds[-1]

    def read_rows(self, rows: np.ndarray, fields: tuple[str, ...]) -> ColumnBatch:
        rows = np.asarray(rows, np.int64)
        locations = self._locate_rows(rows)
        keys = self._read_keys(rows, locations)
        return ColumnBatch({_KEY: keys, **self._read_columns(rows, locations, fields)}, rows)

    def read_columns(self, rows: np.ndarray, fields: tuple[str, ...]) -> dict[str, Column]:
        return self._read_columns(rows, self._locate_rows(rows), fields)

    def _read_columns(self, rows: np.ndarray, locations: np.ndarray, fields: tuple[str, ...]) -> dict[str, Column]:
        columns = {}
        for field in (field for field in fields if field in self.fields or field in self._member_paths):
            column = self._read_column(field, rows, locations)
            is_array = isinstance(column, np.ndarray)
            columns[field] = DenseColumn(column, is_exclusive=True) if is_array else as_column(column)
        return columns

    def get_key_array(self, column: str | None = None, rows: np.ndarray | None = None) -> Any:
        """Return the keys of `rows` or of all rows, or another `column` as keys, in one `large_binary` Arrow array."""
        is_complete = rows is None
        rows = np.arange(len(self)) if rows is None else rows
        keys = pa.chunked_array(self._get_chunks(column or self._key) if column or self.has_keys else [rows])
        if keys.null_count or not (pa.types.is_integer(keys.type) or str(keys.type) in ("string", "large_string")):
            return pa.array(self._read_keys(rows, self._locate_rows(rows), column), pa.large_binary())
        try:
            keys.validate(full=True)  # Arrow's kernels do not check offsets.
        except pa.ArrowInvalid as error:
            raise DataError(f"Column '{column or self._key}' of {self._files[0].path} is damaged: {error}") from error
        keys = keys.cast(pa.large_string()).cast(pa.large_binary()).combine_chunks()
        return keys if is_complete else keys.take(rows)

    def has_member(self, path: str) -> bool:
        return path in self._member_paths

    def get_file_rows(self) -> list[tuple[Path, range]]:
        """Return each file's absolute path and its rows."""
        return [(file.path, range(*self._file_bounds[index : index + 2])) for index, file in enumerate(self._files)]

    def estimate_row_bytes(self, fields: Sequence[str]) -> int:
        batch = next(batches[0] for batches in self._get_tables() if batches)
        names = {self._member_paths.get(field, (field,))[0] for field in fields}
        columns = (column for name, column in zip(batch.schema.names, batch.columns, strict=True) if name in names)
        return sum(column.get_total_buffer_size() for column in columns) // len(batch)

    def describe_row(self, row: int) -> str:
        file_index = bisect.bisect_right(self._file_bounds, row) - 1
        return f"file {self._files[file_index].path}, row {row - self._file_bounds[file_index]}"

    def get_signature(self) -> str:
        return _compute_digest((self._file_bounds, [file.digest for file in self._files]))

    def is_outdated(self) -> bool:
        return not all(
            file.path.is_file() and file == file.from_path(file.path, file.text_columns) for file in self._files
        )

    def close(self) -> None:
        self._mapped_tables, self._readers = None, {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_mapped_tables": None, "_readers": {}}

    def _locate_rows(self, rows: np.ndarray) -> np.ndarray:
        locations = np.empty((len(rows), 2), np.int64)
        if not find_chunk_locations(self._chunk_bounds, rows, locations):
            raise IndexError(f"Rows {rows.min()} to {rows.max()} are out of range for a table of {len(self)} rows.")
        return locations

    def _get_tables(self) -> list[list[Any]]:
        if (tables := self._mapped_tables) is None:
            tables = self._mapped_tables = map_tables(self._files)
        return tables

    def _choose_decoders(
        self, arrow_types: dict[str, Any], decode: Mapping[str, str], allow_pickle: bool
    ) -> dict[str, DecoderFactory]:
        images = [name for name in self.fields if has_images(self._features.get(name))]
        # The suffix "png" selects the image decoder, which detects the format from the content.
        decoders: dict[str, DecoderFactory] = {
            name: partial(_create_decoder, f"{name}.png", None, False) for name in images
        }
        for name, choice in decode.items():
            if name not in arrow_types or (choice, str(arrow_types[name])) == ("txt", "string"):
                # Another split may have the column, and text needs no decoder.
                continue
            if name not in images and not is_binary_type(arrow_types[name]):
                raise ConfigError(f"decode.{name}: the column holds {arrow_types[name]}, not images or bytes.")
            if choice == "gpu":
                raise ConfigError(f"decode.{name}: 'gpu' is for tar shards, not for tables.")
            if choice in codecs.DECODE_MODES:
                decoders[name] = partial(_create_decoder, f"{name}.png", choice, False)
            elif codecs.field_name(f"column.{choice}") == "column":
                decoders[name] = partial(_create_decoder, f"{name}.{choice}", None, allow_pickle)
            else:
                raise ConfigError(
                    f"decode.{name}: {choice!r} is neither a mode nor an extension that can be decoded. "
                    + format_suggestion(choice, (*codecs.DECODE_MODES, "jpg", "png", "npy", "json"))
                )
        return decoders

    def _read_keys(self, rows: np.ndarray, locations: np.ndarray, column: str | None = None) -> list[str]:
        if not self.has_keys and column is None:
            return [f"{row}" for row in rows.tolist()]
        keys = self._read_column(column := column or self._key, rows, locations)
        if isinstance(keys, np.ndarray) and keys.ndim == 1:
            return [f"{key}" for key in keys.tolist()]
        for row, key in zip(rows, keys, strict=True):
            if not isinstance(key, str):
                raise SampleError(
                    f"{self.describe_row(row)}, column '{column}': a key is text or a number, not {key!r}."
                )
        return keys

    def _read_column(self, field: str, rows: np.ndarray, locations: np.ndarray) -> Any:
        reader = self._readers.get(field) or self._open_column(field)
        try:
            return reader.take(locations)
        except DataError as error:
            # Readers do not report the failing row, so find it by reading the rows one at a time.
            for position in range(len(rows) if len(rows) > 1 else 0):
                self._read_column(field, rows[position : position + 1], locations[position : position + 1])
            raise type(error)(f"{self.describe_row(rows[0])}, column '{field}': {error}.") from None

    def _open_column(self, field: str) -> ColumnReader:
        """Columns are validated when they are first read, so that an unused one cannot cause an error."""
        column, *members = self._member_paths.get(field, (field,))
        arrays, feature = self._get_chunks(column), self._features.get(field)
        create_decoder = self._decoder_factories.get(field, lambda _values: bytes)
        try:
            for member in members:  # `flatten` gives the members the nulls of their struct.
                arrays = [array.flatten()[array.type.get_field_index(member)] for array in arrays]
            if field in self._decoder_factories and not has_images(feature):
                reader = create_decoding_reader(arrays, create_decoder)
            else:
                reader = create_reader(arrays, feature, create_decoder)
        except (DataError, pa.ArrowException) as error:
            raise DataError(f"Column '{field}' of {self._files[0].path}: {error}.") from error
        self._readers[field] = reader
        return reader

    def _get_chunks(self, field: str) -> list[Any]:
        """Return the column's array in every chunk, promoted to one type."""
        tables = [
            (file.path, batches) for file, batches in zip(self._files, self._get_tables(), strict=True) if batches
        ]
        common_type = None
        for path, (batch, *_) in tables:
            if (count := len(batch.schema.get_all_field_indices(field))) != 1:
                raise DataError(f"{path} has {count or 'no'} columns named '{field}'; it needs one.")
            if message := (batch.schema.field(field).metadata or {}).get(ERROR_KEY):
                raise DataError(f"Column '{field}' of {path}: {message.decode()}.")
            arrow_type = batch.schema.field(field).type
            try:
                is_same = common_type in (None, arrow_type)
                common_type = arrow_type if is_same else promote_types(common_type, arrow_type)
            except pa.ArrowException as error:
                message = f"Column '{field}' is {arrow_type} in {path}, but {common_type} in the preceding files."
                if pa.string() in (arrow_type, common_type) and any(file.text_columns for file in self._files):
                    message += (
                        " In CSV and JSON Lines, types are inferred for each file, and a value such as '007' makes a"
                        f" column text. To read it as text in all files, set decode: {{{field}: txt}}."
                    )
                raise DataError(message) from error
        arrays = []
        for path, batches in tables:
            try:
                for array in (batch.column(field) for batch in batches):
                    array.validate()  # Checks buffer sizes. Offsets are checked when they are used.
                    arrays.append(remove_offsets(cast_losslessly(array, common_type)))
            except pa.ArrowException as error:
                raise DataError(f"Cannot read column '{field}' of {path} as {common_type}: {error}") from error
        return arrays


def _create_decoder(
    suffix: str, mode: str | None, allow_pickle: bool, values: Iterable[bytes]
) -> Callable[[bytes], Any]:
    return codecs.decoder(suffix, mode, allow_pickle, field_members=((suffix, value) for value in values))


def _compute_digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())
