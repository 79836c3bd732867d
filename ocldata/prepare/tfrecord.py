"""TFRecord files and the `tf.train.Example` messages in them, without TensorFlow."""

import io
import struct
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import IO, NamedTuple

import google_crc32c
import numpy as np
from isal import isal_zlib

from ocldata.core.jit import kernel
from ocldata.errors import DataError
from ocldata.sources.codecs import check_size, get_size_limit

_HEADER = struct.Struct("<QI")
_KINDS = _BYTES, _FLOATS, _INTEGERS = 1, 2, 3
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


class Record(NamedTuple):
    location: str
    data: bytes
    checksum: bytes


def read_records(stream: io.BufferedReader, name: str) -> Iterator[Record]:
    """Yield the records of an uncompressed, gzip or zlib file. `Example` verifies their checksums, in a worker."""
    start = stream.peek(_HEADER.size)[: _HEADER.size]
    is_uncompressed = len(start) == _HEADER.size and _compute_checksum(start[:8]) == start[8:]
    is_zlib = len(start) > 1 and start[0] & 0x8F == 8 and int.from_bytes(start[:2]) % 31 == 0
    if start and not (is_uncompressed or is_zlib or start.startswith(b"\x1f")):
        raise DataError(f"{name} is not a TFRecord file: it starts with {start!r}.")
    read = stream.read if is_uncompressed or not start else _DecompressingReader(stream).read
    limit, number = get_size_limit(), 0
    try:
        while header := read(_HEADER.size):
            if len(header) < _HEADER.size:
                raise EOFError
            if _compute_checksum(header[:8]) != header[8:]:
                raise ValueError("its length fails the checksum")
            size, _ = _HEADER.unpack(header)
            check_size("it", size, limit)
            data, checksum = read(size), read(4)
            if len(checksum) < 4:
                raise EOFError
            yield Record(f"record {number} of {name}", data, checksum)
            number += 1
    except EOFError:
        raise DataError(f"{name} is truncated: it ends inside record {number}. Download it again.") from None
    except DataError:
        raise
    except (ValueError, isal_zlib.error) as error:  # type: ignore[misc]
        raise DataError(f"{name} is damaged at record {number}: {error}") from error


def _compute_checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


class _DecompressingReader:
    """Reads exact amounts from gzip or zlib streams that follow one another."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._pending = b""
        self._start_stream()

    def _start_stream(self) -> None:
        self._pending = self._pending or self._stream.read(2**17)
        self._decompressor = isal_zlib.decompressobj(31 if self._pending.startswith(b"\x1f") else 15)

    def read(self, size: int) -> bytes:
        chunks = []
        while size:
            if self._decompressor.eof:
                self._pending = self._decompressor.unused_data or self._stream.read(2**17)
                if not self._pending:
                    break
                self._start_stream()
            compressed = self._pending or self._stream.read(2**17)
            chunk = self._decompressor.decompress(compressed, size)
            if not (chunk or compressed or self._decompressor.eof):
                raise EOFError
            self._pending = self._decompressor.unconsumed_tail
            chunks.append(chunk)
            size -= len(chunk)
        return b"".join(chunks)


class Example:
    """The features of one record, each decoded on access."""

    def __init__(self, record: Record) -> None:
        self.location = record.location
        if _compute_checksum(record.data) != record.checksum:
            raise DataError(f"The checksum of {self.location} fails: the file is damaged.")
        self._features: dict[str, tuple[int, memoryview]] = {}
        # As in protobuf: unknown fields are skipped, and a message that comes in parts is their concatenation.
        for entry in self._get_fields(self._get_joined_field(memoryview(record.data), 1), 1):
            name = bytes([b"", *self._get_fields(entry, 1)][-1]).decode(errors="replace")
            self._features.pop(name, None)
            lists = [field for field in self._iterate_fields(self._get_joined_field(entry, 2)) if field[0] in _KINDS]
            for kind, parts in groupby(lists, itemgetter(0)):  # Only the last kind counts.
                self._features[name] = kind, _concatenate([values for _, values in parts])

    def __contains__(self, name: str) -> bool:
        return name in self._features

    def read_strings(self, name: str) -> list[bytes]:
        return [bytes(value) for value in self._get_fields(self._get_values(name, _BYTES), 1)]

    def read_uint8(self, name: str, *shape: int) -> np.ndarray:
        """From one string, or from a list with a one-byte string per element."""
        wire = np.frombuffer(self._get_values(name, _BYTES), np.uint8)
        values = np.empty(len(wire) // 3, np.uint8)
        if len(wire) % 3 or not _copy_single_bytes(wire, values):
            values = np.frombuffer(b"".join(self.read_strings(name)), np.uint8)
        return self._reshape(name, values, shape)

    def read_float32(self, name: str, *shape: int) -> np.ndarray:
        packed = self._get_packed(name, _FLOATS)
        return self._reshape(name, np.frombuffer(packed, "<f4", len(packed) // 4), shape)

    def read_int64(self, name: str, *shape: int) -> np.ndarray:
        return self._reshape(name, _read_varints(np.frombuffer(self._get_packed(name, _INTEGERS), np.uint8)), shape)

    def _get_packed(self, name: str, kind: int) -> bytes:
        """The bytes of a packed list are those of an unpacked one's values, laid end to end."""
        return bytes(self._get_joined_field(self._get_values(name, kind), 1))

    def _get_values(self, name: str, kind: int) -> memoryview:
        if name not in self._features:
            raise DataError(
                f"There is no '{name}' in {self.location}, only {', '.join(sorted(self._features)) or 'nothing'}. "
                "Is the file from another dataset?"
            )
        if self._features[name][0] != kind:
            raise DataError(f"'{name}' in {self.location} has the wrong type. Is the file from another dataset?")
        return self._features[name][1]

    def _reshape(self, name: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        try:
            return values.reshape(shape or -1)
        except ValueError:
            raise DataError(
                f"'{name}' in {self.location} has {values.size:,} values, which do not fill {list(shape)}. "
                "Is the file from another dataset?"
            ) from None

    def _get_fields(self, message: memoryview, number: int) -> list[memoryview]:
        return [value for field, value in self._iterate_fields(message) if field == number]

    def _get_joined_field(self, message: memoryview, number: int) -> memoryview:
        return _concatenate(self._get_fields(message, number))

    def _iterate_fields(self, message: memoryview) -> Iterator[tuple[int, memoryview]]:
        """The number and the bytes of each field of a protocol buffer message."""
        end = 0
        try:
            while end < len(message):
                tag, start = _read_varint(message, end)
                if tag & 7 == _DELIMITED:
                    size, start = _read_varint(message, start)
                    end = start + size
                else:
                    end = _read_varint(message, start)[1] if tag & 7 == _VARINT else start + _FIXED_SIZES[tag & 7]
                if end > len(message):
                    raise IndexError
                yield tag >> 3, message[start:end]
        except LookupError:
            raise DataError(f"There is no tf.train.Example in {self.location}.") from None


def _concatenate(parts: list[memoryview]) -> memoryview:
    return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


def _read_varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = message[position]
        position += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, position
    raise IndexError


@kernel()
def _copy_single_bytes(wire: np.ndarray, values: np.ndarray) -> bool:
    """Copy every third byte. True if the other two always encode a string of length 1."""
    mismatch = np.uint8(0)
    for index in range(len(values)):
        mismatch = np.uint8(mismatch | (wire[3 * index] ^ 0x0A) | (wire[3 * index + 1] ^ 1))
        values[index] = wire[3 * index + 2]
    return bool(mismatch == 0)


@kernel()
def _read_varints(wire: np.ndarray) -> np.ndarray:
    values = np.empty(np.count_nonzero(wire < 128), np.int64)
    count, value, shift = 0, np.int64(0), 0
    for byte in wire:
        value |= np.int64(byte & 127) << (shift & 63)
        shift += 7
        if byte < 128:
            values[count] = value
            count += 1
            value, shift = np.int64(0), 0
    return values
