"""A compiled parser for the headers of a tar (ustar, GNU or PAX).

`tarfile` takes 30 us for an entry, and takes a truncated or damaged header for the end of the archive.
"""

import numpy as np
from numba import boolean, int64, types, uint8

from ocldata.core.jit import OUTPUT_BYTES, kernel, readonly
from ocldata.sources.shards.pread import read_into

BLOCK = 512
FILE, HARD_LINK, SYMBOLIC_LINK, OTHER = range(4)
KIND, OFFSET, SIZE, NAME_SIZE, TARGET_SIZE, ARCHIVE = range(6)  # ARCHIVE: where it starts, in a file of several.

MAX_NAME = 2**16
MAX_EXTENDED_HEADER = 2**22
_MIN_WINDOW, _MAX_WINDOW = 2**12, 2**17
_RECORD = 20  # The blocks to a multiple of which `tar` and `tarfile` pad an archive.
_MAX_PADDING = 2**12 + 2  # More zero blocks at the end are space that a download reserved and never filled.

END, MORE, TRUNCATED, DAMAGED, UNREADABLE, SPARSE, TOO_LONG = range(7)
_PATH, _LINKPATH, _SIZE, _GNU_SPARSE, _USTAR = (
    np.frombuffer(word, np.uint8) for word in (b"path=", b"linkpath=", b"size=", b"GNU.sparse.", b"ustar\0")
)
Bytes = readonly(uint8)


@kernel(boolean(Bytes, int64, int64, Bytes))
def _starts_with(data: np.ndarray, start: int, end: int, word: np.ndarray) -> bool:
    if end - start < len(word):
        return False
    for index in range(len(word)):  # noqa: SIM110
        if data[start + index] != word[index]:
            return False
    return True


@kernel(int64(Bytes, int64, int64, int64))
def _parse_digits(data: np.ndarray, start: int, end: int, base: int) -> int:
    """A number padded with spaces and ended by a space or a zero byte, or -1."""
    while start < end and data[start] == 32:
        start += 1
    value = 0
    while start < end and data[start] != 0 and data[start] != 32:
        digit = int(data[start]) - 48
        if not 0 <= digit < base or value >= 2**56:
            return -1
        value = value * base + digit
        start += 1
    return value


@kernel(int64(Bytes, int64))
def _parse_size_field(data: np.ndarray, start: int) -> int:
    if data[start] != 0x80:
        return _parse_digits(data, start, start + 12, 8)
    value = 0  # GNU writes sizes from 8 GiB in base 256.
    for index in range(start + 1, start + 12):
        if value >= 2**52:
            return -1
        value = value * 256 + data[index]
    return value


@kernel(int64(Bytes, int64))
def _sum_block(data: np.ndarray, start: int) -> int:
    total = np.uint32(0)
    for index in range(BLOCK):
        total = np.uint32(total + data[np.uint64(start + index)])  # An unsigned index lets this vectorize.
    return int(total)


@kernel(boolean(Bytes, int64, int64))
def _is_checksum_valid(data: np.ndarray, start: int, total: int) -> bool:
    for index in range(start + 148, start + 156):
        total += 32 - int(data[index])
    stored = _parse_digits(data, start + 148, start + 156, 8)
    if stored == total:
        return True
    for index in range(BLOCK):  # Some old writers summed signed bytes.
        if data[start + index] > 127 and not 148 <= index < 156:
            total -= 256
    return stored == total and stored >= 0


@kernel(int64(Bytes, int64, int64, uint8[::1], int64))
def _copy_text(data: np.ndarray, start: int, end: int, out: np.ndarray, out_offset: int) -> int:
    """Copy up to the first zero byte, and return the length."""
    for length in range(end - start):
        if data[start + length] == 0:
            return length
        out[out_offset + length] = data[start + length]
    return end - start


@kernel(types.UniTuple(int64, 6)(Bytes, int64, int64))
def _parse_pax_records(data: np.ndarray, start: int, end: int) -> tuple[int, int, int, int, int, int]:
    """A status, the bounds of the path and of the link target, and the size (or -1) from "LENGTH KEY=VALUE\\n"s."""
    path_start = path_end = target_start = target_end = 0
    size = -1
    while start < end and data[start] != 0:
        key, length = start, 0
        while key < end and 48 <= data[key] <= 57 and length <= end:
            length = length * 10 + data[key] - 48
            key += 1
        last = start + length - 1
        if not key + 1 < last < end or data[key] != 32 or data[last] != 10:
            return DAMAGED, 0, 0, 0, 0, 0
        key += 1
        if _starts_with(data, key, last, _PATH):
            path_start, path_end = key + len(_PATH), last
        elif _starts_with(data, key, last, _LINKPATH):
            target_start, target_end = key + len(_LINKPATH), last
        elif _starts_with(data, key, last, _SIZE):
            size = _parse_digits(data, key + len(_SIZE), last, 10)
            if size < 0:
                return DAMAGED, 0, 0, 0, 0, 0
        elif _starts_with(data, key, last, _GNU_SPARSE):
            return SPARSE, 0, 0, 0, 0, 0
        start = last + 1
    return MORE, path_start, path_end, target_start, target_end, size


@kernel(types.UniTuple(int64, 3)(int64, int64, int64, int64, int64, int64))
def _slide_window(
    descriptor: int, address: int, position: int, needed: int, end: int, span: int
) -> tuple[int, int, int]:
    """Move the window to `position`. It widens over small members, and narrows after a jump over a big one."""
    span = _MIN_WINDOW if position - end > 2 * _MIN_WINDOW else min(2 * span, _MAX_WINDOW)
    return position, position + read_into(descriptor, address, max(span, needed), position), span


@kernel(types.UniTuple(int64, 4)(int64, int64, int64, int64[::1], OUTPUT_BYTES, int64[:, ::1], OUTPUT_BYTES))
def parse_headers(
    descriptor: int,
    file_size: int,
    position: int,
    archive_start: np.ndarray,
    window_bytes: np.ndarray,
    table: np.ndarray,
    text_bytes: np.ndarray,
) -> tuple[int, int, int, int]:
    """Fill `table` and `text` from `position` on. Returns a status, the position, and how much of each was filled."""
    window, text = window_bytes.view(np.uint8), text_bytes.view(np.uint8)
    address = np.int64(window.ctypes.data)
    window_start, window_end, span = 0, 0, _MIN_WINDOW
    count = used = zero_blocks = 0
    # What extended headers said of the next entry. Its link target is stored after the space for its name.
    extended, name_size, target_size, extended_size = False, 0, 0, -1
    while position + BLOCK <= file_size:
        if position + BLOCK > window_end:
            window_start, window_end, span = _slide_window(descriptor, address, position, BLOCK, window_end, span)
            if position + BLOCK > window_end:
                return UNREADABLE, position, count, used
        header = position - window_start
        total = _sum_block(window, header)
        if total == 0 and not extended:
            zero_blocks += 1
            position += BLOCK
            if zero_blocks > _MAX_PADDING:
                return DAMAGED, position - zero_blocks * BLOCK, count, used
            continue
        size = _parse_size_field(window, header + 124)
        if zero_blocks:
            # Another archive may follow two zero blocks and their padding. Any other run is members that were wiped.
            padded = (position - archive_start[0]) // BLOCK % _RECORD == 0
            if zero_blocks == 1 or not (padded or zero_blocks % _RECORD == 2):
                return DAMAGED, position - zero_blocks * BLOCK, count, used
            archive_start[0], zero_blocks = position, 0
        if size < 0 or not _is_checksum_valid(window, header, total):
            return DAMAGED, position, count, used
        flag = window[header + 156]
        if flag == ord("S") or flag == ord("M"):
            return SPARSE, position, count, used

        if flag == ord("x") or flag == ord("X") or flag == ord("L") or flag == ord("K"):
            if size > MAX_EXTENDED_HEADER:
                return TOO_LONG, position, count, used
            if position + BLOCK + size > file_size:
                return TRUNCATED, position, count, used
            if position + BLOCK + size > window_end:
                window_start, window_end, span = _slide_window(
                    descriptor, address, position, BLOCK + size, window_end, span
                )
                if position + BLOCK + size > window_end:
                    return UNREADABLE, position, count, used
            body = position - window_start + BLOCK
            name_start = name_end = target_start = target_end = 0
            if flag == ord("L"):
                name_start, name_end = body, body + size
            elif flag == ord("K"):
                target_start, target_end = body, body + size
            else:
                status, name_start, name_end, target_start, target_end, pax_size = _parse_pax_records(
                    window, body, body + size
                )
                if status != MORE:
                    return status, position, count, used
                extended_size = max(pax_size, extended_size)
            if max(name_end - name_start, target_end - target_start) > MAX_NAME:
                return TOO_LONG, position, count, used
            if name_end > name_start:
                name_size = _copy_text(window, name_start, name_end, text, used)
            if target_end > target_start:
                target_size = _copy_text(window, target_start, target_end, text, used + MAX_NAME)
            extended = True
        elif flag != ord("g"):
            if extended_size >= 0:
                size = extended_size
            if ord("1") <= flag <= ord("6"):  # Links, devices and directories have no body, whatever their size says.
                size = 0
            if name_size == 0:
                if window[header + 345] != 0 and _starts_with(window, header + 257, header + 263, _USTAR):
                    name_size = _copy_text(window, header + 345, header + 500, text, used) + 1
                    text[used + name_size - 1] = ord("/")
                name_size += _copy_text(window, header, header + 100, text, used + name_size)
            kind = OTHER if ord("3") <= flag <= ord("6") or flag == ord("D") or flag == ord("V") else FILE
            if flag == ord("1") or flag == ord("2"):
                kind = HARD_LINK if flag == ord("1") else SYMBOLIC_LINK
                if target_size:
                    _copy_text(text, used + MAX_NAME, used + MAX_NAME + target_size, text, used + name_size)
                else:
                    target_size = _copy_text(window, header + 157, header + 257, text, used + name_size)
            else:
                target_size = 0
            table[count, KIND], table[count, OFFSET], table[count, SIZE] = kind, position + BLOCK, size
            table[count, NAME_SIZE], table[count, TARGET_SIZE] = name_size, target_size
            table[count, ARCHIVE] = archive_start[0]
            count += 1
            used += name_size + target_size
            extended, name_size, target_size, extended_size = False, 0, 0, -1
        position += BLOCK + (size + BLOCK - 1) // BLOCK * BLOCK
        if not extended and (count == len(table) or used + 2 * MAX_NAME > len(text)):
            return MORE, position, count, used
    return (END if position == file_size and zero_blocks >= 2 else TRUNCATED), position, count, used
