"""Many small files: their versions and their bytes, from compiled loops that release the GIL."""

import ctypes
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numba import int32, int64, types, uint8

from ocldata.core.jit import kernel, readonly
from ocldata.errors import DataError
from ocldata.io.threads import map_in_daemon_threads
from ocldata.sources.shards.pread import OpenFile, allocate_payloads, read_bytes, read_into
from ocldata.sources.shards.shard import wait_for_timestamp_change
from ocldata.sources.shards.strings import join_terminated

SIZE, _MODIFIED, _CHANGED, _INODE = range(4)  # The columns of a version.
_FILES_PER_TASK = 4096
_MAX_THREADS = 16  # More than the cores: on a cold or remote disk, the calls wait.
_STAT_SECONDS = 2e-6  # Of one call, on a cached inode.

# Unlike `struct stat`, `struct statx` has one layout on all architectures. Without it, Python does the work.
_HAS_STATX = hasattr(ctypes.CDLL(None), "statx")
_AT_FDCWD, _AT_EMPTY_PATH, _STATX_BASIC_STATS = -100, 0x1000, 0x7FF
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK
_statx: Any = types.ExternalFunction("statx", int32(int32, int64, int32, int32, int64))
_open: Any = types.ExternalFunction("open", int32(int64, int32))
_close: Any = types.ExternalFunction("close", int32(int32))


class StringTable:
    """File names or keys in one uint8 array, each followed by a zero byte."""

    def __init__(self, text: np.ndarray) -> None:
        self.text = text

    @classmethod
    def from_strings(cls, strings: Iterable[str]) -> StringTable:
        return cls(np.frombuffer(os.fsencode("\0".join([*strings, ""])), np.uint8))

    @cached_property
    def bounds(self) -> np.ndarray:
        return np.append(0, np.flatnonzero(self.text == 0) + 1)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, row: int) -> str:
        return self.get_strings(np.array([row]))[0]

    def get_strings(self, rows: np.ndarray) -> list[str]:
        joined = join_terminated(self.text, self.bounds[rows], self.bounds[rows + 1] - 1)
        return os.fsdecode(joined.tobytes()).split("\0")[:-1]


class FileSnapshot:
    """Files with the version that each had at one time. Reading never returns the bytes of another version.

    Args:
        paths: The absolute paths.
        has_stable_inodes: Whether inode numbers are part of a version. Network file systems may reassign them.

    Attributes:
        versions: int64 `[files, 4]`: the size, mtime, ctime and inode. All are -1 where there is no file.
    """

    def __init__(self, paths: StringTable, has_stable_inodes: bool) -> None:
        self.paths, self._inode_mask = paths, -int(has_stable_inodes)
        self.versions = self._read_versions()
        # Until then, a second write could keep the version.
        wait_for_timestamp_change(int(self.versions[:, _CHANGED].max(initial=0)))
        self._creation_time = time.monotonic()

    def is_recent(self) -> bool:
        """Return whether the snapshot's age is less than the time that reading all versions again would take."""
        return 0 <= time.monotonic() - self._creation_time < _STAT_SECONDS * len(self.paths)

    def find_changed_rows(self) -> np.ndarray:
        versions = self._read_versions()
        return np.unique(np.flatnonzero(versions != self.versions) // versions.shape[1])

    def check_unchanged(self) -> None:
        if len(rows := self.find_changed_rows()):
            raise self._create_change_error(int(rows[0]))

    def read_files(self, rows: np.ndarray) -> list[bytes]:
        versions = self.versions[rows]
        payloads, addresses = allocate_payloads(versions[:, SIZE])
        if _read_files(self.paths.text, self.paths.bounds[rows], versions, self._inode_mask, addresses):
            return payloads
        return [self.read_file(row) for row in rows.tolist()]  # After a failure, this reports the cause.

    def read_file(self, row: int, max_size: int = 2**62) -> bytes:
        path, expected = self.paths[row], self.versions[row].tolist()
        try:
            file = OpenFile(path)
            data = read_bytes(file.descriptor, size := min(expected[SIZE], max_size), 0)
            version = self._get_version(os.fstat(file.descriptor))
        except FileNotFoundError:
            raise self._create_change_error(row) from None
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None
        if version != expected or len(data) != size:
            raise self._create_change_error(row)
        return data

    def _read_versions(self) -> np.ndarray:
        offsets, versions = self.paths.bounds[:-1], np.full((len(self.paths), 4), -1, np.int64)

        def fill_versions(start: int) -> None:
            rows = slice(start, start + _FILES_PER_TASK)
            _stat_files(self.paths.text, offsets[rows], self._inode_mask, versions[rows])

        list(map_in_daemon_threads(fill_versions, range(0, len(offsets), _FILES_PER_TASK), _MAX_THREADS))
        rows = np.flatnonzero(versions[:, SIZE] < 0)
        for row, path in zip(rows.tolist(), self.paths.get_strings(rows), strict=True):
            try:
                with suppress(FileNotFoundError):
                    versions[row] = self._get_version(os.stat(path))  # noqa: PTH116
            except OSError as error:
                raise DataError(f"Cannot read {path}: {error.strerror}.") from None
        return versions

    def _get_version(self, status: os.stat_result) -> list[int]:
        inode = ctypes.c_int64(status.st_ino & self._inode_mask).value
        times = [ctypes.c_int64(time_ns).value for time_ns in (status.st_mtime_ns, status.st_ctime_ns)]
        return [status.st_size, *times, inode]

    def _create_change_error(self, row: int) -> DataError:
        path = self.paths[row]
        return DataError(
            f"{path} {'changed' if os.path.lexists(path) else 'was removed'} while it was in use. "
            "Create the loader again to read the current files."
        )


@kernel()
def _parse_version(status: np.ndarray, inode_mask: int) -> tuple[int, int, int, int]:
    """Return the version in a `struct statx`, which is viewed as int64."""
    modified = status[14] * 10**9 + (status[15] & 0xFFFFFFFF)
    changed = status[12] * 10**9 + (status[13] & 0xFFFFFFFF)
    return status[5], modified, changed, status[4] & inode_mask


@kernel(types.void(readonly(uint8), readonly(int64), int64, int64[:, ::1]))
def _stat_files(paths: np.ndarray, offsets: np.ndarray, inode_mask: int, versions: np.ndarray) -> None:
    """Fill the rows of `versions` for which `statx` succeeds."""
    if _HAS_STATX:
        status = np.empty(32, np.int64)
        for row in range(len(offsets)):
            if _statx(_AT_FDCWD, paths.ctypes.data + offsets[row], 0, _STATX_BASIC_STATS, status.ctypes.data) == 0:
                for column, value in enumerate(_parse_version(status, inode_mask)):
                    versions[row, column] = value


@kernel(types.boolean(readonly(uint8), readonly(int64), readonly(int64, 2), int64, readonly(int64)))
def _read_files(paths: np.ndarray, offsets: np.ndarray, versions: np.ndarray, inode_mask: int, addresses: Any) -> bool:
    """Read files to their `addresses`. Returns False on an error or on another version."""
    if _HAS_STATX:
        status = np.empty(32, np.int64)
        empty_path = paths.ctypes.data + np.int64(len(paths) - 1)
        for row in range(len(offsets)):
            descriptor, size = _open(paths.ctypes.data + offsets[row], _OPEN_FLAGS), versions[row, SIZE]
            if descriptor < 0:
                return False
            is_valid = read_into(descriptor, addresses[row], size, 0) == size
            is_valid &= _statx(descriptor, empty_path, _AT_EMPTY_PATH, _STATX_BASIC_STATS, status.ctypes.data) == 0
            _close(descriptor)
            for column, value in enumerate(_parse_version(status, inode_mask)):
                is_valid &= versions[row, column] == value
            if not is_valid:
                return False
    return _HAS_STATX
