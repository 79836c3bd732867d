"""Index files kept beside remote shards, so that a shard is not downloaded until it is read."""

import logging
import os
from pathlib import Path
from urllib.parse import urlsplit

from ocldata.errors import ConfigError, DataError, MissingDataError
from ocldata.io.filesystems import get_filesystem
from ocldata.io.locations import PIPE_PREFIX, get_container_suffix, is_http
from ocldata.io.redaction import redact_location
from ocldata.io.retries import RequestRefusedError, call_with_retries
from ocldata.io.storage import atomic_write
from ocldata.io.streams import open_stream
from ocldata.sources.shards.build import build_index
from ocldata.sources.shards.decompression import ShardDecompressor
from ocldata.sources.shards.download_cache import ShardDownloadCache
from ocldata.sources.shards.index import PUBLISHED_SUFFIX, Index, UnusableIndexError
from ocldata.sources.shards.locate import locate_shards
from ocldata.sources.shards.shard import Shard

log = logging.getLogger(__name__)


def publish_index(shard: str | os.PathLike[str]) -> list[str]:
    """Write an index beside a shard, or beside each of a directory or a pattern. Returns their names."""
    return [publish_shard_index(found) for found in locate_shards(shard)]


def publish_shard_index(shard: Shard) -> str:
    if shard.location.startswith(PIPE_PREFIX) or is_http(shard.location) or get_container_suffix(shard.location):
        raise ConfigError(f"Cannot write beside {shard.name}. Index the files where they are stored, and upload both.")
    index = build_index(shard, ShardDownloadCache())
    if "digest" not in index.metadata:
        index.metadata |= call_with_retries(lambda: _compute_size_and_digest(shard), shard.location)
    data, target = b"".join(index.encode()), _get_index_location(shard)
    if shard.is_local:
        try:
            with atomic_write(Path(target), 0o666) as file:
                file.write(data)
        except OSError as error:
            raise DataError(f"Cannot write {target}: {error.strerror}.") from None
    else:
        filesystem, path = call_with_retries(lambda: get_filesystem(target), target)
        call_with_retries(lambda: filesystem.pipe_file(path, data), target, verb="write")
    return redact_location(target)


def _get_index_location(shard: Shard) -> str:
    if is_http(shard.location):
        parts = urlsplit(shard.location)
        return parts._replace(path=parts.path + PUBLISHED_SUFFIX).geturl()
    return shard.location + PUBLISHED_SUFFIX


def _compute_size_and_digest(shard: Shard) -> dict[str, object]:
    with open_stream(shard.location) as stream:
        decompressor = ShardDecompressor(stream, shard)
        for _ in decompressor.iterate_chunks():
            pass
    return {"size": decompressor.stored_size, "digest": decompressor.digest}


def fetch_published_index(shard: Shard) -> Index | None:
    """The index beside a remote shard, if there is a valid one. Its digest is checked when the shard arrives."""
    if not shard.may_have_index:
        return None
    url = _get_index_location(shard)

    def read_index() -> bytes:
        with open_stream(url) as stream:
            return b"".join(iter(lambda: stream.read(2**20), b""))

    try:
        index = Index.decode(call_with_retries(read_index, url))
        index.validate()
        if not (isinstance(index.metadata.get("size"), int) and isinstance(index.metadata.get("digest"), str)):
            raise UnusableIndexError("is damaged")
        if shard.size not in (None, index.metadata["size"]):
            raise UnusableIndexError("is stale")
    except MissingDataError, RequestRefusedError:  # Without permission to list, S3 answers 403 for a missing object.
        return None
    except UnusableIndexError as error:
        log.warning("The index beside %s %s, so the shard is downloaded to index it.", shard.name, error)
        return None
    return index
