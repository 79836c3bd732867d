"""Decode one window of a baseline JPEG, with the pixels that decoding all of it gives."""

import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ocldata.core import buffers
from ocldata.sources.codecs import huffman, jpeg

_BASELINE_FRAME, _HUFFMAN_TABLES, _RESTART_INTERVAL, _END_OF_IMAGE = 0xC0, 0xC4, 0xDD, b"\xff\xd9"
_CONTEXT_PIXELS = 4  # Chroma upsampling reads the neighbouring samples.
_SKIP_COST, _SETUP_BYTES = 0.25, 6000  # Relative to decoding: skipping a byte, and the fixed work for a file.


class McuLayout(NamedTuple):
    """The size of a minimum coded unit in pixels, and its blocks as `huffman.crop_scan` takes them."""

    height: int
    width: int
    blocks: np.ndarray


class SequentialFrame(NamedTuple):
    height: int
    width: int
    mcu: McuLayout
    frame_start: int
    scan_start: int
    table_spans: list[tuple[int, int]]


def find_sequential_frame(data: bytes, limit: int) -> SequentialFrame | None:
    """Return the structure of a complete, upright JPEG that stores its rows once, from top to bottom."""
    is_complete = data.startswith(jpeg.SIGNATURE) and data.endswith(_END_OF_IMAGE)
    if not is_complete or (size := jpeg.read_size(data, limit)) is None:
        return None
    segments = list(jpeg.iterate_segments(data))
    spans = {marker: (start, stop) for marker, start, stop in segments}
    if _BASELINE_FRAME not in spans or jpeg.START_OF_SCAN not in spans or _RESTART_INTERVAL in spans:
        return None
    (frame_start, frame_stop), (scan_start, scan_stop) = spans[_BASELINE_FRAME], spans[jpeg.START_OF_SCAN]
    mcu = _parse_components(data[frame_start + 10 : frame_stop], data[scan_start + 5 : scan_stop - 3])
    if mcu is None or (jpeg.APP1 in spans and jpeg.read_orientation(data) != 1):
        return None
    tables = [(start + 4, stop) for marker, start, stop in segments if marker == _HUFFMAN_TABLES]
    return SequentialFrame(*size, mcu, frame_start, scan_start, tables) if tables else None


def is_faster_than_whole(frame: SequentialFrame, window: list[int], byte_count: int) -> bool:
    """Whether `decode_window` saves time on a file of `byte_count` bytes."""
    height, width = window[2:]
    decoded = (height + frame.mcu.height) * (width + frame.mcu.width) / (frame.height * frame.width)
    return (1 - decoded - _SKIP_COST) * byte_count > _SETUP_BYTES


def decode_window(data: bytes, frame: SequentialFrame, window: list[int]) -> np.ndarray | None:
    """Return the image with only `window` (top, left, height, width) initialized, or None if it is damaged."""
    mcu, (top, left, height, width) = frame.mcu, window
    margin = _CONTEXT_PIXELS * (max(mcu.height, mcu.width) > 8)
    first_row, stop_row = _cover_range(top - margin, top + height + margin, frame.height, mcu.height)
    first_column, stop_column = _cover_range(left - margin, left + width + margin, frame.width, mcu.width)
    cropped = np.empty(2 * len(data) + huffman.MAX_TABLE_BYTES + 32 * stop_row, np.int8)
    size = huffman.crop_scan(
        np.frombuffer(data, np.uint8),
        np.array(frame.table_spans),
        frame.scan_start,
        mcu.blocks,
        np.array([-(-frame.height // mcu.height), -(-frame.width // mcu.width)]),
        np.array([first_row, first_column, stop_row, stop_column]),
        cropped,
    )
    if size < 0:
        return None
    pixels = buffers.allocate_array((frame.height, frame.width, 3), np.uint8)
    region = pixels[first_row * mcu.height : stop_row * mcu.height, first_column * mcu.width : stop_column * mcu.width]
    struct.pack_into(">HH", cropped.data, frame.frame_start + 5, *region.shape[:2])
    if (decoded := jpeg.decode_pixels(cropped[:size].view(np.uint8))) is None:
        return None
    region[:] = decoded
    return pixels


def _cover_range(start: int, stop: int, size: int, unit: int) -> tuple[int, int]:
    return max(start, 0) // unit, -(-min(stop, size) // unit)


@lru_cache(maxsize=256)
def _parse_components(frame: bytes, scan: bytes) -> McuLayout | None:
    """Return None unless the scan holds all components of the frame, in order."""
    if len(scan) not in (2, 6) or frame[::3] != scan[::2] or any(tables & 0xCC for tables in scan[1::2]):
        return None
    factors = [(factor & 15, factor >> 4) for factor in frame[1::3]] if len(scan) > 2 else [(1, 1)]
    blocks = [
        (component, tables >> 4, 4 + (tables & 15))
        for component, ((rows, columns), tables) in enumerate(zip(factors, scan[1::2], strict=False))
        for _ in range(rows * columns)
    ]
    rows, columns = map(max, zip(*factors, strict=True))
    return McuLayout(8 * rows, 8 * columns, np.array(blocks)) if rows and columns and blocks else None
