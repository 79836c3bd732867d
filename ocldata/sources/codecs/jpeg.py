"""JPEG: decoding with simplejpeg, and the metadata segments that precede the pixels."""

import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import simplejpeg

from ocldata.core import buffers
from ocldata.sources.codecs.limit import check_image_size
from ocldata.sources.codecs.orientation import ORIENTATION_TAG

SIGNATURE = b"\xff\xd8"
_APP0, APP1, _APP14, START_OF_SCAN = 0xE0, 0xE1, 0xEE, 0xDA
_MIN_COLOR_SEGMENT_SIZE = 16


def read_size(data: bytes, limit: int) -> tuple[int, int] | None:
    """Return the stored height and width, or None unless this is a gray or color JPEG with a valid header."""
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
    except ValueError, KeyError:
        return None
    check_image_size(height, width, 3, limit)
    return None if colorspace in ("CMYK", "YCCK") else (height, width)


def decode_rgb(data: bytes, limit: int) -> np.ndarray | None:
    """Return None for files that need Pillow: Adobe's CMYK, and recoverable errors such as stray bytes."""
    if (size := read_size(data, limit)) is None:
        return None
    return decode_pixels(data, buffers.allocate_array((*size, 3), np.uint8))


def decode_pixels(data: bytes | np.ndarray, out: np.ndarray | None = None) -> np.ndarray | None:
    """Decode a file whose size has been checked. Return None on any error or warning."""
    try:
        pixels = simplejpeg.decode_jpeg(data, "RGB", fastdct=False, fastupsample=False, buffer=out)
        return pixels if out is None else out
    except ValueError:
        return None


def check_complete(data: bytes) -> None:
    """Raise if a scan ends before its last row. Stray bytes are removed, since only the first error is reported."""
    segments = [(start, stop) for marker, start, stop in iterate_segments(data) if marker not in (0x00, 0xFF)]
    cleaned = b"".join([SIGNATURE, *(data[start:stop] for start, stop in segments), data[segments[-1][1] :]])
    try:
        is_cmyk = simplejpeg.decode_jpeg_header(cleaned)[2] in ("CMYK", "YCCK")
        simplejpeg.decode_jpeg(cleaned, "CMYK" if is_cmyk else "GRAY", min_height=1, min_width=1)
    except (ValueError, KeyError) as error:
        if "premature end of data" in str(error):
            raise ValueError(f"the image is truncated ({error})") from error


def read_orientation(data: bytes) -> int:
    """Return the EXIF orientation. An invalid EXIF block counts as absent, as in image viewers."""
    for marker, start, stop in iterate_segments(data):
        if marker == APP1 and data.startswith(b"Exif\0\0", start + 4):
            with suppress(struct.error):
                return _parse_orientation(data[start + 10 : stop])
            break
    return 1


def strip_metadata(data: bytes) -> bytes:
    """Remove the application segments, except valid JFIF and Adobe ones, which determine the color space."""
    parts, offset = [], 0
    for marker, start, stop in iterate_segments(data):
        if marker & 0xF0 == _APP0 and (marker not in (_APP0, _APP14) or stop - start < _MIN_COLOR_SEGMENT_SIZE):
            parts.append(data[offset:start])
            offset = stop
    return b"".join([*parts, data[offset:]])


def iterate_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker and the byte range of each segment, up to the header of the first scan."""
    offset = len(SIGNATURE)
    while 0 <= (start := data.find(b"\xff", offset)) <= len(data) - 4:
        marker, length = struct.unpack_from(">BH", data, start + 1)
        offset = start + 1 if marker in (0x00, 0xFF) else start + 2 + length  # Padding has no length.
        yield marker, start, offset
        if marker == START_OF_SCAN:
            return


def _parse_orientation(tiff: bytes) -> int:
    byte_order = "<" if tiff.startswith(b"II") else ">"
    (directory,) = struct.unpack_from(byte_order + "I", tiff, 4)
    (count,) = struct.unpack_from(byte_order + "H", tiff, directory)
    for entry in range(directory + 2, directory + 2 + 12 * count, 12):
        tag, value_type = struct.unpack_from(byte_order + "HH", tiff, entry)
        if tag == ORIENTATION_TAG:
            return struct.unpack_from(byte_order + ("H" if value_type == 3 else "I"), tiff, entry + 8)[0]
    return 1
