"""A converter's input files, found by the end of their paths."""

import json
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import psutil

from ocldata.errors import DataError, MissingDataError
from ocldata.sources.codecs import check_size, get_size_limit
from ocldata.sources.directory.alignment import align_mask_ids, read_mask_ids
from ocldata.sources.directory.names import IGNORED_NAMES, find_path_splits

_READ_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError)


@contextmanager
def add_read_context(location: str) -> Iterator[None]:
    """Convert I/O and archive errors into a `DataError` that names `location`."""
    try:
        yield
    except DataError:
        raise
    except _READ_ERRORS as error:
        raise DataError(f"Cannot read {location}: {error}") from error


class InputFile(NamedTuple):
    name: str
    """Its path inside the source directory or inside its archive."""
    location: str
    """Its full location, for messages."""
    open: Callable[[], Any]
    is_archive_member: bool = False
    lock: AbstractContextManager = nullcontext()

    def read(self, minimum_limit: int = 0) -> bytes:
        limit = max(get_size_limit(), minimum_limit)
        with self.lock, add_read_context(self.location), self.open() as stream:
            # `read(n)` allocates n bytes, so start with a small n.
            chunks, size, requested = [], 0, 0
            while size == requested and size <= limit:
                requested += min(max(4 * size, 2**16), 2**24)
                chunks.append(stream.read(requested - size))
                size += len(chunks[-1])
        try:
            check_size(self.location, size, limit)
        except ValueError as error:
            raise DataError(str(error)) from None
        return b"".join(chunks)

    def read_json(self, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
        """One file may annotate a whole dataset, so its size is limited by the memory and not as a sample's is."""
        try:
            return json.loads(self.read(psutil.virtual_memory().total // 4), object_hook=object_hook)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise DataError(f"{self.location} is not valid JSON in UTF-8: {error}") from error

    def read_mask(self, image: bytes, image_location: str) -> np.ndarray:
        """The ids in a PNG as [H,W,1], oriented like the decoded `image`."""
        return align_mask_ids(read_mask_ids(self.read(), "png", self.location), image, image_location)

    def read_names(self) -> list[str]:
        """The distinct whitespace-separated names in a text file, such as a split's list."""
        try:
            return list(dict.fromkeys(self.read().decode("utf-8-sig").split()))
        except UnicodeDecodeError as error:
            raise DataError(f"{self.location} is not UTF-8 text: {error}") from error


def read_split_names(lists: Mapping[str, InputFile]) -> dict[str, list[str]]:
    """The names in the files `lists["train"]` and `lists["val"]`, where those exist. No name may be in both."""
    names = {split: lists[split].read_names() for split in ("train", "val") if split in lists}
    if overlap := {*names.get("train", [])} & {*names.get("val", [])}:
        raise DataError(f"{min(overlap)} is in both {lists['train'].location} and {lists['val'].location}.")
    return names


class FileListing:
    """The files of a source, found by the end of their paths."""

    def __init__(self, files: Iterable[InputFile], location: str) -> None:
        self.entries = sorted(
            (file for file in files if not IGNORED_NAMES.search(file.name)), key=lambda file: file.name
        )
        self.location = location

    def find_files(self, pattern: str) -> dict[Any, InputFile]:
        """Map the groups of `pattern` to the file whose path ends with it. Extracted files take precedence."""
        found: dict[Any, InputFile] = {}
        matcher = re.compile(rf"(?<![^/])(?:{pattern})\Z", re.IGNORECASE)
        for file in self.entries:
            if match := matcher.search(file.location.replace(os.sep, "/")):
                key = match[1] if matcher.groups == 1 else match.groups()
                previous = found.setdefault(key, file)
                if previous is not file and previous.is_archive_member == file.is_archive_member:
                    raise DataError(
                        f"Both {previous.location} and {file.location} match. Point --source at one of them."
                    )
                if not file.is_archive_member:
                    found[key] = file
        return found

    def group_by_split(self, pattern: str, *, allow_unsplit: bool = False) -> dict[str | None, FileListing]:
        """Group the files whose names match `pattern` by split directory. Without such directories the key is None."""
        files = [file for file in self.entries if re.fullmatch(pattern, file.name, re.IGNORECASE | re.DOTALL)]
        splits, groups = find_path_splits(file.name for file in files), dict[str | None, list[InputFile]]()
        for file in files:
            groups.setdefault(splits[file.name], []).append(file)
        if not allow_unsplit and None in groups and len(groups) > 1:
            raise DataError(f"{groups[None][0].location} is in no train, val or test directory, but other files are.")
        return {split: FileListing(group, self.location) for split, group in groups.items()}

    def create_missing_error(self, description: str) -> MissingDataError:
        examples = ", ".join(file.name for file in self.entries[:3]) + (", ..." if len(self.entries) > 3 else "")
        return MissingDataError(f"There is no {description} in {self.location}. It holds {examples or 'nothing'}.")
