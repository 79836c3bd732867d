"""The fsspec file systems behind URLs."""

import logging
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies

lazy import aiohttp
lazy import fsspec
lazy from fsspec.config import apply_config
lazy from fsspec.implementations.http import HTTPFileSystem
lazy from yarl import URL

from ocldata.errors import ConfigError, import_extra
from ocldata.io.locations import is_http
from ocldata.io.redaction import redact_location, redact_log_record

logging.getLogger("fsspec.http").addFilter(redact_log_record)

_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
# The keys under which file systems report an object's version, most reliable first.
_VERSION_KEYS = (
    *("generation", "ETag", "etag", "Content-MD5", "Digest", "blob_id", "CRC"),
    *("mtime", "LastModified", "Last-Modified"),
)

# A forked worker must never finalize its parent's file systems: that would unregister the parent's sockets.
_retained_filesystems: dict[int, Any] = {}


def get_filesystem(url: str) -> tuple[Any, str]:
    """This process's fsspec file system for a URL, and the path in it."""
    protocol, (outer, separator, inner) = url.partition("://")[0], url.rpartition("::")
    if is_http(url):  # Not through `url_to_fs`, to which "::" in a host or a query means a chain.
        filesystem, path = fsspec.filesystem("http", **_get_http_options()), encode_url(url)
    elif separator and "://" in inner:
        _, inner_path = get_filesystem(inner)  # The chain reuses this instance, which is thus retained too.
        if is_http(inner):
            options = {urlsplit(inner).scheme: _get_http_options()}
            filesystem, path = fsspec.url_to_fs(f"{outer}::{inner_path}", **options)
        else:
            filesystem, path = fsspec.url_to_fs(url)
    elif separator or protocol in fsspec.available_protocols():
        if protocol in _EXTRAS:
            import_extra(*_EXTRAS[protocol])
        filesystem, path = fsspec.url_to_fs(url)
    else:
        raise ConfigError(f"Cannot read {redact_location(url)}: fsspec has no protocol named {protocol!r}.")
    if filesystem.async_impl:
        _retained_filesystems[id(filesystem)] = filesystem
    return filesystem, path


def encode_url(url: str) -> str:
    """An HTTP URL as it is sent. Existing escapes are kept, since a signature may cover them."""
    try:
        parts = urlsplit(url)
        origin = str(URL(f"{parts.scheme}://{parts.netloc}"))
    except ValueError:  # Its message would quote the start of the password as a port.
        raise ConfigError(
            f"{redact_location(url)} has no valid host and port. In a password, write / ? # as %2F %3F %23."
        ) from None
    target = re.sub("%(?![0-9A-Fa-f]{2})", "%25", parts.path + (f"?{parts.query}" if parts.query else ""))
    return origin + quote(target, safe="%/:=&?+!$,;'@()*[]", errors="surrogateescape")


def get_object_version_tag(metadata: Mapping[str, Any]) -> str | None:
    """From the result of `info` or `ls`. Some stores quote an ETag in one response and not in another."""
    version = next((str(metadata[key]).strip('"') for key in _VERSION_KEYS if metadata.get(key)), None)
    return version and f"{metadata.get('size')}:{version}"


def _get_http_options() -> dict[str, Any]:
    configured = apply_config(HTTPFileSystem, {})
    # By default aiohttp ignores the proxy variables, and rewrites the escapes of a signed URL in a redirect.
    client = {"trust_env": bool(getproxies()), "requote_redirect_url": False} | configured.get("client_kwargs", {})
    # Its default timeout is five minutes for a whole transfer, and as long for a silent server.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
    return {"timeout": timeout} | configured | {"client_kwargs": client, "encoded": True}
