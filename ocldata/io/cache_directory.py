"""One subdirectory of the cache, and the disk budget that bounds it."""

import os
import re
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from ocldata.io.storage import create_file_lock, is_locked, read_size_variable, remove_path

# Nothing else is ever deleted: OCLDATA_CACHE may be a directory in which users have their own `downloads`.
_ENTRY_NAME = re.compile(r"([0-9a-f]{16}){1,2}(\.(tar|partial|split|shard))?|scenes-v[0-9]+")
_ATOMIC_WRITE_NAME = re.compile(r"\.(.+?)(\.[0-9a-f]{4,8})?\.partial")

# Measuring a directory is linear in its entries, so a process may use 1/256 of the available bytes without measuring.
_CREDIT_DIVISOR = 256
_credits: dict[tuple[Path, str | None], int] = {}


class CacheEntry(NamedTuple):
    """A file or a directory that is evicted as a whole. `used_at` is its modification time."""

    used_at: float
    size: int
    path: Path


@dataclass(frozen=True)
class CacheDirectory:
    """A directory of entries, each named by 16 or 32 hexadecimal digits.

    An entry with the suffix ".partial" is incomplete. Its writer holds `create_file_lock` on the name that it writes.
    """

    path: Path

    def list_entries(self) -> list[CacheEntry]:
        """All entries, including incomplete ones, least recently used first."""
        entries = []
        for path in self.path.glob("*"):
            if _ENTRY_NAME.fullmatch(_get_target_name(path)):
                with suppress(FileNotFoundError):  # Another job may evict it concurrently.
                    status = path.lstat()
                    entries.append(CacheEntry(status.st_mtime, _measure_size(path, status), path))
        return sorted(entries)

    def remove_entry(self, path: Path) -> bool:
        """Delete an entry unless a running process is still writing it. Returns whether it was deleted."""
        if path.suffix != ".partial":
            remove_path(path)
            return True
        with suppress(Timeout), create_file_lock(path.with_name(_get_target_name(path))).acquire(blocking=False):
            remove_path(path)
            return True
        return False

    def remove_abandoned_entries(self) -> None:
        """Delete the incomplete entries of killed jobs."""
        for path in self.path.glob("*.partial"):
            if _ENTRY_NAME.fullmatch(_get_target_name(path)):
                self.remove_entry(path)


def is_in_use(path: Path) -> bool:
    """Whether a process holds `flock` on this entry or, if it is a directory, on one of its files."""
    return any(map(is_locked, path.glob("[!.]*") if path.is_dir() else [path]))


@dataclass(frozen=True)
class DiskBudget:
    """The size limit of a cache directory, enforced by evicting the least recently used entries.

    Args:
        directory: The directory to bound.
        variable: The environment variable that sets the limit, such as `200G`. The default limit is half of the
            usable space. The disk always keeps 5% of its capacity free, or 10 GiB if that is less.
    """

    directory: CacheDirectory
    variable: str

    def reserve(self, size: int, is_protected: Callable[[Path], bool] = is_in_use) -> bool:
        """Evict unprotected entries until `size` more bytes fit, and return whether they do. Write them next."""
        key = self.directory.path, os.environ.get(self.variable)
        if (credit := _credits.get(key, 0) - size) < 0:
            credit = (self._evict_entries(size, is_protected) - size) // _CREDIT_DIVISOR
        _credits[key] = max(credit, 0)
        return credit >= 0

    def compute_limit(self, used_bytes: int | None = None) -> int:
        """The bytes that the directory may hold. `used_bytes` saves measuring it."""
        if used_bytes is None:
            used_bytes = sum(entry.size for entry in self.directory.list_entries())
        disk = shutil.disk_usage(self.directory.path)
        usable_bytes = used_bytes + disk.free - min(disk.total // 20, 10 * 2**30)
        configured = read_size_variable(self.variable)
        return max(usable_bytes // 2 if configured is None else min(configured, usable_bytes), 0)

    def _evict_entries(self, size: int, is_protected: Callable[[Path], bool]) -> int:
        """Returns the bytes that are available afterwards."""
        entries = self.directory.list_entries()
        used_bytes = sum(entry.size for entry in entries)
        available_bytes = self.compute_limit(used_bytes) - used_bytes
        for entry in entries:
            if available_bytes >= size:
                break
            with suppress(FileNotFoundError):
                is_evictable = entry.path.suffix == ".partial" or not is_protected(entry.path)
                if is_evictable and self.directory.remove_entry(entry.path):
                    available_bytes += entry.size
        return available_bytes


def _get_target_name(path: Path) -> str:
    return match[1] if (match := _ATOMIC_WRITE_NAME.fullmatch(path.name)) else path.name


def _measure_size(path: Path, status: os.stat_result) -> int:
    if stat.S_ISDIR(status.st_mode):
        size = 0
        for child in path.iterdir():
            with suppress(FileNotFoundError):
                size += _measure_size(child, child.lstat())
        return size
    # A complete shard copy may have holes. An incomplete one is sparse because it reserves its final size.
    return min(status.st_size, status.st_blocks * 512) if path.suffix == ".tar" else status.st_size
