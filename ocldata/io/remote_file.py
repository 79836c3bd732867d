"""A URL as a seekable file that resumes after broken connections."""

import io
from typing import Any

from ocldata.errors import DataError
from ocldata.io.connections import Connection, open_connection
from ocldata.io.redaction import redact_location
from ocldata.io.retries import call_with_retries

BLOCK_SIZE = 2**20


class RemoteFile(io.RawIOBase):
    """Holds one connection, and opens another at the same offset when that breaks.

    Args:
        url: An HTTP URL, or one of any fsspec protocol.
    """

    def __init__(self, url: str) -> None:
        self.url, self.name = url, redact_location(url)
        self.size: int | None = None
        self.version_tag: str | None = None
        self._connection: Connection | None = None
        self._offset = self._stream_offset = 0
        self._unconfirmed_end = -1
        call_with_retries(self._connect, url)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self.size is None:
            raise DataError(f"The server does not state the size of {self.name}. Download it and pass it as --source.")
        self._offset = max(offset + (0, self._offset, self.size or 0)[whence], 0)
        return self._offset

    def readinto(self, buffer: Any) -> int:
        if not len(buffer) or (self.size is not None and self._offset >= self.size):
            return 0
        data = call_with_retries(lambda: self._read_at_offset(len(buffer)), self.url)
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _read_at_offset(self, size: int) -> bytes:
        if self._connection is None or not 0 <= self._offset - self._stream_offset <= BLOCK_SIZE:
            self._connect()
        while self._stream_offset < self._offset:  # After a short seek, or if the server ignores ranges.
            if not self._read_stream(self._offset - self._stream_offset):
                return b""
        return self._read_stream(size)

    def _read_stream(self, size: int) -> bytes:
        assert self._connection is not None
        try:
            if not (data := self._connection.stream.read(min(size, BLOCK_SIZE))):
                self._check_end(self._connection.detects_truncation)
        except Exception:
            self._disconnect()
            raise
        self._stream_offset += len(data)
        return data

    def _check_end(self, detects_truncation: bool) -> None:
        """A body without a length has ended only when a second connection ends at the same offset."""
        if self.size is not None and self._stream_offset < self.size:
            raise ConnectionError("the connection closed early")
        if not detects_truncation and self._stream_offset != self._unconfirmed_end:
            self._unconfirmed_end = max(self._unconfirmed_end, self._stream_offset)
            raise ConnectionError("the connection closed, and the response has no Content-Length")

    def _connect(self) -> None:
        self._disconnect()
        self._connection = connection = open_connection(self.url, self._offset)
        self._stream_offset = connection.start
        for old, new in ((self.size, connection.size), (self.version_tag, connection.version_tag)):
            if None not in (old, new) and old != new:
                raise DataError(f"{self.name} changed on the server while it was being read. Run the command again.")
        self.size = self.size if connection.size is None else connection.size
        self.version_tag = connection.version_tag or self.version_tag

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.stream.close()
        self._connection = None
