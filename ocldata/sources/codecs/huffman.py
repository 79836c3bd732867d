"""Cut a rectangle of MCUs (minimum coded units) out of a baseline JPEG scan, without decoding its coefficients.

Skipping a block needs only the lengths of its codes, so one table lookup skips several. The kept blocks are copied
bit for bit. Only the first DC difference of each row and component changes, since its predecessor is gone.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, uint8, uint64, void
from numba.extending import intrinsic

from ocldata.core.jit import OUTPUT_BYTES, kernel, readonly

_LOOKUP_BITS = 11
_END_OF_BLOCK = 64  # As an advance of the coefficient index.
_DC_CATEGORIES = 12
_PADDING = 512  # Longer than any block, so that the end of the scan is checked once per block.
# A table's row: the lookup of short codes, then per code length the next unused code and the offset of its symbols.
_LIMITS, _OFFSETS, _DEFINITION, _TABLE_SIZE = ((1 << _LOOKUP_BITS) + offset for offset in (0, 17, 34, 35))
_TABLE_COUNT, _FIRST_AC_TABLE = 8, 4
_WORD = ir.IntType(64)
_BYTES, _MATRIX = readonly(uint8), readonly(int64, 2)

MAX_TABLE_BYTES = 4 * (21 + 256 + _DC_CATEGORIES)
"""The most that `crop_scan` adds to the header."""


def _define_load(_typing_context: Any, _address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bswap(builder.load(builder.inttoptr(arguments[0], _WORD.as_pointer()), align=1))

    return uint64(uint64), generate


def _define_store(_typing_context: Any, _address: Any, _word: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        builder.store(builder.bswap(arguments[1]), builder.inttoptr(arguments[0], _WORD.as_pointer()), align=1)

    return void(uint64, uint64), generate


_load_big_endian: Any = intrinsic(_define_load)
_store_big_endian: Any = intrinsic(_define_store)


@kernel()
def _convert_stuffing(source: np.ndarray, target: np.ndarray, adds_stuffing: bool) -> int:
    """Add or remove the zero after each 0xFF. Return the number of bytes written, or -1 at a marker."""
    read = written = 0
    while read < len(source):
        if read + 8 <= len(source):
            word = _load_big_endian(source.ctypes.data + uint64(read))
            if not (~word - uint64(0x0101010101010101)) & word & uint64(0x8080808080808080):  # No byte is 0xFF.
                _store_big_endian(target.ctypes.data + uint64(written), word)
                read, written = read + 8, written + 8
                continue
        while read < len(source):
            target[written] = source[read]
            read, written = read + 1, written + 1
            if source[read - 1] == 0xFF:
                if adds_stuffing:
                    target[written], written = 0, written + 1
                elif read == len(source) or source[read]:
                    return -1
                else:
                    read += 1
                break
    return written


@kernel()
def _parse_tables(data: np.ndarray, spans: np.ndarray, tables: np.ndarray) -> bool:
    """Fill `tables` from the DHT segments at `spans`. A lookup holds a code's length << 8 | its symbol, or 0."""
    for span in spans:
        start, stop = span[0], min(span[1], len(data))
        while start < stop:
            end = start + 17 + int64(data[start + 1 : start + 17].sum())
            if end > min(stop, start + 17 + 256) or data[start] & 0xEC:
                return False
            table, code, symbol = tables[(data[start] >> 2 | data[start]) & 7], 0, start + 17
            table[:_LIMITS], table[_DEFINITION] = 0, start
            for length in range(1, 17):
                count, shift = int64(data[start + length]), _LOOKUP_BITS - length
                if code + count >= 1 << length:
                    return False
                for index in range(count if shift >= 0 else 0):
                    table[code + index << shift : code + index + 1 << shift] = length << 8 | data[symbol + index]
                table[_LIMITS + length], table[_OFFSETS + length] = code + count, symbol - code
                code, symbol = code + count << 1, symbol + count
            start = end
    return True


@kernel()
def _group_codes(table: np.ndarray, groups: np.ndarray) -> None:
    """For each lookup index, sum up the AC codes that end within it: bits | advance << 8 | all but the last << 16."""
    for index in range(_LIMITS):
        bit_count = advance = previous = 0
        while bit_count < _LOOKUP_BITS and advance < _END_OF_BLOCK:
            entry = table[index << bit_count & _LIMITS - 1]
            if not entry or bit_count + (entry >> 8) > _LOOKUP_BITS:
                break
            bit_count, previous, advance = bit_count + (entry >> 8) + (entry & 15), advance, advance + _count_run(entry)
        groups[index] = bit_count | advance << 8 | (previous if bit_count else _END_OF_BLOCK) << 16


@kernel()
def _count_run(entry: int) -> int:
    return (entry >> 4 & 15) + 1 if entry & 15 or entry & 0xF0 == 0xF0 else _END_OF_BLOCK


@kernel(is_inner=True)
def _decode_code(bits: np.uint64, tables: np.ndarray, index: int, data: np.ndarray) -> int:
    """Return the length << 8 | the symbol of the code at the top of `bits`, or 0 if it is invalid."""
    entry = int64(tables[index, bits >> uint64(64 - _LOOKUP_BITS)])
    for length in range(_LOOKUP_BITS + 1, 0 if entry else 17):
        code = int64(bits >> uint64(64 - length))
        if code < tables[index, _LIMITS + length]:
            return length << 8 | data[tables[index, _OFFSETS + length] + code]
    return entry


@kernel()
def _peek_bits(address: np.uint64, position: int) -> np.uint64:
    """Return the 57 or more bits from bit `position` on."""
    return _load_big_endian(address + uint64(position >> 3)) << uint64(position & 7)


@kernel(is_inner=True)
def _append_bits(target: np.ndarray, position: int, bits: np.uint64, count: int) -> int:
    """Write the top `count` of `bits`, from 1 to 56, and then zeros. Return the next position."""
    bits = bits >> uint64(64 - count) << uint64(64 - count - (position & 7))
    _store_big_endian(target.ctypes.data + uint64(position >> 3), uint64(target[position >> 3]) << uint64(56) | bits)
    return position + count


@kernel(is_inner=True)
def _copy_bits(target: np.ndarray, position: int, source: np.ndarray, start: int, stop: int) -> int:
    for first in range(start, stop, 56):
        position = _append_bits(target, position, _peek_bits(source.ctypes.data, first), min(stop - first, 56))
    return position


@kernel()
def _crop_blocks(data: Any, scan: Any, tables: Any, blocks: Any, grid: Any, window: Any, target: Any) -> int:
    """Write the bits of the MCUs in `window` to `target`. Return their number, or -1 if `scan` is invalid."""
    groups = np.empty((_TABLE_COUNT, _LIMITS), np.uint32)
    for index in range(_FIRST_AC_TABLE, _TABLE_COUNT):
        if tables[index, _DEFINITION]:
            _group_codes(tables[index], groups[index])
    top, left, bottom, right = window
    dc_values, written_dc_values = np.zeros(4, np.int64), np.zeros(4, np.int64)
    address, scan_bits, position, written, copied = scan.ctypes.data, 8 * (len(scan) - _PADDING), 0, 0, 0
    for row in range(grid[0]):  # Below the window too: whether a file is valid must not depend on its crop.
        first_column, last_column = (left, right - 1) if top <= row < bottom else (-1, -1)
        for column in range(grid[1]):
            for block in range(len(blocks)):
                component, dc_table, ac_table = blocks[block, 0], blocks[block, 1], blocks[block, 2]
                bits = _peek_bits(address, position)
                entry = _decode_code(bits, tables, dc_table, data)
                length, size = entry >> 8, entry & 255
                if not entry or size >= _DC_CATEGORIES or position > scan_bits:
                    return -1
                value = int64(bits << uint64(length) >> uint64(1) >> uint64(63 - size))
                # The lower half of a category is negative. A branch here would be mispredicted every other time.
                dc_values[component] += value + (2 * value - (1 << size) >> 63 & 1 - (1 << size))
                if column == first_column and (not block or blocks[block - 1, 0] != component):
                    written = _copy_bits(target, written, scan, copied if block else position, position)
                    difference, new_size = dc_values[component] - written_dc_values[component], 0
                    while abs(difference) >> new_size:
                        new_size += 1
                    if new_size >= _DC_CATEGORIES:
                        return -1
                    code = (tables[dc_table, _LIMITS + 16] + new_size) << new_size
                    code |= difference - (difference < 0) & (1 << new_size) - 1
                    written = _append_bits(target, written, uint64(code) << uint64(48 - new_size), 16 + new_size)
                    copied = position + length + size
                position += length + size
                bits, coefficient = bits << uint64(length + size), 1
                while coefficient < 64:
                    group = int64(groups[uint64(ac_table), bits >> uint64(64 - _LOOKUP_BITS)])
                    if coefficient + (group >> 16) >= 64:  # A long code, or the block ends within the group.
                        entry = _decode_code(bits, tables, ac_table, data)
                        if not entry:
                            return -1
                        group = (entry >> 8) + (entry & 15) | _count_run(entry) << 8
                    # The refill does not depend on this group, so its load overlaps with the lookup.
                    bits = _peek_bits(address, position) << uint64(group & 63)
                    position, coefficient = position + (group & 63), coefficient + (group >> 8 & 255)
            if column == last_column:
                written = _copy_bits(target, written, scan, copied, position)
                for component in range(4):
                    written_dc_values[component] = dc_values[component]
    return written if position <= scan_bits else -1


@kernel()
def _append_bytes(target: np.ndarray, size: int, source: np.ndarray) -> int:
    for index in range(len(source)):
        target[size + index] = source[index]
    return size + len(source)


@kernel(int64(_BYTES, _MATRIX, int64, _MATRIX, readonly(int64), readonly(int64), OUTPUT_BYTES))
def crop_scan(data: Any, spans: Any, scan_start: int, blocks: Any, grid: Any, window: Any, out: Any) -> int:
    """Write a file whose scan holds only `window`. Return its size, or -1 if `data` is invalid.

    Args:
        data: A JPEG with one scan, which ends with the file.
        spans: The start and stop of each DHT segment's contents.
        scan_start: The offset of the SOS segment.
        blocks: For each block of an MCU, its component, its DC table, and 4 + its AC table.
        grid: The number of rows and of columns of MCUs.
        window: Top, left, bottom and right, in MCUs. It is not empty, and lies within `grid`.
        out: At least `2 * len(data) + MAX_TABLE_BYTES` bytes, and 32 for each row.
    """
    tables, out = np.empty((_TABLE_COUNT, _TABLE_SIZE), np.int32), out.view(np.uint8)
    tables[:, _DEFINITION] = 0
    scan_stop = scan_start + 2 + (int64(data[scan_start + 2]) << 8 | data[scan_start + 3])
    scan = np.empty(len(data) + _PADDING, np.uint8)
    scan_size = _convert_stuffing(data[scan_stop:-2], scan, np.bool_(False))
    if scan_size < 0 or not _parse_tables(data, spans, tables):
        return -1
    for block in blocks:
        if not tables[block[1], _DEFINITION] or not tables[block[2], _DEFINITION]:
            return -1
    scan[scan_size : scan_size + _PADDING] = 0
    size = _append_bytes(out, np.int64(0), data[:scan_start])
    # An optimized DC table may lack the category of a new difference, so all are appended as codes of 16 bits.
    for index in range(_FIRST_AC_TABLE):
        start = int64(tables[index, _DEFINITION])
        if start:
            length = 17 + int64(data[start + 1 : start + 17].sum())
            if tables[index, _LIMITS + 16] + _DC_CATEGORIES >= 2**16 or length + _DC_CATEGORIES + 2 > 255:
                return -1
            out[size], out[size + 1], out[size + 2], out[size + 3] = 0xFF, 0xC4, 0, 2 + length + _DC_CATEGORIES
            size = _append_bytes(out, size + 4, data[start : start + length])
            out[size - length + 16] += _DC_CATEGORIES
            for category in range(_DC_CATEGORIES):
                out[size], size = category, size + 1
    size = _append_bytes(out, size, data[scan_start:scan_stop])
    cropped = np.empty(scan_size + 16 * window[2] + _PADDING, np.uint8)
    cropped[0] = 0
    bit_count = _crop_blocks(data, scan[: scan_size + _PADDING], tables, blocks, grid, window, cropped)
    if bit_count < 0:
        return -1
    _append_bits(cropped, bit_count, ~uint64(0), np.int64(7))
    size += _convert_stuffing(cropped[: (bit_count + 7) // 8], out[size:], np.bool_(True))
    out[size], out[size + 1] = 0xFF, 0xD9
    return size + 2
