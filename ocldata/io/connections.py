"""One request for a remote object, over HTTP or from a store such as S3. Use within `call_with_retries`."""

import html
import io
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

lazy import aiohttp
lazy from fsspec.asyn import sync
lazy from fsspec.spec import AbstractBufferedFile

from ocldata.io.filesystems import encode_url, get_filesystem, get_object_version_tag
from ocldata.io.locations import is_http
from ocldata.io.retries import call_with_retries

S3_PREFIXES = ("s3://", "s3a://")
LOOKUP_CONNECTION_ATTEMPTS = 7  # Fewer than for a download, so that a mistyped host is reported sooner.

_VERSION_HEADERS = ("ETag", "Content-MD5", "Digest", "Last-Modified")


class Stream(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


class Connection(NamedTuple):
    stream: Stream
    start: int  # The object's offset at which the stream begins.
    size: int | None  # Of the whole object.
    version_tag: str | None
    filesystem: Any = None  # Must outlive the stream: an archive's file system closes it when it is freed.
    detects_truncation: bool = True  # False for a body whose end is marked only by closing the connection.


def open_connection(url: str, offset: int = 0) -> Connection:
    """Request an object from `offset` on. A server without range support starts earlier."""
    if is_http(url):
        return _open_http(url, offset)
    filesystem, path = get_filesystem(url)
    if url.startswith(S3_PREFIXES):  # `open` would request the size first, and then buffer 50 MB at a time.
        bucket, key, version = filesystem.split_path(path)
        options = ({"VersionId": version} if version else {}) | ({"Range": f"bytes={offset}-"} if offset else {})
        response = filesystem.call_s3("get_object", Bucket=bucket, Key=key, **filesystem.req_kw, **options)
        body, start = response["Body"], offset if "ContentRange" in response else 0
        size = start + response["ContentLength"] if "ContentLength" in response else None
        stream = _AsyncBody(filesystem.loop, body.read, body.close)
        return Connection(stream, start, size, get_object_version_tag(response | {"size": size}))
    filesystem.invalidate_cache(path)
    file = filesystem.open(path, "rb")
    metadata = file.details if isinstance(file, AbstractBufferedFile) else filesystem.info(path)
    if offset:
        file.seek(offset)
    return Connection(file, offset, metadata.get("size"), get_object_version_tag(metadata), filesystem)


def fetch_http_metadata(url: str) -> dict[str, Any]:
    """The "size", "mimetype" and version headers. fsspec's `info` would follow a rate-limited HEAD with a GET."""
    metadata: dict[str, Any] = {}
    for method in ("HEAD", "GET"):  # Many servers mishandle HEAD, and a signature may cover only GET.
        try:
            loop, response = _send_request(method, url)
        except aiohttp.ClientError as error:
            if method == "GET" or "Retry-After" in (getattr(error, "headers", None) or ()):
                raise
            continue
        loop.call_soon_threadsafe(response.close)
        metadata |= {name: response.headers[name] for name in _VERSION_HEADERS if name in response.headers}
        metadata |= {"size": None if _is_encoded(response) else response.content_length}
        metadata["mimetype"] = response.content_type
        if metadata["size"] is not None:
            break
    return metadata


def list_http_links(directory: str) -> set[str]:
    """The escaped relative paths below `directory` that its page links to. Those of directories end in a slash.

    Pages also link to their parent, to other sort orders and to anchors, which are left out.
    """
    filesystem, url = get_filesystem(f"{directory}/")
    responses: list[Any] = []
    listings: list[list[str]] = []

    async def record_response(response: Any) -> None:
        responses.append(response)

    def fetch_links() -> list[str]:
        listings.append(filesystem.ls(url, detail=False, raise_for_status=record_response))
        if responses and not _detects_truncation(responses[-1]) and listings.count(max(listings, key=len)) < 2:
            raise ConnectionError("the listing has no Content-Length, and no second one has confirmed it")
        return max(listings, key=len)

    links = call_with_retries(fetch_links, url, LOOKUP_CONNECTION_ATTEMPTS)
    targets = (encode_url(re.split("[?#]", html.unescape(link))[0]) for link in links)
    paths = (target.removeprefix(url).removeprefix("./") for target in targets if target.startswith(url))
    return {path for path in paths if path and not re.search(r"(^|/)[./]", path)}


def _send_request(method: str, url: str, offset: int = 0, decompress: bool = False) -> tuple[Any, Any]:
    """Send through fsspec's session, which has the user's settings. Returns its event loop and the response."""
    filesystem, encoded_url = get_filesystem(url)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    options = filesystem.kwargs | {
        "headers": filesystem.kwargs.get("headers", {}) | headers,
        "auto_decompress": decompress,
        "raise_for_status": True,
    }
    if (auth := filesystem.client_kwargs.get("auth")) and "@" not in urlsplit(encoded_url).netloc:
        options.setdefault("auth", auth)  # fsspec keeps it out of the session, which would send it to other hosts.

    async def send() -> Any:
        return await (await filesystem.set_session()).request(method, filesystem.encode_url(encoded_url), **options)

    return filesystem.loop, sync(filesystem.loop, send)


def _detects_truncation(response: Any) -> bool:
    return "Content-Length" in response.headers or "Transfer-Encoding" in response.headers


def _is_encoded(response: Any) -> bool:
    return response.headers.get("Content-Encoding", "") not in ("", "identity")


def _open_http(url: str, offset: int) -> Connection:
    # Servers give a ".gz" file the Content-Encoding gzip, but the compressed bytes are the file.
    decompress = not urlsplit(url).path.lower().endswith("gz")
    try:
        loop, response = _send_request("GET", url, offset, decompress)
    except aiohttp.ClientResponseError as error:
        if error.status != 416 or not offset:
            raise
        return Connection(io.BytesIO(), offset, None, None)  # The offset is at or past the end.
    stream = _AsyncBody(loop, partial(_read_http_content, response.content), response.close)
    headers, start = response.headers, offset if response.status == 206 else 0
    size = None if response.content_length is None else start + response.content_length
    # A server may send another range than the requested one, and need not state its length.
    if response.status == 206 and (match := re.match(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", ""))):
        start, size = map(int, match.groups())
    detects_truncation = size is not None or _detects_truncation(response)
    if _is_encoded(response):
        size = None
        if start and decompress:  # The range counts encoded bytes.
            stream.close()
            return _open_http(url, 0)
    version_tag = headers.get("ETag") or headers.get("Last-Modified")
    return Connection(stream, start, size, version_tag, detects_truncation=detects_truncation)


async def _read_http_content(content: Any, size: int) -> bytes:
    """aiohttp raises a connection error ahead of the bytes that it has buffered. Resuming needs those to progress."""
    if error := content.exception():
        content.set_exception(None)
        data = content.read_nowait(size)
        content.set_exception(error)
        if data:
            return data
    return await content.read(size)


class _AsyncBody:
    """A response body in fsspec's event loop, read from another thread."""

    def __init__(self, loop: Any, read: Callable[[int], Awaitable[bytes]], close: Callable[[], None]) -> None:
        self._loop, self._read, self._close = loop, read, close
        self._error_message: str | None = None

    def read(self, size: int, /) -> bytes:
        if (data := sync(self._loop, self._read_fully, size)) or self._error_message is None:
            return data
        raise ConnectionError(self._error_message)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._close)

    async def _read_fully(self, size: int) -> bytes:
        chunks = []
        try:
            while size and self._error_message is None and (chunk := await self._read(size)):
                chunks.append(chunk)
                size -= len(chunk)
        except Exception as error:  # Whatever its type, an error in mid-body is transient.
            self._error_message = str(error) or type(error).__name__
        return b"".join(chunks)
