"""Uncompressed copies of Parquet, text and compressed files, kept in the cache directory so that they can be mapped."""

import errno
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
lazy import pyarrow as pa

from ocldata.errors import DataError, OcldataError, import_extra
from ocldata.io import storage
from ocldata.io.cache_directory import CacheDirectory, DiskBudget
from ocldata.sources.arrow.files import TableFile, iterate_batches, iterate_ipc_batches, map_file, map_in_place

_FORMAT_VERSION = 4
_VERSION_KEY = b"ocldata.version_tag"
_TEXT_HINT = ". The name of a text table must end in .csv, .tsv, .jsonl or .ndjson."


def map_tables(files: Sequence[TableFile]) -> list[list[Any]]:
    """For each file, its record batches that have rows, all in mapped memory."""
    import_extra("pyarrow", "arrow")
    conversions = None
    tables = []
    for file in files:
        try:
            if (batches := map_in_place(file.path)) is None:
                conversions = conversions or _Conversions(files)
                batches = conversions.map_copy(file)
        except OcldataError:
            raise
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DataError(
                    f"{storage.get_cache_root()} has no space for an uncompressed copy of {file.path}. "
                    "Set OCLDATA_CACHE to a directory on a larger disk."
                ) from error
            raise DataError(f"Cannot read {file.path} as Arrow IPC or Parquet: {error}{_TEXT_HINT}") from error
        file.check_unchanged()
        tables.append(batches)
    return tables


def _get_cache_name(file: TableFile) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode("\0".join([str(file.path.resolve()), *file.text_columns])))


class _Conversions:
    """A copy is named after its file's path and holds its file's version tag, so a newer one replaces it."""

    def __init__(self, files: Sequence[TableFile]) -> None:
        self._directory = storage.get_cache_directory("tables")
        self._budget = DiskBudget(CacheDirectory(self._directory), "OCLDATA_TABLE_LIMIT")
        self._required_names = set(map(_get_cache_name, files))
        self._is_within_budget = True
        self._budget.directory.remove_abandoned_entries()

    def map_copy(self, file: TableFile) -> list[Any]:
        target = self._directory / _get_cache_name(file)
        version_tag = f"{_FORMAT_VERSION} {file.version_tag}".encode()
        with storage.create_file_lock(target):
            # It may be absent, be evicted at any moment, or have been truncated by a power failure.
            with suppress(OSError, DataError, pa.ArrowInvalid):
                buffer = map_file(target)
                if (pa.ipc.open_stream(buffer).schema.metadata or {}).get(_VERSION_KEY) == version_tag:
                    os.utime(target)
                    return list(iterate_ipc_batches(buffer, target))
            target.unlink(missing_ok=True)
            return list(iterate_ipc_batches(self._convert(file, target, version_tag), target))

    def _convert(self, file: TableFile, target: Path, version_tag: bytes) -> Any:
        with storage.atomic_write(target) as output:
            writer = None
            for batch in iterate_batches(file):
                self._reserve(batch.get_total_buffer_size())
                if writer is None:
                    metadata = (batch.schema.metadata or {}) | {_VERSION_KEY: version_tag}
                    writer = pa.ipc.new_stream(output, batch.schema.with_metadata(metadata))
                writer.write_batch(batch)
            (writer or pa.ipc.new_stream(output, pa.schema([], {_VERSION_KEY: version_tag}))).close()
            output.flush()
            file.check_unchanged()
            # Mapped before it has its name, so that no other job can evict it first.
            return map_file(Path(output.name))

    def _reserve(self, size: int) -> None:
        """Evict other tables' copies as this one grows. Training needs it whole, so it may exceed the budget."""
        if self._is_within_budget:
            self._is_within_budget = self._budget.reserve(size, lambda path: path.name in self._required_names)
