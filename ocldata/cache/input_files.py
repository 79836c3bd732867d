"""The files that cached code has read, so that an entry is discarded when one of them changes."""

import json
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

_LOG_NAME = "input_files"
_IGNORED_PREFIXES, _IGNORED_SUFFIXES = ("/proc/", "/sys/", "/dev/"), (".py", ".pyc")

_opened_files: ContextVar[dict[str, str] | None] = ContextVar("opened_files", default=None)


class InputFileLog:
    """An append-only list of paths, each with its version at the time that it was read.

    Args:
        directory: The directory of the cache entry.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / _LOG_NAME
        self._written_lines: set[str] = set()

    @contextmanager
    def record_reads(self) -> Iterator[None]:
        """Log the files that this thread opens for reading through Python."""
        _install_hook()
        opened: dict[str, str] = {}
        with _opened_files.set(opened):
            yield
        if lines := {json.dumps(item) + "\n" for item in opened.items()} - self._written_lines:
            with suppress(OSError), self._path.open("ab", buffering=0) as file:  # One write, which is atomic.
                file.write("".join(lines).encode())
                self._written_lines |= lines

    def has_changes(self) -> bool:
        try:
            entries = map(json.loads, set(self._path.read_bytes().splitlines()))
            return any(_get_version(path) != version for path, version in entries)
        except FileNotFoundError:
            return False
        except ValueError:  # The log is damaged.
            return True


@cache
def _install_hook() -> None:
    sys.addaudithook(_record_open)


def _record_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (opened := _opened_files.get()) is None:
        return
    file, _, flags = arguments
    if not isinstance(file, int) and flags & os.O_ACCMODE == os.O_RDONLY:
        path = os.fsdecode(Path(os.fsdecode(file)).absolute())
        if not path.startswith(_IGNORED_PREFIXES) and not path.endswith(_IGNORED_SUFFIXES):
            opened.setdefault(path, _get_version(path))


def _get_version(path: str) -> str:
    try:
        status = Path(path).stat()
    except OSError, ValueError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}" if stat.S_ISREG(status.st_mode) else "other"
