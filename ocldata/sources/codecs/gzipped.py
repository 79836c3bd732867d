"""gzip: libdeflate for a single member, which is nearly every file, and the standard library for the rest."""

import gzip
import io

import deflate

from ocldata.sources.codecs.limit import check_size

MAGIC = b"\x1f\x8b"
_MAX_RATIO = 1032  # No DEFLATE stream expands more.
_CHUNK_BYTES = 2**20
_LEVEL = 4  # On renders, level 6 takes 70% longer to save 2%, and inflates no faster.
_MAX_SINGLE_PASS_BYTES = 2**26


def inflate_first_member(data: bytes, limit: int) -> bytearray | None:
    """Return the first member if its size equals the last trailer's, else None. libdeflate ignores what follows it."""
    if not data.startswith(MAGIC):
        raise ValueError(f"not gzip data: it starts with {data[:16]!r}")
    size = int.from_bytes(data[-4:], "little")
    if not 0 < size <= len(data) * _MAX_RATIO:
        return None
    check_size("the gzip stream", size, limit)
    try:
        first = deflate.gzip_decompress(data, size)
    except deflate.DeflateError, ValueError:
        return None
    return first if len(first) == size else None


def inflate_all_members(data: bytes, limit: int) -> bytes:
    """Inflate without using a trailer's size. A long stream is measured in a first pass, to bound memory."""
    chunks, size = [], 0
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            size += len(chunk)
            check_size("the gzip stream", size, limit)
            if size <= _MAX_SINGLE_PASS_BYTES:
                chunks.append(chunk)
        if size <= _MAX_SINGLE_PASS_BYTES:
            return b"".join(chunks)
        chunks.clear()
        stream.seek(0)
        return stream.read(size)


def inflate(data: bytes, limit: int) -> bytes:
    first = inflate_first_member(data, limit)
    # The first member ends with its size. If that occurs only at the very end, nothing follows it.
    if first is not None and data.find(data[-4:], 14) == len(data) - 4:
        return bytes(first)
    return inflate_all_members(data, limit)


def compress(data: bytes) -> bytes:
    return bytes(deflate.gzip_compress(data, _LEVEL))  # libdeflate writes neither a time nor a name.
