"""PNG: chunk parsing, and a decoder for 8-bit RGB and RGBA that releases the GIL."""

import io
import struct
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import deflate
import numpy as np
from numba import boolean, int8, int64, uint8
from PIL.PngImagePlugin import PngStream

from ocldata.core.jit import kernel, readonly
from ocldata.sources.codecs.limit import check_image_size
from ocldata.sources.codecs.orientation import parse_orientation

SIGNATURE = b"\x89PNG\r\n\x1a\n"
BIT_DEPTH_OFFSET, COLOR_TYPE_OFFSET = 24, 25
_CHANNELS_BY_COLOR_TYPE = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_ADAM7_PASSES = ((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2))
"""The first x and y, and the steps in x and y."""
_ORIENTATION_KEYWORDS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)


class Chunks(NamedTuple):
    critical: list[memoryview]
    """The chunks that determine the pixels, each with its length, type and CRC."""
    orientation: object


def parse_chunks(data: bytes) -> Chunks:
    """Ancillary chunks are skipped without validation, so an invalid or oversized one cannot cause an error."""
    metadata: dict[Any, Any] = {}
    critical, view, offset = [], memoryview(data), len(SIGNATURE)
    while offset + 8 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        if chunk_type in (b"IHDR", b"PLTE", b"IDAT", b"IEND"):
            critical.append(view[offset : offset + length + 12])
        elif chunk_type == b"eXIf" or data.startswith(_ORIENTATION_KEYWORDS, offset + 8):
            with suppress(Exception):
                stream = PngStream(io.BytesIO(view[offset + 8 : offset + 8 + length]))
                stream.call(chunk_type, 0, length)
                metadata |= stream.im_info
        if chunk_type == b"IEND" or not chunk_type.isalnum():
            break
        offset += length + 12
    return Chunks(critical, parse_orientation(metadata))


def decode_rgb(chunks: Chunks, limit: int) -> np.ndarray | None:
    """Return None for files that need Pillow: other color types and depths, interlacing, and invalid data."""
    header = chunks.critical[0] if chunks.critical else b""
    if len(header) != 25 or zlib.crc32(header[4:21]) != int.from_bytes(header[21:]):
        return None
    chunk_type, width, height, bit_depth, color_type, methods = struct.unpack(">4s2I2B3s", header[4:21])
    channels = _CHANNELS_BY_COLOR_TYPE.get(color_type, 0)
    if not (channels >= 3 and width and height) or (chunk_type, bit_depth, methods) != (b"IHDR", 8, bytes(3)):
        return None
    check_image_size(height, width, 3, limit)
    if (filtered := _inflate_rows(chunks, height * (1 + width * channels))) is None:
        return None
    pixels = np.empty((height, width, 3), np.uint8)
    is_valid = _unfilter_rows(filtered.reshape(height, -1), channels, pixels.reshape(height, -1).view(np.int8))
    return pixels if is_valid else None


def check_complete(chunks: Chunks) -> None:
    """Raise if the zlib stream of a file with a valid header ends before the last row."""
    width, height, bit_depth, color_type, is_interlaced = struct.unpack_from(">2I2B2xB", chunks.critical[0], 8)
    size, pixel_bits = 0, bit_depth * _CHANNELS_BY_COLOR_TYPE[color_type]
    for x, y, x_step, y_step in _ADAM7_PASSES if is_interlaced else [(0, 0, 1, 1)]:
        if column_count := len(range(x, width, x_step)):
            size += len(range(y, height, y_step)) * (1 + (column_count * pixel_bits + 7) // 8)
    _inflate_rows(chunks, size)


def _inflate_rows(chunks: Chunks, size: int) -> np.ndarray | None:
    """Return None for a stream that is invalid or longer than `size`."""
    try:
        compressed = b"".join([chunk[8:-4] for chunk in chunks.critical if chunk[4:8] == b"IDAT"])
        filtered = np.frombuffer(deflate.zlib_decompress(compressed, size), np.uint8)
    except deflate.DeflateError, ValueError:
        return None
    if len(filtered) < size:  # Pillow would fill the missing rows with black.
        raise ValueError("the image is truncated")
    return filtered


@kernel(int64(int64, int64, int64, int64))
def _predict_value(filter_type: int, left: int, up: int, corner: int) -> int:
    if filter_type == _PAETH:
        left_distance, up_distance = abs(up - corner), abs(left - corner)
        corner_distance = abs(left + up - 2 * corner)
        nearest = up if up_distance <= corner_distance else corner
        return left if left_distance <= min(up_distance, corner_distance) else nearest
    if filter_type == _AVERAGE:
        return (left + up) >> 1
    return left if filter_type == _SUB else up if filter_type == _UP else 0


@kernel(boolean(readonly(uint8, 2), int64, int8[:, ::1]))
def _unfilter_rows(filtered: np.ndarray, channels: int, out: np.ndarray) -> bool:
    """Filters work per channel, so alpha is skipped. Returns False for an unknown filter type."""
    previous = np.zeros(out.shape[1], np.int8)
    for y in range(len(out)):
        filter_type, source, row = filtered[y, 0], filtered[y, 1:], out[y]
        if filter_type > _PAETH:
            return False
        red = green = blue = corner_red = corner_green = corner_blue = 0
        for x in range(len(row) // 3):
            i, j = np.uint64(x * channels), np.uint64(x * 3)  # Unsigned indices need no wraparound check.
            one, two = np.uint64(1), np.uint64(2)
            up_red, up_green, up_blue = previous[j] & 255, previous[j + one] & 255, previous[j + two] & 255
            red = (source[i] + _predict_value(filter_type, red, up_red, corner_red)) & 255
            green = (source[i + one] + _predict_value(filter_type, green, up_green, corner_green)) & 255
            blue = (source[i + two] + _predict_value(filter_type, blue, up_blue, corner_blue)) & 255
            row[j], row[j + one], row[j + two] = red, green, blue
            corner_red, corner_green, corner_blue = up_red, up_green, up_blue
        previous = row
    return True
