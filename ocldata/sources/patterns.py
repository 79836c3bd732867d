"""Brace patterns and globs, as shards and tables are given."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

Locations = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def list_locations(locations: Any) -> list[Any]:
    return list(locations) if isinstance(locations, Iterable) and not isinstance(locations, str) else [locations]


def expand_braces(pattern: str) -> list[str]:
    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError:  # Unbalanced braces are part of the name.
        return [pattern]


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def expand_path(pattern: str) -> Iterator[tuple[Path, list[Path] | None]]:
    """Each alternative of a local brace pattern, with what it matches in natural order, or None if it is no glob."""
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path's raises on an unknown user)
    # An existing path is literal, even with brackets or braces in its name.
    root = next((part for part in (path, *path.parents) if os.path.lexists(part)), Path())
    for rest in expand_braces(str(path.relative_to(root))):
        if os.path.lexists(root / rest) or not glob.has_magic(rest):
            yield root / rest, None
        else:
            found = glob.glob(rest, root_dir=root, recursive=True)  # noqa: PTH207 (Path's matches hidden files)
            yield root / rest, [root / name for name in sorted(found, key=get_natural_sort_key)]
