"""The option `joins`."""

import os
from typing import Any

from ocldata.errors import ConfigError, MissingDataError, OcldataError
from ocldata.io.locations import TAR_NAME, is_remote
from ocldata.options import DatasetConfig
from ocldata.sources.base import Source, find_column
from ocldata.sources.joins.matching import match_keys
from ocldata.sources.joins.source import JoinedSource
from ocldata.sources.patterns import list_locations
from ocldata.sources.shards import ShardSource
lazy from ocldata.sources.arrow import ArrowSource
lazy from ocldata.sources.arrow.locate import SUFFIXES, locate_tables


def apply_joins[SourceType](source: SourceType, options: DatasetConfig) -> SourceType | Source:
    """Return `source` with the fields of each entry of the validated `options.joins`."""
    if not options.joins:
        return source
    if not isinstance(source, Source):
        raise ConfigError("joins cannot be set on a mixture. Set it on the mixture's datasets.")
    joined: Source = source
    for index, join in enumerate(options.joins):
        try:
            side = _open_side(join["path"], join["key"], options)
            # Row numbers are arbitrary keys, so samples without keys are joined on their field of the same name.
            field = find_column(join["key"], joined.fields)
            column = field if not source.has_keys and field in joined.fields else None
            keyed = source if column is None or column in source.fields else joined
            side_rows = match_keys(keyed, side, required=join["required"], column=column)
            joined = JoinedSource(joined, side, side_rows)
        except OcldataError as error:
            raise type(error)(f"joins.{index}: {error}") from error
    return joined


def _open_side(path: Any, key: str, options: DatasetConfig) -> Source:
    decode, allow_pickle = getattr(options, "decode", None), getattr(options, "allow_pickle", False)
    if _is_table(path):
        return ArrowSource(path, key=key, decode=decode, allow_pickle=allow_pickle)
    if key != "__key__":
        raise ConfigError(f"key cannot be {key!r}: shards are joined by their own keys.")
    return ShardSource(path, decode=decode, allow_pickle=allow_pickle)


def _is_table(path: Any) -> bool:
    """Decide by the first location. Shards take precedence in a directory that has both."""
    location = str(next(iter(list_locations(path)), "")).removeprefix("file://")
    if location.lower().endswith(SUFFIXES):
        return True
    if is_remote(location) or TAR_NAME.search(location):
        return False
    if os.path.isdir(location) and any(map(TAR_NAME.search, os.listdir(location))):  # noqa: PTH112, PTH208
        return False
    try:
        return not any(TAR_NAME.search(file.name) for file in locate_tables(location))
    except MissingDataError:
        return not os.path.exists(location)  # noqa: PTH110 (the table's message says that no file matches)
