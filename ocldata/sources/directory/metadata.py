"""Join `metadata.csv` and `metadata.jsonl` files, whose column `file_name` is relative to the file's directory."""

import logging
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ocldata.errors import ConfigError, DataError
from ocldata.sources.arrow import ArrowSource
from ocldata.sources.base import Source
from ocldata.sources.directory.source import DirectorySource
from ocldata.sources.joins import JoinedSource, match_keys

log = logging.getLogger(__name__)

_KEY = "file_name"


def join_metadata(
    source: DirectorySource,
    paths: Sequence[str],
    *,
    required: bool = True,
    may_be_unlisted: bool = False,
    decode: Mapping[str, Any] | None = None,
) -> Source:
    """Return `source` with the columns of those `paths` that are in or above its files' directories.

    Args:
        source: The samples. If there is a column `label`, it replaces their class directories.
        paths: The absolute paths of metadata files.
        required: Whether a sample without a row raises `DataError`.
        may_be_unlisted: Whether `source` is returned as it is if none of its samples has a row.
        decode: As for `ArrowSource`.
    """
    if not paths:
        return source
    sample_paths = source.paths.get_strings(np.arange(len(source)))
    ancestors = {path.rpartition("/")[0] for path in sample_paths}
    pending = list(ancestors)
    for directory in pending:
        if (parent := directory.rpartition("/")[0]) not in ancestors:
            ancestors.add(parent)
            pending.append(parent)
    if not (paths := [path for path in paths if path.rpartition("/")[0] in ancestors and _has_file_names(path)]):
        return source
    table = ArrowSource(paths, key=_KEY, decode=decode)
    backslash_paths = {path for path in sample_paths if "\\" in path}
    listed_paths = [
        _resolve_file_name(directory, name, backslash_paths)
        for directory, rows in ((str(path.parent), rows) for path, rows in table.get_file_rows())
        for name in table.get_keys(np.arange(rows.start, rows.stop))
    ]
    table_rows = match_keys(
        source,
        table,
        required=False,
        read_keys=source.paths.get_strings,
        read_side_keys=lambda rows: [listed_paths[row] for row in rows.tolist()],
    )
    unlisted = np.flatnonzero(table_rows < 0)
    if may_be_unlisted and len(unlisted) == len(source):
        return source
    if required and len(unlisted):
        raise DataError(
            f"{source.paths[unlisted[0]]} has no row in {paths[0]}{' or the other metadata files' * (len(paths) > 1)}"
            f" ({len(unlisted):,} of {len(source):,} files have none). The first row names {listed_paths[0]}."
            " Set `metadata: optional` to keep such files, or `metadata: off`."
        )
    if "label" in table.fields:
        source.fields, source.class_names = tuple(field for field in source.fields if field != "label"), None
    return JoinedSource(source, table, table_rows)


def _resolve_file_name(directory: str, name: str, backslash_paths: set[str]) -> str:
    """A backslash is a separator, unless `name` as it is written resolves to one of `backslash_paths`."""
    if backslash_paths and (path := posixpath.normpath(posixpath.join(directory, name))) in backslash_paths:
        return path
    return posixpath.normpath(posixpath.join(directory, name.replace("\\", "/")))


def _has_file_names(path: str) -> bool:
    try:
        ArrowSource(path, key=_KEY).close()
    except ConfigError as error:
        log.warning("A metadata file is ignored: %s", error)
        return False
    return True
