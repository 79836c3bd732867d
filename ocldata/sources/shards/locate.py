"""Resolve paths, patterns, directories, URLs and commands to a list of existing shards."""

import os
import shlex
import stat
from collections.abc import Iterable
from itertools import chain, groupby
from pathlib import Path

from ocldata.errors import ConfigError, DataError, MissingDataError
from ocldata.io.locations import is_remote
from ocldata.sources.patterns import Locations, expand_path, list_locations
from ocldata.sources.shards.index import PUBLISHED_SUFFIX
from ocldata.sources.shards.listing import find_remote_shards
from ocldata.sources.shards.names import select_tar_names
from ocldata.sources.shards.shard import Shard, get_file_version_tag


def locate_shards(locations: Locations) -> list[Shard]:
    given = list_locations(locations)
    if not all(isinstance(pattern, str | os.PathLike) for pattern in given):
        raise ConfigError("Shards are given as a path, a pattern or a URL, or as a list of them.")
    if not given or not all(given):
        raise MissingDataError("The location of the shards is empty.")
    shards: list[Shard] = []
    for remote, patterns in groupby((os.fspath(pattern).removeprefix("file://") for pattern in given), is_remote):
        shards += (find_remote_shards if remote else _find_local_shards)(patterns)
    return shards


def _find_local_shards(patterns: Iterable[str]) -> list[Shard]:
    shards = []
    for path, found in chain.from_iterable(map(expand_path, patterns)):
        matches = [path] if found is None else [match for match in found if not match.name.endswith(PUBLISHED_SUFFIX)]
        if not matches:
            raise MissingDataError(f"No shard matches {path}.")
        files = [match for match in matches if not match.is_dir()]
        shards += [shard for match in files or matches for shard in _list_shards(match)]
    return shards


def _list_shards(path: Path) -> list[Shard]:
    try:
        status = path.stat()
        children = [child.name for child in path.iterdir()] if stat.S_ISDIR(status.st_mode) else None
    except FileNotFoundError, NotADirectoryError:
        raise MissingDataError(f"Shard {path} does not exist.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    if children is not None:
        return [shard for name in select_tar_names(children, str(path)) for shard in _list_shards(path / name)]
    if not stat.S_ISREG(status.st_mode):
        command = shlex.quote(f"pipe:cat {shlex.quote(str(path))}")
        raise DataError(f"Shard {path} is not a regular file. Give a stream as a command: {command}.")
    return [Shard(str(path.absolute()), str(path), status.st_size, get_file_version_tag(status))]
