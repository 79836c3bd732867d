"""A shard's stored bytes as an uncompressed tar."""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from compression import zstd
from typing import Any

import xxhash

from ocldata.errors import DataError
from ocldata.io.connections import Stream
from ocldata.sources.shards.shard import Shard

MAGIC_SIZE = 10
_CHUNK_SIZE = 2**20
_FORMATS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b\x08": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    rb"BZh[1-9]1AY&SY": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.ZstdDecompressor,
}


def find_decompressor(head: bytes) -> Callable[[], Any] | None:
    return next((factory for magic, factory in _FORMATS.items() if re.match(magic, head)), None)


class ShardDecompressor:
    """Reads a shard's stream, and counts and digests its stored bytes."""

    def __init__(self, stream: Stream, shard: Shard) -> None:
        self._stream, self._shard = stream, shard
        self._hash = xxhash.xxh3_128()
        self.stored_size, self.is_compressed = 0, False

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def iterate_chunks(self) -> Iterator[bytes]:
        """The tar. `bz2.open` and `lzma.open` would take a damaged second stream for the end of the file."""
        data = b""
        while len(data) < MAGIC_SIZE and (more := self._read_stored()):
            data += more
        factory = find_decompressor(data)
        self.is_compressed = factory is not None
        while data:
            if factory is None:
                yield data
                data = self._read_stored()
            elif data := data.lstrip(b"\0"):  # Streams may be padded.
                data = (yield from self._decompress_stream(factory(), data)) or self._read_stored()
            else:
                data = self._read_stored()

    def _decompress_stream(self, decompressor: Any, data: bytes) -> Generator[bytes, None, bytes]:
        """Returns the bytes that came after the stream."""
        while not decompressor.eof:
            try:
                chunk = decompressor.decompress(data, _CHUNK_SIZE)
            except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                raise DataError(f"Shard {self._shard.name} is compressed, but damaged: {error}.") from None
            data = getattr(decompressor, "unconsumed_tail", b"")  # zlib returns the input that the others buffer.
            if chunk:
                yield chunk
            elif not (decompressor.eof or data or (data := self._read_stored())):
                if self._shard.size is None:  # The cause may be a dropped connection or a failed command.
                    raise EOFError("the compressed stream is cut short")
                raise DataError(f"Shard {self._shard.name} is compressed, but cut short. Copy or write it again.")
        return decompressor.unused_data

    def _read_stored(self) -> bytes:
        data = self._stream.read(_CHUNK_SIZE)
        self.stored_size += len(data)
        self._hash.update(data)
        if not data and self._shard.size not in (None, self.stored_size):
            raise ConnectionError(f"{self.stored_size:,} bytes arrived instead of {self._shard.size:,}")
        return data
