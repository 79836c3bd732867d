"""A Hugging Face `Dataset`, read by column from its Arrow table."""

import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from ocldata.core.batch import ColumnBatch
from ocldata.errors import DataError
from ocldata.sources.arrow import ArrowSource
from ocldata.sources.arrow.files import TableFile

_PLAIN_FEATURES = ("ClassLabel", "Array2D", "Array3D", "Array4D", "Array5D")
_PLAIN_DTYPES = ("bool", "int", "uint", "float", "double", "string", "large_string", "binary", "large_binary")


def _is_dataset(dataset: Any) -> bool:
    return type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None)


def is_columnar(dataset: Any) -> bool:
    """Whether `dataset` is a Hugging Face `Dataset` whose items are the values in its table."""
    if not _is_dataset(dataset) or dataset.format["type"] is not None or "__key__" in dataset.features:
        return False
    return all(_is_stored(dataset.features[name], dataset.data.column(name)) for name in _list_columns(dataset))


def is_stored_column(dataset: Any, name: str) -> bool:
    """Whether `dataset` is a Hugging Face `Dataset` that takes the field `name` from its table without a transform."""
    return _is_dataset(dataset) and dataset.format["type"] != "custom" and name in dataset.features


def compute_selection_digest(dataset: Any) -> bytes:
    """Identify which rows a Hugging Face `Dataset` has, in which order. Empty for other datasets.

    A contiguous `select` slices the table and records no indices, so the first and the last row are included.
    """
    if not _is_dataset(dataset) or not (row_count := dataset.data.num_rows):
        return b""
    names = [name for name, feature in dataset.features.items() if _is_stored(feature)]  # Media may hold paths.
    ends = [dataset.data.table.select(names).slice(row, 1) for row in (0, row_count - 1)]
    digest = xxhash.xxh64(ascii([column.to_pylist() for end in ends for column in end.columns]).encode())
    digest.update(b"" if dataset._indices is None else dataset._indices.column(0).to_numpy().tobytes())
    return digest.digest()


def _list_columns(dataset: Any) -> list[str]:
    selected = dataset.format["columns"]
    return [name for name in dataset.column_names if name in selected or dataset.format["output_all_columns"]]


def _is_stored(feature: Any, column: Any = None) -> bool:
    if isinstance(feature, dict):
        return all(map(_is_stored, feature.values()))
    kind = type(feature).__name__
    if kind == "Image" and column is not None:  # Without bytes, it is a path.
        return feature.decode and feature.mode is None and not column.flatten()[0].null_count
    if kind in ("List", "LargeList"):
        return _is_stored(feature.feature)
    return kind in _PLAIN_FEATURES or (kind == "Value" and feature.dtype.startswith(_PLAIN_DTYPES))


class HuggingFaceSource(ArrowSource):
    """Row i is `dataset[i]`, with the types of an Arrow table.

    Args:
        dataset: A `Dataset` for which `is_columnar` is true.
        name: The option that holds it, for messages.
        decode, allow_pickle: As for `ArrowSource`.
    """

    def __init__(
        self, dataset: Any, name: str, *, decode: Mapping[str, str] | None = None, allow_pickle: bool = False
    ) -> None:
        self._table, self._columns, self._name = dataset.data, _list_columns(dataset), name
        # `select`, `shuffle` and `filter` leave the table as it is. No public attribute has their mapping.
        self._table_rows = None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype(np.int64)
        versions = [TableFile.from_path(Path(file["filename"])).version_tag for file in dataset.cache_files]
        self._files = [SimpleNamespace(path=name, version_tag=[dataset._fingerprint, versions])]  # type: ignore[list-item]
        self._key, self._selection_digest = "__key__", compute_selection_digest(dataset)
        self._inspect_tables(name, None, decode or {}, allow_pickle)
        # A fingerprint hashes the functions given to `map`, not their results, so only files identify the values.
        blocks = [block for row in getattr(self._table, "blocks", [[self._table]]) for block in row]
        if not all(type(block).__name__ == "MemoryMappedTable" for block in blocks):
            self.identity = self.version = None

    def __len__(self) -> int:
        return self._table.num_rows if self._table_rows is None else len(self._table_rows)

    def read_rows(self, rows: np.ndarray, fields: tuple[str, ...]) -> ColumnBatch:
        if self._table_rows is None:
            return super().read_rows(rows, fields)
        try:
            columns = super().read_rows(self._table_rows[rows], fields).columns
        except DataError as error:  # Its message has the row in the table, so find the index.
            for row in rows[:, None] if len(rows) > 1 else ():
                self.read_rows(row, fields)
            cause = str(error).removeprefix(f"{self.describe_row(self._table_rows[rows[0]])}, ")
            raise type(error)(f"{self.describe_row(rows[0])}, {cause}") from None
        return ColumnBatch(columns | {"__key__": list(map(str, rows.tolist()))}, rows)

    def get_key_array(self, column: str | None = None, rows: np.ndarray | None = None) -> Any:
        return super().get_key_array(column, self._table_rows if column else None)

    def describe_row(self, row: int) -> str:
        return f"{self._name} (Dataset), index {row}"

    def get_signature(self) -> str:
        return xxhash.xxh64_hexdigest(ascii(self.fields).encode() + self._selection_digest)

    def is_outdated(self) -> bool:
        return False

    def _get_tables(self) -> list[list[Any]]:
        if (tables := self._mapped_tables) is None:
            tables = self._mapped_tables = [list(filter(len, self._table.table.select(self._columns).to_batches()))]
        return tables
