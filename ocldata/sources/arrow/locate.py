"""Resolution of paths, patterns and directories to existing table files."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ocldata.errors import ConfigError, DataError, MissingDataError
from ocldata.sources.patterns import Locations, expand_path, get_natural_sort_key, list_locations

CODEC_BY_SUFFIX = {"": None, ".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_BINARY_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc", ".parquet", ".pq")
_TEXT_FORMATS = (".csv", ".tsv", ".jsonl", ".ndjson")
TEXT_SUFFIXES = tuple(text_format + compression for text_format in _TEXT_FORMATS for compression in CODEC_BY_SUFFIX)
SUFFIXES = _BINARY_SUFFIXES + TEXT_SUFFIXES


def locate_tables(location: Locations) -> list[Path]:
    patterns = list_locations(location)
    if not patterns or not all(isinstance(pattern, str | os.PathLike) and str(pattern) for pattern in patterns):
        raise ConfigError(f"Tables are given as a path, a pattern or a list of them, not {location!r}.")
    try:
        return [
            file.absolute()
            for pattern in patterns
            for path in _expand_pattern(str(pattern))
            for file in _list_files(path)
        ]
    except PermissionError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _expand_pattern(pattern: str) -> Iterator[Path]:
    pattern = pattern.removeprefix("file://")
    if scheme := re.match(r"\w+://|pipe:", pattern):
        raise ConfigError(f"Tables are mapped from a local disk. Download the {scheme[0]} files and give their path.")
    for path, found in expand_path(pattern):
        if not (matches := found or [path] * path.exists()):
            raise MissingDataError(f"No file matches {path}.")
        # `**` matches directories along with the files in them.
        parents = {parent for match in matches for parent in match.parents}
        yield from (match for match in matches if match not in parents)


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "state.json").is_file():
        return _list_saved_files(path / "state.json")
    if (path / "dataset_dict.json").is_file():
        splits = sorted(str(state.parent) for state in path.glob("*/state.json"))
        raise ConfigError(f"{path} holds a DatasetDict. Give the directory of one split: {', '.join(splits)}.")
    names = sorted((child.name for child in path.iterdir() if child.name[0] not in "._"), key=get_natural_sort_key)
    # A text file beside binary tables describes them, as a manifest or statistics do.
    files = [path / name for name in names if name.lower().endswith(_BINARY_SUFFIXES)]
    if not (files := files or [path / name for name in names if name.lower().endswith(TEXT_SUFFIXES)]):
        raise MissingDataError(
            f"No tables ({', '.join(_BINARY_SUFFIXES + _TEXT_FORMATS)}) in the directory {path}."
            f" For subdirectories, write {path}/**/*.parquet."
        )
    return [file for child in files for file in _list_files(child)]  # Spark's "name.parquet" is a directory.


def _list_saved_files(state_path: Path) -> list[Path]:
    """The files of a `save_to_disk` directory, in order. Its other files are caches of `map` and `shuffle`."""
    try:
        state = json.loads(state_path.read_bytes())
        files = [state_path.parent / entry["filename"] for entry in state["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{state_path} is not a valid save_to_disk state: {error!r}.") from error
    if state.get("_indices_data_files"):
        raise DataError(f"{state_path.parent} has an indices mapping. Load it with datasets and save it again.")
    for file in files:
        if not file.is_file():
            raise MissingDataError(f"{file} does not exist, but {state_path.name} lists it.")
    return files
