"""The record batches of one table file."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
lazy import pyarrow as pa
lazy from pyarrow import parquet

from ocldata.errors import DataError
from ocldata.sources.arrow.delimited import iterate_csv_batches
from ocldata.sources.arrow.json_lines import iterate_json_batches
from ocldata.sources.arrow.locate import CODEC_BY_SUFFIX, TEXT_SUFFIXES

_PROBE_BYTES = 2**14
_MAX_HASHED_TEXT_BYTES = 2**26
_PROBE_ROWS = 16
_CHUNK_BYTES = 2**24
_CHUNK_ROWS = 2**14


@dataclass(frozen=True)
class TableFile:
    """A file's path and version when the source was created."""

    path: Path
    digest: str
    """A hash of the size and three byte ranges (all of a small text file), which a move or a copy does not change."""
    version_tag: str
    """Changes whenever the file is written."""
    text_columns: tuple[str, ...] = ()
    """The columns of a text file whose type is not inferred."""

    @classmethod
    def from_path(cls, path: Path, text_columns: tuple[str, ...] = ()) -> TableFile:
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                digest = xxhash.xxh3_128(str(status.st_size).encode())
                if _is_text(path) and status.st_size <= _MAX_HASHED_TEXT_BYTES:
                    digest.update(file.read())
                for offset in (0, status.st_size // 2, max(status.st_size - _PROBE_BYTES, 0)):
                    file.seek(offset)
                    digest.update(file.read(_PROBE_BYTES))
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from error
        version_tag = f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns} {digest.hexdigest()}"
        return cls(path, digest.hexdigest(), version_tag, text_columns if _is_text(path) else ())

    def check_unchanged(self) -> None:
        if TableFile.from_path(self.path, self.text_columns) != self:
            raise DataError(f"{self.path} changed while it was in use. Start again to read the new contents.")


def map_file(path: Path) -> Any:
    """Map the file. The buffer needs no open descriptor, so there can be more files than descriptors."""
    with pa.memory_map(os.fsencode(path)) as file:
        return file.read_buffer()


def _is_text(path: Path) -> bool:
    return path.name.lower().endswith((*TEXT_SUFFIXES, ".json", ".json.gz"))  # Hugging Face's `to_json` writes lines.


def _is_parquet(buffer: Any) -> bool:
    return buffer[:4].to_pybytes() == b"PAR1"


def map_in_place(path: Path) -> list[Any] | None:
    """Return the non-empty batches, or None for text, Parquet and compressed files, which need conversion."""
    if _is_text(path) or _is_parquet(buffer := map_file(path)):
        return None
    batches: list[Any] = []
    for batch in iterate_ipc_batches(buffer, path):
        if not batches and not _is_view_of(batch, buffer):  # A writer compresses every batch or none.
            return None
        batches.append(batch)
    return batches


def _is_view_of(batch: Any, buffer: Any) -> bool:
    parts = (part for column in batch.columns for part in column.buffers() if part)
    return all(0 <= part.address - buffer.address < buffer.size for part in parts)


def iterate_ipc_batches(buffer: Any, path: Path) -> Iterator[Any]:
    if buffer[:6].to_pybytes() == b"ARROW1":
        reader = pa.ipc.open_file(buffer)
        yield from filter(len, map(reader.get_batch, range(reader.num_record_batches)))
        return
    stream = pa.BufferReader(buffer)
    reader = pa.ipc.open_stream(stream)
    end_of_batches = stream.tell()
    for batch in reader:
        end_of_batches = stream.tell()
        if len(batch):
            yield batch
    # pyarrow accepts a stream that is truncated between batches, and ignores data after the end marker.
    if stream.tell() == end_of_batches or buffer[stream.tell() - 4 : stream.tell()].to_pybytes() != bytes(4):
        raise DataError(f"{path} has no end-of-stream marker: it is truncated, or its writer was not closed.")
    if stream.tell() < buffer.size:
        raise DataError(f"{path} has data after the end of its stream. Give joined streams as separate files.")


def iterate_batches(file: TableFile) -> Iterator[Any]:
    """Iterate over the batches of any supported file, one in memory at a time."""
    if _is_text(file.path):
        return _iterate_text_batches(file)
    buffer = map_file(file.path)
    return _iterate_parquet_batches(file.path) if _is_parquet(buffer) else iterate_ipc_batches(buffer, file.path)


def _iterate_text_batches(file: TableFile) -> Iterator[Any]:
    name = Path(file.path.name.lower())
    codec = CODEC_BY_SUFFIX.get(name.suffix)
    delimiter = {"csv": ",", "tsv": "\t"}.get((name.stem if codec else name.name).rpartition(".")[2])
    open_stream = partial(pa.input_stream, map_file(file.path), codec)
    try:
        if delimiter:
            yield from iterate_csv_batches(open_stream, delimiter, file.text_columns)
        else:
            yield from iterate_json_batches(open_stream, file.text_columns)
    except UnicodeDecodeError as error:
        raise DataError(f"{file.path} is not UTF-8 ({error.reason}). Save it with that encoding.") from error
    except (ValueError, OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {file.path} as {'CSV' if delimiter else 'JSON Lines'}: {error}") from error


def _iterate_parquet_batches(path: Path) -> Iterator[Any]:
    """Reads page by page, so that a row group need not fit in memory."""
    with (
        path.open("rb") as stream,
        parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as file,
    ):
        for group_index in range(file.num_row_groups):
            yield from filter(len, file.iter_batches(_estimate_chunk_rows(file, group_index), row_groups=[group_index]))


def _estimate_chunk_rows(file: Any, group_index: int) -> int:
    group = file.metadata.row_group(group_index)
    # The encoded size understates repeated values. So also count eight bytes for each, and measure a few rows.
    values = sum(group.column(column).num_values for column in range(group.num_columns))
    row_bytes = max(group.total_byte_size, 8 * values) // max(group.num_rows, 1)
    if group.num_rows > 16 * _PROBE_ROWS:
        row_bytes = max(row_bytes, next(file.iter_batches(_PROBE_ROWS, row_groups=[group_index])).nbytes // _PROBE_ROWS)
    return min(_CHUNK_BYTES // (row_bytes + 1) + 1, _CHUNK_ROWS)
