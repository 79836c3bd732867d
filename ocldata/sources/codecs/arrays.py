"""NumPy's npy and npz formats."""

import io
import math
import re
import zipfile
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ocldata.errors import ConfigError
from ocldata.sources.codecs import gzipped
from ocldata.sources.codecs.limit import check_size

_MAX_HEADER_SIZE = 10_012  # NumPy refuses longer ones.
_PLAIN_HEADER = re.compile(
    rb"\{'descr': '([<>|][biufc]\d+)', 'fortran_order': (True|False), 'shape': \((|\d+,|\d+(?:, \d+)+)\), \} *\n"
)


class TruncatedError(ValueError):
    """The data ends before the array does."""


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    nbytes: int
    order: Literal["C", "F"]
    is_raw: bool
    """The stored bytes are the array: there are no Python objects, and no names of fields beyond Latin-1."""


def _read_header_size(data: bytes | bytearray) -> int:
    if len(data) < 12:
        raise TruncatedError(f"{len(data)} bytes are too few for an npy file")
    if data[6] == 1:
        return 10 + data[8] + 256 * data[9]
    return min(12 + int.from_bytes(data[8:12], "little"), _MAX_HEADER_SIZE)


@lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> Header:
    stream = io.BytesIO(header)
    major, _ = npy.read_magic(stream)
    if len(header) < _read_header_size(header):
        raise TruncatedError("the npy header is truncated")
    # NumPy's parser is a hundred times slower than viewing the array.
    if match := _PLAIN_HEADER.fullmatch(header, 10 if major == 1 else 12):
        shape = tuple(map(int, match[3].replace(b",", b" ").split()))
        fortran, dtype = match[2] == b"True", np.dtype(match[1].decode())
    else:
        shape, fortran, dtype = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)
    if min(shape, default=0) < 0:
        raise ValueError(f"the npy header has the shape {shape}")
    nbytes = math.prod(shape) * dtype.itemsize
    return Header(shape, dtype, len(header), nbytes, "F" if fortran else "C", major < 3 and not dtype.hasobject)


def decode_npy(limit: int, allow_pickle: bool, data: bytes | bytearray) -> np.ndarray:
    header = data[: _read_header_size(data)]
    shape, dtype, offset, nbytes, order, is_raw = _parse_header(header if type(header) is bytes else bytes(header))
    if is_raw and nbytes <= limit and offset + nbytes <= len(data):
        array = np.ndarray(shape, dtype, data, offset, None, order)
        return array if order == "C" and dtype.isnative else _convert_to_native(array)
    if dtype.hasobject and not allow_pickle:
        raise ConfigError(
            "An object array is a pickle, which can run any code. If you trust it, set allow_pickle=true."
        )
    check_size(f"an array of shape {shape}", nbytes, limit)
    if not dtype.hasobject and offset + nbytes > len(data):
        raise TruncatedError(f"an array of shape {shape} needs {nbytes:,} bytes, but {len(data) - offset:,} are stored")
    return _convert_to_native(npy.read_array(io.BytesIO(data), allow_pickle=allow_pickle))


def _convert_to_native(array: np.ndarray) -> np.ndarray:
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def decode_gzipped_npy(limit: int, allow_pickle: bool, data: bytes) -> np.ndarray:
    """The npy header states the length, which avoids a search for further gzip members, and a copy."""
    first = gzipped.inflate_first_member(data, limit)
    if first is not None and not allow_pickle:  # A pickled array does not state its length.
        try:
            return decode_npy(limit, allow_pickle, first)
        except TruncatedError:
            pass
    return decode_npy(limit, allow_pickle, gzipped.inflate(data, limit))


def peek_shape(read_head: Callable[[int], bytes]) -> tuple[int, ...]:
    head = read_head(128)
    size = _read_header_size(head)
    return _parse_header(head[:size] if size <= len(head) else read_head(size)).shape


def open_zip(data: bytes, limit: int) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(data))
    check_size("the zip archive", sum(entry.file_size for entry in archive.infolist()), limit)
    # zipfile bounds the output size only for these two methods.
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in archive.infolist()):
        raise ValueError("the zip archive uses a compression other than deflate")
    return archive


def decode_npz(limit: int, allow_pickle: bool, data: bytes) -> dict[str, np.ndarray]:
    arrays = {}
    with open_zip(data, limit) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as file:
                member = file.read(entry.file_size)
            arrays[entry.filename.removesuffix(".npy")] = decode_npy(limit, allow_pickle, member)
    return arrays


def encode_npy(value: Any) -> bytes:
    stream = io.BytesIO()
    npy.write_array(stream, np.asarray(value, order="C"), allow_pickle=False)
    return stream.getvalue()


def encode_npz(arrays: Mapping[str, Any]) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), encode_npy(array), zipfile.ZIP_DEFLATED)
    return stream.getvalue()
