"""List the files below a directory."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ocldata.errors import DataError, MissingDataError
from ocldata.sources.directory.names import IGNORED_NAMES


class DirectoryListing(NamedTuple):
    """The files of one directory, unsorted. `prefix` is its relative path: empty, or ending in a slash."""

    prefix: str
    names: list[str]


def walk_directory(root: str) -> Iterator[DirectoryListing]:
    """Yield `root` and its subdirectories, without hidden and system directories. Symbolic links are followed."""
    pending = [("", frozenset[Path]())]
    while pending:
        prefix, ancestors = pending.pop()
        directory, names = Path(root, prefix), []
        if (real_path := directory.resolve()) in ancestors:  # A symbolic link cycle.
            continue
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    if not entry.is_dir():
                        names.append(entry.name)
                    elif not IGNORED_NAMES.search(entry.name):
                        pending.append((f"{prefix}{entry.name}/", ancestors | {real_path}))
        except FileNotFoundError:
            raise MissingDataError(f"The directory {directory} does not exist.") from None
        except OSError as error:
            raise DataError(f"Cannot read {directory}: {error.strerror}.") from None
        yield DirectoryListing(prefix, names)
