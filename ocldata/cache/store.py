"""One cache entry, shared by threads, workers, ranks and jobs.

The file `data` is a log of chunks, each with the records and payloads of some rows. `slots` holds the offset of each
row's record, which is set only after its chunk is complete, so a killed writer leaves only unused bytes.

A chunk is trusted if its header has the entry's current token. The token is replaced after a reboot or an outside
change of `data`, and each chunk's checksum is then verified when it is first read. Both depend on the entry's name, so
another entry's files are never trusted.
"""

import fcntl
import json
import logging
import mmap
import os
import pickle
import secrets
import sys
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import xxhash
from numba import int64

from ocldata.cache.input_files import InputFileLog
from ocldata.cache.records import ALIGNMENT, FieldLayout, Layout, pack_batch, unpack_columns
from ocldata.core.batch import ColumnBatch, group_rows_by_fields
from ocldata.core.jit import kernel, readonly
from ocldata.io.cache_directory import CacheDirectory, DiskBudget
from ocldata.io.storage import atomic_write, create_file_lock

log = logging.getLogger(__name__)

_TOKEN, _BOOT_ID, _DATA_SIZE, _DATA_CTIME, _STATUS_WORDS = range(5)  # The words before the slots.
_CHECKSUM, _SIZE, _LAYOUT, _HEADER_WORDS = 1, 2, 3, ALIGNMENT // 8  # A chunk's header, after its token.
_HEADER_DISTANCE, _ROW, _RESERVED_WORDS = range(3)  # A record's first words.
_ABSENT, _UNVERIFIED, _UNMAPPED, _MIXED = -1, -2, -3, -4
_MAX_IOVECS = 1024
_NO_INDICES = np.empty(0, np.int64)


class FieldStore:
    """Opens or creates an entry.

    Args:
        directory: The entry's directory.
        row_count: The number of rows that it can hold.
        label: Its description for `ocldata cache`.
    """

    def __init__(self, directory: Path, row_count: int, label: str) -> None:
        self.directory, self.row_count, self.label, self._path = directory, row_count, label, directory / "data"
        self._name_hash = _compute_checksum([os.fsencode(directory.name)])
        with create_file_lock(directory.parent / "entries"):
            directory.mkdir(mode=0o700, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._descriptor)
            slots_path, slots_size = directory / "slots", 8 * (_STATUS_WORDS + row_count)
            if not slots_path.exists() or slots_path.stat().st_size != slots_size:
                with atomic_write(directory / "label") as file:
                    file.write(label.encode(errors="backslashreplace"))
                with atomic_write(slots_path) as file:
                    file.write(bytes(slots_size))  # Not sparse: a mapped write to a full disk would be a crash.
            with slots_path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_SH)  # The mapping keeps this lock, which prevents eviction.
                words = np.frombuffer(mmap.mmap(file.fileno(), 0), np.int64)
            self._status, self._slots = words[:_STATUS_WORDS], words[_STATUS_WORDS:]
            if tuple(self._status[_BOOT_ID:]) != self._read_status():
                self._status[:] = secrets.randbits(62) + 1, *self._read_status()
            os.utime(directory)
        self._mapping: tuple[np.ndarray, int] = _NO_INDICES, 0
        self._layouts: dict[int, tuple[Layout, int]] = {}
        self._layout_ids: dict[Layout, int] = {}
        self._budget = DiskBudget(CacheDirectory(directory.parent), "OCLDATA_CACHE_LIMIT")
        self.input_files, self.is_writable = InputFileLog(directory), True

    def __reduce__(self) -> tuple[Any, ...]:
        return FieldStore, (self.directory, self.row_count, self.label)

    def contains_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._slots[rows] != 0

    def has_changed_inputs(self) -> bool:
        """Whether a file that the cached code read has changed. Another process may have removed the entry for that."""
        return not os.fstat(self._descriptor).st_nlink or self.input_files.has_changes()

    def count_rows(self) -> int:
        return int(np.count_nonzero(self._slots))

    def acquire_fill_lock(self) -> AbstractContextManager[Any]:
        """Make the node's other processes wait, so that they read the rows instead of computing them too."""
        return create_file_lock(self.directory / "filling")

    def read_rows(self, rows: np.ndarray, sample_ids: np.ndarray) -> tuple[list[ColumnBatch], np.ndarray]:
        """Return the stored rows, in one batch per layout and labelled with `sample_ids`, and the missing indices."""
        offsets, layout_ids = self._slots[rows], np.empty(len(rows), np.int64)
        if os.lseek(self._descriptor, 0, os.SEEK_END) < self._mapping[0].nbytes:
            self._mapping = _NO_INDICES, 0  # The file was truncated, and reading past its end would raise SIGBUS.
        token, (words, address) = int(self._status[_TOKEN]), self._mapping
        layout_id = _find_layouts(words, offsets, rows, token, layout_ids)
        if layout_id == _MIXED and _UNMAPPED in layout_ids:
            words, address = self._map_data()
            layout_id = _find_layouts(words, offsets, rows, token, layout_ids)
        if layout_id == _MIXED and _UNVERIFIED in layout_ids:
            for offset in offsets[layout_ids == _UNVERIFIED].tolist():
                self._verify_chunk(words, offset - int(words[offset + _HEADER_DISTANCE]), token)
            layout_id = _find_layouts(words, offsets, rows, token, layout_ids)

        def unpack(layout_id: int, offsets: np.ndarray, sample_ids: np.ndarray) -> ColumnBatch:
            layout, word_count = self._layouts[layout_id]
            records = _gather_records(words, offsets, word_count)
            return ColumnBatch(unpack_columns(layout, records, address + 8 * offsets, words), sample_ids)

        if layout_id >= 0 and self._load_layout(layout_id):
            return [unpack(layout_id, offsets, sample_ids)], _NO_INDICES
        batches, is_missing = [], np.ones(len(rows), bool)
        for layout_id in filter(self._load_layout, set(layout_ids[layout_ids >= 0].tolist())):
            is_selected = layout_ids == layout_id
            batches.append(unpack(layout_id, offsets[is_selected], sample_ids[is_selected]))
            is_missing &= ~is_selected
        self._slots[rows[is_missing & (offsets != 0)]] = 0
        return batches, np.flatnonzero(is_missing)

    def write_rows(self, rows: np.ndarray, batch: ColumnBatch) -> None:
        """Store a batch, as far as the disk budget allows. A failure only stops further writes."""
        try:
            for indices, group in group_rows_by_fields(batch):
                if self.is_writable and len(group):
                    self._append_chunk(rows[indices], group)
        except (OSError, TypeError, AttributeError, pickle.PicklingError) as error:
            log.warning("No more samples of %s are cached: %s", self.label, error)
            self.is_writable = False

    def _read_status(self) -> tuple[int, int, int]:
        status = os.fstat(self._descriptor)
        return _get_boot_id() ^ self._name_hash, status.st_size, status.st_ctime_ns

    def _append_chunk(self, rows: np.ndarray, batch: ColumnBatch) -> None:
        layout, records, payloads = pack_batch(batch, _RESERVED_WORDS)
        records[:, _HEADER_DISTANCE] = _HEADER_WORDS + np.arange(len(rows)) * records.shape[1]
        records[:, _ROW] = rows
        header = np.zeros(_HEADER_WORDS, np.int64)
        size = header.nbytes + records.nbytes + sum(map(len, payloads))
        parts: list[Any] = [header.view(np.uint8), records.ravel().view(np.uint8), *payloads, bytes(-size % ALIGNMENT)]
        size += len(parts[-1])
        if (start := self._reserve_bytes(size)) is None:
            self.is_writable = False
            return
        header[[_TOKEN, _SIZE, _LAYOUT]] = self._status[_TOKEN], size // 8, self._save_layout(layout)
        header[_CHECKSUM] = _compute_checksum([header[_SIZE:], *parts[1:]], self._name_hash)
        _write_parts(self._descriptor, parts, start, size)
        self._status[_BOOT_ID:] = self._read_status()
        self._slots[rows] = start // 8 + records[:, _HEADER_DISTANCE]

    def _reserve_bytes(self, size: int) -> int | None:
        """Return the offset of the next `size` bytes of the log, if it may grow."""
        # A new descriptor, because a lock excludes only other descriptors.
        with self._path.open("r+b", buffering=0) as file:
            if not os.path.sameopenfile(file.fileno(), self._descriptor):
                raise OSError("the cache was cleared")
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                start = -(-file.seek(0, os.SEEK_END) // ALIGNMENT) * ALIGNMENT
                if start < self._status[_DATA_SIZE]:  # It was truncated while it was open.
                    self._status[_TOKEN] += 1
                if not self._budget.reserve(size):
                    log.info("The sample cache is full at %d MB. Raise OCLDATA_CACHE_LIMIT.", start // 10**6)
                    return None
                os.pwrite(self._descriptor, b"\0", start + size - 1)  # `truncate` would wait for other writers' pages.
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not release it if a worker was forked meanwhile.
        return start

    def _map_data(self) -> tuple[np.ndarray, int]:
        if size := os.fstat(self._descriptor).st_size // 8 * 8:
            words = np.frombuffer(mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ), np.int64)
            self._mapping = words, words.ctypes.data
        return self._mapping

    def _verify_chunk(self, words: np.ndarray, start: int, token: int) -> None:
        header = words[start : start + _HEADER_WORDS]
        body = words[start:][_SIZE : header[_SIZE]]
        if header[_TOKEN] != token and header[_CHECKSUM] == _compute_checksum([body], self._name_hash):
            os.pwrite(self._descriptor, np.int64(token).tobytes(), 8 * (start + _TOKEN))
            self._status[_BOOT_ID:] = self._read_status()

    def _save_layout(self, layout: Layout) -> int:
        if layout not in self._layout_ids:
            text = json.dumps(layout).encode()
            if not self._load_layout(layout_id := _compute_checksum([text])):
                with atomic_write(self.directory / f"{layout_id}.layout") as file:
                    file.write(text)
            self._layout_ids[layout] = layout_id
        return self._layout_ids[layout]

    def _load_layout(self, layout_id: int) -> bool:
        if layout_id not in self._layouts:
            with suppress(FileNotFoundError):
                if _compute_checksum([text := (self.directory / f"{layout_id}.layout").read_bytes()]) == layout_id:
                    layout = tuple(FieldLayout(*field) for field in json.loads(text))
                    self._layouts[layout_id] = layout, sum(field.word_count for field in layout)
        return layout_id in self._layouts


def _write_parts(descriptor: int, parts: Sequence[Any], start: int, size: int) -> None:
    if sys.platform == "linux" and size > 2**18:
        # Writes to one file are serialized, and mostly wait for page allocation. A read allocates without that lock.
        with suppress(OSError), Path(os.devnull).open("wb", buffering=0) as sink:  # Not every file system supports it.
            os.sendfile(sink.fileno(), descriptor, start, size)
    for first in range(0, len(parts), _MAX_IOVECS):
        group = parts[first : first + _MAX_IOVECS]
        if (written := os.pwritev(descriptor, group, start)) != sum(map(len, group)):
            raise OSError("the disk is full")
        start += written


def _compute_checksum(parts: Sequence[Any], seed: int = 0) -> int:
    digest = xxhash.xxh3_64(seed=seed)
    for part in parts:
        digest.update(part)
    return digest.intdigest() >> 1


@cache
def _get_boot_id() -> int:
    path = Path("/proc/sys/kernel/random/boot_id")
    return _compute_checksum([path.read_bytes() if path.exists() else str(psutil.boot_time()).encode()])


@kernel(int64(readonly(int64), readonly(int64), readonly(int64), int64, int64[::1]))
def _find_layouts(words: np.ndarray, offsets: np.ndarray, rows: np.ndarray, token: int, layout_ids: np.ndarray) -> int:
    """Fill in each record's layout, or why it cannot be read. Return the layout that all share, or `_MIXED`."""
    for index, offset in enumerate(offsets):
        layout_ids[index] = _ABSENT
        if offset <= 0:
            continue
        if offset + _RESERVED_WORDS > len(words):
            layout_ids[index] = _UNMAPPED
        elif words[offset + _ROW] == rows[index] and _HEADER_WORDS <= words[offset + _HEADER_DISTANCE] <= offset:
            header = offset - words[offset + _HEADER_DISTANCE]
            if header + words[header + _SIZE] > len(words):
                layout_ids[index] = _UNMAPPED
            else:
                layout_ids[index] = words[header + _LAYOUT] if words[header + _TOKEN] == token else _UNVERIFIED
    return layout_ids[0] if len(layout_ids) and layout_ids[0] >= 0 and (layout_ids == layout_ids[0]).all() else _MIXED


@kernel(int64[:, ::1](readonly(int64), readonly(int64), int64), holds_gil=True)
def _gather_records(words: np.ndarray, offsets: np.ndarray, word_count: int) -> np.ndarray:
    records = np.empty((len(offsets), word_count), np.int64)
    for index, offset in enumerate(offsets):
        for word in range(word_count):
            records[index, word] = words[offset + _RESERVED_WORDS + word]
    return records
