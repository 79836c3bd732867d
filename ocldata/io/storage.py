"""Local files that processes share: private directories, locks, atomic writes and removal."""

import fcntl
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from ocldata.core.cache_root import get_cache_root
from ocldata.errors import ConfigError

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def get_cache_directory(kind: str, root: Path | None = None) -> Path:
    """The directory for one kind of cache entry, which only its owner can enter."""
    directory = (root or get_cache_root()) / kind
    try:
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot create {directory}: {error.strerror}. Set OCLDATA_CACHE to a writable directory."
        ) from error
    return directory


def create_file_lock(path: Path) -> FileLock:
    """A lock among threads and processes on building `path`. The system releases it if the holder dies."""
    return FileLock(path.with_name(f".{path.name}.lock"), mode=0o600)


@contextmanager
def atomic_write(path: Path, mode: int = 0o600) -> Iterator[IO[bytes]]:
    """Write a file that appears complete or not at all."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def is_locked(path: Path) -> bool:
    """Whether a process has `flock`ed this file, as readers do to keep an entry from being evicted."""
    try:
        with path.open("r+b") as file:  # NFS gives an exclusive lock to writers only.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def remove_path(path: Path) -> None:
    """Delete an entry. Open and mapped files stay readable."""
    if path.is_dir():
        with suppress(FileNotFoundError), tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as trash:
            path.rename(Path(trash) / path.name)
    else:
        path.unlink(missing_ok=True)


def read_size_variable(variable: str) -> int | None:
    """The bytes that an environment variable gives as 500M or 20G, if it is set."""
    if not (text := os.environ.get(variable)):
        return None
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT]?)(?:I?B)?\s*", text.upper())):
        raise ConfigError(f"{variable}={text!r} is not a size. Write it like 500M or 20G.")
    return int(float(match[1]) * _UNITS[match[2]])
